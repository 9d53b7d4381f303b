"""Deals an epoch's batches to ranks, in steps of similar cost."""

from typing import NamedTuple

import numpy as np

from lightning_collate.loading.plan.cut import allocated_cells, split_to_count
from lightning_collate.loading.plan.order import shuffled


class Deal(NamedTuple):
    """Batches, as spans of `order`, whose samples have the `(sides, N)` `widths`.

    Once dealt, the spans go step by step and rank by rank, and the last `repeats` samples of
    `order` are there for a second time.
    """

    order: np.ndarray
    widths: np.ndarray
    spans: np.ndarray
    repeats: int = 0

    @property
    def first_repeat(self) -> int:
        return len(self.order) - self.repeats


def even_out(deal: Deal, batches: int, spares: np.ndarray, all_widths: np.ndarray) -> Deal:
    """Re-cut into `batches`; if single samples are still too few, repeat some of `spares`."""
    spans = split_to_count(deal.spans, batches, deal.widths)
    if len(spans) == batches:
        return deal._replace(spans=spans)
    repeated = np.resize(spares, batches - len(spans))
    starts = len(deal.order) + np.arange(len(repeated))
    return Deal(
        np.concatenate([deal.order, repeated]),
        np.concatenate([deal.widths, all_widths[:, repeated]], axis=1),
        np.concatenate([spans, np.stack([starts, starts + 1], axis=1)]),
        len(repeated),
    )


def deal_out(deal: Deal, world_size: int, largest_first: bool, random: np.random.Generator) -> Deal:
    # Shuffled first, so that batches of equal cost meet other partners each epoch.
    spans = deal.spans[shuffled(len(deal.spans), random)]
    by_cost = np.argsort(-allocated_cells(spans, deal.widths), kind="stable")
    steps = by_cost.reshape(-1, world_size)
    turns = np.argsort(random.random(steps.shape), axis=1, kind="stable")
    steps = np.take_along_axis(steps, turns, axis=1)
    sequence = shuffled(len(steps), random)
    if largest_first:
        sequence = np.append(0, sequence[sequence != 0])
    return deal._replace(spans=spans[steps[sequence].ravel()])
