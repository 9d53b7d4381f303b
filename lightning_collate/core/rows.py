"""The kernel for shared rows: several samples lie one after another in each row of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.errors import Field
from lightning_collate.core.kernels import (
    Flat,
    Padding,
    WidthRule,
    positive_int,
    prefix_mask,
    row_positions,
)
from lightning_collate.errors import InputError

RowLength = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class RowLayout:
    """Where one side of a batch's samples lies in its rows.

    Attributes:
        lengths: Each sample's length, `(B,)`.
        used: The real cells of each row, `(R,)`. The padding follows them.
        width: The length of the rows.
    """

    lengths: np.ndarray
    used: np.ndarray
    width: int

    def lay(self, values: np.ndarray | Tensor, fill: float = 0) -> Tensor:
        """The samples end to end, `(sum(lengths), *)` -> rows `(R, width, *)`."""
        padding = Padding(fill, rules=(WidthRule(widths=(self.width,)),))
        return padding.pad_flat(Flat(values, self.used), Field("", ()))

    @property
    def mask(self) -> Tensor:
        """Bool `(R, width)`, True on real data."""
        return torch.from_numpy(prefix_mask(self.used, self.width))

    @property
    def positions(self) -> Tensor:
        """Int64 `(R, width)`: each cell's position in its own sample, and 0 on padding."""
        return self.lay(row_positions(self.lengths))

    @property
    def segments(self) -> Tensor:
        """Int64 `(R, width)`: the place in the batch of each cell's sample, and -1 on padding."""
        return self.lay(np.repeat(np.arange(len(self.lengths)), self.lengths), fill=-1)

    @property
    def cu_seqlens(self) -> Tensor:
        """Int32 `(B + 1,)`: where each sample starts in `rows[mask]`, and where the last ends."""
        return torch.from_numpy(np.append(0, self.lengths).cumsum(dtype=np.int32))


def row_layouts(lengths: Any, row_length: RowLength) -> list[RowLayout]:
    """Fill rows with samples of the `(sides, B)` lengths, in order: a layout for each side.

    A sample has the same row on every side. One that is longer than a row must be alone in its
    batch, and its row is then as long as it needs.
    """
    lengths = np.asarray(lengths, np.int64)
    widths = for_each_side(row_length, len(lengths))
    if lengths.shape[1] == 1:
        widths = np.maximum(widths, lengths[:, 0])
    elif (too_long := lengths > widths[:, None]).any():
        side, sample = np.argwhere(too_long)[0]
        field = Field("", range(lengths.shape[1]))
        raise field.error(
            f"{field.sample(sample)} has length {lengths[side, sample]}, beyond row_length="
            f"{widths[side]}. Use longer rows, or truncate with max_length=."
        )
    used = np.add.reduceat(lengths, row_starts(lengths, widths), axis=1)
    return list(map(RowLayout, lengths, used, widths.tolist()))


def for_each_side(row_length: RowLength, sides: int) -> np.ndarray:
    """`row_length`, checked, as `(sides,)`."""
    given: Any = row_length if np.ndim(row_length) else [row_length] * sides
    if len(given) != sides:
        raise InputError(
            f"row_length={list(given)} has {len(given)} lengths for {sides} padded field(s) or "
            "side(s). Give one for each, or one number for all."
        )
    return np.array([positive_int("row_length", length) for length in given])


def row_ends(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each of the `(sides, N)` samples, the end of a row that starts with it."""
    ends = np.full(lengths.shape[1], lengths.shape[1])
    for side, width in zip(lengths, widths, strict=True):
        running = side.cumsum(dtype=np.int64)
        np.minimum(ends, running.searchsorted(running - side + width, side="right"), out=ends)
    return np.maximum(ends, np.arange(1, len(ends) + 1))  # one that is too long gets its own row


def row_starts(lengths: np.ndarray, widths: np.ndarray, most: int | None = None) -> np.ndarray:
    """The first sample of each row, when a row takes samples in order while they fit.

    No other way of keeping the order needs fewer rows. So a plan that lists its samples row after
    row never gets more rows from a collator than it counted.
    """
    ends, starts, start = row_ends(lengths, widths), [], 0
    if most is not None:
        ends = np.minimum(ends, np.arange(len(ends)) + most)
    while start < len(ends):
        starts.append(start)
        start = ends.item(start)
    return np.array(starts, np.int64)


def segment_mask(
    segments: Tensor, key_segments: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """The attention mask that keeps the samples of shared rows apart.

    Pass it as `attn_mask` to `scaled_dot_product_attention`. `nn.MultiheadAttention` and
    `nn.Transformer` take the opposite, for each head:
    `~mask.expand(-1, heads, -1, -1).flatten(0, 1)`.

    Args:
        segments: `(R, Lq)`, the sample of each query, and -1 on padding, as from `track_batch`.
        key_segments: `(R, Lk)`, the same for the keys of cross-attention.
        causal: Also hide later positions.

    Returns:
        Bool `(R, 1, Lq, Lk)` on the device of `segments`, True where attention is allowed. Padding
        may attend to any key, so that no softmax is empty; no real query attends to padding.

    Examples:
        >>> segment_mask(torch.tensor([[0, 0, 1]]), causal=True).int().tolist()
        [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]
    """
    queries = segments[:, None, :, None]
    keys = (segments if key_segments is None else key_segments)[:, None, None, :]
    mask = (queries == keys) | (queries < 0)
    return mask.tril() if causal else mask
