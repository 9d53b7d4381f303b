"""One reader's batches: a function of the plan and its state, whichever process makes them.

A state holds no samples. It says where in the stream a window starts, and where the one before it
did if that left samples over. To resume, those windows are read again.
"""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.core.collator import RowWatch, skips_none
from lightning_collate.core.errors import naming_samples
from lightning_collate.errors import InputError, Setting
from lightning_collate.files import hide_secrets
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.identity import digest
from lightning_collate.loading.plan.batch_plan import require_full_batches
from lightning_collate.loading.seeding import (
    derive_seed,
    globals_restored,
    keyed_random,
    seed_globals,
    shuffled,
)
from lightning_collate.loading.steps import PLAN_VERSION, Shard
from lightning_collate.loading.streams.plan import (
    NO_SAMPLES,
    PIECE_BITS,
    POSITION_BITS,
    MeasuredSamples,
    StreamPlan,
    WindowPlan,
)
from lightning_collate.loading.streams.reading import RecordRun, ShardReading
from lightning_collate.loading.streams.stream import Visit

RECORDS_A_RUN = 256
# A reader with an empty share may get a sample in a later pass, as shares change.
MOST_EMPTY_PASSES = 100

ReaderState = dict[str, Any]

log = logging.getLogger(__name__)

MOST_EMPTY = 20  # windows in a row of which every sample is dropped
DRAWS_A_WINDOW = 512  # how often a mixture chooses the source that is furthest behind


class ShardPart(NamedTuple):
    """A shard, or some of it: its records take turns among `slots`, and those in `own` are kept."""

    visit: Visit
    slots: int
    own: range

    def kept(self, position: int, count: int) -> list[int] | None:
        """Which of the `count` records from `position` on are this part's; `None` for all."""
        if len(self.own) == self.slots:
            return None
        # Staggered, or the first slot would get the odd record of every shard in every pass.
        first = position + self.visit.shard + self.visit.pass_number
        return [row for row in range(count) if (first + row) % self.slots in self.own]


def parts_of(reader: Shard, shards: int, pass_number: int, seed: int | None) -> list[ShardPart]:
    """An equal length of the row of shards for each reader. With `seed`, the row is shuffled.

    So a reader has whole shards, and at most two that it shares with its neighbours.
    """
    order = list(range(shards))
    if seed is not None:
        seed = derive_seed(seed, "pass", pass_number)
        order = shuffled(shards, keyed_random(seed)).tolist()
    slots = reader.count
    start, end = reader.index * shards, (reader.index + 1) * shards
    return [
        ShardPart(
            Visit(order[place], shards, pass_number, seed),
            slots,
            range(max(start - place * slots, 0), min(end - place * slots, slots)),
        )
        for place in range(start // slots, -(-end // slots))
    ]


class _Block(NamedTuple):
    """The samples of one run of records, where that run starts, and the counts after it."""

    samples: MeasuredSamples
    start: ReaderState
    counts: dict[str, int]


def start_of_pass(number: int, counts: dict[str, int] | None = None) -> ReaderState:
    place = {"pass": number, "part": 0, "position": 0, "state": None, "taken": 0}
    return place | {"counts": counts or {}}


class Cursor:
    """Gives samples from `mark` on. `counts` are of all that it has left out or changed so far."""

    def __init__(
        self, plan: StreamPlan, source: int, reader: int, window: int, mark: ReaderState
    ) -> None:
        self.source, self.number, self.measure = plan.sources[source], source, plan.measure
        self.reader, self.seed = plan.reader_of(source, reader), plan.seed_of(source)
        self._skips_none = skips_none(plan.collate_fn)
        self.run_size = min(RECORDS_A_RUN, window)
        self._begin(mark)

    @property
    def pass_number(self) -> int:
        return self._start["pass"]

    def mark(self) -> ReaderState:
        """Plain values, from which a new cursor gives the samples that this one would."""
        return self._start | {"taken": self._taken}

    def take(self, count: int) -> MeasuredSamples:
        """Fewer than `count` only at the end of the pass."""
        parts = []
        while count and self._has_more():
            parts.append(self._samples[self._taken : self._taken + count])
            self._taken += len(parts[-1])
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else MeasuredSamples.joined(parts)

    def take_from_any_pass(self, count: int) -> MeasuredSamples:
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

    def _begin(self, mark: ReaderState) -> None:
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

    def _read_pass(self, mark: ReaderState) -> Iterator[_Block]:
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

    def _samples_of(self, run: RecordRun, part: ShardPart, counts: Counter[str]) -> MeasuredSamples:
        stream, kept = self.source.stream, part.kept(run.position, len(run.records))
        records = run.records if kept is None else [run.records[row] for row in kept]
        values, rows = stream.encode(records, counts) if records else ([], None)
        if self._skips_none and (
            real := [n for n, v in enumerate(values) if v is not None]
        ) != list(range(len(values))):
            counts["sample(s) that are None, left out"] += len(values) - len(real)
            values, rows = (
                [values[n] for n in real],
                real if rows is None else [rows[n] for n in real],
            )
        if not values:
            return NO_SAMPLES
        places = run.position + (np.arange(len(records)) if kept is None else np.array(kept))
        places = places if rows is None else places[np.asarray(rows)]
        if stream.splits_records:
            places = (places << PIECE_BITS) + np.arange(len(places)) - places.searchsorted(places)
        indices = places + ((part.visit.shard << POSITION_BITS) % 2**63)
        try:
            return MeasuredSamples.measured(values, indices, self.number, self.measure)
        except InputError as error:
            where = f"{stream.shard_name(part.visit)}, counting from record {run.position}"
            raise InputError(f"{hide_secrets(where)}: {error}") from error


class BatchMeta(NamedTuple):
    """What other ranks need to know of a batch.

    Attributes:
        mark: That of its window, with a reader's first batch from that window.
        taken: How many of the window's batches are gone with this one. 0: the pass has ended.
        by_source: The samples and the tokens of each source of a mixture.
        mean_units: The units of its window's mean batch.
    """

    reader: int
    mark: ReaderState | None
    taken: int
    units: int = 0
    by_source: list[list[int]] | None = None
    mean_units: float = 0


class LoadedBatch(NamedTuple):
    note: BatchMeta
    batch: Any = None
    indices: bytes = b""


class Clock(NamedTuple):
    """A batch's epoch and number, so that a reader that works ahead can tell a collator's."""

    epoch: int
    number: int
    length: float  # of an epoch

    def after(self, batches: int) -> "Clock":
        epochs, number = divmod(self.number + batches, self.length or 1)
        return Clock(self.epoch + int(epochs), int(number), self.length)


class _DoubtfulStateError(Exception):
    """A state that passed the trial at the start of a stream may be wrong further on."""


class BatchReader:
    """Yields from the batch after the first `taken` of the window at `mark`."""

    def __init__(
        self,
        plan: StreamPlan,
        number: int,
        mark: ReaderState,
        taken: int,
        clock: Clock | None = None,
    ) -> None:
        self._clock = clock if hasattr(plan.collate_fn, "set_epoch") else None
        self.plan, self.number, self._mark, self._skipped = plan, number, mark, taken
        self._key = plan.seed, plan.shard.index, number
        fn = plan.collate_fn
        self._collate = fn.collate if isinstance(fn, Staged) else fn

    def __iter__(self) -> Iterator[LoadedBatch]:
        mark = self._mark
        try:
            yield from self._from(mark)
        except _DoubtfulStateError:
            log.warning(
                "The stream's own state did not lead back to the samples where the run stopped, "
                "so resuming skips forward from the start of the shard"
            )
            cursors = [cursor | {"state": None} for cursor in mark["cursors"]]
            yield from self._from(mark | {"cursors": cursors})

    def _from(self, mark: ReaderState) -> Iterator[LoadedBatch]:
        plan, skipped = self.plan, self._skipped
        self._window, self._drawn = mark["window"], list(mark["drawn"])
        starts = enumerate(mark["cursors"])
        self._cursors = [Cursor(plan, n, self.number, self._window, start) for n, start in starts]
        self._empty_windows = self._short = 0
        carried = self._carried(mark)
        while True:
            start = self._start_here()
            samples = MeasuredSamples.joined(
                [carried, self._fill(is_after_leftovers=bool(carried))]
            )
            checks = self._checked(samples, mark)
            window, oversized = self._plan_window(samples, len(carried), mark)
            mark = mark | checks | {"counts": self._counts(oversized)}
            if not samples:
                yield LoadedBatch(BatchMeta(self.number, mark, 0))
                return
            batches = [samples[rows] for rows in window.batches]
            places, carried = window.leftovers - len(carried), samples[window.leftovers]
            del samples  # each batch's are freed as the next window's are read
            yield from self._deliver(batches, mark, skipped)
            start = start if carried else self._start_here()
            following = {"number": mark["number"] + 1, "oversized": oversized, "check": None}
            mark, skipped = mark | start | following | {"carried": places.tolist()}, 0

    def _carried(self, mark: ReaderState) -> MeasuredSamples:
        if not mark["carried"]:
            return NO_SAMPLES
        before, places = self._fill(), np.array(mark["carried"])
        return before[places[places < len(before)]]  # if any is missing, the check fails

    def _start_here(self) -> ReaderState:
        return {"cursors": [cursor.mark() for cursor in self._cursors], "drawn": self._drawn.copy()}

    def _fill(self, is_after_leftovers: bool = False) -> MeasuredSamples:
        """The next window's new samples. Of a single source, they are all from one pass."""
        if self.plan.mixture is not None:
            return self._draw_from_mixture()
        [cursor] = self._cursors
        stays_in_pass = self.plan.steps_per_epoch is None or is_after_leftovers
        samples = (cursor.take if stays_in_pass else cursor.take_from_any_pass)(self._window)
        if self.plan.training and cursor.has_one_left():  # it would be a batch by itself
            return MeasuredSamples.joined([samples, cursor.take(1)])
        return samples

    def _draw_from_mixture(self) -> MeasuredSamples:
        assert self.plan.mixture is not None
        shares, in_tokens = self.plan.mixture.shares(), self.plan.mixture.unit == "tokens"
        wanted = [(source, share) for source, share in enumerate(shares.tolist()) if share]
        parts, missing = [], self._window
        while missing:
            _, source = min((self._drawn[source] / share, source) for source, share in wanted)
            count = min(missing, 1 + self._window // DRAWS_A_WINDOW)
            parts.append(part := self._cursors[source].take_from_any_pass(count))
            missing -= len(part)
            if self.plan.oversized == "drop":  # the shares are of what is trained on
                part = part[np.flatnonzero(~self.plan.rules.cost.oversized(part.widths))]
            if part:
                self._drawn[source] += max(1, int(part.tokens.sum())) if in_tokens else len(part)
        return MeasuredSamples.joined(parts)

    def _plan_window(
        self, samples: MeasuredSamples, carried: int, mark: ReaderState
    ) -> tuple[WindowPlan, int]:
        """Also gives the number of oversized samples so far."""
        plan, cost = self.plan, self.plan.rules.cost
        if not samples:
            return WindowPlan([]), mark["oversized"]
        too_large = cost.oversized(samples.widths)
        is_dropping = plan.oversized == "drop" and plan.training
        if plan.rules.drop_last and too_large.any() and not is_dropping:
            require_full_batches(None, has_oversized=True)
        self._empty_windows = self._empty_windows + 1 if is_dropping and too_large.all() else 0
        if too_large.any() and (plan.oversized == "error" or self._empty_windows > MOST_EMPTY):
            first, (option, limit) = samples[too_large.nonzero()[0][:1]], cost.limit
            raise InputError(
                f"{self._named(first, 0)} has the size {first.widths[:, 0].tolist()}, and exceeds "
                f"{option}={limit}: raise {Setting(option)}, shorten it, or set "
                f"{Setting('oversized', 'alone')}"
            )
        oversized = mark["oversized"] + int(too_large[carried:].sum())
        if not plan.training:
            return plan.rules.evaluation(samples.widths), oversized
        places = np.arange(len(samples))
        # A leftover sample is carried over once, so resuming rereads at most one earlier window.
        may_wait = (places >= carried) & (len(samples) - carried == self._window)
        random = keyed_random(*self._key, mark["cursors"][0]["pass"], mark["number"])
        kept = places[~(too_large & is_dropping)]
        largest_first = plan.largest_first and not mark["number"]
        version = mark.get("version", 2)  # a stream goes on under the plan that began it
        window = plan.rules.training(samples.widths, kept, may_wait, largest_first, random, version)
        self._short = 0 if window.batches or not plan.rules.drop_last else self._short + 1
        if self._short > MOST_EMPTY:
            raise InputError(f"a reader's samples fill no batch: set {Setting('drop_last', False)}")
        return window, oversized

    def _checked(self, samples: MeasuredSamples, mark: ReaderState) -> ReaderState:
        """Digests of all sizes and, as those may be equal, of each source's last sample."""
        sources = self.plan.sources
        lasts = (np.flatnonzero(samples.sources == n)[-1:] for n in range(len(sources)))
        probes = [s.probe(samples[last].values) for s, last in zip(sources, lasts, strict=True)]
        found = {"check": digest(samples.facts), "probes": probes}
        if mark["check"] is None or not all(source.is_repeatable for source in sources):
            return found
        used_state = any(cursor["state"] is not None for cursor in mark["cursors"])
        if used_state and any(mark.get(name) != found[name] for name in found):
            raise _DoubtfulStateError
        # Not by the probes: a collator may have changed a sample that the stream keeps.
        if mark["check"] != found["check"]:
            raise InputError(
                "cannot resume exactly: the stream now has other samples, or other sizes, where "
                "the run stopped. Restore the data and its processing, or start a new run"
            )
        return found

    def _counts(self, oversized: int) -> dict[str, int]:
        counts = sum((Counter(cursor.counts) for cursor in self._cursors), Counter[str]())
        option, limit = self.plan.rules.cost.limit
        is_dropping = self.plan.oversized == "drop" and self.plan.training
        outcome = "left out" if is_dropping else "each in a batch of its own, over the budget"
        counts[f"sample(s) that exceed {option}={limit}, {outcome}"] = oversized
        return dict(+counts)

    def _deliver(
        self, batches: list[MeasuredSamples], mark: ReaderState, skipped: int
    ) -> Iterator[LoadedBatch]:
        key = *self._key, mark["cursors"][0]["pass"], mark["number"]
        mean_units = sum(int(each.units.sum()) for each in batches) / max(1, len(batches))
        for number in range(skipped, len(batches)):
            samples, batches[number] = batches[number], NO_SAMPLES
            if self._clock:
                self.plan.collate_fn.set_epoch(self._clock.epoch)  # type: ignore[attr-defined]
                self._clock = self._clock.after(self.plan.readers)
            with RowWatch(samples.values) as watch:
                batch = self._collated(samples, (*key, number))
            if (rows := watch.rows()) is not None:
                samples = replace(samples, facts=samples.facts[:, rows])
            by_source, counts = None, [len(samples)]
            if self.plan.mixture is not None:
                counts = np.bincount(samples.sources, minlength=len(self._cursors)).tolist()
                tokens = np.bincount(samples.sources, samples.tokens, len(counts))
                by_source = [counts, tokens.astype(int).tolist()]
            news, units = mark if number == skipped else None, sum(samples.units.tolist())
            note = BatchMeta(self.number, news, number + 1, units, by_source, mean_units)
            yield LoadedBatch(note, batch, samples.indices.tobytes())
            for cursor, count in zip(self._cursors, counts, strict=True):
                cursor.read_ahead(count)

    def _collated(self, samples: MeasuredSamples, key: tuple[int, ...]) -> Any:
        with naming_samples(partial(self._named, samples)):
            if not self.plan.collator_may_draw:
                return self._collate(samples.values)
            with globals_restored():
                seed_globals(derive_seed(*key))
                return self._collate(samples.values)

    def _named(self, samples: MeasuredSamples, row: int) -> str:
        source = int(samples.sources[row])
        stream, readers = self.plan.sources[source].stream, self._cursors[source].reader.count
        shard, place = divmod(int(samples.indices[row]), 2**POSITION_BITS)
        name = stream.shard_name(Visit(shard, stream.shard_count(readers)))
        return f"record {place >> PIECE_BITS * stream.splits_records} of {hide_secrets(name)}"


def first_state(plan: StreamPlan, pass_number: int = 0) -> ReaderState:
    return {
        "version": PLAN_VERSION,
        "window": plan.window,
        "number": 0,
        "cursors": [start_of_pass(pass_number) for _ in plan.sources],
        "drawn": [0] * len(plan.sources),
        "carried": [],
        "oversized": 0,
        "counts": {},
        "check": None,
    }
