"""What ranks tell each other beside training: their results, in the order of the dataset."""

from collections.abc import Iterable
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from lightning_collate.errors import InputError

_side_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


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


def side_group() -> Any:
    """A process group on the CPU beside that of training, or `None` if there is none.

    What ranks agree on here neither waits for a device nor queues behind gradients. All ranks make
    it together, at their first call.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (world := dist.group.WORLD) not in _side_groups:
        _side_groups[world] = dist.new_group(backend="gloo") if dist.is_gloo_available() else world
    return _side_groups[world]


def largest_of_all_ranks(numbers: list[int]) -> list[int]:
    if (group := side_group()) is None:
        return numbers
    with torch.inference_mode(False):
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.tolist()


def _shares(own: Any) -> list[Any]:
    if (group := side_group()) is None:
        return [own]
    shares = [None] * dist.get_world_size()
    with torch.inference_mode(False):  # the collective writes into tensors of its own
        dist.all_gather_object(shares, own, group)
    return shares
