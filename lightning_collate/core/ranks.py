"""Gathers the results of all ranks, in the order of the dataset."""

from itertools import chain
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist


def from_all_ranks(indexed: list[tuple[int, Any]]) -> list[Any]:
    """Every rank's `(dataset index, value)` pairs, as the values in the order of the dataset."""
    shares: list[Any] = [indexed]
    if dist.is_available() and dist.is_initialized():
        shares = [None] * dist.get_world_size()
        with torch.inference_mode(False):  # the collective writes into tensors of its own
            dist.all_gather_object(shares, indexed)
    return [value for _, value in sorted(chain.from_iterable(shares), key=itemgetter(0))]
