"""Gathers the results of all ranks, in the order of the dataset."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_collate.errors import InputError


def gather_in_order(outputs: Any, indices: Iterable[int]) -> Any:
    """Every rank's outputs, in the order of the dataset and each sample's once, on every rank.

    Ranks hold different numbers of samples, on which `all_gather` aborts. All ranks must call it.

    Args:
        outputs: This rank's tensor `(n, *)`, or list of `n` values.
        indices: The dataset index of each, collected from `batch_info.indices`. One that comes
            twice, from a filler or a tensor-parallel peer, counts once.

    Returns:
        A tensor `(N, *)` on the device of `outputs`, or a list.

    Raises:
        InputError: If there are not as many indices as outputs.

    >>> gather_in_order(torch.tensor([0.5, 0.25]), [1, 0]).tolist()
    [0.25, 0.5]
    """
    numbers = [int(index) for index in indices]
    if len(numbers) != len(outputs):
        raise InputError(f"gather_in_order got {len(outputs)} outputs for {len(numbers)} indices")
    if not isinstance(outputs, torch.Tensor):
        return from_all_ranks(list(zip(numbers, outputs, strict=True)))
    # A rank that has left out its filler may hold an empty tensor of any shape.
    shares = [share for share in _shares((numbers, outputs.detach().cpu().clone())) if share[0]]
    _, firsts = np.unique([index for share in shares for index in share[0]], return_index=True)
    return torch.cat([share[1] for share in shares] or [outputs])[firsts].to(outputs.device)


def from_all_ranks(indexed: list[tuple[int, Any]]) -> list[Any]:
    """Every rank's `(dataset index, value)` pairs, as one value an index, in their order."""
    values = dict(reversed(list(chain.from_iterable(_shares(indexed)))))
    return [values[index] for index in sorted(values)]


def _shares(own: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    shares = [None] * dist.get_world_size()
    with torch.inference_mode(False):  # the collective writes into tensors of its own
        dist.all_gather_object(shares, own)
    return shares
