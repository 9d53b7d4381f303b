"""Worker processes, on torch's own DataLoader machinery: their work, their start and their end."""

import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.batch_maker import BatchMaker
from lightning_collate.loading.steps import Step
from lightning_collate.loading.torch_internals import (
    ManagerWatchdog,
    stop_workers,
    workers_of,
)
from lightning_collate.loading.transport import Parcel

# A round trip to a worker costs more than making a small batch, so cheap batches share one.
TRIP_SECONDS = 0.002
MOST_STEPS_A_TRIP = 32

SECONDS_BETWEEN_CHECKS = 0.5
SECONDS_TO_DIE = 0.2  # a worker's connections break a moment before it is seen to have ended

_watched: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the iterators that hold our workers


class _StepChunks:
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
        self._trips = _StepChunks()
        self._maker, self._parcels = maker, _Parcels()
        self._stop: Finalize | None = None
        self._loader = DataLoader(
            self._parcels,
            batch_size=None,
            sampler=self._trips,
            collate_fn=unchanged,
            num_workers=settings.num_workers,
            pin_memory=settings.pin_memory,
            timeout=settings.timeout,
            worker_init_fn=partial(set_up_worker, settings.worker_init_fn),
            multiprocessing_context=settings.multiprocessing_context,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=settings.persistent_workers,
            generator=torch.Generator(),  # or starting workers would advance the global one
        )

    def run(self, steps: list[Step]) -> Generator[Any, None, None]:
        self._trips.steps = steps
        arrivals = self._start()
        try:
            for parcels, seconds in from_workers(arrivals):
                self._trips.adapt(len(parcels), seconds)
                for parcel in parcels:
                    if isinstance(parcel, InputError):
                        raise parcel
                    yield parcel.open() if isinstance(parcel, Parcel) else parcel
        finally:
            if not self._loader.persistent_workers:
                stop_workers(arrivals)

    def close(self) -> None:
        if self._stop is not None:
            self._stop()

    def _start(self) -> Iterator[Any]:
        # Held only until the workers have their copies: it may refer back to this pool.
        self._parcels.maker = self._maker
        arrivals = start_workers(self._loader)
        del self._parcels.maker
        if self._stop is not None:
            self._stop.cancel()
        # Left to the garbage collector, the queues close before the workers are told to stop.
        self._stop = Finalize(self, stop_workers, [arrivals], exitpriority=100)
        return arrivals


def start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`. From now on the death of one of its workers is an error of one line."""
    with _naming_dead_workers():  # persistent ones may have died since the last epoch
        arrivals = iter(loader)
    _watched.add(arrivals)
    # torch raises in its handler, wherever the main thread is. That must stay: a worker that dies
    # while sending leaves half a message in the pipe, for which the reader would wait for ever.
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGCHLD)
        if callable(handler) and getattr(handler, "func", None) is not _on_child_signal:
            signal.signal(signal.SIGCHLD, partial(_on_child_signal, handler))
    return arrivals


def from_workers(arrivals: Iterator[Any]) -> Iterator[Any]:
    with _naming_dead_workers():
        yield from arrivals


def _on_child_signal(torchs_handler: Callable[..., Any], *arguments: Any) -> None:
    with _naming_dead_workers():
        torchs_handler(*arguments)


@contextmanager
def _naming_dead_workers() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, EOFError):
        workers = [worker for arrivals in list(_watched) for worker in workers_of(arrivals)]
        ended = wait([worker.sentinel for worker in workers], SECONDS_TO_DIE) if workers else []
        for worker in workers:
            if worker.sentinel in ended:
                worker.join(SECONDS_TO_DIE)
            if worker.exitcode:
                raise InputError(_cause_of_death(worker.exitcode)) from None
        raise


def _cause_of_death(code: int) -> str:
    workers = Setting("num_workers")
    name = {-each.value: each.name for each in signal.Signals}.get(code)
    if name == "SIGKILL":
        return f"a data worker was killed, as for lack of memory: lower {workers}, or add memory"
    if name == "SIGBUS":
        return (
            f"a data worker died of SIGBUS, as for lack of shared memory: lower {workers}, or "
            "enlarge /dev/shm"
        )
    ending = f"died of {name}" if name else f"ended with exit code {code}"
    return f"a data worker {ending}: set {Setting('num_workers', 0)} to load in the main process"


def unchanged(arrival: Any) -> Any:
    return arrival


def set_up_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler signals every process of a job. Workers must last until the checkpoint is saved.
    ignore_signals("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_with_parent(parent.is_alive)
    if users_init is not None:
        users_init(worker)


def ignore_signals(*names: str) -> None:
    """Those that this platform has."""
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def exit_with_parent(is_alive: Callable[[], bool]) -> None:
    """End this process soon after its parent, even if that was killed and we are blocked.

    The system is asked whether the parent has changed. `is_alive` covers what that misses: a parent
    that died before this call, or one that started us through a fork server.
    """
    watchdog = ManagerWatchdog()

    def watch() -> None:
        while watchdog.is_alive() and is_alive():
            time.sleep(SECONDS_BETWEEN_CHECKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
