"""The loss that matches a mixed batch."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_collate.errors import InputError


def mixup_loss(
    logits: Tensor,
    targets: Tensor | Sequence[Any],
    *,
    label_smoothing: float = 0.0,
    multi_label: bool = False,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Cross-entropy for mixed or plain targets, so that one call serves training and validation.

    Args:
        logits: `(B, C)`.
        targets: `(y, y_partner, lam)` from a `MixupCollator`, soft targets `(B, C)`, or class
            numbers `(B,)`.
        label_smoothing: Move the targets this far toward uniform, from 0 to 1.
        multi_label: Targets are multi-hot `(B, C)`, and a sample's loss is its mean binary
            cross-entropy.
        reduction: How the samples' losses are combined.

    Returns:
        A scalar, or `(B,)` with `reduction="none"`. Half-precision logits give a float32 loss.

    Raises:
        InputError: `reduction` is unknown, or multi-label targets are not shaped like the logits.

    Examples:
        >>> logits, y = torch.tensor([[2.0, 0.0]]), torch.tensor([0])
        >>> mixup_loss(logits, y), mixup_loss(logits, (y, 1 - y, 0.5))
        (tensor(0.1269), tensor(1.1269))
    """
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if logits.dtype in (torch.float16, torch.bfloat16):
        logits = logits.float()
    if isinstance(targets, Tensor):
        losses = _losses(logits, targets, label_smoothing, multi_label)
    else:
        y, y_partner, lam = targets
        own = _losses(logits, y, label_smoothing, multi_label)
        losses = lam * own + (1 - lam) * _losses(logits, y_partner, label_smoothing, multi_label)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def smoothed(targets: Tensor, smoothing: float, multi_label: bool) -> Tensor:
    """Move `(B, C)` targets toward uniform: over the classes, or over each class's yes and no."""
    if not smoothing:
        return targets
    return targets * (1 - smoothing) + smoothing / (2 if multi_label else targets.shape[1])


def _losses(logits: Tensor, targets: Tensor, smoothing: float, multi_label: bool) -> Tensor:
    is_soft = targets.shape == logits.shape
    if multi_label and not is_soft:
        raise InputError(
            f"multi_label needs targets shaped like the logits, {tuple(logits.shape)}, not "
            f"{tuple(targets.shape)}."
        )
    if not is_soft:
        targets = targets.long()
    elif not targets.is_floating_point() or targets.itemsize < logits.itemsize:
        targets = targets.to(logits.dtype)
    if multi_label:
        targets = smoothed(targets, smoothing, multi_label)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")
