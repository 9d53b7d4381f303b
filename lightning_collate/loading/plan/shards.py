"""Shares an epoch's batches among ranks: as many for each, and of similar cost in each step."""

import math

import numpy as np
from numpy.random import Generator

from lightning_collate.loading.plan.batches import Batches
from lightning_collate.loading.plan.cost import Cost, sample_counts
from lightning_collate.loading.plan.lone import merge_lone
from lightning_collate.loading.plan.order import shuffled


def split_to_count(batches: Batches, count: int, cost: Cost, least: int = 2) -> Batches:
    """Halve the costliest batches of `least` samples or more, until there are `count` or none."""
    spans = batches.spans
    while len(spans) < count and len(divisible := np.flatnonzero(sample_counts(spans) >= least)):
        by_cost = np.argsort(-cost.cells(spans[divisible], batches.widths), kind="stable")
        chosen = divisible[by_cost[: count - len(spans)]]
        middles = spans[chosen].sum(axis=1) // 2
        spans = np.concatenate([spans, np.stack([middles, spans[chosen, 1]], axis=1)])
        spans[chosen, 1] = middles
    return batches._replace(spans=spans)


def with_repeats(batches: Batches, repeated: np.ndarray, all_widths: np.ndarray) -> Batches:
    """Add a batch for each of the `repeated` samples."""
    starts = len(batches.order) + np.arange(len(repeated))
    return Batches(
        np.concatenate([batches.order, repeated]),
        np.concatenate([batches.widths, all_widths[:, repeated]], axis=1),
        np.concatenate([batches.spans, np.stack([starts, starts + 1], axis=1)]),
        len(repeated),
    )


def even_evaluation(batches: Batches, ranks: int, cost: Cost) -> Batches:
    """Re-cut into a multiple of `ranks`, or as near below one as the samples and limits allow."""
    count = math.ceil(len(batches.spans) / ranks) * ranks
    if len(batches.order) < count and count > ranks:
        merged = merge_lone(batches, count - ranks, cost)
        if len(merged.spans) == count - ranks:
            return merged
    return split_to_count(batches, count, cost)


def in_steps(
    batches: Batches, ranks: int, cost: Cost, largest_first: bool, random: Generator
) -> Batches:
    """Put batches of similar cost into one step, so that no rank waits, and shuffle the steps."""
    # Shuffled first, so that batches of equal cost meet other partners each epoch.
    spans = batches.spans[shuffled(len(batches.spans), random)]
    steps = np.argsort(-cost.cells(spans, batches.widths), kind="stable").reshape(-1, ranks)
    turns = np.argsort(random.random(steps.shape), axis=1, kind="stable")
    steps = np.take_along_axis(steps, turns, axis=1)
    sequence = shuffled(len(steps), random)
    if largest_first:
        sequence = np.append(0, sequence[sequence != 0])
    return batches._replace(spans=spans[steps[sequence].ravel()])
