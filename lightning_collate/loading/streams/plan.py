"""Everything that decides the batches of a stream, which is planned one window at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from lightning_collate.core.measure import Allocation
from lightning_collate.core.rows import row_starts
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.balancing import lend_to_lone
from lightning_collate.loading.plan.batch_plan import WEIGHS_STEPS, BatchPlan, are_steps_by_size
from lightning_collate.loading.plan.cost import (
    Batches,
    Cost,
    RowCost,
    SummedCost,
    only_full,
    sample_counts,
)
from lightning_collate.loading.plan.epochs import EpochBatcher
from lightning_collate.loading.plan.outliers import minding_outliers
from lightning_collate.loading.plan.row_packing import RowBatcher
from lightning_collate.loading.seeding import derive_seed, shuffled
from lightning_collate.loading.steps import Shard
from lightning_collate.loading.streams.reading import TriedStream

# A sample's index holds its shard above these bits, and its place in the shard in them.
POSITION_BITS = 44
PIECE_BITS = 16  # the lowest of them, where a record can give several samples

# Samples -> their allocated widths `(sides, N)`, their sizes summed `(N,)`, and loss counts `(N,)`.
Measure = Callable[[list[Any]], tuple[np.ndarray, np.ndarray, np.ndarray]]

NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class MeasuredSamples:
    """`values`, and a column of `facts` for each: its index, source, units, tokens and widths."""

    values: list[Any]
    facts: np.ndarray

    @staticmethod
    def measured(
        values: list[Any], indices: Any, source: int, measure: Measure
    ) -> "MeasuredSamples":
        widths, tokens, units = measure(values)
        facts = np.empty((4 + len(widths), len(values)), np.int64)
        facts[0], facts[1], facts[2], facts[3], facts[4:] = indices, source, units, tokens, widths
        return MeasuredSamples(values, facts)

    @staticmethod
    def joined(parts: Sequence["MeasuredSamples"]) -> "MeasuredSamples":
        if not (parts := [part for part in parts if part.values]):
            return NO_SAMPLES
        values = list(chain.from_iterable(part.values for part in parts))
        return MeasuredSamples(values, np.concatenate([part.facts for part in parts], axis=1))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "MeasuredSamples":
        values = self.values
        chosen = values[rows] if isinstance(rows, slice) else [values[n] for n in rows.tolist()]
        return MeasuredSamples(chosen, self.facts[:, rows])

    @property
    def indices(self) -> np.ndarray:
        return self.facts[0]

    @property
    def sources(self) -> np.ndarray:
        return self.facts[1]

    @property
    def units(self) -> np.ndarray:
        return self.facts[2]

    @property
    def tokens(self) -> np.ndarray:
        return self.facts[3]

    @property
    def widths(self) -> np.ndarray:
        return self.facts[4:]


NO_SAMPLES = MeasuredSamples([], np.empty((5, 0), np.int64))


class WindowPlan(NamedTuple):
    """Each batch's places in the window, and those that wait for the next window."""

    batches: list[np.ndarray]
    leftovers: np.ndarray = NONE


class WindowRules(NamedTuple):
    """The options of `BatchPlan` that decide a window's batches."""

    cost: Cost
    group: bool
    randomness: float
    drop_last: bool = False

    def evaluation(self, widths: np.ndarray) -> WindowPlan:
        """`widths` is `(sides, N)`."""
        kept = np.arange(widths.shape[1])
        cost = minding_outliers(self.cost, widths, kept)
        return WindowPlan(_members(self._batcher(widths, kept, cost).evaluation))

    def training(
        self,
        widths: np.ndarray,
        kept: np.ndarray,
        may_wait: np.ndarray,
        largest_first: bool,
        random: Generator,
        version: int,
    ) -> WindowPlan:
        """Batches of the `kept` samples. Those of a short one are left over, if they `may_wait`."""
        if not len(kept):
            return WindowPlan([])
        cost = (
            minding_outliers(self.cost, widths, kept)
            if version >= 3 and not self.drop_last
            else self.cost
        )
        batcher, leftovers = self._batcher(widths, kept, cost), NONE
        if self.drop_last and not isinstance(cost, RowCost) and len(kept) >= cost.max_rows:
            batches = batcher.full_batches(batcher.full_batch_count, random, None)
        else:
            batches = batcher.order_and_cut(kept, random)
        if isinstance(self.cost, RowCost):
            batches, leftovers = _without_spare_rows(batches, self.cost, may_wait)
        elif self.cost.max_tokens and len(batches.spans) > 1:
            last = batches.order[batches.spans[-1, 0] :]
            if may_wait[last].all() and len(last) < self.cost.max_rows:
                batches, leftovers = batches._replace(spans=batches.spans[:-1]), last
        if not self.drop_last:
            batches = lend_to_lone(batches, cost)
        elif not len((batches := only_full(batches, cost)).spans):
            return WindowPlan([], leftovers)
        spans = batches.spans[shuffled(len(batches.spans), random)]
        if largest_first:
            largest = int(self.cost.cells(spans, batches.widths).argmax())
            spans[[0, largest]] = spans[[largest, 0]]
        return WindowPlan(_members(batches._replace(spans=spans)), leftovers)

    def _batcher(self, widths: np.ndarray, kept: np.ndarray, cost: Cost) -> EpochBatcher:
        kind = RowBatcher if isinstance(self.cost, RowCost) else EpochBatcher
        return kind(widths.astype(np.int32), kept, None, cost, self.group, self.randomness)


def _without_spare_rows(
    batches: Batches, cost: RowCost, may_wait: np.ndarray
) -> tuple[Batches, np.ndarray]:
    """Takes out the emptiest rows, so that the others make whole batches."""
    order, widths = batches.order, batches.widths
    starts = row_starts(widths, cost.row_length)
    shared = ~cost.oversized(widths[:, starts])
    free = np.flatnonzero(shared & np.logical_and.reduceat(may_wait[order], starts))
    spare = int(shared.sum()) % cost.max_rows
    if not 0 < spare <= len(free) or spare == len(starts):
        return batches, NONE
    filled = np.add.reduceat(widths.sum(axis=0), starts)
    stays = np.ones(len(starts), bool)
    stays[free[np.argsort(filled[free], kind="stable")[:spare]]] = False
    stays = stays.repeat(np.diff(starts, append=len(order)))
    return Batches(order[stays], widths[:, stays], cost.cut(widths[:, stays])), order[~stays]


def _members(batches: Batches) -> list[np.ndarray]:
    spans = batches.spans[sample_counts(batches.spans) > 0]
    return [batches.order[start:end] for start, end in spans.tolist()]


@dataclass
class StreamPlan:
    """A rank's `readers` each plan a window of their own part at a time, and take turns.

    Attributes:
        sources: One, or those of `mixture`.
        head: The first samples, of which a filler is made.
        head_sizes: Their real sizes `(N, sides)`, or `None` if the samples have no sizes.
        allocation: What the collator's recipes make of those sizes, as for a `BatchPlan`.
        window: The samples that a reader plans at once.
        stated_window: The option, which is `None` if `window` was worked out.
        loss_counts: Those of `head`, or `None` if every sample counts 1.
    """

    sources: list[TriedStream]
    mixture: Mixture | None
    measure: Measure
    rules: WindowRules
    collate_fn: Callable[[Any], Any]
    head: list[Any]
    training: bool
    window: int
    head_sizes: np.ndarray | None = None
    allocation: Callable[[], Allocation] | None = None
    stated_window: int | None = None
    collator_may_draw: bool = True
    oversized: str = "alone"
    largest_first: bool = False
    steps_per_epoch: int | None = None
    loss_counts: np.ndarray | None = None
    seed: int = 0
    readers: int = 1
    shard: Shard = Shard()
    # The numbers of the sources that hold only this rank's data. The ranks find that out together.
    split_already: frozenset[int] = frozenset()
    may_weigh_steps: bool = True

    def follow(self, shard: Shard) -> bool:
        """Take a Trainer's shard. A stream has none of its own to keep, so this is always True."""
        self.shard = shard
        return True

    @property
    def weighs_steps(self) -> bool:
        """Whether a step weighs as much as it has units, beside the mean of its window."""
        is_by_size = are_steps_by_size(self.rules.cost, self.rules.group)
        return self.training and self.may_weigh_steps and is_by_size

    @property
    def num_replicas(self) -> int:
        return self.shard.count

    def seed_of(self, source: int) -> int | None:
        return derive_seed(self.seed, "source", source) if self.training else None

    def reader_of(self, source: int, reader: int) -> Shard:
        """Which of all who share that source this rank's `reader` is."""
        rank = Shard() if source in self.split_already else self.shard
        return Shard(rank.index * self.readers + reader, rank.count * self.readers)

    def of_head(self, **changes: Any) -> BatchPlan:
        """How the first samples would be batched, to look at."""
        names = ("row_length", "batch_size", "max_tokens", "group", "randomness", "seed")
        options = {name: self.identity[name] for name in names}
        options.update(cost=self.identity["cost"] or "padded", training=self.training)
        options.update(rank=0, world_size=1)
        if self.head_sizes is None:
            return BatchPlan(len(self.head), **options | changes)
        options.update(real_sizes=self.head_sizes, allocation=self.allocation)
        return BatchPlan(self.measure(self.head)[0].T, **options | changes)

    @property
    def identity(self) -> dict[str, Any]:
        """The options, which must be equal on all ranks and on resuming."""
        cost = self.rules.cost
        identity = self.mixture.identity() if self.mixture else {}
        identity |= {"drop_last": True} if self.rules.drop_last else {}
        identity |= {WEIGHS_STEPS: True} if self.weighs_steps else {}
        return identity | {
            "the kind of training data": "a stream",
            "cost": "summed" if isinstance(cost, SummedCost) else None,
            "row_length": cost.limit[1] if isinstance(cost, RowCost) else None,
            "batch_size": None if cost.max_rows == cost.max_tokens else cost.max_rows,
            "max_tokens": cost.max_tokens,
            "group": self.rules.group,
            "randomness": self.rules.randomness,
            "oversized": self.oversized,
            "largest_first": self.largest_first,
            "window": self.stated_window,
            "steps_per_epoch": self.steps_per_epoch,
            "seed": self.seed,
        }

    @property
    def data_identity(self) -> dict[str, Any]:
        """What is known of this rank's data without reading it all."""
        return {
            f"{key} of {source.name}": value
            for source in self.sources
            for key, value in source.identity.items()
        }
