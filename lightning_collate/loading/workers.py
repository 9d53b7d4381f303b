"""Runs a `BatchMaker` in worker processes, on torch's own DataLoader machinery."""

import signal
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_collate.errors import InputError
from lightning_collate.loading.fetching import BatchMaker
from lightning_collate.loading.plan import Step
from lightning_collate.loading.transport import Parcel


class _Parcels(Dataset[Any]):
    def __init__(self, maker: BatchMaker) -> None:
        self.maker = maker
        self.epoch: int | None = None

    def __getitem__(self, plain_step: tuple[Any, ...]) -> Parcel | InputError:
        step = Step(np.frombuffer(plain_step[0], np.int64), *plain_step[1:])
        if step.epoch != self.epoch:  # the epoch comes with each step, so persistent workers see it
            self.epoch = step.epoch
            self.maker.set_epoch(step.epoch)
        try:
            return Parcel(self.maker(step), self.maker.finish)
        except InputError as error:
            return error  # raised here, torch would bury the message in a traceback


class WorkerPool:
    """Yields each step's batch, in order."""

    def __init__(self, maker: BatchMaker, settings: DataLoader[Any]) -> None:
        self._queue: list[tuple[Any, ...]] = []
        self._loader = DataLoader(
            _Parcels(maker),
            batch_size=None,
            sampler=self._queue,
            collate_fn=_unchanged,
            num_workers=settings.num_workers,
            pin_memory=settings.pin_memory,
            timeout=settings.timeout,
            worker_init_fn=partial(_start_worker, settings.worker_init_fn),
            multiprocessing_context=settings.multiprocessing_context,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=settings.persistent_workers,
            generator=torch.Generator(),  # or starting workers would advance the global one
        )

    def run(self, steps: list[Step]) -> Iterator[Any]:
        # Bytes and plain tuples pickle several times faster than arrays and NamedTuples.
        self._queue[:] = [(step.indices.tobytes(), *step[1:]) for step in steps]
        parcels = iter(self._loader)
        # At exit, multiprocessing sends SIGTERM to workers and waits. Ours ignore it.
        Finalize(parcels, _shut_down, [weakref.ref(parcels)], exitpriority=100)
        for parcel in parcels:
            if isinstance(parcel, InputError):
                raise parcel
            yield parcel.open() if isinstance(parcel, Parcel) else parcel


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler signals every process of a job. Workers must last until the checkpoint is saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if users_init is not None:
        users_init(worker)


def _shut_down(reference: Callable[[], Any]) -> None:
    if (parcels := reference()) is not None:
        parcels._shutdown_workers()
