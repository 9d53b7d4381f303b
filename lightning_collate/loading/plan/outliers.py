"""Keeps the few largest samples from padding the others."""

import math
from dataclasses import replace

import numpy as np

from lightning_collate.loading.plan.cost import Batches, Cost, as_spans

# A far outlier has this many times the cells of the largest ordinary sample, and at least so many.
FAR_RATIO, FAR_CELLS = 16, 256
# All samples are ordinary but the largest few: so many, or one in so many if that is more.
MOST_OUTLIERS, SAMPLES_PER_OUTLIER = 16, 50

LEAST_SAVING = 0.005  # the share of an epoch's cells that an extra batch must save
BATCHES_PER_EXTRA = 32  # at most one extra batch for this many


def minding_outliers(cost: Cost, widths: np.ndarray, kept: np.ndarray) -> Cost:
    """`cost` with `outliers_above` set; or `cost` itself, if nothing is padded to a far outlier."""
    if type(cost) is not Cost or cost.row_cells(widths.max(axis=1, keepdims=True)) <= FAR_CELLS:
        return cost
    widths = widths if len(kept) == widths.shape[1] else widths[:, kept]
    cells = cost.row_cells(widths)
    few = max(min((len(cells) + 2) // 4, MOST_OUTLIERS), len(cells) // SAMPLES_PER_OUTLIER)
    if np.count_nonzero(cells >= -(-cells.max() // FAR_RATIO)) > few:  # spares ordinary data a sort
        return cost
    limit = max(FAR_RATIO * int(np.partition(cells, -few - 1)[-few - 1]), FAR_CELLS)
    # The budget may leave every outlier alone anyway.
    may_share = cost.has_room(widths[:, cells > limit], 1, widths.min(axis=1, keepdims=True))
    return replace(cost, outliers_above=limit) if may_share.any() else cost


def with_outliers(batches: Batches, samples: np.ndarray, widths: np.ndarray, cost: Cost) -> Batches:
    """`batches`, after new ones for these far outliers of the `(sides, N)` `widths`.

    Outliers share a batch if they differ by less than a factor of 2, as long as it is no larger
    than a batch of ordinary samples can be.
    """
    cells = cost.row_cells(widths[:, samples])
    by_size = np.argsort(cells, kind="stable")
    order, octaves = samples[by_size], np.frexp(cells[by_size] / cost.outliers_above)[1]
    budget = min(cost.max_rows * cost.outliers_above, cost.max_tokens or math.inf)
    within, own = replace(cost, max_tokens=int(budget)), widths[:, order]
    groups = as_spans(np.unique(octaves, return_index=True)[1], len(order)).tolist()
    spans = [start + within.cut(own[:, start:end]) for start, end in groups]
    return Batches(
        np.append(order, batches.order),
        np.append(own, batches.widths, axis=1),
        np.concatenate([*spans, batches.spans + len(order)]),
    )


def cut_around_outliers(batches: Batches, cost: Cost) -> Batches:
    """Give each far outlier a batch of its own, and keep the order of the samples."""
    if cost.outliers_above == math.inf:
        return batches
    far = np.flatnonzero(cost.row_cells(batches.widths) > cost.outliers_above)
    starts, samples = np.union1d(batches.spans[:, 0], [far, far + 1]), len(batches.order)
    return batches._replace(spans=as_spans(starts[starts < samples], samples))


def cut_off_longest(spans: np.ndarray, widths: np.ndarray, cost: Cost) -> np.ndarray:
    """Cut the last batches of samples sorted by size again, where that saves much padding."""
    if len(spans) < BATCHES_PER_EXTRA:
        return spans
    worthwhile = LEAST_SAVING * cost.cells(spans, widths).sum()
    for _ in range(len(spans) // BATCHES_PER_EXTRA):
        saving, at = max(_best_cut(widths[:, start:end], start, cost) for start, end in spans[-4:])
        if saving <= worthwhile:
            break
        spans = as_spans(np.sort(np.append(spans[:, 0], at)), widths.shape[1])
    return spans


def _best_cut(widths: np.ndarray, start: int, cost: Cost) -> tuple[int, int]:
    """The cells that one cut in this batch can save, and where."""
    before, after = cost.running_cells(widths), cost.running_cells(widths[:, ::-1])
    savings = before[-1] - np.append(0, before[:-1]) - after[::-1]
    return int(savings.max()), start + int(savings.argmax())
