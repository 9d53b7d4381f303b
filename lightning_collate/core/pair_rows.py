"""The ready collator for pairs of token ids in shared rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_collate.core.errors import Field
from lightning_collate.core.pairs import split_pairs
from lightning_collate.core.rows import RowLength, row_layouts
from lightning_collate.core.sequences import token_ids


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
