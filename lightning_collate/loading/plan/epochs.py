"""Orders an epoch's samples and cuts them into batches, with no regard to ranks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_collate.loading.plan import cut
from lightning_collate.loading.plan.order import blurred_order, shuffled, size_groups
from lightning_collate.loading.plan.shards import Batches
from lightning_collate.loading.seeding import keyed_random

ATTEMPTS_TO_FIT = 8  # random orders to try, for one that needs no more than the fixed batch count


@dataclass(eq=False)
class EpochBatcher:
    """Makes the batches of any epoch from the samples' sizes and the limits of a batch."""

    widths: np.ndarray  # (sides, N)
    kept: np.ndarray  # the samples to batch
    cumulative_weights: np.ndarray | None  # of the kept samples
    max_samples: int
    max_tokens: int | None
    group: bool
    randomness: float

    @cached_property
    def batch_count(self) -> int:
        """Lightning reads `len()` once, so every epoch is cut to this count."""
        if self.max_tokens is None:
            return len(self._fixed_spans)
        trials = min(ATTEMPTS_TO_FIT, 1 + 100_000 // len(self.kept))
        most = max(len(self._trial(number).spans) for number in range(trials))
        return min(most + most // 200, len(self.kept))

    def training(self, count: int, random: np.random.Generator) -> Batches:
        """At most `count` batches. Without weights, they hold every kept sample once."""
        if self.cumulative_weights is not None:
            rows = len(self.kept) / self.batch_count if self.max_tokens else self.max_samples
            batches = self._order_and_cut(self._draw(math.ceil(count * rows), random), random)
            return batches._replace(
                spans=batches.spans[shuffled(len(batches.spans), random)[:count]]
            )
        for _ in range(ATTEMPTS_TO_FIT):
            batches = self._order_and_cut(self.kept, random)
            if len(batches.spans) <= count:
                return batches
        return self._trial(0)  # `batch_count` is at least this epoch's count

    @cached_property
    def evaluation(self) -> Batches:
        """Every sample once, in the same batches each time."""
        if not self.group:
            return self._cut(self.kept)
        batches = self._cut(self._by_size)
        # Shuffled, or `limit_val_batches` would see only the shortest samples.
        sequence = shuffled(len(batches.spans), keyed_random("evaluation"))
        return batches._replace(spans=batches.spans[sequence])

    def _trial(self, number: int) -> Batches:
        """The batches of a trial epoch, which depends on no seed."""
        random = keyed_random("probe", number)
        if self.cumulative_weights is None:
            return self._order_and_cut(self.kept, random)
        return self._order_and_cut(self._draw(len(self.kept), random), random)

    def _draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        assert self.cumulative_weights is not None
        draws = np.sort(random.random(count))  # searching in order is much faster
        return self.kept[self.cumulative_weights.searchsorted(draws, side="right")]

    def _order_and_cut(self, samples: np.ndarray, random: np.random.Generator) -> Batches:
        everything = samples is self.kept and len(samples) == self.widths.shape[1]
        if self.group:
            groups = self._groups if everything else self._groups[samples]
            order = blurred_order(groups, self._batch_size_by_group, self.randomness, random)
        else:
            order = shuffled(len(samples), random)
        batches = self._cut(order if everything else samples[order])
        if self.group or self.max_tokens is not None or self.max_samples < 4:
            return batches
        return batches._replace(spans=cut.without_lone_last(batches.spans))

    def _cut(self, order: np.ndarray) -> Batches:
        widths = self.widths.take(order, axis=1)
        if self.max_tokens is not None:
            return Batches(
                order, widths, cut.cut_by_budget(widths, self.max_tokens, self.max_samples)
            )
        if self.cumulative_weights is not None:
            return Batches(order, widths, cut.cut_by_rows(len(order), self.max_samples))
        return Batches(order, widths, self._fixed_spans)

    def _rows_that_fit(self, cells: np.ndarray) -> np.ndarray:
        return np.clip((self.max_tokens or np.inf) / np.maximum(cells, 1), 1, self.max_samples)

    @cached_property
    def _groups(self) -> np.ndarray:
        mean_cells = self.widths.sum() / self.widths.shape[1]
        return size_groups(self.widths, float(self._rows_that_fit(mean_cells)))

    @cached_property
    def _batch_size_by_group(self) -> np.ndarray:
        cells = np.zeros(int(self._groups.max()) + 1, np.int64)
        if self.max_tokens is not None:
            np.maximum.at(cells, self._groups, self.widths.sum(axis=0))
        return self._rows_that_fit(cells)

    @cached_property
    def _by_size(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    @cached_property
    def _fixed_spans(self) -> np.ndarray:
        spans = cut.cut_by_rows(len(self.kept), self.max_samples)
        if not self.group or self.cumulative_weights is not None:
            return spans
        return cut.cut_off_outliers(spans, self.widths.take(self._by_size, axis=1))
