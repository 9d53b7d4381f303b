"""What a batch costs, which is the cells that its collator allocates, and how much it may cost."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cost:
    """The padded rule: a batch costs its samples times the sum of its widest on each side.

    In every method `widths` is `(sides, N)`, and a batch is a `(start, end)` span of those N
    samples. Spans may come in any order, but must not overlap.
    """

    max_samples: int
    max_tokens: int | None

    def cells(self, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """The cost of each batch."""
        return sample_counts(spans) * widest(spans, widths).sum(axis=0, dtype=np.int64)

    def load(self, spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """What `has_room` needs to know of each batch. That of one sample is its widths."""
        return widest(spans, widths)

    def has_room(
        self, load: np.ndarray, counts: np.ndarray | int, sample: np.ndarray
    ) -> np.ndarray:
        """Which batches, of `counts` samples each, can take one more of the widths `(sides, 1)`."""
        cells = np.maximum(load, sample).sum(axis=0, dtype=np.int64) * (counts + 1)
        return (counts < self.max_samples) & (cells <= (self.max_tokens or np.inf))


def sample_counts(spans: np.ndarray) -> np.ndarray:
    return spans[:, 1] - spans[:, 0]


def widest(spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The largest width in each batch, `(sides, batches)`."""
    edges = np.sort(spans[spans < widths.shape[1]])
    edges = edges[np.diff(edges, prepend=-1) > 0]
    return np.maximum.reduceat(widths, edges, axis=1)[:, np.searchsorted(edges, spans[:, 0])]


def running_cells(widths: np.ndarray) -> np.ndarray:
    """The padded cells of a batch of the first sample, of the first two, and so on."""
    return np.maximum.accumulate(widths, axis=1).sum(axis=0) * np.arange(1, widths.shape[1] + 1)
