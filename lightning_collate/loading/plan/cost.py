"""The cost rules: which cells a collator allocates for a batch, and how many it may.

Throughout, `widths` is `(sides, N)`, and a batch is a `(start, end)` span of those N samples.
Spans may come in any order, but must not overlap.
"""

from dataclasses import dataclass

import numpy as np

from lightning_collate.core.rows import row_ends, row_starts
from lightning_collate.loading.plan.cut import as_spans, cut_by_budget


@dataclass(frozen=True, eq=False)
class Cost:
    """The padded rule: a batch costs its samples times the sum of its widest on each side."""

    max_rows: int
    max_tokens: int | None

    def shapes(self, spans: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's rows `(batches,)`, and their width on each side `(sides, batches)`."""
        return sample_counts(spans), _reduce(np.maximum, spans, widths)

    def cells(self, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """The cost of each batch."""
        rows, sides = self.shapes(spans, widths)
        return rows * sides.sum(axis=0, dtype=np.int64)

    def cut(self, widths: np.ndarray) -> np.ndarray:
        """Batches that keep the order and `max_tokens`. An oversized sample is alone in its own."""
        assert self.max_tokens
        return cut_by_budget(widths, self.max_tokens, self.max_rows)

    def has_room(self, sides: np.ndarray, count: np.ndarray | int, added: np.ndarray) -> np.ndarray:
        """Which batches, of those widths and `count` samples, can take the `(sides, 1)` sample."""
        cells = np.maximum(sides, added).sum(axis=0, dtype=np.int64) * (count + 1)
        return (count < self.max_rows) & (cells <= (self.max_tokens or np.inf))

    def oversized(self, widths: np.ndarray) -> np.ndarray:
        """Which samples exceed `limit` alone."""
        return widths.sum(axis=0, dtype=np.int64) > (self.max_tokens or np.inf)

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


def sample_counts(spans: np.ndarray) -> np.ndarray:
    return spans[:, 1] - spans[:, 0]


def _reduce(function: np.ufunc, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
    edges = np.sort(spans[spans < widths.shape[1]])
    edges = edges[np.diff(edges, prepend=-1) > 0]
    return function.reduceat(widths, edges, axis=1)[:, np.searchsorted(edges, spans[:, 0])]
