"""From tensors, NumPy arrays and Python lists to tensors, and back."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.errors import MAX_DEPTH, Field

NUMBERS = (int, float, Number, np.bool_)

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
    """A NumPy view of the tensor if there can be one, as NumPy's calls cost less than torch's."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # another device, bfloat16, or a gradient to keep
        return tensor


def to_torch(values: np.ndarray | Tensor) -> Tensor:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor. NumPy allocates it, as its huge pages make first writes faster."""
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


def first_fraction(values: Tensor) -> int | None:
    """The first row that holds something other than a whole number, if there is one."""
    if values.is_floating_point() and (cells := (values.long() != values).nonzero()).numel():
        return int(cells[0, 0])
    return None


def describe(value: Any) -> str:
    return f"a value of type {type(value).__name__}"
