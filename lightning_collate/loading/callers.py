"""Who is calling. A loader learns from the call stack which framework is driving it."""

import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType


def calling_frames() -> Iterator[tuple[str, FrameType]]:
    """Each caller's module name and frame, from the innermost outwards."""
    return _outwards_from(inspect.currentframe())


def main_thread_frames() -> Iterator[tuple[str, FrameType]]:
    return _outwards_from(sys._current_frames().get(threading.main_thread().ident or 0))  # noqa: SLF001


def is_sharded_by_accelerate() -> bool:
    """Whether `accelerator.prepare` has wrapped the calling batch sampler, to share it out."""
    names = (f.f_code.co_qualname for name, f in calling_frames() if name.startswith("accelerate."))
    return any(name.startswith("BatchSamplerShard.") for name in names)


def is_read_by_lightning() -> bool:
    """Whether a Trainer's loop is taking batches from the calling batch sampler."""
    return any(name == "lightning.pytorch.loops.fetchers" for name, _ in calling_frames())


def _outwards_from(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame is not None:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back
