"""Writing into the cache folder: one process at a time, whole, and for its owner's eyes only.

Whether a source is private cannot be told from its mode alone: its folders, a login or a program
may be what guards it. So every entry is private, unless the user has shared the cache.
"""

import logging
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_collate.errors import InputError, Setting
from lightning_collate.files import draft_of, locked, make_folder

log = logging.getLogger(__name__)

SHARED_MARKER = "shared"  # With a file of this name in the cache folder, the umask alone decides.


@contextmanager
def entry_lock(entry: Path) -> Iterator[None]:
    """Holds the lock on an entry, which is `<cache folder>/<kind>/<name>`."""

    def say() -> None:
        log.info("Data: waiting for another process, which is writing %s", entry)

    with ExitStack() as held:
        try:
            _make_folder_of(entry)
            held.enter_context(locked(entry.with_name(f".{entry.name}.lock"), say))
        except InputError as error:
            raise _with_advice(error) from error.__cause__
        yield


@contextmanager
def entry_draft(
    entry: Path, *inner: str, folder: bool = False, locked: bool = True, sync: bool = True
) -> Iterator[Path]:
    """`draft_of` an entry, or of the path `inner` beneath it."""
    callers_error = None
    try:
        permissions = _make_folder_of(entry)
        path = entry.joinpath(*inner)
        with draft_of(
            path, folder=folder, permissions=permissions, locked=locked, sync=sync
        ) as draft:
            try:
                yield draft
            except InputError as error:
                callers_error = error
                raise
    except InputError as error:
        if error is callers_error:
            raise
        raise _with_advice(error) from error.__cause__


def write_memo(entry: Path, text: str) -> None:
    """Writes what only spares later work, unless the cache is read-only or full."""
    with suppress(InputError), entry_draft(entry, locked=False) as draft:
        draft.write_text(text)


def read_memo(entry: Path) -> str | None:
    with suppress(OSError, ValueError):
        return entry.read_text()
    return None


def _make_folder_of(entry: Path) -> int | None:
    """Returns the widest mode that the entry's files may have."""
    kind = entry.parent
    make_folder(kind)
    if (kind.parent / SHARED_MARKER).is_file():
        return None
    # Closing the folder also covers names, locks and what was written while it was shared.
    with suppress(OSError):  # It may be another user's. The entry has a mode of its own.
        if (mode := stat.S_IMODE(kind.stat().st_mode)) & 0o077:
            kind.chmod(mode & ~0o077)
    return 0o600


def _with_advice(error: InputError) -> InputError:
    advice = f"{error}; {Setting('cache_dir')} moves the cache"
    if isinstance(error.__cause__, PermissionError):
        advice += ", and docs/tasks.md says how to share one"
    return InputError(advice)
