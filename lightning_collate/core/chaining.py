"""The chaining kernel: rows end to end. Short rows are padded and packed from this form."""

import struct
from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import TORCH_DTYPES, prefer_numpy
from lightning_collate.core.errors import Field
from lightning_collate.core.shapes import aligned_tensors


class Flat(NamedTuple):
    """`values` `(sum(lengths), *)`, which alias no sample, and int64 `lengths` `(B,)`.

    The values are a tensor only when NumPy cannot hold them.
    """

    values: np.ndarray | Tensor
    lengths: np.ndarray


def chain_rows(rows: Sequence[Any], field: Field) -> Flat:
    """Rows `(T, *)` of any kind -> one new array, in the promoted dtype."""
    try:
        flat = _chain_alike(rows)
    except (RuntimeError, TypeError, ValueError, OverflowError, struct.error):
        flat = None  # the slow path below converts the rows, or says what is wrong with them
    if flat is not None:
        return flat
    tensors, _ = aligned_tensors(rows, field)
    lengths = np.array([row.shape[0] for row in tensors], np.int64)
    return Flat(prefer_numpy(torch.cat(tensors)), lengths)


def _chain_alike(rows: Sequence[Any]) -> Flat | None:
    """Rows of one plain kind need no Python loop: the call that joins them also checks them."""
    if type(rows[0]) is Tensor:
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
        code = "q" if type(numbers[0]) is int else "f"
        packed = struct.Struct(f"{len(numbers)}{code}").pack(*numbers)
        array = np.frombuffer(bytearray(packed), np.int64 if code == "q" else np.float32)
    elif kinds <= {np.ndarray, np.memmap} and rows[0].dtype in TORCH_DTYPES:
        array = np.concatenate(rows, dtype=rows[0].dtype, casting="no")
    else:
        return None
    return Flat(array, np.fromiter(map(len, rows), np.int64, len(rows)))


def row_positions(lengths: np.ndarray) -> np.ndarray:
    """Each chained row's position in its own sample: `[3, 2]` -> `[0, 1, 2, 0, 1]`."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
