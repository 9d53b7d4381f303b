"""A file that changes while it is read must not be cached under the key of another version."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from lightning_collate.errors import InputError
from lightning_collate.files import TIMESTAMP_TICK_NS, Stamp, stamp_of

log = logging.getLogger(__name__)

Result = TypeVar("Result")
TRIES = 3
FINE_TICK_NS = 10**7  # File systems that keep parts of a second still use a clock with ticks.


class FileChanged(InputError):
    """What has been read of a file may be of two versions. Reading it again may work."""


def stamps_of(files: Iterable[Path]) -> dict[Path, Stamp | None]:
    """Stamps that any later write will change. A missing file has `None`."""
    stamps = {file: _stamp(file) for file in files}
    newest = max((stamp.changed_ns for stamp in stamps.values() if stamp), default=0)
    tick = FINE_TICK_NS if newest % 10**9 else TIMESTAMP_TICK_NS
    # A write within the same tick as the last would leave its stamp as it is.
    if (left := min(tick, newest + tick - time.time_ns())) > 0:
        time.sleep(left / 1e9)
    return stamps


def require_unchanged(stamps: Mapping[Path, Stamp | None]) -> None:
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise changed(file)


def changed(name: object) -> FileChanged:
    return FileChanged(f"{name} changed while it was read: start again once it is complete")


def again_if_changed(read: Callable[[], Result]) -> Result:
    """`read()`, which is repeated from its start if a file changes under it."""
    for _ in range(TRIES - 1):
        try:
            return read()
        except FileChanged:
            log.info("Data: a file changed while it was read, so reading starts again")
    return read()


def _stamp(file: Path) -> Stamp | None:
    try:
        return stamp_of(os.stat(file))
    except OSError:
        return None
