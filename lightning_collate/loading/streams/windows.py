"""Cuts one window of a stream into batches, by the rules that plan an epoch of a Dataset."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lightning_collate.core.rows import row_starts
from lightning_collate.loading.plan.batches import Batches
from lightning_collate.loading.plan.cost import Cost, RowCost, sample_counts
from lightning_collate.loading.plan.epochs import EpochBatcher
from lightning_collate.loading.plan.lone import lend_to_lone
from lightning_collate.loading.plan.order import shuffled
from lightning_collate.loading.plan.row_epochs import RowBatcher

NONE = np.zeros(0, np.int64)


class WindowPlan(NamedTuple):
    """Each batch's places in the window, and those that wait for the next window."""

    batches: list[np.ndarray]
    leftovers: np.ndarray = NONE


class WindowRules(NamedTuple):
    """The options of `BatchPlan` that decide a window's batches."""

    cost: Cost
    group: bool
    randomness: float

    def evaluation(self, widths: np.ndarray) -> WindowPlan:
        """`widths` is `(sides, N)`."""
        return WindowPlan(_members(self._batcher(widths, np.arange(widths.shape[1])).evaluation))

    def training(
        self,
        widths: np.ndarray,
        kept: np.ndarray,
        may_wait: np.ndarray,
        largest_first: bool,
        random: Generator,
    ) -> WindowPlan:
        """Batches of the `kept` samples. Those of a short one are left over, if they `may_wait`."""
        if not len(kept):
            return WindowPlan([])
        batches, leftovers = self._batcher(widths, kept).order_and_cut(kept, random), NONE
        if isinstance(self.cost, RowCost):
            batches, leftovers = _without_spare_rows(batches, self.cost, may_wait)
        elif self.cost.max_tokens and len(batches.spans) > 1:
            last = batches.order[batches.spans[-1, 0] :]
            if may_wait[last].all() and len(last) < self.cost.max_rows:
                batches, leftovers = batches._replace(spans=batches.spans[:-1]), last
        batches = lend_to_lone(batches, self.cost)
        spans = batches.spans[shuffled(len(batches.spans), random)]
        if largest_first:
            largest = int(self.cost.cells(spans, batches.widths).argmax())
            spans[[0, largest]] = spans[[largest, 0]]
        return WindowPlan(_members(batches._replace(spans=spans)), leftovers)

    def _batcher(self, widths: np.ndarray, kept: np.ndarray) -> EpochBatcher:
        kind = RowBatcher if isinstance(self.cost, RowCost) else EpochBatcher
        return kind(widths.astype(np.int32), kept, None, self.cost, self.group, self.randomness)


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
