"""An epoch's batches when samples share rows: packed anew each epoch, whatever their sizes."""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from lightning_collate.core.rows import row_starts
from lightning_collate.loading.plan.batches import Batches
from lightning_collate.loading.plan.cost import RowCost, sample_counts
from lightning_collate.loading.plan.cut import as_spans
from lightning_collate.loading.plan.epochs import Draw, EpochBatcher
from lightning_collate.loading.plan.order import shuffled
from lightning_collate.loading.plan.packing import Packing
from lightning_collate.loading.seeding import keyed_random

# With this many samples, and so many of each size, shuffling equal sizes gives new row mates.
MANY_SAMPLES, MANY_OF_A_SIZE = 200_000, 32


class RowBatcher(EpochBatcher):
    """With `group`, rows are packed full. Without, they are filled in the order of the samples."""

    cost: RowCost

    def batch_count(self, version: int) -> int:
        return self._count

    def training(
        self, count: int, random: Generator, version: int, draw: Draw | None = None
    ) -> Batches:
        batches = super().training(count, random, version, draw)
        order, widths, spans, _ = batches
        if sample_counts(spans).sum() < len(order):
            return batches  # a choice of the batches of weighted draws
        # The batches that must be short lack one row each, so that no step is much smaller.
        starts = row_starts(widths, self.cost.row_length)
        alone = self.cost.oversized(widths[:, starts])
        rows = int((~alone).sum())
        shared = min(rows, count - int(alone.sum()))
        firsts = starts[np.arange(shared) * rows // max(shared, 1)]
        return Batches(order, widths, as_spans(np.append(firsts, starts[alone]), len(order)))

    @cached_property
    def evaluation(self) -> Batches:
        if not self.group:
            return self._cut(self.kept)
        return self.order_and_cut(self.kept, keyed_random("evaluation"))

    @cached_property
    def _count(self) -> int:
        most = max(len(trial.spans) for trial in self._trials())
        # Packed epochs differ by far less than those that are filled in a random order.
        return min(most + most // (1000 if self.group else 200), len(self.kept))

    @cached_property
    def _lasting(self) -> Packing | None:
        """Rows of sizes that serve every epoch, where making them anew would only cost time."""
        if len(self.kept) < MANY_SAMPLES or self.cumulative_weights is not None:
            return None
        widths = self.widths.take(self.kept, axis=1)
        packing = Packing(widths[:, ~self.cost.oversized(widths)], self.cost.row_length)
        if np.median(packing.counts[packing.ranks]) < MANY_OF_A_SIZE:
            return None
        packing.settle(keyed_random("lasting rows"))
        return packing

    def order_and_cut(self, samples: np.ndarray, random: Generator) -> Batches:
        """The oversized samples come last."""
        widths = self.widths.take(samples, axis=1)
        alone = self.cost.oversized(widths)
        sharing = samples[~alone]
        if self.group and len(sharing):
            packing = self._lasting or Packing(widths[:, ~alone], self.cost.row_length)
            order = packing.order(random)
        else:
            order = shuffled(len(sharing), random)
        return self._cut(np.append(sharing[order], samples[alone]))
