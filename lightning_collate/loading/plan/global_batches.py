"""Optimiser steps that are random draws, each cut into micro-batches by size.

Which samples share a step depends on the seed and the epoch alone, so it is the same on any number
of ranks. Only the cut depends on the ranks. All steps of an epoch are cut at once: `widths` is
`(sides, steps, samples)`, and a cut is an order of each step's samples and the ends of its parts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_collate.loading.plan.cost import Batches, Cost, RowCost, SummedCost

SAMPLES_AT_ONCE = 2**19  # The table of a range's widest takes about 50 bytes a sample and side.
BISECTIONS = 12
MOST_PARTS_FOR_ALL_ORDERS = 16


class Cut(NamedTuple):
    order: np.ndarray  # (steps, samples)
    ends: np.ndarray  # (steps, parts)
    cells: np.ndarray  # (steps, parts)


@dataclass(frozen=True, eq=False)
class GlobalBatcher:
    """Lays out steps of `size` samples.

    Attributes:
        widths: `(sides, N)`.
        mean_size: The most samples that a micro-batch has on average; `None` for no limit.
        by_size: Whether a padded micro-batch holds samples of similar size.
        least: The fewest samples of such a micro-batch, where the step has enough.
    """

    widths: np.ndarray
    cost: Cost
    size: int
    mean_size: float | None
    by_size: bool
    least: int

    def accumulation(self, ranks: int) -> int:
        """The micro-batches of a step on each rank."""
        return math.ceil(self.size / (self.mean_size * ranks)) if self.mean_size else 1

    def batches(self, drawn: np.ndarray, ranks: int) -> tuple[Batches, np.ndarray]:
        """The micro-batches of these samples, and each sample's place among them.

        A step with fewer samples than micro-batches gets fillers, which are the `repeats`.
        """
        parts, places, spans, fillers = ranks * self.accumulation(ranks), [], [], 0
        for first, steps, samples in self._blocks(len(drawn)):
            block = drawn[first : first + steps * samples]
            widths = self.widths.take(block, axis=1).reshape(-1, steps, samples)
            cut = self._cut(widths, min(parts, samples), ranks)
            firsts = first + samples * np.arange(steps)[:, None]
            own, cells = firsts[..., None] + np.stack([_starts(cut.ends), cut.ends], 2), cut.cells
            if (missing := parts - samples) > 0:
                starts = len(drawn) + fillers + np.arange(steps * missing).reshape(steps, -1, 1)
                own = np.concatenate([own, starts + [0, 1]], axis=1)
                cells, fillers = np.pad(cells, ((0, 0), (0, missing))), fillers + steps * missing
            turns, _ = _deal(cells, ranks)
            places.append((firsts + cut.order).ravel())
            spans.append(np.take_along_axis(own, turns[..., None], axis=1).reshape(-1, 2))
        smallest = self.cost.row_cells(self.widths[:, drawn]).argmin() if fillers else 0
        place = np.concatenate([*places, np.full(fillers, smallest)])
        order = drawn[place]
        return Batches(order, self.widths[:, order], np.concatenate(spans), fillers), place

    def _blocks(self, count: int) -> Iterator[tuple[int, int, int]]:
        """The first sample, the steps and their size. The last step may be short."""
        whole, at_once = count // self.size, max(1, SAMPLES_AT_ONCE // self.size)
        for step in range(0, whole, at_once):
            yield step * self.size, min(at_once, whole - step), self.size
        if count % self.size:
            yield whole * self.size, 1, count % self.size

    def _cut(self, widths: np.ndarray, parts: int, ranks: int) -> Cut:
        _, steps, samples = widths.shape
        if isinstance(self.cost, SummedCost | RowCost):
            return _cut_by_sums(widths, parts, self.cost)
        if not self.by_size or parts in (1, samples):
            order = np.broadcast_to(np.arange(samples), (steps, samples))
            ends = np.broadcast_to(_even_ends(samples, parts), (steps, parts))
            widest = np.maximum.reduceat(widths, _starts(ends)[0], axis=2)
            return Cut(order, ends, self.cost.row_cells(widest) * (ends - _starts(ends)))
        least = self.least if samples >= self.least * parts else 1
        cuts = [
            cut
            for order in _orders(widths, parts, self.cost)
            for cut in _SortedSteps(widths, order, self.cost, least).cuts(parts, ranks)
        ]
        # The slowest rank decides, and then the work of all.
        scores = [_deal(cut.cells, ranks)[1] + cut.cells.sum(axis=1) * 1e-6 for cut in cuts]
        best = np.argmin(scores, axis=0), np.arange(steps)
        return Cut(*(np.stack(field)[best] for field in zip(*cuts, strict=True)))


def _orders(widths: np.ndarray, parts: int, cost: Cost) -> Iterator[np.ndarray]:
    """Orders by size that are worth trying, the largest samples first."""
    sides, _, samples = widths.shape
    by_cells = _descending(cost.row_cells(widths))
    if sides == 1 or parts <= MOST_PARTS_FOR_ALL_ORDERS:
        yield by_cells
    if sides == 1:
        return
    shares = widths / np.maximum(widths.mean(axis=2, keepdims=True), 1)
    by_widest_side = _descending(shares.max(axis=0) + shares.sum(axis=0) * 1e-3)
    if parts <= MOST_PARTS_FOR_ALL_ORDERS:
        yield by_widest_side
        yield from map(_descending, widths + shares.sum(axis=0) * 1e-3)
    # Strips by size, each sorted by the balance of its sides, up one strip and down the next.
    strip = np.argsort(by_widest_side, axis=1) * max(2, round(math.sqrt(2 * parts))) // samples
    lean = (shares[0] + 1e-3) / (shares.sum(axis=0) + 1e-2)
    yield _descending(np.where(strip % 2, lean, 1 - lean) - 2 * strip)


class _SortedSteps:
    """Steps in one order, of which the padded cells of any run of samples are quickly known."""

    def __init__(self, widths: np.ndarray, order: np.ndarray, cost: Cost, least: int) -> None:
        sides, steps, self.samples = widths.shape
        self.order, self.cost, self.least = order, cost, least
        self.firsts = self.samples * np.arange(steps)
        flat = np.take_along_axis(np.maximum(widths, 1), order[None], axis=2).reshape(sides, -1)
        # Level `n` holds the widest of the `2**n` samples from each place on.
        table = np.empty((sides, self.samples.bit_length(), flat.shape[1]), flat.dtype)
        table[:, 0] = flat
        for level in range(1, table.shape[1]):
            below, half = table[:, level - 1], 2 ** (level - 1)
            np.maximum(below[:, :-half], below[:, half:], out=table[:, level, :-half])
            table[:, level, -half:] = below[:, -half:]
        self.table = table.reshape(sides, -1)
        self.row = cost.row_cells(flat).reshape(steps, -1)

    def cuts(self, parts: int, ranks: int) -> Iterator[Cut]:
        """Cuts in which no part is larger than one of an even, unsorted cut could be."""
        ends = self._with_least_largest(parts)
        cells = self.cells(_starts(ends), ends)
        limits = [cells.max(axis=1)]
        if parts > ranks:  # A rank's sum counts, so it may pay to let one part be larger.
            whole = self.cells(ends[:, :1] * 0, ends[:, -1:])[:, 0]
            limits.append(whole // self.samples * math.ceil(self.samples / parts))
        if parts > ranks > 1:
            yield Cut(self.order, ends, cells)
        for limit in limits[ranks == 1 :]:
            ends = self._with_less_padding(ends, limit)
            yield Cut(self.order, ends, self.cells(_starts(ends), ends))

    def cells(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Of runs `(steps, *)`."""
        return self.cost.row_cells(self._widest_of(starts, ends)) * (ends - starts)

    def _widest_of(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        level = np.frexp(ends - starts)[1].astype(np.int64) - 1
        row = level * self.row.size + self.firsts.reshape(-1, *[1] * (starts.ndim - 1))
        from_start, to_end = row + starts, row + ends - (1 << level)
        return np.maximum(self.table.take(from_start, axis=1), self.table.take(to_end, axis=1))

    def _with_least_largest(self, parts: int) -> np.ndarray:
        """Bisects on the size of the largest part."""
        best = np.tile(_even_ends(self.samples, parts), (len(self.firsts), 1))
        low = np.maximum(self.row.max(axis=1), self.row.sum(axis=1) // parts)
        high = self.cells(_starts(best), best).max(axis=1)
        for _ in range(BISECTIONS):
            if (low >= high).all():
                break
            limit = (low + high) // 2
            ends = self._filled_to(limit, parts)
            largest = self.cells(_starts(ends), ends).max(axis=1)
            is_better = largest < high
            best[is_better], high = ends[is_better], np.minimum(high, largest)
            low = np.where(largest > limit, limit + 1, low)
        return best

    def _filled_to(self, limit: np.ndarray, parts: int) -> np.ndarray:
        """Each part takes as many samples as fit, and the last one takes the rest."""
        ends = np.full((parts, len(limit)), self.samples)
        start = np.zeros(len(limit), np.int64)
        for part in range(parts - 1):
            end, last = start + self.least, self.samples - self.least * (parts - 1 - part)
            widest = self._widest_of(start, end)
            room = np.minimum(limit // self.cost.row_cells(widest) - self.least, last - end)
            if len(widest) == 1:  # The first sample is the widest.
                ends[part] = start = end + np.maximum(room, 0)
                continue
            for level in reversed(range(int(max(room.max(), 0)).bit_length())):
                longer = end + 2**level
                added = self.table.take(level * self.row.size + self.firsts + end, axis=1)
                wider = np.maximum(widest, added)
                fits = (longer <= last) & ((longer - start) * self.cost.row_cells(wider) <= limit)
                end, widest = np.where(fits, longer, end), np.where(fits, wider, widest)
            ends[part] = start = end
        return ends.T

    def _with_less_padding(self, ends: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """Moves the ends, by ever smaller distances, where that saves cells within the limit."""
        edges = np.pad(ends, ((0, 0), (1, 0)))
        mean = self.samples // ends.shape[1]
        for distance in [2**n for n in reversed(range(max(1, mean.bit_length() - 1)))] * 2:
            for first in range(1, min(3, ends.shape[1])):  # Neighbours do not move together.
                own = np.arange(first, ends.shape[1], 2)
                before, now, after = (edges[:, own + side, None] for side in (-1, 0, 1))
                tried = now + np.array([0, -distance, distance])
                tried = tried.clip(before + self.least, after - self.least)
                left, right = self.cells(before, tried), self.cells(tried, after)
                is_allowed = np.maximum(left, right) <= limit[:, None, None]
                best = np.where(is_allowed, left + right, np.inf).argmin(axis=2)
                edges[:, own] = np.take_along_axis(tried, best[..., None], axis=2)[..., 0]
        return edges[:, 1:]


def _cut_by_sums(widths: np.ndarray, parts: int, cost: Cost) -> Cut:
    """Without padding, each sample goes to the part that has least, the largest samples first."""
    _, steps, samples = widths.shape
    sizes = np.maximum(widths.sum(axis=0, dtype=np.int64), 1)
    by_size, each = _descending(sizes), np.arange(steps)
    cells, part_of = np.zeros((steps, parts), np.int64), np.empty((steps, samples), np.int64)
    for place, size in enumerate(np.take_along_axis(sizes, by_size, axis=1).T):
        part_of[:, place] = part = cells.argmin(axis=1)
        cells[each, part] += size
    order = np.take_along_axis(by_size, np.argsort(part_of, axis=1, kind="stable"), axis=1)
    counts = np.bincount((part_of + parts * each[:, None]).ravel()).reshape(steps, parts)
    ends = counts.cumsum(axis=1)
    if isinstance(cost, RowCost):
        for step, own in enumerate(order):
            for members in np.split(own, ends[step, :-1]):
                members[:] = members[_row_after_row(widths[:, step, members], cost.row_length)]
    return Cut(order, ends, cells)


def _row_after_row(widths: np.ndarray, row_length: np.ndarray) -> np.ndarray:
    """An order of the `(sides, N)` samples in which each has the first row with room for it."""
    rooms: list[list[int]] = []
    rows = []
    for size in widths.T.tolist():
        row = next((n for n, room in enumerate(rooms) if all(map(int.__le__, size, room))), None)
        if row is None:
            row, rooms = len(rooms), [*rooms, row_length.tolist()]
        rooms[row] = list(map(int.__sub__, rooms[row], size))
        rows.append(row)
    return np.argsort(rows, kind="stable")


def _deal(cells: np.ndarray, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """The parts in the order of their turns, rank after rank; and the slowest rank's cells.

    In each turn the largest part that is left goes to the rank that has had least.
    """
    turns = _descending(cells).reshape(len(cells), -1, ranks)
    loads = np.zeros((len(cells), ranks), np.int64)
    for turn in turns.swapaxes(0, 1):
        np.put_along_axis(turn, np.argsort(loads, axis=1, kind="stable"), turn.copy(), axis=1)
        loads += np.take_along_axis(cells, turn, axis=1)
    return turns.reshape(len(cells), -1), loads.max(axis=1)


def _descending(keys: np.ndarray) -> np.ndarray:
    return np.argsort(-keys, axis=1, kind="stable")


def _even_ends(samples: int, parts: int) -> np.ndarray:
    return np.arange(1, parts + 1) * samples // parts


def _starts(ends: np.ndarray) -> np.ndarray:
    return np.pad(ends[:, :-1], ((0, 0), (1, 0)))
