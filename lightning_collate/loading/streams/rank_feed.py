"""One rank's batches: its readers take turns, in worker processes or in this one."""

import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_collate.errors import InputError
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.steps import Step
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.reader import (
    BatchMeta,
    BatchReader,
    Clock,
    LoadedBatch,
    ReaderState,
    first_state,
)
from lightning_collate.loading.torch_internals import stop_workers
from lightning_collate.loading.transport import Parcel, pinned
from lightning_collate.loading.workers import from_workers, set_up_worker, start_workers, unchanged


class RankProgress(NamedTuple):
    """Whose `turn` it is; each reader's window, and how many batches of it were `taken`."""

    turn: int
    marks: list[ReaderState]
    taken: list[int]

    def after(self, note: BatchMeta) -> "RankProgress":
        marks, taken = self.marks.copy(), self.taken.copy()
        marks[note.reader], taken[note.reader] = note.mark or marks[note.reader], note.taken
        return RankProgress((note.reader + 1) % len(marks), marks, taken)


class StreamProgress(NamedTuple):
    """The ranks' places, and the samples and tokens that each source of a mixture has given."""

    ranks: dict[int, RankProgress]
    by_source: list[list[int]]

    @staticmethod
    def at_start(plan: StreamPlan, pass_number: int = 0) -> "StreamProgress":
        """Other ranks are added when they are first heard of."""
        own = RankProgress(0, [first_state(plan, pass_number)] * plan.readers, [0] * plan.readers)
        return StreamProgress({plan.shard.index: own}, [[0] * len(plan.sources)] * 2)

    def after(self, notes: Mapping[int, BatchMeta]) -> "StreamProgress":
        """After a step, with each rank's note of its batch."""
        ranks, by_source = self.ranks.copy(), self.by_source
        for rank, note in notes.items():
            ranks[rank] = ranks[rank].after(note)
            if note.by_source:
                rows = zip(by_source, note.by_source, strict=True)
                by_source = [list(map(sum, zip(*row, strict=True))) for row in rows]
        return StreamProgress(ranks, by_source)

    def counts(self) -> dict[str, int]:
        """What all readers have left out or changed, up to the end of their windows."""
        marks = (mark for place in self.ranks.values() for mark in place.marks)
        return dict(sum((Counter(mark["counts"]) for mark in marks), Counter[str]()))

    def as_state(self) -> dict[str, Any]:
        ranks = {str(rank): list(place) for rank, place in self.ranks.items()}
        return {"ranks": ranks, "by_source": self.by_source}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "StreamProgress":
        ranks = {int(rank): RankProgress(*place) for rank, place in state["ranks"].items()}
        return StreamProgress(ranks, state["by_source"])


class WorkerOptions(NamedTuple):
    """How the readers run. Without `processes`, they run in the caller's."""

    processes: bool = False
    pin_memory: bool = False
    context: Any = None
    batches_a_trip: int = 1


class Feed:
    """Gives deliveries in order, and lets the caller look at those to come.

    Attributes:
        endings: The last notes of the readers whose pass has ended.
        clock: In training, that of the next batch.
    """

    def __init__(
        self,
        plan: StreamPlan,
        place: RankProgress,
        workers: WorkerOptions,
        clock: Clock | None = None,
    ) -> None:
        self.clock = clock
        waits = [(n - place.turn) % plan.readers for n in range(plan.readers)]
        readers = [
            BatchReader(plan, n, place.marks[n], place.taken[n], clock and clock.after(waits[n]))
            for n in range(plan.readers)
        ]
        self._finish = plan.collate_fn.finish if isinstance(plan.collate_fn, Staged) else None
        self._pins = workers.pin_memory and torch.cuda.is_available()
        self._waiting: deque[LoadedBatch] = deque()
        self._stop: Finalize | None = None
        self.endings: list[BatchMeta] = []
        queues = self._start(readers, workers) if workers.processes else list(map(iter, readers))
        self._turns = deque(queues[place.turn :] + queues[: place.turn])

    def peek(self, count: int) -> list[BatchMeta]:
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
        self.clock = self.clock and self.clock.after(1)
        step = Step(np.frombuffer(indices, np.int64), 0, 0, 0, units=note.units)
        if self._stop is not None:
            return batch.open() if isinstance(batch, Parcel) else batch, step
        batch = self._finish(batch) if self._finish else batch
        return pinned(batch) if self._pins else batch, step

    def close(self) -> None:
        self._turns.clear()
        if self._stop is not None:
            self._stop()

    def _start(
        self, readers: list[BatchReader], workers: WorkerOptions
    ) -> list[Iterator[LoadedBatch]]:
        loader: DataLoader[Any] = DataLoader(
            _Transfers(readers, self._finish, workers.batches_a_trip),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=len(readers),
            pin_memory=self._pins,
            worker_init_fn=partial(set_up_worker, None),
            multiprocessing_context=workers.context,
            generator=torch.Generator(),  # or starting workers would advance the global one
        )
        arrivals = start_workers(loader)
        self._stop = Finalize(self, stop_workers, [arrivals], exitpriority=100)
        queues: list[deque[LoadedBatch]] = [deque() for _ in readers]
        transfers = from_workers(arrivals)
        return [_arriving(transfers, queues, number) for number in range(len(readers))]


class _Transfer:
    """Some of one reader's deliveries, and the error that came after them."""

    def __init__(self, reader: int) -> None:
        self.reader = reader
        self.deliveries: list[Any] = []

    def pin_memory(self) -> "_Transfer":
        """Called by torch's pinning thread."""
        for number, each in enumerate(self.deliveries):
            if isinstance(each, LoadedBatch) and each.note.taken:
                self.deliveries[number] = each._replace(batch=each.batch.pin_memory())
        return self


class _Transfers(IterableDataset[_Transfer]):
    def __init__(self, readers: list[BatchReader], finish: Any, size: int) -> None:
        self.readers, self.finish, self.size = readers, finish, size

    def __iter__(self) -> Iterator[_Transfer]:
        info = get_worker_info()
        assert info is not None
        trip = _Transfer(info.id)
        try:
            for note, batch, indices in self.readers[info.id]:
                parcel = Parcel(batch, self.finish) if note.taken else None
                trip.deliveries.append(LoadedBatch(note, parcel, indices))
                if len(trip.deliveries) == self.size:
                    yield trip
                    trip = _Transfer(info.id)
        except InputError as error:  # raised here, torch would bury the message in a traceback
            if error.__cause__ is not None:
                error.add_note("".join(traceback.format_exception(error.__cause__)))
            trip.deliveries.append(error)
        yield trip


def _arriving(
    arrivals: Iterator[_Transfer], queues: list[deque[Any]], own: int
) -> Iterator[LoadedBatch]:
    while True:
        while not queues[own]:
            trip = next(arrivals)
            queues[trip.reader] += trip.deliveries
        if isinstance(delivery := queues[own].popleft(), InputError):
            raise delivery
        yield delivery
