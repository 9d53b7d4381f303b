"""The padding kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightning_collate.core.arrays import TORCH_DTYPES, empty, prefer_numpy, to_torch
from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.errors import Field
from lightning_collate.core.shapes import aligned_tensors, axis_sizes, long_numpy_rows, row_lengths
from lightning_collate.core.widths import WidthRule

# Up to this width, mask rows are copied into a table. Wider ones stay views, to save memory.
_TABLE_WIDTH = 256
_AS_LONGEST = WidthRule()


@dataclass(frozen=True)
class Padding:
    """Where rows go in a padded batch. There is one of `rules` for each of `axes`."""

    value: Any = 0
    left: bool = False
    rules: tuple[WidthRule, ...] = (_AS_LONGEST,)
    axes: tuple[int, ...] = (0,)
    cut_left: bool = False
    batch_first: bool = True
    dtype: torch.dtype | None = None

    def pad(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray, Tensor | None]:
        """The padded batch, its `sizes` and, if padding has made it anyway, its `mask`."""
        if self.axes != (0,):
            return *self._pad_blocks(rows, field), None
        if self.rules[0].max_length is not None:
            rows = self.cut_rows(rows, field, self.rules[0].max_length)
        views = long_numpy_rows(rows) if self.dtype is None else None
        if views is not None:
            return *self._pad_long(views, field), None
        flat = chain_rows(rows, field)
        mask = prefix_mask(flat.lengths, self._width(flat.lengths, 0, field), self.left)
        is_usable = self.batch_first and type(flat.values) is np.ndarray
        made = torch.from_numpy(mask) if is_usable else None
        return self._scatter(flat, mask, field), flat.lengths, made

    def pad_flat(self, flat: Flat, field: Field) -> Tensor:
        """Pad chained rows, already cut to length."""
        return self._scatter(flat, self._axis_mask(flat.lengths, 0, field), field)

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        """What is kept of each row: `(B,)`, or `(B, len(axes))` for several axes."""
        if self.axes == (0,):
            return self.rules[0].cut(row_lengths(rows, field))
        raw = axis_sizes(rows, field, self.axes)
        kept = np.stack([rule.cut(raw[:, i]) for i, rule in enumerate(self.rules)], axis=1)
        return kept[:, 0] if len(self.axes) == 1 else kept

    def mask(self, sizes: np.ndarray, field: Field) -> Tensor:
        """True on real data: bool `(B, *padded axes)`."""
        mask = self._axis_mask(sizes if sizes.ndim == 1 else sizes[:, 0], 0, field)
        for i in range(1, len(self.axes)):
            other = self._axis_mask(sizes[:, i], i, field)
            mask = mask[..., None] & np.expand_dims(other, tuple(range(1, mask.ndim)))
        return self._in_axis_order(torch.from_numpy(mask))

    def _scatter(self, flat: Flat, mask: np.ndarray, field: Field) -> Tensor:
        values = flat.values
        if self.dtype is not None:
            values = prefer_numpy(_converted(to_torch(values), self.dtype, flat.lengths, field))
        if self.value:
            self._check_value(values.dtype, field)
        if isinstance(values, np.ndarray):
            out = np.zeros(mask.shape + values.shape[1:], values.dtype)
            if self.value:
                out.fill(self.value)
            out[mask] = values
            return self._in_axis_order(torch.from_numpy(out))
        padded = values.new_full(mask.shape + values.shape[1:], self.value)
        cells = torch.from_numpy(np.flatnonzero(mask)).to(values.device)
        padded = padded.flatten(0, 1).index_copy_(0, cells, values).view(padded.shape)
        return self._in_axis_order(padded)

    def _pad_long(self, rows: list[np.ndarray], field: Field) -> tuple[Tensor, np.ndarray]:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        width = self._width(lengths, 0, field)
        out = np.empty((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
        padded = torch.from_numpy(out)
        self._check_value(padded.dtype, field)
        for target, row in zip(out, rows, strict=True):
            if self.left:
                target[: width - len(row)].fill(self.value)
                target[width - len(row) :] = row
            else:
                target[: len(row)] = row
                target[len(row) :].fill(self.value)
        return self._in_axis_order(padded), lengths

    def _pad_blocks(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        tensors, axes = aligned_tensors(rows, field, self.axes)
        sizes = self.sizes(tensors, field)
        table = sizes.reshape(len(rows), -1)
        shape = list(tensors[0].shape)
        for i, axis in enumerate(axes):
            shape[axis] = self._width(table[:, i], i, field)
        like = tensors[0].new_empty(0, dtype=self.dtype)
        self._check_value(like.dtype, field)
        padded = empty([len(rows), *shape], like).fill_(self.value)
        for row, (tensor, kept) in enumerate(zip(tensors, table.tolist(), strict=True)):
            target = padded[row]
            for axis, size in zip(axes, kept, strict=True):
                target = _end(target, axis, size, last=self.left)
                tensor = _end(tensor, axis, size, last=self.cut_left)
            if self.dtype is not None:
                lengths = np.append(np.zeros(row, np.int64), len(tensor))
                tensor = _converted(tensor, self.dtype, lengths, field)
            target.copy_(tensor)
        return self._in_axis_order(padded), sizes

    def cut_rows(self, rows: Sequence[Any], field: Field, limit: int) -> list[Any]:
        cut = list(rows)
        for row in np.flatnonzero(row_lengths(rows, field) > limit).tolist():
            cut[row] = cut[row][-limit:] if self.cut_left else cut[row][:limit]
        return cut

    def _axis_mask(self, lengths: np.ndarray, axis_number: int, field: Field) -> np.ndarray:
        return prefix_mask(lengths, self._width(lengths, axis_number, field), self.left)

    def _width(self, lengths: np.ndarray, axis_number: int, field: Field) -> int:
        rule = self.rules[axis_number]
        longest = int(lengths.argmax())
        length = lengths.item(longest)
        if rule == _AS_LONGEST:
            return length
        if rule.widths is not None and not rule.fits(length):
            raise field.error(f"{field.sample(longest)} has {rule.overflow(length)}")
        return int(rule.allocated(length))

    def _check_value(self, dtype: Any, field: Field) -> None:
        if self.value != 0 and not _can_hold(TORCH_DTYPES.get(dtype, dtype), self.value):
            raise field.error(
                f"{dtype} cannot hold the padding value {self.value!r}. Choose another value, or "
                "a wider type with pad(x, dtype=...)."
            )

    def _in_axis_order(self, padded: Tensor) -> Tensor:
        return padded if self.batch_first else padded.transpose(0, 1).contiguous()


def prefix_mask(lengths: np.ndarray, width: int, left: bool = False) -> np.ndarray:
    """Bool `(B, width)`, True on the first `lengths[i]` cells of row `i` (the last if `left`)."""
    rows = _mask_rows(width, left)
    return rows.take(lengths, axis=0) if width <= _TABLE_WIDTH else rows[lengths]


@lru_cache(maxsize=512)
def _mask_rows(width: int, left: bool) -> np.ndarray:
    """The mask row for each length from 0 to `width`. Copying one is faster than computing it."""
    strip = np.repeat([not left, left], width)
    windows = sliding_window_view(strip, width)
    rows = windows if left else windows[::-1]
    return rows.copy() if width <= _TABLE_WIDTH else rows


@lru_cache(maxsize=64)
def _can_hold(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_complex:
        return True
    if isinstance(value, complex):
        return False
    if dtype.is_floating_point:
        return not np.isfinite(float(value)) or abs(value) <= torch.finfo(dtype).max
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _converted(values: Tensor, dtype: torch.dtype, lengths: np.ndarray, field: Field) -> Tensor:
    """Chained rows in `dtype`. They may be rounded, but not wrap around or become infinite."""
    converted = values.to(dtype)
    if values.dtype in (dtype, torch.bool) or dtype == torch.bool or values.is_complex():
        return converted
    if dtype.is_floating_point or dtype.is_complex:
        lost = values.isfinite() & ~converted.isfinite()
    elif values.is_floating_point():
        whole = values.trunc().to(torch.promote_types(values.dtype, torch.float32))
        limits = torch.iinfo(dtype)
        lost = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    else:
        # A float keeps the sign, which is all that a wrap between equal widths changes.
        lost = (converted.to(values.dtype) != values) | (converted.float() * values.float() < 0)
    if lost.any():
        cell = lost.nonzero()[0].tolist()
        row = int(lengths.cumsum().searchsorted(cell[0], side="right"))
        raise field.error(
            f"{field.sample(row)} has the value {values[*cell].item()}, which {dtype} cannot "
            "hold. Correct it, or choose a wider dtype."
        )
    return converted


def _end(tensor: Tensor, axis: int, size: int, *, last: bool) -> Tensor:
    return tensor.narrow(axis, tensor.shape[axis] - size if last else 0, size)
