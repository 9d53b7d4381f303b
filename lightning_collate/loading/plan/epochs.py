"""Orders an epoch's samples and cuts them into batches, with no regard to ranks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_collate.loading.plan import cut
from lightning_collate.loading.plan.order import blurred_order, shuffled, size_groups
from lightning_collate.loading.plan.shards import Deal
from lightning_collate.loading.seeding import keyed_random

ATTEMPTS_TO_FIT = 8


@dataclass(eq=False)
class Arranger:
    widths: np.ndarray  # (sides, N)
    kept: np.ndarray  # the samples to batch
    cumulative_weights: np.ndarray | None  # of the kept samples
    max_rows: int
    max_tokens: int | None
    group: bool
    randomness: float

    @cached_property
    def batch_count(self) -> int:
        """Lightning reads `len()` once, so every epoch is cut to this count."""
        if self.max_tokens is None:
            return len(self._fixed_spans)
        probes = min(ATTEMPTS_TO_FIT, 1 + 100_000 // len(self.kept))
        most = max(len(self._probe(number).spans) for number in range(probes))
        return min(most + most // 200, len(self.kept))

    def training(self, batches: int, random: np.random.Generator) -> Deal:
        """At most `batches` batches, which unweighted hold every kept sample once."""
        if self.cumulative_weights is not None:
            rows = len(self.kept) / self.batch_count if self.max_tokens else self.max_rows
            deal = self._arrange(self._draw(math.ceil(batches * rows), random), random)
            return deal._replace(spans=deal.spans[shuffled(len(deal.spans), random)[:batches]])
        for _ in range(ATTEMPTS_TO_FIT):
            deal = self._arrange(self.kept, random)
            if len(deal.spans) <= batches:
                return deal
        return self._probe(0)  # it fits: the batch count was taken from it

    @cached_property
    def evaluation(self) -> Deal:
        if not self.group:
            return self._cut(self.kept)
        deal = self._cut(self._by_size)
        # Shuffled, or `limit_val_batches` would see only the shortest samples.
        return deal._replace(
            spans=deal.spans[shuffled(len(deal.spans), keyed_random("evaluation"))]
        )

    def _probe(self, number: int) -> Deal:
        """An arrangement that depends on no seed."""
        random = keyed_random("probe", number)
        if self.cumulative_weights is None:
            return self._arrange(self.kept, random)
        return self._arrange(self._draw(len(self.kept), random), random)

    def _draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        assert self.cumulative_weights is not None
        draws = np.sort(random.random(count))  # sorted, the search runs through memory once
        return self.kept[self.cumulative_weights.searchsorted(draws, side="right")]

    def _arrange(self, samples: np.ndarray, random: np.random.Generator) -> Deal:
        everything = samples is self.kept and len(samples) == self.widths.shape[1]
        if self.group:
            groups = self._groups if everything else self._groups[samples]
            order = blurred_order(groups, self._rows_a_group, self.randomness, random)
        else:
            order = shuffled(len(samples), random)
        deal = self._cut(order if everything else samples[order])
        if self.group or self.max_tokens is not None or self.max_rows < 4:
            return deal
        return deal._replace(spans=cut.without_lone_last(deal.spans))

    def _cut(self, order: np.ndarray) -> Deal:
        widths = self.widths.take(order, axis=1)
        if self.max_tokens is not None:
            return Deal(order, widths, cut.cut_by_budget(widths, self.max_tokens, self.max_rows))
        if self.cumulative_weights is not None:
            return Deal(order, widths, cut.cut_by_rows(len(order), self.max_rows))
        return Deal(order, widths, self._fixed_spans)

    def _rows_that_fit(self, cells: np.ndarray) -> np.ndarray:
        return np.clip((self.max_tokens or np.inf) / np.maximum(cells, 1), 1, self.max_rows)

    @cached_property
    def _groups(self) -> np.ndarray:
        mean_cells = self.widths.sum() / self.widths.shape[1]
        return size_groups(self.widths, float(self._rows_that_fit(mean_cells)))

    @cached_property
    def _rows_a_group(self) -> np.ndarray:
        cells = np.zeros(int(self._groups.max()) + 1, np.int64)
        if self.max_tokens is not None:
            np.maximum.at(cells, self._groups, self.widths.sum(axis=0))
        return self._rows_that_fit(cells)

    @cached_property
    def _by_size(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    @cached_property
    def _fixed_spans(self) -> np.ndarray:
        spans = cut.cut_by_rows(len(self.kept), self.max_rows)
        if not self.group or self.cumulative_weights is not None:
            return spans
        return cut.cut_off_outliers(spans, self.widths.take(self._by_size, axis=1))
