"""Masks, lengths, offsets and positions, worked out from the sizes of the field they track."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import prefer_numpy
from lightning_collate.core.chaining import Flat, row_positions
from lightning_collate.core.errors import Field
from lightning_collate.core.recipes import ArrayRecipe, Layout, Pad, Recipe, Wrapped
from lightning_collate.core.wrappers import CHAIN, PAD, PAD2D, PAD2D8, PAD8


@dataclass(frozen=True)
class Tracker(ArrayRecipe):
    """Gives the `kind` of information named, for a field that is laid out by `layout`."""

    kind: str
    layout: Layout

    def following(self, recipe: Recipe, field: Field) -> "Tracker":
        """The same tracker, for a field that has a recipe of its own."""
        if not isinstance(recipe, Layout):
            raise field.error(
                f"track_{self.kind} cannot follow {recipe!r}. Give it the array itself, or a "
                "field wrapped in pad, chain, pack or keep."
            )
        return Tracker(self.kind, recipe)

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        sizes = self.layout.sizes(values, field)
        if self.kind == "lengths":
            return torch.from_numpy(sizes)  # on the CPU, where packing wants them
        if self.kind == "mask" and isinstance(self.layout, Pad):
            return _beside(values, self.layout.padding.mask(sizes, field))
        if sizes.ndim > 1:
            raise field.error(
                f"track_{self.kind} follows one axis, and this field is padded on "
                f"{sizes.shape[1]}. Use track_mask or track_lengths."
            )
        if self.kind == "offsets":
            return _beside(values, torch.from_numpy(np.append(0, sizes).cumsum(dtype=np.int32)))
        if self.kind == "batch":
            steps, fill = np.repeat(np.asarray(field.positions, np.int64), sizes), -1
        elif self.kind == "positions":
            steps, fill = row_positions(sizes), 0
        else:
            steps, fill = np.ones(sizes.sum(), bool), 0
        flat = Flat(prefer_numpy(_beside(values, torch.from_numpy(steps))), sizes)
        return self.layout.arrange(flat, fill, field)


def _beside(rows: Sequence[Any], tracked: Tensor) -> Tensor:
    """On the device of the rows."""
    row = rows[0]
    if isinstance(row, list) and not row:
        row = max(rows, key=len)
    return tracked.to(row.device) if isinstance(row, Tensor) and not row.is_cpu else tracked


def track_mask(input: Any) -> Wrapped:
    """Bool `(B, T)`, True on real data. It follows a wrapped field; a bare one is right-padded.

    >>> from lightning_collate import collate, pad
    >>> collate([track_mask(pad(x, side="left")) for x in ([0, 0], [7])]).tolist()
    [[True, True], [False, True]]
    """
    return Wrapped(input, _MASK)


def track_mask8(input: Any) -> Wrapped:
    """The mask of `pad8(input)`.

    >>> from lightning_collate import collate
    >>> collate([track_mask8([1, 2, 3])]).int().tolist()
    [[1, 1, 1, 0, 0, 0, 0, 0]]
    """
    return Wrapped(input, _MASK8)


def track_mask2d(input: Any) -> Wrapped:
    """The mask of `pad2d(input)`: bool `(B, Nmax, Mmax)`.

    >>> from lightning_collate import collate
    >>> collate([track_mask2d([[1, 2]]), track_mask2d([[3], [4]])]).int().tolist()
    [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    """
    return Wrapped(input, _MASK2D)


def track_mask2d8(input: Any) -> Wrapped:
    """The mask of `pad2d8(input)`.

    >>> from lightning_collate import collate
    >>> collate([track_mask2d8([[1, 2]])]).int().tolist()
    [[[1, 1, 0, 0, 0, 0, 0, 0]]]
    """
    return Wrapped(input, _MASK2D8)


def track_batch(input: Any) -> Wrapped:
    """For each row of `chain(input)`, its sample's position in the batch: int64; -1 on padding.

    >>> from lightning_collate import collate
    >>> collate([track_batch([5, 6]), track_batch([]), track_batch([7])]).tolist()
    [0, 0, 2]
    """
    return Wrapped(input, _BATCH)


def track_lengths(input: Any) -> Wrapped:
    """Int64 `(B,)` on the CPU, after truncation; `(B, axes)` for a field padded on several axes.

    >>> from lightning_collate import collate, pad
    >>> collate([track_lengths(pad(x, max_length=2)) for x in ([1, 2, 3], [4])]).tolist()
    [2, 1]
    """
    return Wrapped(input, _LENGTHS)


def track_offsets(input: Any) -> Wrapped:
    """Int32 `(B + 1,)` cumulative lengths, as variable-length attention kernels take them.

    >>> from lightning_collate import collate
    >>> collate([track_offsets([1, 2, 3]), track_offsets([4, 5])]).tolist()
    [0, 3, 5]
    """
    return Wrapped(input, _OFFSETS)


def track_positions(input: Any) -> Wrapped:
    """For each row of `chain(input)`, its position in its sample: int64; 0 on padding.

    >>> from lightning_collate import collate
    >>> collate([track_positions([1, 2, 3]), track_positions([4, 5])]).tolist()
    [0, 1, 2, 0, 1]
    """
    return Wrapped(input, _POSITIONS)


_MASK = Tracker("mask", PAD)
_MASK8 = Tracker("mask", PAD8)
_MASK2D = Tracker("mask", PAD2D)
_MASK2D8 = Tracker("mask", PAD2D8)
_BATCH = Tracker("batch", CHAIN)
_LENGTHS = Tracker("lengths", CHAIN)
_OFFSETS = Tracker("offsets", CHAIN)
_POSITIONS = Tracker("positions", CHAIN)

TRACKERS = {tracker.kind: tracker for tracker in (_MASK, _BATCH, _LENGTHS, _OFFSETS, _POSITIONS)}
