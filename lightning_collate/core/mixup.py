"""MixUp and CutMix as a collator. This half draws the parameters; `mixing` applies them."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_collate.core.batches import MixedBatch, MixedTargets
from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.mixing import Mix, mix_images
from lightning_collate.core.mixup_loss import mixup_loss, smoothed
from lightning_collate.core.pairs import split_pairs
from lightning_collate.core.walk import Walk
from lightning_collate.core.widths import positive_int
from lightning_collate.errors import InputError

__all__ = ["MixupCollator", "mixup_loss"]


@dataclass(eq=False)
class MixupCollator:
    """`(image, label)` pairs -> `(mixed, (y, y_partner, lam))`.

    `mixed = lam * x + (1 - lam) * x[perm]`, in the images' dtype (rounded, for uint8). The draws
    follow torch's default CPU generator. A batch that is not mixed has `lam` 1.

    Args:
        alpha: MixUp draws `lam` from Beta(alpha, alpha); 0 turns MixUp off.
        base_collate: Makes `(images, labels)` of the samples.
        cutmix_alpha: The same for CutMix, whose `lam` is the true share of pixels kept.
        cutmix_prob: The chance of CutMix when both are on.
        prob: The chance of mixing at all.
        per_sample: Draw for each sample instead of once a batch; `lam` is then `(B,)`.
        off_epoch: Stop mixing from this epoch on, as told by `set_epoch`.
        num_classes: Give soft targets `(B, num_classes)` instead of the paired ones.
        label_smoothing: Smooths the soft targets.
        multi_label: Labels are `(num_classes,)` of independent yes or no, and smooth toward 0.5.

    >>> samples = [(torch.zeros(1, 2, 2), 0), (torch.ones(1, 2, 2), 1)]
    >>> mixed, (y, y_partner, lam) = MixupCollator(alpha=1.0)(samples)
    >>> torch.allclose(mixed.mean((1, 2, 3)), lam * y + (1 - lam) * y_partner, atol=1e-6)
    True
    """

    alpha: float = 0.25
    base_collate: Callable[[Any], Any] = default_collate
    _: KW_ONLY
    cutmix_alpha: float = 0.0
    cutmix_prob: float = 0.5
    prob: float = 1.0
    per_sample: bool = False
    off_epoch: int | None = None
    num_classes: int | None = None
    label_smoothing: float = 0.0
    multi_label: bool = False

    def __post_init__(self) -> None:
        self.epoch = 0
        for name in ("alpha", "cutmix_alpha"):
            if not 0 <= getattr(self, name) < np.inf:
                raise InputError(f"{name} must be 0 (off) or more, not {getattr(self, name)}.")
        for name in ("prob", "cutmix_prob", "label_smoothing"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")
        if self.num_classes is not None:
            positive_int("num_classes", self.num_classes)
        elif self.label_smoothing:
            raise InputError(
                "label_smoothing needs soft targets: add num_classes, or smooth the paired "
                "targets with mixup_loss(..., label_smoothing=...)."
            )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __call__(self, batch: Sequence[Any]) -> MixedBatch:
        field = Field.of(batch)
        if self.base_collate is not default_collate:
            collated = self.base_collate(batch)
            if not isinstance(collated, (tuple, list)) or len(collated) != 2:
                raise CollateError("base_collate must return (images, labels).")
            return self.mix(*collated)
        images, labels = split_pairs(list(batch), field)
        if not _mixable_unstacked(images):
            images = Walk().visit(images, field.child(0), None)
            return self.mix(images, Walk().visit(labels, field.child(1), None))
        return self._mix(images, Walk().visit(labels, field.child(1), None))

    def mix(self, images: Tensor, labels: Tensor) -> MixedBatch:
        """Mix a stacked batch `(B, *)` on any device, with the draws that a call would make."""
        if not isinstance(images, Tensor) or images.ndim == 0 or len(images) == 0:
            raise CollateError("mixing needs the images as one tensor (B, *). Convert them.")
        return self._mix(images, labels)

    def _mix(self, images: Tensor | Sequence[Tensor], labels: Tensor) -> MixedBatch:
        first, count = images[0], len(images)
        if not isinstance(labels, Tensor) or labels.shape[:1] != (count,):
            raise CollateError(
                f"mixing needs one label for each of the {count} images: a class number, or a "
                "tensor of class weights."
            )
        if not first.is_floating_point() and first.dtype != torch.uint8:
            raise CollateError(f"cannot mix {first.dtype} images. Convert them to float or uint8.")
        if self.cutmix_alpha and first.ndim < 2:
            raise CollateError(f"CutMix needs images (*, H, W), not {tuple(first.shape)}.")
        mix = self._draw(count, first.shape)
        return MixedBatch(mix_images(images, mix), self._targets(labels, mix))

    def _draw(self, count: int, shape: Sequence[int]) -> Mix:
        # One draw from torch seeds the rest: NumPy's Beta is quicker, and exact at small alphas.
        rng = np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))
        draws = count if self.per_sample else 1
        switched_off = self.off_epoch is not None and self.epoch >= self.off_epoch
        is_on = count > 1 and not switched_off and bool(self.alpha or self.cutmix_alpha)
        mixes = rng.random(draws) < (self.prob if is_on else 0)
        lam, cut, boxes = np.ones(draws), np.zeros(draws, bool), np.zeros((draws, 4), np.int64)
        if self.alpha:
            lam = np.where(mixes, rng.beta(self.alpha, self.alpha, draws), lam)
        if self.cutmix_alpha:
            cut = mixes & (rng.random(draws) < (self.cutmix_prob if self.alpha else 1))
            boxes, kept = _draw_boxes(rng, self.cutmix_alpha, draws, np.array(shape[-2:]))
            lam = np.where(cut, kept, lam)
        partners = rng.permutation(count) if mixes.any() else np.arange(count)
        return Mix(partners, *(each.repeat(count // draws, axis=0) for each in (lam, cut, boxes)))

    def _targets(self, labels: Tensor, mix: Mix) -> MixedTargets | Tensor:
        partners = torch.from_numpy(mix.partners).to(labels.device)
        if self.num_classes is None and not self.per_sample:
            return MixedTargets(labels.clone(), labels[partners], float(mix.lam[0]))
        lam = torch.from_numpy(mix.lam.astype(np.float32)).to(labels.device)
        if self.num_classes is None:
            return MixedTargets(labels.clone(), labels[partners], lam)
        soft = _class_weights(labels, self.num_classes)
        soft = torch.lerp(soft[partners], soft, lam[:, None])
        return smoothed(soft, self.label_smoothing, self.multi_label)


def _mixable_unstacked(images: Sequence[Any]) -> bool:
    """Plain, equal CPU tensors are mixed straight into the batch, which saves stacking them."""
    if not all(issubclass(kind, Tensor) for kind in set(map(type, images))):
        return False
    kinds = {(x.shape, x.dtype, x.is_cpu and not x.requires_grad) for x in images}
    return len(kinds) == 1 and kinds.pop()[2]


def _draw_boxes(
    rng: np.random.Generator, alpha: float, count: int, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes about uniform centres, clipped to the image; and the share of pixels outside each."""
    extent = (np.sqrt(1 - rng.beta(alpha, alpha, (count, 1))) * size).round().astype(np.int64)
    start = rng.integers(size, size=(count, 2)) - extent // 2
    low, high = start.clip(0, size), (start + extent).clip(0, size)
    boxes = np.stack([low[:, 0], high[:, 0], low[:, 1], high[:, 1]], axis=1)
    return boxes, 1 - (high - low).prod(axis=1) / size.prod()


def _class_weights(labels: Tensor, num_classes: int) -> Tensor:
    if labels.shape[1:] == (num_classes,):
        return labels.float()
    if labels.ndim != 1 or labels.is_floating_point():
        raise CollateError(
            f"labels are {labels.dtype} of shape {tuple(labels.shape)}. Soft targets need class "
            f"numbers (B,), or class weights (B, {num_classes})."
        )
    if labels.is_cpu:  # elsewhere, reading the answer would stall the device
        outside = (labels < 0) | (labels.long() >= num_classes)
        if outside.any():
            row = int(outside.nonzero()[0])
            raise CollateError(
                f"{Field('', range(len(labels))).sample(row)} has the label {int(labels[row])}, "
                f"outside 0 to {num_classes - 1}. Correct it, or raise num_classes."
            )
    return torch.nn.functional.one_hot(labels.long(), num_classes).float()
