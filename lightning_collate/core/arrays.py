"""From tensors, NumPy arrays and Python lists to tensors that fit together."""

from collections.abc import Sequence
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.errors import MAX_DEPTH, Field

NUMBERS = (int, float, Number, np.bool_)

# From this size on, copying each row to its place beats chaining the rows first.
_LONG_ROW_BYTES = 1 << 15

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}


def is_array(value: Any) -> bool:
    """Whether this has an axis to pad or chain. Of a list, only the first element is looked at."""
    if not isinstance(value, list):
        return isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
    for _ in range(MAX_DEPTH):
        if not isinstance(value, list):
            return isinstance(value, NUMBERS)
        if not value:
            return True
        value = value[0]
    return False


def prefer_numpy(tensor: Tensor) -> np.ndarray | Tensor:
    """The same memory in NumPy, whose calls cost a fraction of torch's, where it can be had."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # another device, bfloat16, or a gradient to keep
        return tensor


def to_torch(values: np.ndarray | Tensor) -> Tensor:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Uninitialised memory. NumPy's comes in huge pages, which are far quicker to touch first."""
    if like.is_cpu and like.dtype in _NUMPY_DTYPES:
        return torch.from_numpy(np.empty(shape, _NUMPY_DTYPES[like.dtype]))
    return like.new_empty(shape)


def as_tensor(value: Any, field: Field, row: int) -> Tensor:
    """One sample's value as a tensor, which may share its memory."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise field.error(
                f"{field.sample(row)} is a sparse or nested tensor. Make it dense, or use keep()."
            )
        return value
    if value is None:
        raise field.is_none(row)
    try:
        array = np.asarray(value)
        if array.dtype == np.float64 and isinstance(value, (list, tuple)):
            array = array.astype(np.float32)
        elif not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        if min(array.strides, default=0) < 0:  # one reversed element counts as contiguous
            array = array.copy()
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError):
        kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else describe(value)
        raise field.error(
            f"{field.sample(row)} is {kind} that is not a rectangular array of numbers. Put "
            "arrays of different lengths in a tuple, or wrap the field in keep()."
        ) from None


def describe(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


def shape_of(value: Any, field: Field, row: int) -> tuple[int, ...]:
    if isinstance(value, (Tensor, np.ndarray)):
        return tuple(value.shape)
    return tuple(as_tensor(value, field, row).shape)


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


def axis_sizes(rows: Sequence[Any], field: Field, axes: tuple[int, ...]) -> np.ndarray:
    """The size of each row along each of `axes`, int64 `(B, len(axes))`."""
    sizes = []
    for row, value in enumerate(rows):
        shape = shape_of(value, field, row)
        if shape == (0,):
            sizes.append([0] * len(axes))
        else:
            sizes.append([shape[axis] for axis in _resolve(axes, shape, field, row)])
    return np.array(sizes, np.int64)


def aligned_tensors(
    rows: Sequence[Any], field: Field, axes: tuple[int, ...] = (0,)
) -> tuple[list[Tensor], tuple[int, ...]]:
    """Tensors of one dtype and device that differ only along `axes`; and those axes, from 0.

    A row of shape `(0,)`, as `[]` has, says nothing of dtype or shape: it takes the others'.
    """
    tensors = [as_tensor(value, field, row) for row, value in enumerate(rows)]
    telling = [row for row, tensor in enumerate(tensors) if tensor.shape != (0,)]
    if not telling:
        ndim = max(len(axes), *(axis + 1 if axis >= 0 else -axis for axis in axes))
        typed = [t for t, row in zip(tensors, rows, strict=True) if hasattr(row, "dtype")]
        nothing = typed[0] if typed else torch.empty(0, dtype=torch.int64)
        return [nothing.reshape([0] * ndim)] * len(rows), tuple(axis % ndim for axis in axes)

    first = tensors[telling[0]]
    axes = _resolve(axes, tuple(first.shape), field, telling[0])
    blank = _without(first.shape, axes)
    for row in telling:
        tensor = tensors[row]
        if _without(tensor.shape, axes) != blank:
            raise field.error(
                f"{field.sample(telling[0])} has shape {tuple(first.shape)} but "
                f"{field.sample(row)} has shape {tuple(tensor.shape)}; only axes {axes} may "
                "differ. Make the others equal, or pad them too with pad(x, axes=...)."
            )
    dtype = common_dtype(tensors, telling, field)
    filler = first.new_empty(blank, dtype=dtype)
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

    None sends the caller down its general path, which also explains what is wrong with a row.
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


def _without(shape: Sequence[int], axes: tuple[int, ...]) -> list[int]:
    return [0 if axis in axes else size for axis, size in enumerate(shape)]


def _resolve(
    axes: tuple[int, ...], shape: tuple[int, ...], field: Field, row: int
) -> tuple[int, ...]:
    ndim = len(shape)
    resolved = tuple(axis % ndim for axis in axes if -ndim <= axis < ndim)
    if len(set(resolved)) != len(axes):
        raise field.error(
            f"{field.sample(row)} has shape {shape}, which lacks axes {axes}. Give every sample "
            "those axes, or leave the field unwrapped."
        )
    return resolved
