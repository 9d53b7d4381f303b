"""All use of torch's private API. tests/test_internals.py pins each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data._utils import worker as worker_module
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import ManagerWatchdog

__all__ = [
    "ManagerWatchdog",
    "first_ranks_value",
    "pin_memory",
    "posing_as_worker",
    "shared_bytes",
    "stop_workers",
    "workers_of",
]


def shared_bytes(size: int) -> torch.Tensor:
    # The public `share_memory_()` allocates twice and copies; `default_collate` does as we do.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def stop_workers(iterator: Any) -> None:
    """End the worker processes of a DataLoader's iterator."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()  # at exit torch leaves them to a SIGTERM, which ours ignore


def workers_of(iterator: Any) -> list[Any]:
    """The worker processes of a DataLoader's iterator, unless it has ended them itself."""
    return [] if iterator._shutdown else iterator._workers


def first_ranks_value(key: str, value: str) -> str:
    """What the first rank to come here gave for `key`. Unlike a collective, it waits for none."""
    if not (dist.is_available() and dist.is_initialized()):
        return value
    return dist.distributed_c10d._get_default_store().compare_set(key, "", value).decode()


@contextmanager
def posing_as_worker(info: Any) -> Iterator[None]:
    """Inside, `get_worker_info` gives `info`."""
    before, worker_module._worker_info = worker_module._worker_info, info
    try:
        yield
    finally:
        worker_module._worker_info = before
