"""Evens out batches: as many for each rank, of similar cost in each step, and none of size 1.

A batch of one sample, a lone one, breaks BatchNorm. Batches that are not touched keep their spans,
and so the seeds that are keyed by those.
"""

import math

import numpy as np
from numpy.random import Generator

from lightning_collate.loading.plan.cost import Batches, Cost, sample_counts
from lightning_collate.loading.seeding import shuffled

CANDIDATES = 256  # looked at for each lone sample, which keeps the work linear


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


def most_batches_without_lone(widths: np.ndarray, cost: Cost) -> int:
    """With more batches than this, a sample that could share a batch must be alone."""
    can_share = cost.has_room(widths, 1, _smallest(widths))
    return widths.shape[1] - (int(can_share.sum()) + 1) // 2


def merge_lone(batches: Batches, count: int, cost: Cost) -> Batches:
    """Move lone samples into other batches until there are `count`, as far as they fit."""
    spans, counts = batches.spans, sample_counts(batches.spans)
    if len(spans) <= count:
        return batches
    lone, (_, sides) = _lone_by_size(batches, cost), cost.shapes(spans, batches.widths)
    shared = np.flatnonzero(counts > 1)
    shared = shared[np.argsort(counts[shared], kind="stable")[:CANDIDATES]]
    untouched = np.ones(len(spans), bool)
    changed: dict[int, list[int]] = {}
    for number, batch in enumerate(lone.tolist()):
        if not untouched[batch] or len(spans) - len(changed) // 2 == count:
            continue
        hosts = np.append(lone[number + 1 : number + CANDIDATES], shared)
        fits = untouched[hosts] & cost.has_room(sides[:, hosts], counts[hosts], sides[:, [batch]])
        if fits.any():
            host = int(hosts[fits.argmax()])
            changed[host], changed[batch] = [*range(*spans[host]), spans[batch, 0]], []
            untouched[[host, batch]] = False
    return batches.with_members(changed)


def lend_to_lone(batches: Batches, cost: Cost) -> Batches:
    """Give each lone sample the smallest that fits with it, from a batch of three or more."""
    spans, widths = batches.spans, batches.widths
    to_spare = sample_counts(spans) - 2
    if to_spare.min() >= 0 or to_spare.max() <= 0:
        return batches
    lone, lenders = _lone_by_size(batches, cost), np.flatnonzero(to_spare > 0)
    mean_cells = cost.cells(spans[lenders], widths) / sample_counts(spans[lenders])
    lenders = lenders[np.argsort(mean_cells, kind="stable")[: len(lone) + CANDIDATES]]
    offers = np.concatenate([np.arange(*span) for span in spans[lenders]])
    owners = np.repeat(lenders, sample_counts(spans[lenders]))
    by_size = np.argsort(widths[:, offers].sum(axis=0), kind="stable")
    offers, owners = offers[by_size], owners[by_size]
    open_offers, first = np.ones(len(offers), bool), 0
    changed: dict[int, list[int]] = {}
    for batch in lone.tolist():
        while first < len(offers) and not (open_offers[first] and to_spare[owners[first]]):
            first += 1
        window, own = slice(first, first + CANDIDATES), spans[batch, 0]
        fits = open_offers[window] & (to_spare[owners[window]] > 0)
        fits &= cost.has_room(widths[:, offers[window]], 1, widths[:, [own]])
        if fits.any():
            chosen = first + int(fits.argmax())
            lender = int(owners[chosen])
            changed.setdefault(lender, list(range(*spans[lender]))).remove(offers[chosen])
            changed[batch] = [offers[chosen], own]
            open_offers[chosen] = False
            to_spare[lender] -= 1
    return batches.with_members(changed)


def _lone_by_size(batches: Batches, cost: Cost) -> np.ndarray:
    """The batches of one sample that the limits do not force, the largest sample first."""
    lone = np.flatnonzero(sample_counts(batches.spans) == 1)
    widths = batches.widths[:, batches.spans[lone, 0]]
    by_size = np.argsort(-widths.sum(axis=0), kind="stable")
    return lone[by_size[cost.has_room(widths, 1, _smallest(batches.widths))[by_size]]]


def _smallest(widths: np.ndarray) -> np.ndarray:
    return widths.min(axis=1, keepdims=True)
