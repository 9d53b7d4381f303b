"""An epoch's batches when samples share rows: an order that leaves almost no room in them.

Packing works on the count of each size, not on samples: a row is made up of sizes, and is then
repeated for as long as there are plenty of those. Sizes are drawn at random, so that a row is as
mixed as a random batch, and only the last one or two of a row are chosen to fit.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.random import Generator

from lightning_collate.core.rows import row_starts
from lightning_collate.loading.plan.cost import Batches, RowCost, as_spans, only_full, sample_counts
from lightning_collate.loading.plan.epochs import ATTEMPTS_TO_FIT, Draw, EpochBatcher
from lightning_collate.loading.seeding import keyed_random, shuffled

# With this many samples, and so many of each size, shuffling equal sizes gives new row mates.
MANY_SAMPLES, MANY_OF_A_SIZE = 200_000, 32

TRIES_TO_FILL = 12  # random pairs to try for the end of a row
TRIES_TO_BALANCE = 3  # draws to choose from, to fill several sides at one pace
SIZES_TO_SCAN = 64  # how far to look for a size that fits on every side


class RowBatcher(EpochBatcher):
    """With `group`, rows are packed full. Without, they are filled in the order of the samples."""

    cost: RowCost

    def batch_count(self, version: int) -> int:
        return self._count

    def training(
        self, count: int, random: Generator, version: int, draw: Draw | None = None
    ) -> Batches:
        batches = super().training(count, random, version, draw)
        order, widths, spans, _ = batches
        if sample_counts(spans).sum() < len(order):
            return batches  # a choice of the batches of weighted draws
        # The batches that must be short lack one row each, so that no step is much smaller.
        starts = row_starts(widths, self.cost.row_length)
        alone = self.cost.oversized(widths[:, starts])
        rows = int((~alone).sum())
        shared = min(rows, count - int(alone.sum()))
        firsts = starts[np.arange(shared) * rows // max(shared, 1)]
        return Batches(order, widths, as_spans(np.append(firsts, starts[alone]), len(order)))

    @cached_property
    def full_batch_count(self) -> int:
        fewest = min(len(only_full(trial, self.cost).spans) for trial in self._trials())
        return fewest - fewest // (1000 if self.group else 200)

    def full_batches(self, count: int, random: Generator, draw: Draw | None) -> Batches:
        for attempt in itertools.count(1):
            samples = self.kept
            if self.cumulative_weights is not None:
                size = attempt * count * (len(samples) // max(self.full_batch_count, 1) + 1)
                samples = draw(size) if draw else self.draw(size, random)
            elif attempt > ATTEMPTS_TO_FIT:
                random = keyed_random("probe", 0)  # The count was taken from this one.
            batches = only_full(self.order_and_cut(samples, random), self.cost)
            if len(batches.spans) >= count:
                break
        return batches._replace(spans=batches.spans[shuffled(len(batches.spans), random)[:count]])

    @cached_property
    def evaluation(self) -> Batches:
        if not self.group:
            return self._cut(self.kept)
        return self.order_and_cut(self.kept, keyed_random("evaluation"))

    @cached_property
    def _count(self) -> int:
        most = max(len(trial.spans) for trial in self._trials())
        # Packed epochs differ by far less than those that are filled in a random order.
        return min(most + most // (1000 if self.group else 200), len(self.kept))

    @cached_property
    def _reused_packing(self) -> "Packing | None":
        """Rows of sizes that serve every epoch, where making them anew would only cost time."""
        if len(self.kept) < MANY_SAMPLES or self.cumulative_weights is not None:
            return None
        widths = self.widths.take(self.kept, axis=1)
        packing = Packing(widths[:, ~self.cost.oversized(widths)], self.cost.row_length)
        if np.median(packing.counts[packing.ranks]) < MANY_OF_A_SIZE:
            return None
        packing.fix_rows(keyed_random("lasting rows"))
        return packing

    def order_and_cut(self, samples: np.ndarray, random: Generator) -> Batches:
        """The oversized samples come last."""
        widths = self.widths.take(samples, axis=1)
        alone = self.cost.oversized(widths)
        sharing = samples[~alone]
        if self.group and len(sharing):
            packing = self._reused_packing or Packing(widths[:, ~alone], self.cost.row_length)
            order = packing.order(random)
        else:
            order = shuffled(len(sharing), random)
        return self._cut(np.append(sharing[order], samples[alone]))


class Packing:
    """Rows for the `(sides, N)` samples, none of which may be longer than a row."""

    def __init__(self, widths: np.ndarray, row_length: np.ndarray) -> None:
        # The side that needs the most rows goes first, and is filled first.
        sides = np.argsort(-widths.sum(axis=1) / row_length, kind="stable")
        self.row_length, self.bits = row_length[sides], int(row_length.max()).bit_length() + 2
        codes = _as_codes(widths[sides], self.bits)
        self.sizes, self.counts = np.unique(codes, return_counts=True)
        self.ranks = self._ranks(codes)
        self._rows: tuple[np.ndarray, np.ndarray] | None = None

    def fix_rows(self, random: Generator) -> None:
        """Fix the sizes that make up each row, which `order` otherwise chooses anew."""
        self._rows = self._make_rows(random)

    def order(self, random: Generator) -> np.ndarray:
        """The samples, row after row.

        The samples of a size go to that size's slots at random, and the rows are shuffled.
        """
        mixed = shuffled(len(self.ranks), random)
        slots, row_sizes = self._rows or self._make_rows(random)
        order = np.empty_like(mixed)
        order[slots] = mixed[np.argsort(self.ranks[mixed], kind="stable")]
        sequence = shuffled(len(row_sizes), random)
        ends, in_row = row_sizes.cumsum()[sequence], row_sizes[sequence]
        return order[np.arange(len(order)) + np.repeat(ends - in_row.cumsum(), in_row)]

    def _make_rows(self, random: Generator) -> tuple[np.ndarray, np.ndarray]:
        """The slots, sorted by their size; and the number of slots in each row."""
        counts = dict(zip(self.sizes.tolist(), self.counts.tolist(), strict=True))
        stock = _Stock(counts, self.row_length.tolist(), self.bits, random)
        capacity = int(_as_codes(self.row_length[:, None], self.bits)[0])
        slots: list[int] = []
        row_sizes: list[int] = []
        while stock.sizes:
            row, copies = stock.take_rows(capacity)
            slots += row * copies
            row_sizes += [len(row)] * copies
        ranks = self._ranks(np.array(slots, self.sizes.dtype))
        return np.argsort(ranks, kind="stable"), np.array(row_sizes)

    def _ranks(self, codes: np.ndarray) -> np.ndarray:
        """In the smallest dtype, which NumPy sorts in linear time."""
        return self.sizes.searchsorted(codes).astype(np.min_scalar_type(len(self.sizes)))


class _Stock:
    """The sizes that are still to be placed.

    A size is one integer, with `bits` for each side. So one subtraction serves all sides, and a
    side that goes below zero sets its highest bit.
    """

    def __init__(
        self, counts: dict[int, int], row_length: list[int], bits: int, random: Generator
    ) -> None:
        self.counts = counts
        self.sizes = sorted(counts)
        self.sides = [(bits * side, length) for side, length in enumerate(reversed(row_length))]
        self.side_mask = (1 << bits) - 1
        self.overdrawn = sum(1 << (shift + bits - 1) for shift, _ in self.sides)
        self.draws = self._draws(random)

    def take_rows(self, room: int) -> tuple[list[int], int]:
        """The sizes of one row, and how many such rows were taken."""
        row: list[int] = []
        size: int | None = self.sizes[-1]  # the largest are the hardest to place at the end
        while size is not None:
            row.append(size)
            self._remove(size, 1)
            room -= size
            size = self._choose(room) if self.sizes else None
        needs = Counter(row)
        more = min(self.counts[size] // need for size, need in needs.items()) * 3 // 4
        if more:
            for size, need in needs.items():
                self._remove(size, more * need)
        return row, 1 + more

    def _choose(self, room: int) -> int | None:
        """A random size while there is ample room, and then the best end for the row."""
        drawn = next(self.draws)
        if len(self.sides) > 1:
            draws = [drawn, *islice(self.draws, TRIES_TO_BALANCE - 1)]
            drawn = min(draws, key=lambda size: self._imbalance(room - size))
        if self._fits(drawn, room) and self._fits(self.sizes[-1], room - drawn):
            return drawn
        best = self._largest_within(room)
        if best is None:
            return None
        gap = sum(self._shares(room - best))
        for _ in range(TRIES_TO_FILL):
            if not gap:
                break
            drawn = next(self.draws)
            last = self._largest_within(room - drawn) if self._fits(drawn, room) else None
            if last is not None and (left := sum(self._shares(room - drawn - last))) < gap:
                best, gap = drawn, left
        return best

    def _fits(self, size: int, room: int) -> bool:
        return not (room - size) & self.overdrawn

    def _shares(self, room: int) -> list[float]:
        """The share of the row that is free, on each side."""
        return [(room >> shift & self.side_mask) / length for shift, length in self.sides]

    def _imbalance(self, room: int) -> float:
        shares = self._shares(room)
        return max(shares) - min(shares)

    def _largest_within(self, room: int) -> int | None:
        end = bisect_right(self.sizes, room)
        for index in range(end - 1, max(end - SIZES_TO_SCAN, 0) - 1, -1):
            if self._fits(self.sizes[index], room):
                return self.sizes[index]
        return None

    def _remove(self, size: int, count: int) -> None:
        self.counts[size] -= count
        if not self.counts[size]:
            del self.sizes[bisect_left(self.sizes, size)]

    def _draws(self, random: Generator) -> Iterator[int]:
        """Random sizes that are in stock, about in proportion to their counts."""
        while True:
            sizes = self.sizes.copy()
            running = np.cumsum([self.counts[size] for size in sizes])
            places = random.random(256 + len(sizes)) * running[-1]
            for index in running.searchsorted(places, side="right").tolist():
                if self.counts[sizes[index]]:
                    yield sizes[index]


def _as_codes(widths: np.ndarray, bits: int) -> np.ndarray:
    codes = widths[0].astype(np.int64 if bits * len(widths) < 64 else object)
    for side in widths[1:]:
        codes = codes << bits | side.astype(codes.dtype)
    return codes
