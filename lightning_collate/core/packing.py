"""The packing kernel: rows to a `PackedSequence`, with no padded copy in between."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.arrays import long_numpy_rows, numpy_view
from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.errors import Field
from lightning_collate.core.padding import prefix_mask

# From this size on, sending each row to its places beats chaining the rows and gathering.
_LONG_ROW_BYTES = 4096


class PackOrder:
    """The order of a pack of rows with these positive lengths: longest first, ties as given."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.sorted_indices = (-lengths).argsort(kind="stable")
        self.unsorted_indices = np.empty_like(self.sorted_indices)
        self.unsorted_indices[self.sorted_indices] = np.arange(len(lengths))
        self.batch_sizes = len(lengths) - np.bincount(lengths)[:-1].cumsum()

    def gather(self, values: Tensor, starts: np.ndarray, stride: int = 1) -> Tensor:
        """The pack's data, where step `t` of row `i` is `values[starts[i] + t * stride]`."""
        steps = np.arange(0, len(self.batch_sizes) * stride, stride)
        cells = steps[:, None] + starts[self.sorted_indices]
        index = cells[prefix_mask(self.batch_sizes, len(starts))]
        array = numpy_view(values)
        if array is None:
            return values.index_select(0, torch.from_numpy(index).to(values.device))
        return torch.from_numpy(array.take(index, axis=0))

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
            order = [indices.to(data.device) for indices in order]
        return PackedSequence(data, torch.from_numpy(self.batch_sizes), *order)


def pack_rows(rows: Sequence[Any], field: Field) -> PackedSequence:
    views = long_numpy_rows(rows, _LONG_ROW_BYTES)
    if views is None:
        return pack_flat(chain_rows(rows, field), field)
    order = _order(np.fromiter(map(len, views), np.int64, len(views)), field)
    return order.sequence(order.scatter(views))


def pack_flat(flat: Flat, field: Field) -> PackedSequence:
    order = _order(flat.lengths, field)
    return order.sequence(order.gather(flat.values, flat.lengths.cumsum() - flat.lengths))


def _order(lengths: np.ndarray, field: Field) -> PackOrder:
    if np.count_nonzero(lengths) < len(lengths):
        raise field.error(
            f"{field.sample(int(lengths.argmin()))} has length 0, and a PackedSequence cannot "
            "hold an empty row. Drop the sample, give it one step, or use pad()."
        )
    return PackOrder(lengths)
