"""Samples' values as tensors: their conversion, their sizes, and stacking those of one shape."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from numbers import Number, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from lightning_collate.core.errors import MAX_DEPTH, Field

NUMBERS = (int, float, Number, np.bool_)
EXACT_IN_FLOAT64 = 2**53  # from here on, float64 rounds whole numbers

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

Axes = tuple[int, ...]

# From this size on, copying each row to its place beats chaining the rows first.
_LONG_ROW_BYTES = 1 << 15

# In a worker, default_collate stacks straight into shared memory. That saves a copy of a large
# batch, but costs a small one a file descriptor.
_SHARED_BYTES = 1 << 20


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


def as_tensor(value: Any, field: Field, row: int, target: torch.dtype | None = None) -> Tensor:
    """One sample's value as a tensor, which may share its memory.

    Python's floats become float32, unless they are to be converted to a `target` dtype later.
    """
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
        if array.dtype in (np.float64, object) and isinstance(value, (list, tuple)):
            array = _from_python(value, array, target)
        elif not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        if min(array.strides, default=0) < 0:  # one reversed element counts as contiguous
            array = array.copy()
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else describe(value)
        raise field.error(
            f"{field.sample(row)} is {kind} that is not a rectangular array of numbers. For "
            "rows of different lengths, use pad(x, axes=(0, 1)); or wrap the field in keep()."
        ) from None


def _from_python(value: Any, array: np.ndarray, target: torch.dtype | None) -> np.ndarray:
    """`array` is NumPy's reading of a list with floats, or with integers beyond 64 bits."""
    if array.dtype == object and not all(isinstance(each, Real) for each in array.flat):
        return array  # torch refuses it
    if target is None:
        return array if array.dtype == object else array.astype(np.float32)
    dtype = _NUMPY_DTYPES.get(target)
    if dtype in (np.int64, np.uint64) and np.abs(array).max(initial=0) >= EXACT_IN_FLOAT64:
        with suppress(OverflowError, ValueError):  # `converted` then names the value
            return np.array(value, dtype)
    return array.astype(np.float64, copy=False)


def converted(values: Tensor, dtype: torch.dtype, field: Field, rows: int | np.ndarray) -> Tensor:
    """`values` in `dtype`. They may be rounded, but not wrap around or become infinite.

    `rows` is the row that they are, or the lengths of the rows that they hold end to end.
    """
    result = values.to(dtype)
    if values.dtype in (dtype, torch.bool) or dtype == torch.bool or values.is_complex():
        return result
    if dtype.is_floating_point or dtype.is_complex:
        lost = values.isfinite() & ~result.isfinite()
    elif values.is_floating_point():
        whole = values.trunc().to(torch.promote_types(values.dtype, torch.float32))
        limits = torch.iinfo(dtype)
        lost = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    else:
        # A float keeps the sign, which is all that a wrap between equal widths changes.
        lost = (result.to(values.dtype) != values) | (result.float() * values.float() < 0)
    if lost.any():
        cell = lost.nonzero()[0].tolist()
        row = rows if isinstance(rows, int) else int(rows.cumsum().searchsorted(cell[0], "right"))
        raise field.error(
            f"{field.sample(row)} has the value {values[*cell].item()}, which {dtype} cannot "
            "hold. Correct it, or choose a wider dtype."
        )
    return result


def first_fraction(values: Tensor) -> int | None:
    """The first row that holds something other than a whole number, if there is one."""
    if values.is_floating_point() and (cells := (values.long() != values).nonzero()).numel():
        return int(cells[0, 0])
    return None


def describe(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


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
        if type(value) is list and are_leading(axes):
            sizes.append(nested_lengths(value, len(axes), field, row)[0])
            continue
        array = (
            value if isinstance(value, np.ndarray) else as_tensor(value, field, row, torch.float64)
        )
        shape = tuple(array.shape)
        if shape == (0,):
            sizes.append([0] * len(axes))
        else:
            sizes.append([shape[axis] for axis in _positive_axes(axes, shape, field, row)])
    return np.array(sizes, np.int64)


def are_leading(axes: Axes) -> bool:
    """Whether these are several, and the first ones in order, as nested lists have them."""
    return len(axes) > 1 and axes == tuple(range(len(axes)))


def nested_lengths(value: Any, depth: int, field: Field, row: int) -> tuple[list[int], int]:
    """The longest list at each level, and the number of entries at the last."""
    longest, items, lengths = [], [value], [0]
    for level in range(depth):
        try:
            lengths = list(map(len, items))
        except TypeError:
            raise field.error(
                f"{field.sample(row)} is not nested {depth} deep, as its axes are."
            ) from None
        longest.append(max(lengths, default=0))
        items = [inner for item in items for inner in item] if level < depth - 1 else []
    return longest, sum(lengths)


def is_nested_array(value: Any) -> bool:
    """Whether this is a list that leads to numbers through lists and arrays."""
    for _ in range(MAX_DEPTH):
        if type(value) is not list:
            return isinstance(value, (Tensor, np.ndarray, *NUMBERS))
        value = next((item for item in value if type(item) is not list or item), 0)
    return False


def aligned_tensors(
    rows: Sequence[Any], field: Field, axes: Axes = (0,), dtype: torch.dtype | None = None
) -> tuple[list[Tensor], Axes]:
    """Tensors of one dtype and device that differ only along `axes`, and `axes` made positive.

    An empty row of shape `(0,)`, such as `[]`, takes the dtype and shape of the other rows. If
    the caller will convert them to a `dtype`, each keeps its own, as promotion could round it.
    """
    tensors = [as_tensor(value, field, row, dtype) for row, value in enumerate(rows)]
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
    if dtype is None:
        dtype = _common_dtype(tensors, nonempty, field)
        tensors = [tensor.to(dtype) for tensor in tensors]
    else:
        _require_one_device(tensors, nonempty, field)
    filler = first.new_empty(fixed_sizes, dtype=dtype)
    return [filler if tensor.shape == (0,) else tensor for tensor in tensors], axes


def _require_one_device(tensors: Sequence[Tensor], rows: Sequence[int], field: Field) -> None:
    first = tensors[rows[0]]
    for row in rows:
        if tensors[row].device != first.device:
            raise field.error(
                f"{field.sample(rows[0])} is on {first.device} but {field.sample(row)} is on "
                f"{tensors[row].device}. Move them to one device."
            )


def _common_dtype(tensors: Sequence[Tensor], rows: Sequence[int], field: Field) -> torch.dtype:
    """The promoted dtype of the given rows, which must share a device."""
    _require_one_device(tensors, rows, field)
    first = tensors[rows[0]]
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


def stack_values(values: Sequence[Any], field: Field) -> Any:
    """Arrays and numbers -> `(B, *)`; strings stay as they are."""
    first, kinds = values[0], set(map(type, values))
    if type(None) in kinds:
        raise field.is_none(next(row for row, value in enumerate(values) if value is None))
    if isinstance(first, (str, bytes)):
        return values[:]
    if kinds == {Tensor} and first.layout == torch.strided and not _is_shared(first, len(values)):
        with suppress(RuntimeError):  # the checks below say what is wrong
            return torch.stack(list(values))
    if isinstance(first, (Tensor, np.ndarray)):
        return _stack_arrays(values, field)
    try:
        if kinds == {int}:
            return torch.from_numpy(np.fromiter(values, np.int64, len(values)))
        # Beyond numbers, this finds the types that a user has registered with torch.
        return default_collate(list(values))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        row = next((i for i, value in enumerate(values) if not isinstance(value, NUMBERS)), None)
        if row is None:
            raise field.error(f"these numbers fit no tensor ({error}). Use keep().") from None
        raise field.error(
            f"{field.sample(row)} is {describe(values[row])}, which cannot be stacked. Convert "
            "it to a tensor or a number in every sample, or wrap the field in keep()."
        ) from None


def _is_shared(tensor: Tensor, count: int) -> bool:
    return get_worker_info() is not None and tensor.nbytes * count >= _SHARED_BYTES


def _stack_arrays(values: Sequence[Any], field: Field) -> Tensor:
    tensors = [as_tensor(value, field, row) for row, value in enumerate(values)]
    shape = tensors[0].shape
    for row, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise field.error(
                f"{field.sample(0)} has shape {tuple(shape)} but {field.sample(row)} has shape "
                f"{tuple(tensor.shape)}. Wrap the field in pad() or chain(), name it in a "
                "Collator, or make them equal."
            )
    dtype = _common_dtype(tensors, range(len(tensors)), field)
    if _is_shared(tensors[0], len(tensors)) and all(
        tensor.dtype == dtype and tensor.is_cpu and not tensor.requires_grad for tensor in tensors
    ):
        return default_collate(tensors)
    return torch.stack(tensors)


def moved_with_source(tensor: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Moves a tensor so that `on_host` can read it later without waiting for the device."""
    moved = move(tensor)
    if moved is not tensor and tensor.is_cpu:
        vars(moved)["_source"] = tensor, _version_of(moved)
    return moved


def on_host(tensor: Tensor) -> Tensor:
    source, version = vars(tensor).get("_source", (None, None))
    return source if source is not None and version == _version_of(tensor) else tensor.cpu()


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Sends what was worked out on the host, without waiting for the device."""
    tensor = torch.as_tensor(values)
    staged = tensor.pin_memory() if device.type == "cuda" else tensor  # Else the copy would wait.
    return moved_with_source(tensor, lambda _: staged.to(device, non_blocking=is_async(device)))


def is_async(device: torch.device) -> bool:
    """Whether a copy to it is safe without waiting. On MPS it may read memory that is gone."""
    return device.type not in ("cpu", "mps")


def _version_of(tensor: Tensor) -> int | None:
    """It rises with each change in place. A tensor made under inference mode has none."""
    return None if tensor.is_inference() else tensor._version  # noqa: SLF001
