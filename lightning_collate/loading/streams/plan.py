"""Everything that decides the batches of a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.plan.cost import RowCost, SummedCost
from lightning_collate.loading.plan.position import Shard
from lightning_collate.loading.seeding import derive_seed
from lightning_collate.loading.streams.samples import Measure
from lightning_collate.loading.streams.source import Source
from lightning_collate.loading.streams.windows import WindowRules


@dataclass
class StreamPlan:
    """A rank's `readers` each plan a window of their own part at a time, and take turns.

    Attributes:
        sources: One, or those of `mixture`.
        head: The first samples, of which a filler is made.
        head_sizes: Their real sizes `(N, sides)`, or `None` if the samples have no sizes.
        window: The samples that a reader plans at once.
        stated_window: The option, which is `None` if `window` was worked out.
        loss_counts: Those of `head`, or `None` if every sample counts 1.
    """

    sources: list[Source]
    mixture: Mixture | None
    measure: Measure
    rules: WindowRules
    collate_fn: Callable[[Any], Any]
    head: list[Any]
    training: bool
    window: int
    head_sizes: np.ndarray | None = None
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
        widths = self.measure(self.head)[0]
        return BatchPlan(widths.T, real_sizes=self.head_sizes, **options | changes)

    @property
    def identity(self) -> dict[str, Any]:
        """The options, which must be equal on all ranks and on resuming."""
        cost = self.rules.cost
        return (self.mixture.identity() if self.mixture else {}) | {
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
