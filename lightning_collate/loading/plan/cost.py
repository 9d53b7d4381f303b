"""What a batch costs: the cells that its collator allocates."""

import numpy as np


def padded_cells(spans: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each span, its samples times the sum of its widest on each side.

    The spans may come in any order, but must not overlap.
    """
    edges = np.sort(spans[spans < widths.shape[1]])
    edges = edges[np.diff(edges, prepend=-1) > 0]
    widest = np.maximum.reduceat(widths, edges, axis=1).sum(axis=0, dtype=np.int64)
    return (spans[:, 1] - spans[:, 0]) * widest[np.searchsorted(edges, spans[:, 0])]


def running_cells(widths: np.ndarray) -> np.ndarray:
    """The cells of a batch of the first sample, of the first two, and so on."""
    return np.maximum.accumulate(widths, axis=1).sum(axis=0) * np.arange(1, widths.shape[1] + 1)
