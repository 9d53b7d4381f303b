"""Cuts an ordering of samples into batches. A batch is a `(start, end)` span of that ordering."""

import numpy as np

OUTLIER_SAVING = 0.005  # the share of an epoch's cells that an extra batch must save
BATCHES_PER_OUTLIER_CUT = 32  # at most one extra batch for this many
RUN_SLACK = 1.01  # a batch within 1% of holding one more sample does not end a run


def cut_by_rows(samples: int, batch_size: int) -> np.ndarray:
    """Batches of `batch_size`. The short one is last, where grouping puts the longest samples."""
    return as_spans(np.arange(0, samples, batch_size), samples)


def without_lone_last(spans: np.ndarray) -> np.ndarray:
    """If the last batch has one sample, move one more to it: BatchNorm needs two."""
    starts, samples = spans[:, 0].copy(), spans[-1, 1]
    starts[-1] -= len(spans) > 1 and samples - starts[-1] == 1
    return as_spans(starts, samples)


def cut_off_outliers(spans: np.ndarray, widths: np.ndarray, epoch_cells: int) -> np.ndarray:
    """Give the few longest samples batches of their own, where that saves much padding."""
    worthwhile = OUTLIER_SAVING * epoch_cells
    for _ in range(len(spans) // BATCHES_PER_OUTLIER_CUT):
        saving, at = max(_best_cut(widths[:, start:end], start) for start, end in spans[-4:])
        if saving <= worthwhile:
            break
        spans = as_spans(np.sort(np.append(spans[:, 0], at)), widths.shape[1])
    return spans


def cut_by_budget(widths: np.ndarray, max_tokens: int, max_rows: int) -> np.ndarray:
    """Greedy batches whose rows times summed `(sides, N)` widths stay within `max_tokens`."""
    samples = widths.shape[1]
    starts: list[int] = []
    start, rows, run = 0, 8, 1
    while start < samples:
        rows = _rows_that_fit(widths[:, start : start + max_rows], max_tokens, guess=rows)
        # Neighbouring batches mostly hold as many samples, so check a run of them at once.
        run = min(4 * run, (samples - start) // rows)
        block = widths[:, start : start + run * rows]
        cells = np.maximum.reduceat(block, np.arange(0, run * rows, rows), axis=1).sum(axis=0)
        too_wide = cells > (max_tokens // rows if rows > 1 else np.inf)
        ends_run = too_wide | (cells * RUN_SLACK <= max_tokens // (rows + 1)) & (rows < max_rows)
        ends_run[0] = False
        run = int(ends_run.argmax()) or run
        starts.extend(range(start, start + run * rows, rows))
        start += run * rows
    return as_spans(np.array(starts), samples)


def _rows_that_fit(widths: np.ndarray, max_tokens: int, guess: int) -> int:
    while True:
        guess *= 2
        rows = int(_running_cells(widths[:, :guess]).searchsorted(max_tokens, side="right"))
        if rows < guess:
            return max(rows, 1)  # an oversized sample goes alone


def _best_cut(widths: np.ndarray, start: int) -> tuple[int, int]:
    """The cells that one cut in this batch can save, and where."""
    before, after = _running_cells(widths), _running_cells(widths[:, ::-1])
    savings = before[-1] - np.append(0, before[:-1]) - after[::-1]
    return int(savings.max()), start + int(savings.argmax())


def as_spans(starts: np.ndarray, samples: int) -> np.ndarray:
    return np.stack([starts, np.append(starts[1:], samples)], axis=1)


def _running_cells(widths: np.ndarray) -> np.ndarray:
    """The padded cells of a batch of the first sample, of the first two, and so on."""
    return np.maximum.accumulate(widths, axis=1).sum(axis=0) * np.arange(1, widths.shape[1] + 1)
