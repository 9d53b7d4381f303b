"""Orders an epoch's samples and cuts them into batches, with no regard to ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_collate.loading.plan import cut
from lightning_collate.loading.plan.batches import Batches
from lightning_collate.loading.plan.cost import Cost, SummedCost
from lightning_collate.loading.plan.lone import merge_lone, most_batches_without_lone
from lightning_collate.loading.plan.order import blurred_order, shuffled, size_groups
from lightning_collate.loading.seeding import keyed_random

Draw = Callable[[int], np.ndarray]  # gives so many samples, in place of drawing them by weight
ATTEMPTS_TO_FIT = 8  # random orders to try, for one that needs no more than the fixed batch count


@dataclass(eq=False)
class EpochBatcher:
    """Makes the batches of any epoch from the samples' sizes and the limits of a batch."""

    widths: np.ndarray  # (sides, N)
    kept: np.ndarray  # the samples to batch
    cumulative_weights: np.ndarray | None  # of the kept samples
    cost: Cost
    group: bool
    randomness: float

    def batch_count(self, version: int) -> int:
        """Lightning reads `len()` once, so every epoch is cut to this count."""
        ample, without_lone = self._counts
        return ample if version == 1 else without_lone

    def training(
        self, count: int, random: np.random.Generator, version: int, draw: Draw | None = None
    ) -> Batches:
        """At most `count` batches. Without weights, they hold every kept sample once."""
        if self.cumulative_weights is not None:
            mean_size = len(self.kept) / self.batch_count(version)
            size = mean_size if self.cost.max_tokens else self.cost.max_rows
            draws = math.ceil(count * size)
            samples = draw(draws) if draw else self._draw(draws, random)
            batches = self.order_and_cut(samples, random)
            chosen = shuffled(len(batches.spans), random)[:count]
            return batches._replace(spans=batches.spans[chosen])
        for _ in range(ATTEMPTS_TO_FIT):
            batches = self.order_and_cut(self.kept, random)
            if count < self.batch_count(version=1):
                batches = merge_lone(batches, count, self.cost)
            if len(batches.spans) <= count:
                return batches
        return merge_lone(self._trial(0), count, self.cost)  # the count was taken from this one

    @cached_property
    def evaluation(self) -> Batches:
        """Every sample once, in the same batches each time."""
        if not self.group:
            return self._cut(self.kept)
        batches = self._cut(self._by_size)
        # Shuffled, or `limit_val_batches` would see only the shortest samples.
        sequence = shuffled(len(batches.spans), keyed_random("evaluation"))
        return batches._replace(spans=batches.spans[sequence])

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """Enough batches for nearly any epoch; and fewer, if that many would leave samples lone."""
        if self.cost.max_tokens is None and self.cost.max_rows != 2:
            return len(self._fixed_spans), len(self._fixed_spans)
        most = without_lone = 0
        for trial in self._trials():
            most, limit = max(most, len(trial.spans)), len(trial.order) // 2
            if 3 * len(trial.spans) > len(trial.order):  # else there are samples to spare
                limit = most_batches_without_lone(trial.widths, self.cost)
            without_lone = max(without_lone, limit, len(merge_lone(trial, limit, self.cost).spans))
        ample = min(most + most // 200, len(self.kept)) if self.cost.max_tokens else most
        return ample, min(ample, without_lone)

    def _trials(self) -> Iterator[Batches]:
        return map(self._trial, range(min(ATTEMPTS_TO_FIT, 1 + 100_000 // len(self.kept))))

    def _trial(self, number: int) -> Batches:
        """The batches of a trial epoch, which depends on no seed."""
        random = keyed_random("probe", number)
        if self.cumulative_weights is None:
            return self.order_and_cut(self.kept, random)
        return self.order_and_cut(self._draw(len(self.kept), random), random)

    def _draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        assert self.cumulative_weights is not None
        draws = np.sort(random.random(count))  # searching in order is much faster
        return self.kept[self.cumulative_weights.searchsorted(draws, side="right")]

    def order_and_cut(self, samples: np.ndarray, random: np.random.Generator) -> Batches:
        everything = samples is self.kept and len(samples) == self.widths.shape[1]
        if self.group:
            groups = self._groups if everything else self._groups[samples]
            order = blurred_order(groups, self._batch_size_by_group, self.randomness, random)
        else:
            order = shuffled(len(samples), random)
        batches = self._cut(order if everything else samples[order])
        if self.group or self.cost.max_tokens is not None or self.cost.max_rows < 4:
            return batches
        return batches._replace(spans=cut.without_lone_last(batches.spans))

    def _cut(self, order: np.ndarray) -> Batches:
        widths = self.widths.take(order, axis=1)
        if self.cost.max_tokens is not None:
            return Batches(
                order,
                widths,
                self.cost.cut(widths),
            )
        if self.cumulative_weights is not None:
            return Batches(order, widths, cut.cut_by_rows(len(order), self.cost.max_rows))
        return Batches(order, widths, self._fixed_spans)

    def _rows_that_fit(self, cells: np.ndarray) -> np.ndarray:
        budget = self.cost.max_tokens or np.inf
        return np.clip(budget / np.maximum(cells, 1), 1, self.cost.max_rows)

    @cached_property
    def _groups(self) -> np.ndarray:
        mean_cells = self.widths.sum() / self.widths.shape[1]
        return size_groups(self.widths, float(self._rows_that_fit(mean_cells)))

    @cached_property
    def _batch_size_by_group(self) -> np.ndarray:
        cells = np.zeros(int(self._groups.max()) + 1, np.int64)
        if self.cost.max_tokens is not None:
            np.maximum.at(cells, self._groups, self.widths.sum(axis=0))
        return self._rows_that_fit(cells)

    @cached_property
    def _by_size(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    @cached_property
    def _fixed_spans(self) -> np.ndarray:
        spans = cut.cut_by_rows(len(self.kept), self.cost.max_rows)
        if not self.group or self.cumulative_weights is not None or type(self.cost) is SummedCost:
            return spans
        widths = self.widths.take(self._by_size, axis=1)
        return cut.cut_off_outliers(spans, widths, self.cost.cells(spans, widths).sum())
