"""Runs a `BatchMaker` in worker processes, on torch's own DataLoader machinery."""

import signal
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
    maker: BatchMaker
    epoch: int | None = None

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
        self._maker, self._parcels = maker, _Parcels()
        self._stop: Finalize | None = None
        self._loader = DataLoader(
            self._parcels,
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
        parcels = self._start()
        try:
            for parcel in parcels:
                if isinstance(parcel, InputError):
                    raise parcel
                yield parcel.open() if isinstance(parcel, Parcel) else parcel
        finally:
            if not self._loader.persistent_workers:
                _stop_workers(parcels)

    def _start(self) -> Iterator[Any]:
        # Lent only until the workers have their copies: it may refer back to this pool.
        self._parcels.maker = self._maker
        parcels = iter(self._loader)
        del self._parcels.maker
        if self._stop is not None:
            self._stop.cancel()
        # The garbage collector would close the queues first, and then wait for deaf workers.
        self._stop = Finalize(self, _stop_workers, [parcels], exitpriority=100)
        return parcels


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler signals every process of a job. Workers must last until the checkpoint is saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if users_init is not None:
        users_init(worker)


def _stop_workers(parcels: Any) -> None:
    parcels._shutdown_workers()
    for worker in parcels._workers:
        worker.kill()  # at exit torch leaves them to a SIGTERM, which ours ignore
