"""The pure half of MixUp and CutMix: apply parameters that are already drawn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import empty

# Blending goes by blocks of about this many elements, so that each stays in the cache between
# being gathered and being blended, and no temporary is as large as the batch.
_BLOCK_ELEMENTS = 1 << 16


class Mix(NamedTuple):
    """For each sample: its partner, its own share, and whether it is cut rather than blended.

    `boxes` is `(B, 4)`: top, bottom, left and right of what a cut sample takes from its partner.
    """

    partners: np.ndarray
    lam: np.ndarray
    cut: np.ndarray
    boxes: np.ndarray


def mix_images(images: Tensor | Sequence[Tensor], mix: Mix) -> Tensor:
    """A stacked batch, or equal images not yet stacked -> a new mixed `(B, *)` of their dtype."""
    weights = np.where(mix.cut, 1.0, mix.lam)
    if (weights == 1).all():
        mixed = images.clone() if isinstance(images, Tensor) else torch.stack(list(images))
    elif isinstance(images, Tensor) and (images.requires_grad or not images.is_cpu):
        partners = images[torch.from_numpy(mix.partners).to(images.device)]
        mixed = _blend(images, partners, weights).to(images.dtype)
    else:
        mixed = _blend_blocks(list(images), mix.partners.tolist(), weights)
    _paste_boxes(mixed, images, mix)
    return mixed


def _blend_blocks(images: list[Tensor], partners: list[int], weights: np.ndarray) -> Tensor:
    first = images[0]
    mixed = empty((len(images), *first.shape), first)
    step = max(1, _BLOCK_ELEMENTS // max(1, first.numel()))
    for start in range(0, len(images), step):
        block = slice(start, start + step)
        own = _stacked(images[block])
        other = _stacked([images[partner] for partner in partners[block]])
        if first.is_floating_point():
            torch.lerp(other, own, _weight(weights[block], own), out=mixed[block])
        else:
            mixed[block] = _blend(own, other, weights[block])
    return mixed


def _stacked(images: list[Tensor]) -> Tensor:
    return images[0][None] if len(images) == 1 else torch.stack(images)


def _blend(own: Tensor, other: Tensor, weights: np.ndarray) -> Tensor:
    if own.is_floating_point():
        return torch.lerp(other, own, _weight(weights, own))
    own = own.float()
    return other.float().lerp_(own, _weight(weights, own)).round_()


def _weight(weights: np.ndarray, like: Tensor) -> Any:
    if (weights == weights[0]).all():
        return float(weights[0])
    return torch.from_numpy(weights).to(like).view(-1, *[1] * (like.ndim - 1))


def _paste_boxes(mixed: Tensor, images: Tensor | Sequence[Tensor], mix: Mix) -> None:
    if not mix.cut.any():
        return
    if isinstance(images, Tensor) and mix.cut.all() and (mix.boxes == mix.boxes[0]).all():
        top, bottom, left, right = mix.boxes[0].tolist()
        partners = torch.from_numpy(mix.partners).to(images.device)
        mixed[..., top:bottom, left:right] = images[..., top:bottom, left:right][partners]
        return
    for row in np.flatnonzero(mix.cut).tolist():
        top, bottom, left, right = mix.boxes[row].tolist()
        partner = images[int(mix.partners[row])]
        mixed[row, ..., top:bottom, left:right] = partner[..., top:bottom, left:right]
