"""One reader's way through one stream: its parts of the shards, pass after pass."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.loading.streams.parts import Part, parts_of
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.records import Run, ShardReading
from lightning_collate.loading.streams.samples import (
    NO_SAMPLES,
    PIECE_BITS,
    POSITION_BITS,
    Samples,
)

RECORDS_A_RUN = 256
# A reader with an empty share may get a sample in a later pass, as shares change.
MOST_EMPTY_PASSES = 100

Mark = dict[str, Any]


class _Block(NamedTuple):
    """The samples of one run of records, where that run starts, and the counts after it."""

    samples: Samples
    start: Mark
    counts: dict[str, int]


def start_of_pass(number: int, counts: dict[str, int] | None = None) -> Mark:
    place = {"pass": number, "part": 0, "position": 0, "state": None, "taken": 0}
    return place | {"counts": counts or {}}


class Cursor:
    """Gives samples from `mark` on. `counts` are of all that it has left out or changed so far."""

    def __init__(self, plan: StreamPlan, source: int, reader: int, window: int, mark: Mark) -> None:
        self.source, self.number, self.measure = plan.sources[source], source, plan.measure
        self.reader, self.seed = plan.reader_of(source, reader), plan.seed_of(source)
        self.run_size = min(RECORDS_A_RUN, window)
        self._begin(mark)

    @property
    def pass_number(self) -> int:
        return self._start["pass"]

    def mark(self) -> Mark:
        """Plain values, from which a new cursor gives the samples that this one would."""
        return self._start | {"taken": self._taken}

    def take(self, count: int) -> Samples:
        """Fewer than `count` only at the end of the pass."""
        parts = []
        while count and self._has_more():
            parts.append(self._samples[self._taken : self._taken + count])
            self._taken += len(parts[-1])
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else Samples.joined(parts)

    def take_from_any_pass(self, count: int) -> Samples:
        """At least one sample, and all from one pass: this one, or the next that has any."""
        for _ in range(MOST_EMPTY_PASSES + 2 * self.reader.count):
            if samples := self.take(count):
                return samples
            self._begin(start_of_pass(self.pass_number + 1, self.counts))
        dropped = "".join(f"; {n} {reason}" for reason, n in self.counts.items())
        raise InputError(
            f"{self.source.name} has no samples for reader {self.reader.index} of "
            f"{self.reader.count} (ranks times workers){dropped}"
        )

    def has_one_left(self) -> bool:
        """Whether exactly one sample of this pass remains."""
        left = len(self._samples) - self._taken + sum(len(each.samples) for each in self._ahead)
        while left < 2 and (block := next(self._blocks, None)):
            self._ahead.append(block)
            left += len(block.samples)
        return left == 1

    def read_ahead(self, count: int) -> None:
        """Have `count` more samples at hand, so that no step waits for a whole window."""
        self._owed += count
        while self._owed > 0 and (block := next(self._blocks, None)):
            self._ahead.append(block)
            self._owed -= len(block.samples)

    def _begin(self, mark: Mark) -> None:
        self._start, self._taken, self.counts = mark, mark["taken"], mark["counts"]
        self._samples, self._is_open, self._owed = NO_SAMPLES, False, 0
        self._blocks = self._read_pass(mark)
        self._ahead: deque[_Block] = deque()

    def _has_more(self) -> bool:
        while self._taken >= len(self._samples):
            block = self._ahead.popleft() if self._ahead else next(self._blocks, None)
            if block is None:
                return False
            self._samples, self._start, self.counts = block
            self._taken, self._is_open = 0 if self._is_open else self._taken, True
        return True

    def _read_pass(self, mark: Mark) -> Iterator[_Block]:
        stream, counts = self.source.stream, Counter[str](mark["counts"])
        parts = parts_of(
            self.reader, stream.shard_count(self.reader.count), mark["pass"], self.seed
        )
        resumed = mark["position"], mark["state"]
        for number in range(mark["part"], len(parts)):
            part = parts[number]
            reading = ShardReading(
                stream, part.visit, self.run_size, self.source.uses_state, self.source.digest
            )
            for run in reading.runs(*resumed):
                place = {"part": number, "position": run.position, "state": run.state}
                start = start_of_pass(mark["pass"], dict(counts)) | place
                yield _Block(self._samples_of(run, part, counts), start, dict(+counts))
            resumed = 0, None

    def _samples_of(self, run: Run, part: Part, counts: Counter[str]) -> Samples:
        stream, kept = self.source.stream, part.kept(run.position, len(run.records))
        records = run.records if kept is None else [run.records[row] for row in kept]
        values, rows = stream.encode(records, counts) if records else ([], None)
        if not values:
            return NO_SAMPLES
        places = run.position + (np.arange(len(records)) if kept is None else np.array(kept))
        places = places if rows is None else places[np.asarray(rows)]
        if stream.splits_records:
            places = (places << PIECE_BITS) + np.arange(len(places)) - places.searchsorted(places)
        indices = places + ((part.visit.shard << POSITION_BITS) % 2**63)
        try:
            return Samples.measured(values, indices, self.number, self.measure)
        except InputError as error:
            where = f"{stream.shard_name(part.visit)}, counting from record {run.position}"
            raise InputError(f"{where}: {error}") from error
