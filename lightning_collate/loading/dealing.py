"""Deals an epoch's batches to ranks, in steps of similar cost."""

from dataclasses import dataclass

import numpy as np

from lightning_collate.loading.cutting import allocated_cells, split_to_count
from lightning_collate.loading.grouping import shuffled


@dataclass(frozen=True)
class Deal:
    """Batches step by step, rank by rank. Spans from `first_repeat` on repeat a sample."""

    order: np.ndarray
    spans: np.ndarray
    first_repeat: int


def deal_training(
    order: np.ndarray,
    spans: np.ndarray,
    widths: np.ndarray,
    *,
    batches: int,
    world_size: int,
    spares: np.ndarray,
    largest_first: bool,
    random: np.random.Generator,
) -> Deal:
    """Re-cut `spans` into `batches`; if single samples are still too few, repeat `spares`."""
    first_repeat = len(order)
    spans = split_to_count(spans, batches, widths[:, order])
    if len(spans) < batches:
        starts = first_repeat + np.arange(batches - len(spans))
        order = np.concatenate([order, np.resize(spares, len(starts))])
        spans = np.concatenate([spans, np.stack([starts, starts + 1], axis=1)])

    # Shuffled first, so that batches of equal cost meet other partners each epoch.
    spans = spans[shuffled(batches, random)]
    by_cost = np.argsort(-allocated_cells(spans, widths[:, order]), kind="stable")
    steps = by_cost.reshape(-1, world_size)
    turns = np.argsort(random.random(steps.shape), axis=1, kind="stable")
    steps = np.take_along_axis(steps, turns, axis=1)
    sequence = shuffled(len(steps), random)
    if largest_first:
        sequence = np.append(0, sequence[sequence != 0])
    return Deal(order, spans[steps[sequence].ravel()], first_repeat)
