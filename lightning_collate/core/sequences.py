"""Ready collators for sequences, and their batches.

The batches are NamedTuples, since those survive workers, pinning and device moves.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.arrays import (
    first_fraction,
    prefer_numpy,
    stack_values,
    to_device,
    to_torch,
)
from lightning_collate.core.containers import split_pairs
from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.kernels import (
    Chained,
    Flat,
    PackOrder,
    Padding,
    WidthRule,
    chain_rows,
    pack_flat,
    pack_rows,
)
from lightning_collate.core.rows import RowLength, row_layouts

_right_padding = lru_cache(maxsize=16)(Padding)  # building one takes longer than looking it up


class PackedBatch(NamedTuple):
    """`(sequences, labels)`; the int64 labels `(B,)` are in the order of the samples."""

    sequences: PackedSequence
    labels: Tensor


class Seq2SeqBatch(NamedTuple):
    """`((X, Y), Y)`: int64, batch first and right-padded. Both Ys are one tensor."""

    inputs: tuple[Tensor, Tensor]
    targets: Tensor

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Seq2SeqBatch":
        """With `move` applied to each tensor, and to Y only once."""
        x, y = map(move, self.inputs)
        return Seq2SeqBatch((x, y), y if self.targets is self.inputs[1] else move(self.targets))

    def pin_memory(self) -> "Seq2SeqBatch":
        return self.moved(lambda tensor: tensor.pin_memory())


class Seq2SeqRows(NamedTuple):
    """Pairs in shared rows, all int64. It is no `((X, Y), Y)`, so no model mistakes it for one.

    Attributes:
        source: `(R, S)` ids.
        source_positions: `(R, S)`, from 0 in each sentence.
        source_segments: `(R, S)`, the pair's place in the batch, and -1 on padding.
        target: `(R, T)` ids to predict.
        target_positions: `(R, T)`.
        target_segments: `(R, T)`.
        decoder_input: `(R, T)`, each target sentence shifted right, after an SOS of its own.
    """

    source: Tensor
    source_positions: Tensor
    source_segments: Tensor
    target: Tensor
    target_positions: Tensor
    target_segments: Tensor
    decoder_input: Tensor


def pad_collate(batch: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Right-pad sequences with 0, and give their lengths.

    Args:
        batch: Arrays `(T, *)`.

    Returns:
        `(padded, lengths)`: `(B, Tmax, *)`, in which floats are float32, and int64 `(B,)`.

    Raises:
        CollateError: The batch is empty, or rows differ in more than their length.

    Examples:
        >>> padded, lengths = pad_collate([[0.5, 1.5], [2.5]])
        >>> padded.tolist(), lengths.tolist()
        ([[0.5, 1.5], [2.5, 0.0]], [2, 1])
    """
    padded, lengths, _ = _right_padding(0).pad(batch, Field.of(batch))
    return padded.float() if padded.is_floating_point() else padded, torch.from_numpy(lengths)


def collate_variable_length(sequences: Sequence[Any], pad_id: float = 0) -> tuple[Tensor, Tensor]:
    """Right-pad sequences, and give their mask.

    Args:
        sequences: Arrays `(T, *)`.
        pad_id: What the padding holds. Real data may hold it too.

    Returns:
        `(padded, mask)`: `(B, Tmax, *)` in the rows' dtype, and bool `(B, Tmax)`, True on data.

    Raises:
        CollateError: The batch is empty, rows differ in more than their length, or their dtype
            cannot hold `pad_id`.

    Examples:
        >>> padded, mask = collate_variable_length([[5, 0], [7]])
        >>> padded.tolist(), mask.tolist()
        ([[5, 0], [7, 0]], [[True, True], [True, False]])
    """
    field, padding = Field.of(sequences), _right_padding(pad_id)
    padded, lengths, mask = padding.pad(sequences, field)
    return padded, padding.mask(lengths, field).to(padded.device) if mask is None else mask


def pad_and_pack(batch: Sequence[Any]) -> PackedBatch:
    """Pack `(sequence, label)` pairs for an RNN. They need not be sorted by length.

    Args:
        batch: Pairs of an array `(T, *)` and a class number.

    Returns:
        `(sequences, labels)`: a `PackedSequence`, and int64 `(B,)` in the order of the samples.

    Raises:
        CollateError: A sample is not a pair, a sequence is empty, or a label is no whole number.

    Examples:
        >>> sequences, labels = pad_and_pack([([1], 0), ([2, 3], 1)])
        >>> sequences.data.tolist(), sequences.batch_sizes.tolist(), labels.tolist()
        ([2, 1, 3], [2, 1], [0, 1])
    """
    field = Field.of(batch)
    rows, labels = split_pairs(batch, field)
    if isinstance(rows, Chained):
        sequences = pack_flat(_widened(rows), field.child(0))
    else:
        sequences = pack_rows(rows, field.child(0))
    return PackedBatch(sequences, integer_labels(labels, field.child(1)))


def pad_batch(
    batch: Sequence[Any],
    pad_id: int = 0,
    *,
    multiple: int = 1,
    widths: Iterable[int] | None = None,
) -> Seq2SeqBatch:
    """Right-pad `(source, target)` pairs of token ids, each side to its own longest row.

    Args:
        batch: Pairs of ids `(S,)` and `(T,)`.
        pad_id: What the padding holds.
        multiple: Round each width up to a multiple of this.
        widths: Pad to the smallest of these that fits.

    Returns:
        `((X, Y), Y)`: int64 `(B, Smax)` and `(B, Tmax)`. Both Ys are one tensor, not shifted.

    Raises:
        CollateError: A sample is not a pair, holds fractions, or is longer than every width.

    Examples:
        >>> (x, y), targets = pad_batch([([1, 5, 2], [6, 2]), ([1, 2], [2])])
        >>> x.tolist(), y.tolist(), targets is y
        ([[1, 5, 2], [1, 2, 0]], [[6, 2], [2, 0]], True)
    """
    field, padding = Field.of(batch), _right_padding(pad_id)
    if multiple != 1 or widths is not None:
        padding = replace(padding, rules=(WidthRule.checked(multiple, widths),))
    sources, targets = split_pairs(batch, field)
    x = _pad_ids(sources, padding, field.child(0))
    y = _pad_ids(targets, padding, field.child(1))
    return Seq2SeqBatch((x, y), y)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[float],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack a padded batch as torch does, but take `lengths` on any device and check them.

    Args:
        input: `(T, B, *)`, or `(B, T, *)` if `batch_first`. Gradients flow through.
        lengths: `(B,)`, each from 1 to T.
        batch_first: Whether the batch axis comes before the time axis.
        enforce_sorted: Require the longest row first. If False, the rows are sorted here.

    Returns:
        A `PackedSequence` with data `(sum(lengths), *)`.

    Raises:
        CollateError: `input` is empty, or `lengths` has the wrong shape, range or order.

    Examples:
        >>> packed = pack_padded_sequence(torch.tensor([[1, 2], [3, 0]]), [2, 1], batch_first=True)
        >>> packed.data.tolist(), packed.batch_sizes.tolist()
        ([1, 3, 2], [2, 1])
    """
    if input.ndim < 2 or input.numel() == 0:
        raise CollateError(
            f"input has shape {tuple(input.shape)}; packing needs a time axis, a batch axis and "
            "at least one element."
        )
    steps, count = input.shape[1::-1] if batch_first else input.shape[:2]
    sizes = _checked_lengths(lengths, count, steps)
    if enforce_sorted and (sizes[1:] > sizes[:-1]).any():
        raise CollateError(
            "lengths are not sorted in decreasing order. Sort the batch, or pass "
            "enforce_sorted=False."
        )
    order, rows = PackOrder(sizes), np.arange(count)
    starts, stride = (rows * steps, 1) if batch_first else (rows, count)
    data = order.gather(prefer_numpy(input.flatten(0, 1)), starts, stride)
    if enforce_sorted:
        return PackedSequence(data, torch.from_numpy(order.batch_sizes))
    return order.sequence(data)


def unpacked(like: PackedSequence, data: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
    """Packed `data` as `(T, B, *)` and its mask `(T, B)`. Torch's own waits for a GPU."""
    sizes = like.batch_sizes.numpy()
    sizes = np.pad(sizes, (0, (steps or len(sizes)) - len(sizes)))
    real = np.arange(sizes[0]) < sizes[:, None]
    cells, mask = (to_device(each, data.device) for each in (np.flatnonzero(real), real))
    padded = data.new_zeros(real.size, *data.shape[1:]).index_copy(0, cells, data)
    padded = padded.unflatten(0, real.shape)
    if like.unsorted_indices is None:
        return padded, mask
    return padded.index_select(1, like.unsorted_indices), mask.index_select(
        1, like.unsorted_indices
    )


def _checked_lengths(lengths: Any, count: int, steps: int) -> np.ndarray:
    if isinstance(lengths, Tensor):
        lengths = lengths.tolist()
    elif isinstance(lengths, (list, tuple)):
        lengths = [n.tolist() if isinstance(n, Tensor) else n for n in lengths]
    try:
        sizes = np.trunc(np.array(lengths, np.float64))
    except (TypeError, ValueError):
        raise CollateError("lengths must be a 1-D list or tensor of numbers.") from None
    if sizes.shape != (count,):
        raise CollateError(
            f"lengths has shape {sizes.shape}; it must be 1-D, one for each of {count} samples."
        )
    valid = (sizes > 0) & (sizes <= steps)
    if not valid.all():
        row = int(valid.argmin())
        raise CollateError(
            f"sample {row} has length {sizes[row]:.0f}; each must be from 1 to {steps}, the size "
            "of the time axis."
        )
    return sizes.astype(np.int64)


def _widened(column: Chained) -> Flat:
    values = column.values
    if values.dtype.kind in "iu":  # stored narrow; embeddings and losses want int64
        values = values.astype(np.int64, copy=False)
    return Flat(values, column.lengths.astype(np.int64, copy=False))


def _pad_ids(rows: Any, padding: Padding, field: Field) -> Tensor:
    return padding.pad_flat(token_ids(rows, field), field)


def token_ids(rows: Any, field: Field) -> Flat:
    """Rows of whole numbers, end to end as int64."""
    flat = _widened(rows) if isinstance(rows, Chained) else chain_rows(rows, field)
    if flat.values.dtype == np.int64:
        return flat
    if not to_torch(flat.values).is_floating_point():
        return Flat(prefer_numpy(to_torch(flat.values).long()), flat.lengths)
    rows = list(rows)  # read again, as float32 has rounded the large ids
    exact = to_torch(chain_rows(rows, field, torch.float64).values)
    if (step := first_fraction(exact)) is not None:
        row = int(flat.lengths.cumsum().searchsorted(step, side="right"))
        raise field.error(
            f"{field.sample(row)} has values that are not whole numbers, so not token ids. "
            "Use collate with pad() for features."
        )
    return chain_rows(rows, field, torch.int64)


def pairs_in_rows(
    batch: Sequence[Any], row_length: RowLength, pad_id: int = 0, sos_id: int = 1
) -> Seq2SeqRows:
    """Lay `(x, y)` pairs of token ids into rows, in order.

    >>> rows = pairs_in_rows([([1, 5, 2], [6, 2]), ([1, 2], [7, 2])], row_length=5)
    >>> rows.target.tolist(), rows.decoder_input.tolist()
    ([[6, 2, 7, 2, 0]], [[1, 6, 1, 7, 0]])
    """
    field = Field.of(batch)
    x, y = (token_ids(side, field.child(n)) for n, side in enumerate(split_pairs(batch, field)))
    sources, targets = row_layouts([x.lengths, y.lengths], row_length)
    target, positions = targets.lay(y.values, pad_id), targets.positions
    shifted = target.roll(1, dims=1).masked_fill_(positions == 0, sos_id)
    return Seq2SeqRows(
        sources.lay(x.values, pad_id),
        sources.positions,
        sources.segments,
        target,
        positions,
        targets.segments,
        shifted.masked_fill_(~targets.mask, pad_id),
    )


def integer_labels(labels: Any, field: Field) -> Tensor:
    """Class numbers -> int64 `(B, *)`."""
    if isinstance(labels, np.ndarray) and labels.dtype == np.int64:
        return torch.from_numpy(labels)
    stacked = stack_values(list(labels), field)
    if not isinstance(stacked, Tensor):
        raise field.error(f"{field.sample(0)} has the label {labels[0]!r}. Number the classes.")
    if not stacked.is_floating_point():
        return stacked.long()
    rows = [
        label[None] if isinstance(label, Tensor) else np.asarray(label)[None] for label in labels
    ]
    exact = to_torch(chain_rows(rows, field, torch.float64).values)  # stacking may round
    if (row := first_fraction(exact)) is not None:
        raise field.error(
            f"{field.sample(row)} has the label {labels[row]}, which is not a class number. For "
            "other targets use collate with (pack(x), y)."
        )
    return to_torch(chain_rows(rows, field, torch.int64).values)
