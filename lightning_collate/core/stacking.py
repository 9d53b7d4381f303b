"""Fields with no recipe: stacked as `default_collate` does, with better errors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from lightning_collate.core.arrays import NUMBERS, as_tensor, describe
from lightning_collate.core.errors import Field
from lightning_collate.core.shapes import common_dtype

# In a worker, default_collate stacks straight into shared memory. That saves a copy of a large
# batch, but costs a small one a file descriptor.
_SHARED_BYTES = 1 << 20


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
                f"{tuple(tensor.shape)}. Wrap the field in pad() or chain(), or make them equal."
            )
    dtype = common_dtype(tensors, range(len(tensors)), field)
    if _is_shared(tensors[0], len(tensors)) and all(
        tensor.dtype == dtype and tensor.is_cpu and not tensor.requires_grad for tensor in tensors
    ):
        return default_collate(tensors)
    return torch.stack(tensors)
