"""Orders an epoch's samples and cuts them into batches, with no regard to ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_collate.loading.plan.balancing import merge_lone, most_batches_without_lone
from lightning_collate.loading.plan.cost import (
    Batches,
    Cost,
    SummedCost,
    cut_by_rows,
    without_lone_last,
)
from lightning_collate.loading.plan.outliers import (
    cut_around_outliers,
    cut_off_longest,
    with_outliers,
)
from lightning_collate.loading.seeding import keyed_random, order_by, shuffled

Draw = Callable[[int], np.ndarray]  # gives so many samples, in place of drawing them by weight
ATTEMPTS_TO_FIT = 8  # random orders to try, for one that needs no more than the fixed batch count

# The least batch size that the blur assumes, so that tiny batches also change each epoch.
MIN_BLUR_ROWS = 16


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
            size = mean_size if self.cost.max_tokens or self._has_outliers else self.cost.max_rows
            draws = math.ceil(count * size)
            samples = draw(draws) if draw else self.draw(draws, random)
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

    @property
    def full_batch_count(self) -> int:
        """For `drop_last`: as many batches of `max_rows` rows as every epoch has."""
        return len(self.kept) // self.cost.max_rows

    def full_batches(self, count: int, random: np.random.Generator, draw: Draw | None) -> Batches:
        """The samples are chosen before they are ordered, or the longest would always be left."""
        size = count * self.cost.max_rows
        if self.cumulative_weights is None:
            samples = self.kept[np.sort(shuffled(len(self.kept), random)[:size])]
        else:
            samples = draw(size) if draw else self.draw(size, random)
        order, widths, *_ = self._order_and_cut(samples, random)
        return Batches(order, widths, cut_by_rows(size, self.cost.max_rows))

    @cached_property
    def evaluation(self) -> Batches:
        """Every sample once, in the same batches each time."""
        if not self.group:
            return cut_around_outliers(self._cut(self.kept), self.cost)
        batches = cut_around_outliers(self._cut(self._by_size), self.cost)
        # Shuffled, or `limit_val_batches` would see only the shortest samples.
        sequence = shuffled(len(batches.spans), keyed_random("evaluation"))
        return batches._replace(spans=batches.spans[sequence])

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """Enough batches for nearly any epoch; and fewer, if that many would leave samples lone."""
        if self.cost.max_tokens is None and self.cost.max_rows != 2 and not self._has_outliers:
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
        return self.order_and_cut(self.draw(len(self.kept), random), random)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        assert self.cumulative_weights is not None
        draws = np.sort(random.random(count))  # searching in order is much faster
        return self.kept[self.cumulative_weights.searchsorted(draws, side="right")]

    def order_and_cut(self, samples: np.ndarray, random: np.random.Generator) -> Batches:
        """A random order of these samples, cut into batches."""
        if not self._has_outliers:
            return self._order_and_cut(samples, random)
        is_far = self._is_outlier[samples]
        batches = Batches(samples[:0], self.widths[:, :0], np.zeros((0, 2), np.int64))
        if not is_far.all():
            batches = self._order_and_cut(samples[~is_far], random)
        if not is_far.any():
            return batches
        return with_outliers(batches, samples[is_far], self.widths, self.cost)

    def _order_and_cut(self, samples: np.ndarray, random: np.random.Generator) -> Batches:
        everything = samples is self.kept and len(samples) == self.widths.shape[1]
        if self.group:
            groups = self._groups if everything else self._groups[samples]
            order = blurred_order(groups, self._batch_size_by_group, self.randomness, random)
        else:
            order = shuffled(len(samples), random)
        batches = self._cut(order if everything else samples[order])
        if self.group or self.cost.max_tokens is not None or self.cost.max_rows < 4:
            return batches
        return batches._replace(spans=without_lone_last(batches.spans))

    def _cut(self, order: np.ndarray) -> Batches:
        widths = self.widths.take(order, axis=1)
        if self.cost.max_tokens is not None:
            return Batches(order, widths, self.cost.cut(widths))
        if self.cumulative_weights is not None or len(order) != self._fixed_spans[-1, 1]:
            return Batches(order, widths, cut_by_rows(len(order), self.cost.max_rows))
        return Batches(order, widths, self._fixed_spans)

    @property
    def _has_outliers(self) -> bool:
        return self.cost.outliers_above < math.inf

    @cached_property
    def _is_outlier(self) -> np.ndarray:
        return self.cost.row_cells(self.widths) > self.cost.outliers_above

    def _rows_that_fit(self, cells: np.ndarray) -> np.ndarray:
        budget = self.cost.max_tokens or np.inf
        return np.clip(budget / np.maximum(cells, 1), 1, self.cost.max_rows)

    @cached_property
    def _groups(self) -> np.ndarray:
        mean_cells = self.cost.row_cells(self.widths).sum() / self.widths.shape[1]
        return size_groups(self.widths, float(self._rows_that_fit(mean_cells)))

    @cached_property
    def _batch_size_by_group(self) -> np.ndarray:
        cells = np.zeros(int(self._groups.max()) + 1, np.int64)
        if self.cost.max_tokens is not None:
            np.maximum.at(cells, self._groups, self.cost.row_cells(self.widths))
        return self._rows_that_fit(cells)

    @cached_property
    def _by_size(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    @cached_property
    def _fixed_spans(self) -> np.ndarray:
        """The batches of the ordinary samples under `batch_size` alone, alike in every epoch."""
        count = len(self.kept) - (int(self._is_outlier.sum()) if self._has_outliers else 0)
        spans = cut_by_rows(count, self.cost.max_rows)
        if not self.group or self.cumulative_weights is not None or type(self.cost) is SummedCost:
            return spans
        order = (
            self._by_size[~self._is_outlier[self._by_size]] if self._has_outliers else self._by_size
        )
        return cut_off_longest(spans, self.widths.take(order, axis=1), self.cost)


def size_groups(widths: np.ndarray, batch_size: float) -> np.ndarray:
    """Number each sample's `(sides, N)` size along a path that snakes through all sizes.

    One side after another is cut into strips, and the next side runs up one strip and down the
    next. Strips hold several batches, or sorting on the next side would have nothing to sort.
    """
    sides, samples = widths.shape
    batches = max(1.0, samples / batch_size)
    groups = _dense_rank(widths[0])
    for side in range(1, sides):
        least = batch_size * batches ** (1 - side / sides) / 5
        counts = np.bincount(groups)
        strip = _dense_rank(((np.cumsum(counts) - counts) // least).astype(np.int64)).astype(int)
        # The last strip runs upward, so that the path ends at the largest samples.
        downward = (strip.max() - strip) % 2
        top = int(widths[side].max())
        places = (1 - 2 * downward)[groups]
        places *= widths[side]
        places += (strip * (top + 1) + downward * top)[groups]
        groups = _dense_rank(places)
    return groups


def blurred_order(
    groups: np.ndarray, rows: np.ndarray, randomness: float, random: np.random.Generator
) -> np.ndarray:
    """Sort by group, shuffle within each, then blur: move every sample a little at random.

    A sample moves within a window of `randomness` batches of `rows[group]` samples.
    """
    samples = len(groups)
    counts = np.bincount(groups)
    firsts = np.cumsum(counts) - counts
    blurs = randomness * np.maximum(rows, MIN_BLUR_ROWS)
    reach = blurs.max()

    def places(chunk: slice) -> np.ndarray:
        group = groups[chunk].astype(np.intp)
        within, drift = random.random((2, len(group)))
        place = firsts[group] + within * counts[group]
        # The blur fades at the long end, where one stray outlier would pad a whole batch.
        fade = np.minimum((samples - place) / (2 * rows[group]), 1)
        return (place + (drift - 0.5) * fade * blurs[group] + reach) / (samples + 2 * reach)

    return order_by(places, samples)


def _dense_rank(values: np.ndarray) -> np.ndarray:
    """Each value's rank among the distinct values, in the smallest dtype that holds it."""
    if values.max() > 4 * len(values):
        distinct, ranks = np.unique(values, return_inverse=True)
        return ranks.astype(np.min_scalar_type(len(distinct)))
    ranks = np.cumsum(np.bincount(values) > 0) - 1
    return ranks.astype(np.min_scalar_type(ranks[-1]))[values]
