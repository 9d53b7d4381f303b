"""Shares an epoch's batches among ranks: as many for each, and of similar cost in each step."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lightning_collate.loading.plan.cost import padded_cells
from lightning_collate.loading.plan.cut import split_to_count
from lightning_collate.loading.plan.order import shuffled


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


def even_out(batches: Batches, count: int, spares: np.ndarray, all_widths: np.ndarray) -> Batches:
    """Re-cut into `count` batches. With fewer samples than that, repeat some of `spares`."""
    spans = split_to_count(batches.spans, count, batches.widths)
    if len(spans) == count:
        return batches._replace(spans=spans)
    repeated = np.resize(spares, count - len(spans))
    starts = len(batches.order) + np.arange(len(repeated))
    return Batches(
        np.concatenate([batches.order, repeated]),
        np.concatenate([batches.widths, all_widths[:, repeated]], axis=1),
        np.concatenate([spans, np.stack([starts, starts + 1], axis=1)]),
        len(repeated),
    )


def in_steps(batches: Batches, ranks: int, largest_first: bool, random: Generator) -> Batches:
    """Put batches of similar cost into one step, so that no rank waits, and shuffle the steps."""
    # Shuffled first, so that batches of equal cost meet other partners each epoch.
    spans = batches.spans[shuffled(len(batches.spans), random)]
    steps = np.argsort(-padded_cells(spans, batches.widths), kind="stable").reshape(-1, ranks)
    turns = np.argsort(random.random(steps.shape), axis=1, kind="stable")
    steps = np.take_along_axis(steps, turns, axis=1)
    sequence = shuffled(len(steps), random)
    if largest_first:
        sequence = np.append(0, sequence[sequence != 0])
    return batches._replace(spans=spans[steps[sequence].ravel()])
