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
from lightning_collate.core.recipes import ArrayRecipe, Layout, Pad, Recipe, Wrapped, wrap
from lightning_collate.core.wrappers import CHAIN, PAD, PAD2D, PAD2D8, PAD8


@dataclass(frozen=True)
class Tracker(ArrayRecipe):
    """Gives the mask, lengths or other `kind` of `TRACKERS` for a field laid out by `layout`."""

    kind: str
    layout: Layout

    def following(self, recipe: Recipe, field: Field) -> "Tracker":
        """The same tracker, for a field that has a recipe of its own."""
        if recipe is self.layout:
            return self
        if not isinstance(recipe, Layout):
            raise field.error(
                f"track_{self.kind} cannot follow {recipe!r}. Give it the array itself, or a "
                "field wrapped in pad, chain, pack or keep."
            )
        return Tracker(self.kind, recipe)

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        return self.of_sizes(self.layout.sizes(values, field), values, field)

    def of_sizes(self, sizes: np.ndarray, values: Sequence[Any], field: Field) -> Any:
        if self.kind == "lengths":
            return torch.from_numpy(sizes.copy())  # on the CPU, where packing wants them
        if self.kind == "mask" and isinstance(self.layout, Pad):
            return _on_device_of(values, self.layout.padding.mask(sizes, field))
        if sizes.ndim > 1:
            raise field.error(
                f"track_{self.kind} follows one axis, and this field is padded on "
                f"{sizes.shape[1]}. Use track_mask or track_lengths."
            )
        if self.kind == "offsets":
            offsets = np.append(0, sizes).cumsum(dtype=np.int32)
            return _on_device_of(values, torch.from_numpy(offsets))
        if self.kind == "batch":
            steps, fill = np.repeat(np.asarray(field.positions, np.int64), sizes), -1
        elif self.kind == "positions":
            steps, fill = row_positions(sizes), 0
        else:
            steps, fill = np.ones(sizes.sum(), bool), 0
        flat = Flat(prefer_numpy(_on_device_of(values, torch.from_numpy(steps))), sizes)
        return self.layout.arrange(flat, fill, field)


def _on_device_of(rows: Sequence[Any], tracked: Tensor) -> Tensor:
    row = rows[0]
    if isinstance(row, list) and not row:
        row = max(rows, key=len)
    return tracked.to(row.device) if isinstance(row, Tensor) and not row.is_cpu else tracked


def track_mask(input: Any) -> Wrapped:
    """The mask of a padded field: bool `(B, Tmax)`, True on real data.

    Args:
        input: A wrapped field, whose layout it follows. A bare array is taken as `pad(input)`.

    Raises:
        CollateError: On collating: the field is wrapped in a recipe of your own.

    Examples:
        >>> from lightning_collate import collate, pad
        >>> collate([track_mask(pad(x, side="left")) for x in ([0, 0], [7])]).tolist()
        [[True, True], [False, True]]
    """
    wrapped = Wrapped()  # `wrap`, without its call: this runs for every sample
    wrapped.obj, wrapped.recipe = input, _MASK
    return wrapped


def track_mask8(input: Any) -> Wrapped:
    """The mask of `pad8(input)`: bool `(B, T8)`, True on real data.

    Args:
        input: An array `(T, *)`.

    Raises:
        CollateError: On collating: the value is `None`.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask8([1, 2, 3])]).int().tolist()
        [[1, 1, 1, 0, 0, 0, 0, 0]]
    """
    return wrap(input, _MASK8)


def track_mask2d(input: Any) -> Wrapped:
    """The mask of `pad2d(input)`: bool `(B, Nmax, Mmax)`, True on real data.

    Args:
        input: An array `(N, M, *)`.

    Raises:
        CollateError: On collating: an array lacks the two axes.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask2d([[1, 2]]), track_mask2d([[3], [4]])]).int().tolist()
        [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    """
    return wrap(input, _MASK2D)


def track_mask2d8(input: Any) -> Wrapped:
    """The mask of `pad2d8(input)`: bool `(B, Nmax, M8)`, True on real data.

    Args:
        input: An array `(N, M, *)`.

    Raises:
        CollateError: On collating: an array lacks the two axes.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask2d8([[1, 2]])]).int().tolist()
        [[[1, 1, 0, 0, 0, 0, 0, 0]]]
    """
    return wrap(input, _MASK2D8)


def track_batch(input: Any) -> Wrapped:
    """Which sample each step belongs to: int64 `(sum of T,)`, or `(B, Tmax)` with -1 on padding.

    Args:
        input: A wrapped field, whose layout it follows. A bare array is taken as `chain(input)`.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_batch([5, 6]), track_batch([]), track_batch([7])]).tolist()
        [0, 0, 2]
    """
    return wrap(input, TRACKERS["batch"])


def track_lengths(input: Any) -> Wrapped:
    """The lengths: int64 `(B,)` on the CPU, or `(B, axes)` for a field padded on several axes.

    Args:
        input: An array `(T, *)`, or a wrapped field, whose truncation it follows.

    Raises:
        CollateError: On collating: the field is wrapped in a recipe of your own.

    Examples:
        >>> from lightning_collate import collate, pad
        >>> collate([track_lengths(pad(x, max_length=2)) for x in ([1, 2, 3], [4])]).tolist()
        [2, 1]
    """
    return wrap(input, TRACKERS["lengths"])


def track_offsets(input: Any) -> Wrapped:
    """Cumulative lengths from 0: int32 `(B + 1,)`, the `cu_seqlens` of attention kernels.

    Args:
        input: An array `(T, *)`, or a wrapped field, whose truncation it follows.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_offsets([1, 2, 3]), track_offsets([4, 5])]).tolist()
        [0, 3, 5]
    """
    return wrap(input, TRACKERS["offsets"])


def track_positions(input: Any) -> Wrapped:
    """Each step's position in its sample: int64 `(sum of T,)`, or `(B, Tmax)` with 0 on padding.

    Args:
        input: A wrapped field, whose layout it follows. A bare array is taken as `chain(input)`.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_positions([1, 2, 3]), track_positions([4, 5])]).tolist()
        [0, 1, 2, 0, 1]
    """
    return wrap(input, TRACKERS["positions"])


_MASK, _MASK8, _MASK2D, _MASK2D8 = (Tracker("mask", pad) for pad in (PAD, PAD8, PAD2D, PAD2D8))
_CHAINED = {kind: Tracker(kind, CHAIN) for kind in ("batch", "lengths", "offsets", "positions")}
TRACKERS = {"mask": _MASK, **_CHAINED}
