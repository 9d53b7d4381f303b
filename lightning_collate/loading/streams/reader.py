"""One reader's batches. They are a function of the plan and a mark, whichever process makes them.

A mark holds no samples. It says where in the stream a window starts, and where the one before it
did if that left samples over. To go on from it, those windows are read again.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.core.errors import CollateError, naming_samples
from lightning_collate.errors import InputError
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.identity import digest
from lightning_collate.loading.seeding import (
    derive_seed,
    globals_restored,
    keyed_random,
    seed_globals,
)
from lightning_collate.loading.streams.cursor import Cursor, Mark, start_of_pass
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.samples import (
    NO_SAMPLES,
    PIECE_BITS,
    POSITION_BITS,
    Samples,
)
from lightning_collate.loading.streams.stream import Visit
from lightning_collate.loading.streams.windows import WindowPlan

log = logging.getLogger(__name__)

MOST_EMPTY = 20  # windows in a row of which every sample is dropped
DRAWS_A_WINDOW = 512  # how often a mixture chooses the source that is furthest behind


class Note(NamedTuple):
    """What other ranks need to know of a batch.

    Attributes:
        mark: That of its window, with a reader's first batch from that window.
        taken: How many of the window's batches are gone with this one. 0: the pass has ended.
        by_source: The samples and the tokens of each source of a mixture.
    """

    reader: int
    mark: Mark | None
    taken: int
    units: int = 0
    by_source: list[list[int]] | None = None


class Delivery(NamedTuple):
    note: Note
    batch: Any = None
    indices: bytes = b""


class _DoubtfulStateError(Exception):
    """A state that passed the trial at the start of a stream may be wrong further on."""


class Reader:
    """Yields from the batch after the first `taken` of the window at `mark`."""

    def __init__(self, plan: StreamPlan, number: int, mark: Mark, taken: int) -> None:
        self.plan, self.number, self._mark, self._skipped = plan, number, mark, taken
        self._key = plan.seed, plan.shard.index, number
        fn = plan.collate_fn
        self._collate = fn.collate if isinstance(fn, Staged) else fn

    def __iter__(self) -> Iterator[Delivery]:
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

    def _from(self, mark: Mark) -> Iterator[Delivery]:
        plan, skipped = self.plan, self._skipped
        self._window, self._drawn = mark["window"], list(mark["drawn"])
        starts = enumerate(mark["cursors"])
        self._cursors = [Cursor(plan, n, self.number, self._window, start) for n, start in starts]
        self._empty_windows = 0
        carried = self._carried(mark)
        while True:
            start = self._start_here()
            samples = Samples.joined([carried, self._fill(is_after_leftovers=bool(carried))])
            checks = self._checked(samples, mark)
            window, oversized = self._plan_window(samples, len(carried), mark)
            mark = mark | checks | {"counts": self._counts(oversized)}
            if not samples:
                yield Delivery(Note(self.number, mark, 0))
                return
            batches = [samples[rows] for rows in window.batches]
            places, carried = window.leftovers - len(carried), samples[window.leftovers]
            del samples  # each batch's are freed as the next window's are read
            yield from self._deliver(batches, mark, skipped)
            start = start if carried else self._start_here()
            following = {"number": mark["number"] + 1, "oversized": oversized, "check": None}
            mark, skipped = mark | start | following | {"carried": places.tolist()}, 0

    def _carried(self, mark: Mark) -> Samples:
        if not mark["carried"]:
            return NO_SAMPLES
        before, places = self._fill(), np.array(mark["carried"])
        return before[places[places < len(before)]]  # if any is missing, the check fails

    def _start_here(self) -> Mark:
        return {"cursors": [cursor.mark() for cursor in self._cursors], "drawn": self._drawn.copy()}

    def _fill(self, is_after_leftovers: bool = False) -> Samples:
        """The next window's new samples. Of a single source, they are all from one pass."""
        if self.plan.mixture is not None:
            return self._draw_from_mixture()
        [cursor] = self._cursors
        stays_in_pass = self.plan.steps_per_epoch is None or is_after_leftovers
        samples = (cursor.take if stays_in_pass else cursor.take_from_any_pass)(self._window)
        if self.plan.training and cursor.has_one_left():  # it would be a batch by itself
            return Samples.joined([samples, cursor.take(1)])
        return samples

    def _draw_from_mixture(self) -> Samples:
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
        return Samples.joined(parts)

    def _plan_window(self, samples: Samples, carried: int, mark: Mark) -> tuple[WindowPlan, int]:
        """Also gives the number of oversized samples so far."""
        plan, cost = self.plan, self.plan.rules.cost
        if not samples:
            return WindowPlan([]), mark["oversized"]
        too_large = cost.oversized(samples.widths)
        is_dropping = plan.oversized == "drop" and plan.training
        self._empty_windows = self._empty_windows + 1 if is_dropping and too_large.all() else 0
        if too_large.any() and (plan.oversized == "error" or self._empty_windows > MOST_EMPTY):
            first, (option, limit) = samples[too_large.nonzero()[0][:1]], cost.limit
            raise InputError(
                f"{self._named(first, 0)} has the size {first.widths[:, 0].tolist()}, and exceeds "
                f"{option}={limit}: raise {option}, shorten it, or set oversized=alone"
            )
        oversized = mark["oversized"] + int(too_large[carried:].sum())
        if not plan.training:
            return plan.rules.evaluation(samples.widths), oversized
        places = np.arange(len(samples))
        # A sample waits once at most, so a mark never reaches back further than one window.
        may_wait = (places >= carried) & (len(samples) - carried == self._window)
        random = keyed_random(*self._key, mark["cursors"][0]["pass"], mark["number"])
        kept, largest = (
            places[~(too_large & is_dropping)],
            plan.largest_first and not mark["number"],
        )
        return plan.rules.training(samples.widths, kept, may_wait, largest, random), oversized

    def _checked(self, samples: Samples, mark: Mark) -> Mark:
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

    def _deliver(self, batches: list[Samples], mark: Mark, skipped: int) -> Iterator[Delivery]:
        key = *self._key, mark["cursors"][0]["pass"], mark["number"]
        for number in range(skipped, len(batches)):
            samples, batches[number] = batches[number], NO_SAMPLES
            batch = self._collated(samples, (*key, number))
            by_source, counts = None, [len(samples)]
            if self.plan.mixture is not None:
                counts = np.bincount(samples.sources, minlength=len(self._cursors)).tolist()
                tokens = np.bincount(samples.sources, samples.tokens, len(counts))
                by_source = [counts, tokens.astype(int).tolist()]
            news, units = mark if number == skipped else None, sum(samples.units.tolist())
            note = Note(self.number, news, number + 1, units, by_source)
            yield Delivery(note, batch, samples.indices.tobytes())
            for cursor, count in zip(self._cursors, counts, strict=True):
                cursor.read_ahead(count)

    def _collated(self, samples: Samples, key: tuple[int, ...]) -> Any:
        try:
            with naming_samples(range(len(samples))):
                if not self.plan.collator_may_draw:
                    return self._collate(samples.values)
                with globals_restored():
                    seed_globals(derive_seed(*key))
                    return self._collate(samples.values)
        except CollateError as error:
            place = re.compile(r"sample (\d+) of the dataset")
            message = place.sub(lambda found: self._named(samples, int(found[1])), str(error))
            raise CollateError(message) from None

    def _named(self, samples: Samples, row: int) -> str:
        source = int(samples.sources[row])
        stream, readers = self.plan.sources[source].stream, self._cursors[source].reader.count
        shard, place = divmod(int(samples.indices[row]), 2**POSITION_BITS)
        name = stream.shard_name(Visit(shard, stream.shard_count(readers)))
        return f"record {place >> PIECE_BITS * stream.splits_records} of {name}"


def first_mark(plan: StreamPlan, pass_number: int = 0) -> Mark:
    return {
        "window": plan.window,
        "number": 0,
        "cursors": [start_of_pass(pass_number) for _ in plan.sources],
        "drawn": [0] * len(plan.sources),
        "carried": [],
        "oversized": 0,
        "counts": {},
        "check": None,
    }
