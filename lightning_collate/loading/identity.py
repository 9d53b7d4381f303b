"""What must stay the same for a stream of batches to be continued."""

import hashlib
from typing import Any

import numpy as np

from lightning_collate.errors import InputError

UNSHOWN = "#"  # marks a digest, which would mean nothing in a message
LOSS_COUNTS = "the loss counts"
EXTENDED = "+"  # in a digest, starts a part that older checkpoints lack


def digest(array: np.ndarray | None) -> str | None:
    if array is None:
        return None
    return UNSHOWN + hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]


def _extends(now: Any, saved: Any) -> bool:
    return str(saved).startswith(UNSHOWN) and str(now).startswith(f"{saved}{EXTENDED}")


def refuse_changes(saved: dict[str, Any], now: dict[str, Any]) -> None:
    # These weigh a batch and do not choose it, so a run may go on with truer ones.
    if saved.get(LOSS_COUNTS) and now.get(LOSS_COUNTS):
        saved = saved | {LOSS_COUNTS: now[LOSS_COUNTS]}
    changes = [
        f"{name} changed"
        if UNSHOWN in (str(saved.get(name))[:1], str(now.get(name))[:1])
        else f"{name} changed from {saved.get(name)!r} to {now.get(name)!r}"
        for name in saved | now
        if saved.get(name) != now.get(name) and not _extends(now.get(name), saved.get(name))
    ]
    if changes:
        raise InputError(
            f"cannot resume exactly: {'; '.join(changes)}. Restore that, or start a new run"
        )
