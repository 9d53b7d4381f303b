"""One kernel for each layout of rows that differ in length: chained, padded and packed.

Short rows are chained first, and are padded or packed from that form.
"""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import chain
from numbers import Integral
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.arrays import (
    EXACT_IN_FLOAT64,
    TORCH_DTYPES,
    aligned_tensors,
    are_leading,
    axis_sizes,
    converted,
    empty,
    long_numpy_rows,
    prefer_numpy,
    row_lengths,
    to_device,
    to_torch,
)
from lightning_collate.core.errors import Field
from lightning_collate.errors import InputError

# Up to this width, mask rows are copied into a table. Wider ones stay views, to save memory.
_TABLE_WIDTH = 256


class Flat(NamedTuple):
    """`values` `(sum(lengths), *)`, which alias no sample, and int64 `lengths` `(B,)`.

    The values are a tensor only when NumPy cannot hold them.
    """

    values: np.ndarray | Tensor
    lengths: np.ndarray


@dataclass
class Chained:
    """Rows of different lengths, end to end: `values` `(sum(lengths), *)`, `lengths` `(B,)`."""

    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        end = self._ends[row]
        return self.values[end - self.lengths[row] : end]


class ColumnBatch(Sequence[Any]):
    """A batch held field by field. Any collator can index it by sample; ours read `columns`."""

    def __init__(self, *columns: Chained | np.ndarray) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[i] for i in range(len(self))[row]]
        return tuple(torch.as_tensor(column[row]) for column in self.columns)


def chain_rows(rows: Sequence[Any], field: Field, dtype: torch.dtype | None = None) -> Flat:
    """Rows `(T, *)` of any kind -> one new array, in `dtype` or else the promoted one."""
    try:
        flat = _chain_alike(rows, is_exact=dtype is not None)
    except (RuntimeError, TypeError, ValueError, OverflowError, struct.error):
        flat = None  # the slow path below converts the rows, or says what is wrong with them
    if flat is None:
        tensors, _ = aligned_tensors(rows, field, dtype=dtype)
        lengths = np.array([row.shape[0] for row in tensors], np.int64)
        if dtype is not None:
            tensors = [converted(each, dtype, field, row) for row, each in enumerate(tensors)]
        return Flat(prefer_numpy(torch.cat(tensors)), lengths)
    if dtype is None:
        return flat
    values = converted(to_torch(flat.values), dtype, field, flat.lengths)
    return Flat(prefer_numpy(values), flat.lengths)


def chain_along(
    rows: Sequence[Any], axis: int, field: Field, dtype: torch.dtype | None
) -> tuple[Tensor, np.ndarray]:
    """Rows that differ along `axis` -> one new tensor, and each row's size along it."""
    if axis == 0:
        values, lengths = chain_rows(rows, field, dtype)
        return to_torch(values), lengths
    if type(rows[0]) is Tensor and dtype in (None, rows[0].dtype):
        with suppress(RuntimeError, TypeError, IndexError):  # the slow path says what is wrong
            joined = torch.cat(rows, axis)  # type: ignore[arg-type]
            sizes = np.fromiter(map(Tensor.numel, rows), np.int64, len(rows))
            if joined.dtype == rows[0].dtype and sizes[0]:
                return joined, sizes // (joined.numel() // joined.shape[axis])
    tensors, [axis] = aligned_tensors(rows, field, (axis,), dtype)
    if dtype is not None:
        tensors = [converted(each, dtype, field, row) for row, each in enumerate(tensors)]
    return torch.cat(tensors, axis), np.array([each.shape[axis] for each in tensors], np.int64)


def shifted(
    indices: Tensor, axis: int, lengths: np.ndarray, counts: np.ndarray, field: Field
) -> Tensor:
    """Chained indices, each raised by the `counts` of the samples before its own, in place.

    `counts` is `(B,)`, or `(B, k)` if the `k` rows of the indices point into different fields. A
    negative index points nowhere, and stays.
    """
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise field.error(f"offset_by needs integer indices, and these are {indices.dtype}.")
    values = indices.cpu().numpy().swapaxes(axis, -1)
    if counts.ndim == 2 and values.shape[:-1] != counts.shape[1:]:
        raise field.error(
            f"offset_by has {counts.shape[1]} fields for the shape {tuple(indices.shape)}."
        )
    ends = counts.cumsum(axis=0)
    if ends[-1].max() - 1 > torch.iinfo(indices.dtype).max:
        raise field.error(f"{indices.dtype} cannot hold the shifted indices. Give a wider dtype.")
    filled = lengths.nonzero()[0]
    firsts = (lengths.cumsum() - lengths)[filled]
    if len(filled) and (np.maximum.reduceat(values, firsts, axis=-1) >= counts[filled].T).any():
        place = np.argwhere(values >= counts.T.repeat(lengths, axis=-1))[0]
        row = int(lengths.cumsum().searchsorted(place[-1], "right"))
        raise field.error(
            f"{field.sample(row)} has the index {values[*place]}, and offset_by has "
            f"{counts[row]} entries. Give it the field that these indices point into."
        )
    starts = (ends - counts).T.repeat(lengths, axis=-1).astype(values.dtype, copy=False)
    values += starts if values.min(initial=0) >= 0 else starts * (values >= 0)
    return torch.from_numpy(values.swapaxes(axis, -1)).to(indices.device)


def _chain_alike(rows: Sequence[Any], is_exact: bool) -> Flat | None:
    """Rows of one plain kind need no Python loop: the call that joins them also checks them.

    If it `is_exact`, no value is rounded, as a conversion is to follow.
    """
    if type(rows[0]) is Tensor:
        if is_exact and len({getattr(row, "dtype", None) for row in rows}) > 1:
            return None
        values = torch.cat(rows)  # type: ignore[arg-type]
        sizes = np.fromiter(map(Tensor.numel, rows), np.int64, len(rows))
        # torch.cat lets an empty float row turn token ids into floats.
        if np.count_nonzero(sizes) < len(rows) or values.layout != torch.strided:
            return None
        lengths = sizes if values.ndim == 1 else sizes // values.shape[1:].numel()
        return Flat(prefer_numpy(values), lengths)
    kinds = set(map(type, rows))
    if kinds == {list}:
        numbers: list[Any] = reduce(iadd, rows, [])
        if not numbers or type(numbers[0]) not in (int, float):
            return None
        # struct is the quickest way out of a list, and refuses a float where NumPy truncates it.
        code = "q" if type(numbers[0]) is int else "d" if is_exact else "f"
        packed = struct.Struct(f"{len(numbers)}{code}").pack(*numbers)
        array = np.frombuffer(bytearray(packed), np.int64 if code == "q" else code)
        if code == "d" and np.abs(array).max() >= EXACT_IN_FLOAT64:
            return None
    elif kinds <= {np.ndarray, np.memmap} and rows[0].dtype in TORCH_DTYPES:
        array = np.concatenate(rows, dtype=rows[0].dtype, casting="no")
    else:
        return None
    return Flat(array, np.fromiter(map(len, rows), np.int64, len(rows)))


def row_positions(lengths: np.ndarray) -> np.ndarray:
    """Each chained row's position in its own sample: `[3, 2]` -> `[0, 1, 2, 0, 1]`."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


class WidthRule(NamedTuple):
    """Cut to `max_length`, then round up to a `multiple`, or to the next of the `widths`."""

    multiple: int = 1
    widths: tuple[int, ...] | None = None
    max_length: int | None = None

    @classmethod
    def checked(cls, multiple: Any = 1, widths: Any = None, max_length: Any = None) -> "WidthRule":
        multiple = positive_int("multiple", multiple)
        if max_length is not None:
            max_length = positive_int("max_length", max_length)
        if widths is None:
            return cls(multiple, None, max_length)
        given = widths if isinstance(widths, Iterable) else [widths]
        allowed = sorted({positive_int("each width", width) for width in given})
        if not allowed:
            raise InputError("widths is empty. List the allowed widths, or leave it out.")
        if any(width % multiple for width in allowed):
            raise InputError(f"widths {allowed} are not all multiples of {multiple}. Give one.")
        return cls(multiple, tuple(allowed), max_length)

    def cut(self, lengths: Any) -> Any:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def fits(self, lengths: Any) -> Any:
        return self.cut(lengths) <= (np.inf if self.widths is None else self.widths[-1])

    def allocated(self, lengths: Any) -> Any:
        """The width for a raw length, or for each of an array of them."""
        kept = self.cut(lengths)
        if self.widths is None:
            return (kept + self.multiple - 1) // self.multiple * self.multiple
        if not np.all(self.fits(lengths)):
            raise InputError(f"a sample has {self.overflow(np.max(lengths))}")
        return np.asarray(self.widths)[np.searchsorted(self.widths, kept)]

    def overflow(self, length: int) -> str:
        return (
            f"length {length}, beyond the largest allowed width, {max(self.widths or [0])}. "
            "Allow a larger width, or truncate with max_length=."
        )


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
    repeats_edge: bool = False
    outer_values: tuple[Any, ...] = ()  # for the cells that only an earlier axis makes padding

    def pad(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray, Tensor | None]:
        """The padded batch, its `sizes` and, if padding has made it anyway, its `mask`."""
        if self.repeats_edge:
            return *self._pad_with_edges(rows, field), None
        if self.axes != (0,):
            if self.is_nested(rows):
                return self._pad_nested(rows, field)
            return *self._pad_blocks(rows, field), None
        if self.rules[0].max_length is not None:
            rows = self.cut_rows(rows, field, self.rules[0].max_length)
        views = long_numpy_rows(rows) if self.dtype is None else None
        if views is not None:
            return *self._pad_long(views, field), None
        flat = chain_rows(rows, field, self.dtype)
        mask = prefix_mask(flat.lengths, self._width(flat.lengths, 0, field), self.left)
        is_usable = self.batch_first and type(flat.values) is np.ndarray
        made = torch.from_numpy(mask) if is_usable else None
        return self._scatter(flat, mask, field), flat.lengths, made

    def pad_flat(self, flat: Flat, field: Field) -> Tensor:
        """Pad chained rows that are already cut to length and converted."""
        return self._scatter(flat, self._axis_mask(flat.lengths, 0, field), field)

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        """What is kept of each row: `(B,)`, or `(B, len(axes))` for several axes."""
        if self.axes == (0,):
            return self.rules[0].cut(row_lengths(rows, field))
        raw = axis_sizes(rows, field, self.axes)
        kept = np.stack([rule.cut(raw[:, i]) for i, rule in enumerate(self.rules)], axis=1)
        return kept[:, 0] if len(self.axes) == 1 else kept

    def is_nested(self, rows: Sequence[Any]) -> bool:
        """Whether the rows are lists of rows, each of which may have a length of its own."""
        is_plain = not (self.repeats_edge or self.outer_values)
        return is_plain and are_leading(self.axes) and list in map(type, rows)

    def nested_mask(self, rows: Sequence[Any], field: Field) -> Tensor:
        return self._in_axis_order(torch.from_numpy(self._nested(rows, field, False)[1]))

    def _pad_nested(
        self, rows: Sequence[Any], field: Field
    ) -> tuple[Tensor, np.ndarray, Tensor | None]:
        values, mask, sizes = self._nested(rows, field, True)
        is_usable = self.batch_first and type(values) is np.ndarray
        made = torch.from_numpy(mask) if is_usable else None
        return self._scatter(Flat(values, sizes), mask, field), sizes, made

    def _nested(
        self, rows: Sequence[Any], field: Field, chains: bool
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """The innermost rows end to end if it `chains`, the mask, and each sample's sizes."""
        mask: np.ndarray = np.ones(len(rows), bool)
        owners, values = np.arange(len(rows)), None
        sizes, inner = np.zeros((len(rows), len(self.axes)), np.int64), field
        for level, rule in enumerate(self.rules):
            if rule.max_length is not None and len(rows):
                rows = self.cut_rows(rows, inner, rule.max_length)
            is_last = level == len(self.axes) - 1
            if is_last and chains:
                values, lengths = chain_rows(rows or [[]], inner, self.dtype)
                lengths = lengths[: len(rows)]
            else:
                lengths = row_lengths(rows, inner) if len(rows) else owners
            np.maximum.at(sizes[:, level], owners, lengths)
            table = np.zeros(mask.shape, np.int64)
            table[mask] = lengths
            width = self._width(sizes[:, level], level, field)
            mask = prefix_mask(table.ravel(), width, self.left).reshape(*mask.shape, width)
            if not is_last:
                rows, owners = list(chain.from_iterable(rows)), owners.repeat(lengths)
                inner = Field(field.path, np.asarray(field.positions)[owners], field.depth)  # type: ignore[arg-type]
        return values, mask, sizes

    def _pad_with_edges(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        """An empty row has no edge, and keeps `value`."""
        padded, sizes = replace(self, batch_first=True)._pad_blocks(rows, field)  # noqa: SLF001
        for row, kept in zip(padded, sizes.reshape(len(rows), -1).tolist(), strict=True):
            for axis, size in zip(self.axes, kept, strict=True):
                if size:
                    edge = _end(_end(row, axis, size, last=self.left), axis, 1, last=not self.left)
                    _end(row, axis, row.shape[axis] - size, last=not self.left).copy_(edge.clone())
        return self._in_axis_order(padded), sizes

    def mask(self, sizes: np.ndarray, field: Field) -> Tensor:
        """True on real data: bool `(B, *padded axes)`."""
        mask = self._axis_mask(sizes if sizes.ndim == 1 else sizes[:, 0], 0, field)
        for i in range(1, len(self.axes)):
            other = self._axis_mask(sizes[:, i], i, field)
            mask = mask[..., None] & np.expand_dims(other, tuple(range(1, mask.ndim)))
        return self._in_axis_order(torch.from_numpy(mask))

    def _scatter(self, flat: Flat, mask: np.ndarray, field: Field) -> Tensor:
        values = flat.values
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
        tensors, axes = aligned_tensors(rows, field, self.axes, self.dtype)
        sizes = self.sizes(tensors, field)
        table = sizes.reshape(len(rows), -1)
        shape = list(tensors[0].shape)
        for i, axis in enumerate(axes):
            shape[axis] = self._width(table[:, i], i, field)
        like = tensors[0].new_empty(0, dtype=self.dtype)
        self._check_value(like.dtype, field)
        padded = empty([len(rows), *shape], like).fill_(self.value)
        for row, (tensor, kept) in enumerate(zip(tensors, table.tolist(), strict=True)):
            target = outer = padded[row]
            for number, value in reversed(list(enumerate(self.outer_values))):
                outer = _end(outer, axes[number + 1], kept[number + 1], last=self.left).fill_(value)
            for axis, size in zip(axes, kept, strict=True):
                target = _end(target, axis, size, last=self.left)
                tensor = _end(tensor, axis, size, last=self.cut_left)
            if self.dtype is not None:
                tensor = converted(tensor, self.dtype, field, row)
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
        for value in (self.value, *self.outer_values):
            if value != 0 and not _can_hold(TORCH_DTYPES.get(dtype, dtype), value):
                raise field.error(
                    f"{dtype} cannot hold the padding value {value!r}. Choose another value, or "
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


def _end(tensor: Tensor, axis: int, size: int, *, last: bool) -> Tensor:
    return tensor.narrow(axis, tensor.shape[axis] - size if last else 0, size)


class PackOrder:
    """The order of a pack of rows with these positive lengths: longest first, ties as given."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.sorted_indices = (-lengths).argsort(kind="stable")
        self.unsorted_indices = self.sorted_indices.argsort(kind="stable")
        self.batch_sizes = len(lengths) - np.bincount(lengths)[:-1].cumsum()

    def gather(self, values: np.ndarray | Tensor, starts: np.ndarray, stride: int = 1) -> Tensor:
        """The pack's data, where step `t` of row `i` is `values[starts[i] + t * stride]`."""
        steps = np.arange(0, len(self.batch_sizes) * stride, stride)
        cells = steps[:, None] + starts[self.sorted_indices]
        index = cells[prefix_mask(self.batch_sizes, len(starts))]
        if isinstance(values, Tensor):
            return values.index_select(0, to_device(index, values.device))
        return torch.from_numpy(values.take(index, axis=0))

    def select(self, values: np.ndarray, lengths: np.ndarray) -> Tensor:
        """The pack's data, from chained scalars. For those this is faster than `gather`."""
        mask = prefix_mask(lengths, len(self.batch_sizes))
        grid = np.empty(mask.shape, values.dtype)
        grid[mask] = values
        by_step = grid.take(self.sorted_indices, axis=0).T
        return torch.from_numpy(by_step[prefix_mask(self.batch_sizes, len(lengths))])

    def scatter(self, rows: list[np.ndarray]) -> Tensor:
        """The pack's data, from separate rows."""
        ends = self.batch_sizes.cumsum()
        step_starts = ends - self.batch_sizes
        data = np.empty((ends[-1], *rows[0].shape[1:]), rows[0].dtype)
        for row, rank in zip(rows, self.unsorted_indices.tolist(), strict=True):
            data[rank:][step_starts[: len(row)]] = row
        return torch.from_numpy(data)

    def sequence(self, data: Tensor) -> PackedSequence:
        order = [torch.from_numpy(self.sorted_indices), torch.from_numpy(self.unsorted_indices)]
        if not data.is_cpu:
            order = [to_device(indices, data.device) for indices in order]
        return PackedSequence._make((data, torch.from_numpy(self.batch_sizes), *order))


def pack_rows(rows: Sequence[Any], field: Field) -> PackedSequence:
    views = long_numpy_rows(rows)
    if views is None:
        return pack_flat(chain_rows(rows, field), field)
    order = _order(np.fromiter(map(len, views), np.int64, len(views)), field)
    return order.sequence(order.scatter(views))


def pack_flat(flat: Flat, field: Field) -> PackedSequence:
    order = _order(flat.lengths, field)
    if isinstance(flat.values, np.ndarray) and flat.values.ndim == 1:
        return order.sequence(order.select(flat.values, flat.lengths))
    return order.sequence(order.gather(flat.values, flat.lengths.cumsum() - flat.lengths))


def _order(lengths: np.ndarray, field: Field) -> PackOrder:
    if np.count_nonzero(lengths) < len(lengths):
        raise field.error(
            f"{field.sample(int(lengths.argmin()))} has length 0, and a PackedSequence cannot "
            "hold an empty row. Drop the sample, give it one step, or use pad()."
        )
    return PackOrder(lengths)
