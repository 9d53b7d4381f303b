"""The cost rules: which cells a collator allocates for a batch, and how to cut within a budget.

Throughout, `widths` is `(sides, N)`, and a batch is a `(start, end)` span of those N samples.
Spans may come in any order, but must not overlap.
"""

import math
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from lightning_collate.core.rows import row_ends, row_starts

CHEAP_TO_PAIR = 2048  # a far outlier of no more cells gets one partner, as BatchNorm needs two
RUN_SLACK = 1.01  # a batch within 1% of holding one more sample does not end a run


class Batches(NamedTuple):
    """An epoch's batches: batch `i` holds the samples `order[spans[i, 0] : spans[i, 1]]`.

    Attributes:
        order: Dataset indices `(N,)`.
        widths: The sizes `(sides, N)` of the samples in `order`.
        spans: `(batches, 2)`. After `in_steps`, rank `r` of `n` gets `spans[r::n]`.
        repeats: How many samples at the end of `order` are there for a second time.
    """

    order: np.ndarray
    widths: np.ndarray
    spans: np.ndarray
    repeats: int = 0

    @property
    def first_repeat(self) -> int:
        return len(self.order) - self.repeats

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Each batch's sum of `values`, of which there is one for each place in `order`."""
        return np.diff(np.append(0, values.cumsum())[self.spans])[:, 0]

    def with_members(self, changed: dict[int, list[int]]) -> "Batches":
        """Give some batches other samples, as places in `order`. An emptied batch is removed.

        Those samples are appended to `order`, so the other batches keep their spans.
        """
        if not changed:
            return self
        places = np.fromiter(chain.from_iterable(changed.values()), np.int64)
        counts = np.array([len(members) for members in changed.values()])
        ends, spans = len(self.order) + counts.cumsum(), self.spans.copy()
        spans[list(changed)] = np.stack([ends - counts, ends], axis=1)
        return Batches(
            np.append(self.order, self.order[places]),
            np.append(self.widths, self.widths[:, places], axis=1),
            spans[spans[:, 0] < spans[:, 1]],
        )


@dataclass(frozen=True, eq=False)
class Cost:
    """The padded rule: a batch costs its samples times the sum of its widest on each side.

    Attributes:
        axes: Where a field is padded on several axes, the number of sides that each field has.
            The widths of one field multiply.
        outliers_above: A sample of more cells is a far outlier, to which no batch is padded.
    """

    max_rows: int
    max_tokens: int | None
    _: KW_ONLY
    axes: tuple[int, ...] = ()
    outliers_above: float = math.inf

    def row_cells(self, widths: np.ndarray) -> np.ndarray:
        """The cells of one row of each of these widths, `(N,)`."""
        if max(self.axes, default=1) == 1:
            return widths.sum(axis=0, dtype=np.int64)
        firsts = np.cumsum(self.axes) - self.axes
        return np.multiply.reduceat(widths, firsts, axis=0, dtype=np.int64).sum(axis=0)

    def shapes(self, spans: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's rows `(batches,)`, and their width on each side `(sides, batches)`."""
        return sample_counts(spans), _reduce(np.maximum, spans, widths)

    def cells(self, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """The cost of each batch."""
        rows, sides = self.shapes(spans, widths)
        return rows * self.row_cells(sides)

    def cut(self, widths: np.ndarray) -> np.ndarray:
        """Batches that keep the order and `max_tokens`. An oversized sample is alone in its own."""
        assert self.max_tokens
        budget, most, samples = self.max_tokens, self.max_rows, widths.shape[1]
        starts: list[int] = []
        start, rows, run = 0, 8, 1
        while start < samples:
            rows = self._rows_that_fit(widths[:, start : start + most], guess=rows)
            # Neighbouring batches mostly hold as many samples, so check a run of them at once.
            run = min(4 * run, (samples - start) // rows)
            block = widths[:, start : start + run * rows]
            cells = self.row_cells(np.maximum.reduceat(block, np.arange(0, run * rows, rows), 1))
            too_wide = cells > (budget // rows if rows > 1 else np.inf)
            ends_run = too_wide | (cells * RUN_SLACK <= budget // (rows + 1)) & (rows < most)
            ends_run[0] = False
            run = int(ends_run.argmax()) or run
            starts.extend(range(start, start + run * rows, rows))
            start += run * rows
        return as_spans(np.array(starts), samples)

    def _rows_that_fit(self, widths: np.ndarray, guess: int) -> int:
        budget = self.max_tokens or math.inf
        while True:
            guess *= 2
            rows = int(self.running_cells(widths[:, :guess]).searchsorted(budget, "right"))
            if rows < guess:
                return max(rows, 1)  # an oversized sample goes alone

    def running_cells(self, widths: np.ndarray) -> np.ndarray:
        """The padded cells of a batch of the first sample, of the first two, and so on."""
        widest = np.maximum.accumulate(widths, axis=1)
        return self.row_cells(widest) * np.arange(1, widths.shape[1] + 1)

    def has_room(self, sides: np.ndarray, count: np.ndarray | int, added: np.ndarray) -> np.ndarray:
        """Which batches, of those widths and `count` samples, can take the `(sides, 1)` sample."""
        row = self.row_cells(np.maximum(sides, added))
        fits = (count < self.max_rows) & (row * (count + 1) <= (self.max_tokens or np.inf))
        return fits & ((row <= self.outliers_above) | (count == 1) & (row <= CHEAP_TO_PAIR))

    def oversized(self, widths: np.ndarray) -> np.ndarray:
        """Which samples exceed `limit` alone."""
        return self.row_cells(widths) > (self.max_tokens or np.inf)

    @property
    def limit(self) -> tuple[str, object]:
        """The option that decides what is oversized, and its value."""
        return "max_tokens", self.max_tokens


class SummedCost(Cost):
    """For chained and packed fields, which have no padding: the sum of the sizes."""

    def shapes(self, spans: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(len(spans), np.int64), _reduce(np.add, spans, widths.astype(np.int64))

    def cut(self, widths: np.ndarray) -> np.ndarray:
        totals = widths.sum(axis=0, keepdims=True, dtype=np.int64)
        starts = row_starts(totals, np.array([self.max_tokens]), most=self.max_rows)
        return as_spans(starts, widths.shape[1])

    def has_room(self, sides: np.ndarray, count: np.ndarray | int, added: np.ndarray) -> np.ndarray:
        cells = sides.sum(axis=0, dtype=np.int64) + added.sum()
        return (count < self.max_rows) & (cells <= (self.max_tokens or np.inf))


@dataclass(frozen=True, eq=False)
class RowCost(Cost):
    """For shared rows: the rows that the collator fills, times their `(sides,)` length."""

    row_length: np.ndarray

    def shapes(self, spans: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends, starts = row_ends(widths, self.row_length), spans[:, 0].copy()
        rows, unfinished = np.zeros(len(spans), np.int64), np.arange(len(spans))
        while len(unfinished):  # one more row of every batch at a time
            rows[unfinished] += 1
            starts[unfinished] = ends[starts[unfinished]]
            unfinished = unfinished[starts[unfinished] < spans[unfinished, 1]]
        return rows, np.maximum(widths[:, spans[:, 0]], self.row_length[:, None])

    def cut(self, widths: np.ndarray) -> np.ndarray:
        starts = row_starts(widths, self.row_length)
        alone, number = self.oversized(widths[:, starts]), np.arange(len(starts))
        breaks = alone | np.append(True, alone[:-1])
        since_break = number - np.maximum.accumulate(number * breaks)
        return as_spans(starts[since_break % self.max_rows == 0], widths.shape[1])

    def has_room(self, sides: np.ndarray, count: np.ndarray | int, added: np.ndarray) -> np.ndarray:
        return np.zeros(sides.shape[1], bool)  # rows are packed full already

    def oversized(self, widths: np.ndarray) -> np.ndarray:
        return np.any(widths > self.row_length[:, None], axis=0)

    @property
    def limit(self) -> tuple[str, object]:
        lengths = self.row_length.tolist()
        return "row_length", lengths if len(lengths) > 1 else lengths[0]


def only_full(batches: Batches, cost: Cost) -> Batches:
    is_shared = isinstance(cost, RowCost)
    rows = (
        cost.shapes(batches.spans, batches.widths)[0] if is_shared else sample_counts(batches.spans)
    )
    return batches._replace(spans=batches.spans[rows == cost.max_rows])


def sample_counts(spans: np.ndarray) -> np.ndarray:
    return spans[:, 1] - spans[:, 0]


def _reduce(function: np.ufunc, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
    edges = np.sort(spans[spans < widths.shape[1]])
    edges = edges[np.diff(edges, prepend=-1) > 0]
    return function.reduceat(widths, edges, axis=1)[:, np.searchsorted(edges, spans[:, 0])]


def cut_by_rows(samples: int, batch_size: int) -> np.ndarray:
    """Batches of `batch_size`. The short one is last, where grouping puts the longest samples."""
    return as_spans(np.arange(0, samples, batch_size), samples)


def without_lone_last(spans: np.ndarray) -> np.ndarray:
    """If the last batch has one sample, move one more to it: BatchNorm needs two."""
    starts, samples = spans[:, 0].copy(), spans[-1, 1]
    starts[-1] -= len(spans) > 1 and samples - starts[-1] == 1
    return as_spans(starts, samples)


def as_spans(starts: np.ndarray, samples: int) -> np.ndarray:
    return np.stack([starts, np.append(starts[1:], samples)], axis=1)
