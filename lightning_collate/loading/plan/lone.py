"""Finds company for lone samples, those with a batch to themselves: BatchNorm needs two.

Batches that are not touched keep their spans, and so the seeds that are keyed by those.
"""

import numpy as np

from lightning_collate.loading.plan.batches import Batches
from lightning_collate.loading.plan.cost import Cost, sample_counts

CANDIDATES = 256  # looked at for each lone sample, which keeps the work linear


def most_batches_without_lone(widths: np.ndarray, cost: Cost) -> int:
    """With more batches than this, a sample that could have company must go without."""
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
