"""One rank's batches: its readers take turns, in worker processes or in this one."""

import traceback
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_collate.errors import InputError
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.plan.batch_plan import Step
from lightning_collate.loading.streams.place import RankPlace
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.reader import Delivery, Note, Reader
from lightning_collate.loading.torch_internals import stop_workers
from lightning_collate.loading.transport import Parcel, pinned
from lightning_collate.loading.workers import start_worker, unchanged


class Workers(NamedTuple):
    """How the readers run. Without `processes`, they run in the caller's."""

    processes: bool = False
    pin_memory: bool = False
    context: Any = None
    batches_a_trip: int = 1


class Feed:
    """Gives deliveries in order, and lets the caller look at those to come.

    Attributes:
        endings: The last notes of the readers whose pass has ended.
    """

    def __init__(self, plan: StreamPlan, place: RankPlace, workers: Workers) -> None:
        readers = [Reader(plan, n, place.marks[n], place.taken[n]) for n in range(plan.readers)]
        self._finish = plan.collate_fn.finish if isinstance(plan.collate_fn, Staged) else None
        self._pins = workers.pin_memory and torch.cuda.is_available()
        self._waiting: deque[Delivery] = deque()
        self._stop: Finalize | None = None
        self.endings: list[Note] = []
        queues = self._start(readers, workers) if workers.processes else list(map(iter, readers))
        self._turns = deque(queues[place.turn :] + queues[: place.turn])

    def peek(self, count: int) -> list[Note]:
        """The notes of the next `count` batches, or of as many as there are."""
        while len(self._waiting) < count and self._turns:
            delivery = next(self._turns[0])
            if delivery.note.taken:
                self._waiting.append(delivery)
                self._turns.rotate(-1)
            else:
                self.endings.append(delivery.note)
                self._turns.popleft()
        return [delivery.note for delivery in islice(self._waiting, count)]

    def pop(self) -> tuple[Any, Step]:
        """The first batch that was peeked at."""
        note, batch, indices = self._waiting.popleft()
        step = Step(np.frombuffer(indices, np.int64), 0, 0, 0, units=note.units)
        if self._stop is not None:
            return batch.open() if isinstance(batch, Parcel) else batch, step
        batch = self._finish(batch) if self._finish else batch
        return pinned(batch) if self._pins else batch, step

    def close(self) -> None:
        self._turns.clear()
        if self._stop is not None:
            self._stop()

    def _start(self, readers: list[Reader], workers: Workers) -> list[Iterator[Delivery]]:
        loader: DataLoader[Any] = DataLoader(
            _Trips(readers, self._finish, workers.batches_a_trip),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=len(readers),
            pin_memory=self._pins,
            worker_init_fn=partial(start_worker, None),
            multiprocessing_context=workers.context,
            generator=torch.Generator(),  # or starting workers would advance the global one
        )
        arrivals = iter(loader)
        self._stop = Finalize(self, stop_workers, [arrivals], exitpriority=100)
        queues: list[deque[Delivery]] = [deque() for _ in readers]
        return [_arriving(arrivals, queues, number) for number in range(len(readers))]


class _Trip:
    """Some of one reader's deliveries, and the error that came after them."""

    def __init__(self, reader: int) -> None:
        self.reader = reader
        self.deliveries: list[Any] = []

    def pin_memory(self) -> "_Trip":
        """Called by torch's pinning thread."""
        for number, each in enumerate(self.deliveries):
            if isinstance(each, Delivery) and each.note.taken:
                self.deliveries[number] = each._replace(batch=each.batch.pin_memory())
        return self


class _Trips(IterableDataset[_Trip]):
    def __init__(self, readers: list[Reader], finish: Any, size: int) -> None:
        self.readers, self.finish, self.size = readers, finish, size

    def __iter__(self) -> Iterator[_Trip]:
        info = get_worker_info()
        assert info is not None
        trip = _Trip(info.id)
        try:
            for note, batch, indices in self.readers[info.id]:
                parcel = Parcel(batch, self.finish) if note.taken else None
                trip.deliveries.append(Delivery(note, parcel, indices))
                if len(trip.deliveries) == self.size:
                    yield trip
                    trip = _Trip(info.id)
        except InputError as error:  # raised here, torch would bury the message in a traceback
            if error.__cause__ is not None:
                error.add_note("".join(traceback.format_exception(error.__cause__)))
            trip.deliveries.append(error)
        yield trip


def _arriving(arrivals: Iterator[_Trip], queues: list[deque[Any]], own: int) -> Iterator[Delivery]:
    while True:
        while not queues[own]:
            trip = next(arrivals)
            queues[trip.reader] += trip.deliveries
        if isinstance(delivery := queues[own].popleft(), InputError):
            raise delivery
        yield delivery
