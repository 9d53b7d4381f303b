"""The sizes of rows, and the checks that rows fit into one batch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import TORCH_DTYPES, as_tensor
from lightning_collate.core.errors import Field

Axes = tuple[int, ...]

# From this size on, copying each row to its place beats chaining the rows first.
_LONG_ROW_BYTES = 1 << 15


def row_lengths(rows: Sequence[Any], field: Field) -> np.ndarray:
    """The size of each row's first axis, int64 `(B,)`."""
    kinds = set(map(type, rows))
    try:
        if kinds == {Tensor}:  # len() of a tensor runs Python code
            return np.fromiter([row.shape[0] for row in rows], np.int64, len(rows))
        if kinds == {list} or all(
            issubclass(kind, (list, tuple, np.ndarray, Tensor)) for kind in kinds
        ):
            return np.fromiter(map(len, rows), np.int64, len(rows))
    except (TypeError, IndexError):
        pass
    return axis_sizes(rows, field, (0,))[:, 0]


def axis_sizes(rows: Sequence[Any], field: Field, axes: Axes) -> np.ndarray:
    """The size of each row along each of `axes`, int64 `(B, len(axes))`."""
    sizes = []
    for row, value in enumerate(rows):
        array = value if isinstance(value, np.ndarray) else as_tensor(value, field, row)
        shape = tuple(array.shape)
        if shape == (0,):
            sizes.append([0] * len(axes))
        else:
            sizes.append([shape[axis] for axis in _positive_axes(axes, shape, field, row)])
    return np.array(sizes, np.int64)


def aligned_tensors(
    rows: Sequence[Any], field: Field, axes: Axes = (0,)
) -> tuple[list[Tensor], Axes]:
    """Tensors of one dtype and device that differ only along `axes`, and `axes` made positive.

    An empty row of shape `(0,)`, such as `[]`, takes the dtype and shape of the other rows.
    """
    tensors = [as_tensor(value, field, row) for row, value in enumerate(rows)]
    nonempty = [row for row, tensor in enumerate(tensors) if tensor.shape != (0,)]
    if not nonempty:
        ndim = max(len(axes), *(axis + 1 if axis >= 0 else -axis for axis in axes))
        typed = [t for t, row in zip(tensors, rows, strict=True) if hasattr(row, "dtype")]
        nothing = typed[0] if typed else torch.empty(0, dtype=torch.int64)
        return [nothing.reshape([0] * ndim)] * len(rows), tuple(axis % ndim for axis in axes)

    first = tensors[nonempty[0]]
    axes = _positive_axes(axes, tuple(first.shape), field, nonempty[0])
    fixed_sizes = _zeroed(first.shape, axes)
    for row in nonempty:
        tensor = tensors[row]
        if _zeroed(tensor.shape, axes) != fixed_sizes:
            raise field.error(
                f"{field.sample(nonempty[0])} has shape {tuple(first.shape)} but "
                f"{field.sample(row)} has shape {tuple(tensor.shape)}; only axes {axes} may "
                "differ. Make the others equal, or pad them too with pad(x, axes=...)."
            )
    dtype = common_dtype(tensors, nonempty, field)
    filler = first.new_empty(fixed_sizes, dtype=dtype)
    return [filler if t.shape == (0,) else t.to(dtype) for t in tensors], axes


def common_dtype(tensors: Sequence[Tensor], rows: Sequence[int], field: Field) -> torch.dtype:
    """The promoted dtype of the given rows, which must share a device."""
    first = tensors[rows[0]]
    for row in rows:
        if tensors[row].device != first.device:
            raise field.error(
                f"{field.sample(rows[0])} is on {first.device} but {field.sample(row)} is on "
                f"{tensors[row].device}. Move them to one device."
            )
    try:
        return reduce(torch.promote_types, {tensors[row].dtype for row in rows})
    except RuntimeError:
        odd = next(row for row in rows if tensors[row].dtype != first.dtype)
        raise field.error(
            f"{field.sample(rows[0])} is {first.dtype} but {field.sample(odd)} is "
            f"{tensors[odd].dtype}, and torch has no common type for them. Convert them."
        ) from None


def long_numpy_rows(rows: Sequence[Any]) -> list[np.ndarray] | None:
    """NumPy views of rows that are uniform and long enough to be worth copying one by one.

    Otherwise None: the caller then takes its general path, which reports any faulty row.
    """
    try:
        if isinstance(rows[0], list) or rows[0].nbytes + rows[-1].nbytes < 2 * _LONG_ROW_BYTES:
            return None
        views = [row if isinstance(row, np.ndarray) else row.numpy() for row in rows]
    except (AttributeError, TypeError, RuntimeError):
        return None
    kinds = {(view.dtype, view.ndim, view.shape[1:]) for view in views}
    usable = len(kinds) == 1 and views[0].ndim and views[0].dtype in TORCH_DTYPES
    return views if usable else None


def _zeroed(shape: Sequence[int], axes: Axes) -> list[int]:
    return [0 if axis in axes else size for axis, size in enumerate(shape)]


def _positive_axes(axes: Axes, shape: tuple[int, ...], field: Field, row: int) -> Axes:
    ndim = len(shape)
    resolved = tuple(axis % ndim for axis in axes if -ndim <= axis < ndim)
    if len(set(resolved)) != len(axes):
        raise field.error(
            f"{field.sample(row)} has shape {shape}, which lacks axes {axes}. Give every sample "
            "those axes, or leave the field unwrapped."
        )
    return resolved
