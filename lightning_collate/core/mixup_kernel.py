"""The kernel of MixUp and CutMix: applies parameters that are already drawn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import empty

# Images of this many elements are blended one by one: they need no stacking first, and what is
# computed on the way stays in the cache. Smaller ones would spend their time on the calls.
LARGE_IMAGE = 1 << 14


class Share(NamedTuple):
    """How much of a sample is kept, `lam`. With a `box`, CutMix replaces those rows and columns."""

    lam: float = 1.0
    box: tuple[slice, slice] | None = None


class Mix(NamedTuple):
    """Sample `i` mixes with sample `i - shift`, around the batch. One share for all, or one each.

    With a random shift every other sample is equally likely as the partner, and slices
    serve where a permutation would need a copy.
    """

    shift: int
    shares: list[Share]


def mix_images(images: Tensor | Sequence[Tensor], mix: Mix) -> Tensor:
    """A stacked batch, or equal CPU images not yet stacked -> a new `(B, *)` of their dtype."""
    weights = [1.0 if share.box else share.lam for share in mix.shares]
    if min(weights) == 1:
        mixed = images.clone() if isinstance(images, Tensor) else torch.stack(list(images))
    elif isinstance(images, Tensor) and (images.requires_grad or not images.is_cpu):
        mixed = _blend(images, images.roll(mix.shift, 0), weights).to(images.dtype)
    elif isinstance(images, Tensor) and images.numel() < LARGE_IMAGE * images.shape[0]:
        mixed, k = empty(images.shape, images), mix.shift
        head, tail = (weights[:k], weights[k:]) if len(weights) > 1 else (weights, weights)
        sizes = [k, images.shape[0] - k]  # one split costs less than two slices
        target, own = mixed.split_with_sizes(sizes), images.split_with_sizes(sizes)
        other = images.split_with_sizes(sizes[::-1])
        _blend_into(target[0], own[0], other[1], head)
        _blend_into(target[1], own[1], other[0], tail)
    else:
        rows = list(images)
        mixed = empty((len(rows), *rows[0].shape), rows[0])
        for i, image in enumerate(mixed.unbind()):
            _blend_into(image, rows[i], rows[i - mix.shift], [weights[i % len(weights)]])
    if any(share.box for share in mix.shares):
        _paste_boxes(mixed, images, mix)
    return mixed


def _blend(own: Tensor, other: Tensor, weights: list[float]) -> Tensor:
    if own.is_floating_point():
        return torch.lerp(other, own, _weight(weights, own))
    own = own.float()
    return other.float().lerp_(own, _weight(weights, own)).round_()


def _blend_into(target: Tensor, own: Tensor, other: Tensor, weights: list[float]) -> None:
    if own.is_floating_point():
        torch.lerp(other, own, _weight(weights, own), out=target)
    else:  # NumPy narrows floats to bytes several times faster than torch
        np.copyto(target.numpy(), _blend(own, other, weights).numpy(), casting="unsafe")


def _weight(weights: list[float], like: Tensor) -> Any:
    if len(weights) == 1:
        return weights[0]
    return like.new_tensor(weights).view(-1, *[1] * (like.ndim - 1))


def _paste_boxes(mixed: Tensor, images: Tensor | Sequence[Tensor], mix: Mix) -> None:
    if isinstance(images, Tensor) and len(mix.shares) == 1 and (box := mix.shares[0].box):
        mixed[..., *box] = images[..., *box].roll(mix.shift, 0)
        return
    for row in range(len(images)):
        if box := mix.shares[row % len(mix.shares)].box:
            mixed[row, ..., *box] = images[row - mix.shift][..., *box]
