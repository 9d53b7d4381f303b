"""The soft targets of MixUp and CutMix."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import prefer_numpy
from lightning_collate.core.errors import CollateError, Field

_FEW_CLASSES = 256


def soft_targets(labels: Tensor, num_classes: int, shift: int, lam: float | Tensor) -> Tensor:
    """`(B, num_classes)`: `lam` of each sample's label, and the rest of that `shift` before it."""
    if (
        isinstance(lam, float)
        and (soft := _mixed_classes(labels, num_classes, shift, lam)) is not None
    ):
        return soft
    own = _class_weights(labels, num_classes)
    partner = own.roll(shift, 0)
    return partner.lerp_(own, lam[:, None]) if isinstance(lam, Tensor) else partner.lerp_(own, lam)


def _mixed_classes(labels: Tensor, num_classes: int, shift: int, lam: float) -> Tensor | None:
    """Soft targets of a few valid classes on the CPU, where NumPy's calls cost less. Else None."""
    own = prefer_numpy(labels)
    if num_classes > _FEW_CLASSES or type(own) is not np.ndarray or own.ndim != 1:
        return None
    if own.dtype != np.int64 or not 0 <= own[own.argmin()] <= own[own.argmax()] < num_classes:
        return None
    soft = _one_hot_rows(num_classes).take(own, 0)
    partner = np.concatenate([soft[-shift:], soft[:-shift]])
    soft -= partner
    soft *= np.float32(lam)
    soft += partner
    return torch.from_numpy(soft)


@lru_cache(maxsize=4)
def _one_hot_rows(num_classes: int) -> np.ndarray:
    return np.eye(num_classes, dtype=np.float32)


def _class_weights(labels: Tensor, num_classes: int) -> Tensor:
    if labels.shape[1:] == (num_classes,):
        return labels.float()
    if labels.ndim != 1 or labels.is_floating_point():
        raise CollateError(
            f"labels are {labels.dtype} of shape {tuple(labels.shape)}. Soft targets need class "
            f"numbers (B,), or class weights (B, {num_classes})."
        )
    weights = labels.new_zeros((labels.shape[0], num_classes), dtype=torch.float32)
    try:
        return weights.scatter_(1, labels.long().unsqueeze(1), 1.0)
    except (RuntimeError, IndexError):
        for row, label in enumerate(labels.tolist()):
            if not 0 <= label < num_classes:
                raise CollateError(
                    f"{Field('', range(len(labels))).sample(row)} has the label {label}, outside "
                    f"0 to {num_classes - 1}. Correct it, or raise num_classes."
                ) from None
        raise
