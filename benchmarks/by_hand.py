"""Padding as people write it: the usual way, and the expert's. Each gives `(padded, mask)`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def pad_and_mask(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(list(rows), batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def three_lines(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """One `cat`, a mask, and one `masked_scatter_`."""
    lengths, flat = torch.tensor([row.shape[0] for row in rows]), torch.cat(list(rows))
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    cells = mask if flat.ndim == 1 else mask[..., None]
    return flat.new_zeros(mask.shape + flat.shape[1:]).masked_scatter_(cells, flat), mask
