"""Runs a `BatchMaker` in worker processes, on torch's own DataLoader machinery."""

import multiprocessing
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_collate.errors import InputError
from lightning_collate.loading.batch_maker import BatchMaker
from lightning_collate.loading.child_process import exit_with_parent, ignore_signals
from lightning_collate.loading.plan.batch_plan import Step
from lightning_collate.loading.torch_internals import offer_to_teardown, stop_workers, was_stopped
from lightning_collate.loading.transport import Parcel

# A round trip to a worker costs more than making a small batch, so cheap batches share one.
TRIP_SECONDS = 0.002
MOST_STEPS_A_TRIP = 32


class _Trips:
    """An epoch's steps, in runs that keep a worker busy for about `TRIP_SECONDS`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.size = 1

    def __iter__(self) -> Iterator[list[tuple[Any, ...]]]:
        waiting = iter(self.steps)
        # Bytes and plain tuples pickle several times faster than arrays and NamedTuples.
        while trip := [(step.indices.tobytes(), *step[1:]) for step in islice(waiting, self.size)]:
            yield trip

    def adapt(self, steps: int, seconds: float) -> None:
        fitting = int(TRIP_SECONDS * steps / max(seconds, 1e-9))
        self.size = max(1, min(fitting, 2 * self.size, MOST_STEPS_A_TRIP))


class _Parcels(Dataset[Any]):
    maker: BatchMaker
    epoch: int | None = None

    def __getitem__(self, trip: list[tuple[Any, ...]]) -> tuple[list[Any], float]:
        start = time.perf_counter()
        return [self._parcel(*step) for step in trip], time.perf_counter() - start

    def _parcel(self, indices: bytes, *rest: Any) -> Parcel | InputError:
        step = Step(np.frombuffer(indices, np.int64), *rest)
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
        self._trips = _Trips()
        self._maker, self._parcels = maker, _Parcels()
        self._stop: Finalize | None = None
        self._owner = weakref.proxy(settings)
        self._loader = self._new_loader(settings)

    def _new_loader(self, settings: DataLoader[Any]) -> DataLoader[Any]:
        return DataLoader(
            self._parcels,
            batch_size=None,
            sampler=self._trips,
            collate_fn=unchanged,
            num_workers=settings.num_workers,
            pin_memory=settings.pin_memory,
            timeout=settings.timeout,
            worker_init_fn=partial(start_worker, settings.worker_init_fn),
            multiprocessing_context=settings.multiprocessing_context,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=settings.persistent_workers,
            generator=torch.Generator(),  # or starting workers would advance the global one
        )

    def run(self, steps: list[Step]) -> Iterator[Any]:
        self._trips.steps = steps
        arrivals = self._start()
        try:
            for parcels, seconds in arrivals:
                self._trips.adapt(len(parcels), seconds)
                for parcel in parcels:
                    if isinstance(parcel, InputError):
                        raise parcel
                    yield parcel.open() if isinstance(parcel, Parcel) else parcel
        finally:
            if not self._loader.persistent_workers:
                stop_workers(arrivals)

    def _start(self) -> Iterator[Any]:
        if was_stopped(self._loader):  # by Lightning, at the end of an earlier run
            self._loader = self._new_loader(self._owner)
        # Held only until the workers have their copies: it may refer back to this pool.
        self._parcels.maker = self._maker
        arrivals = iter(self._loader)
        del self._parcels.maker
        offer_to_teardown(self._owner, arrivals)
        if self._stop is not None:
            self._stop.cancel()
        # Left to the garbage collector, the queues close before the workers are told to stop.
        self._stop = Finalize(self, stop_workers, [arrivals], exitpriority=100)
        return arrivals


def unchanged(arrival: Any) -> Any:
    return arrival


def start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler signals every process of a job. Workers must last until the checkpoint is saved.
    ignore_signals("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_with_parent(parent.is_alive)
    if users_init is not None:
        users_init(worker)
