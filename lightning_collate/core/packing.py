"""The packing kernel: rows to a `PackedSequence`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.errors import Field
from lightning_collate.core.padding import prefix_mask
from lightning_collate.core.shapes import long_numpy_rows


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
            return values.index_select(0, torch.from_numpy(index).to(values.device))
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
            order = [indices.to(data.device) for indices in order]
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
