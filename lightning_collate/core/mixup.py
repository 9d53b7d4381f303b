"""MixUp and CutMix as a collator. It draws the parameters; `mixup_kernel` applies them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_collate.core.arrays import as_tensor
from lightning_collate.core.batches import MixedBatch, MixedTargets
from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.mixup_kernel import LARGE_IMAGE, Mix, Share, mix_images
from lightning_collate.core.mixup_loss import smoothed
from lightning_collate.core.mixup_targets import soft_targets
from lightning_collate.core.pairs import split_pairs
from lightning_collate.core.stacking import stack_values
from lightning_collate.core.walk import Walk, as_samples
from lightning_collate.core.widths import positive_int
from lightning_collate.errors import InputError


class _Unstacked(list[Tensor]):
    """CPU images of one shape and dtype."""


@dataclass(eq=False)
class MixupCollator:
    """MixUp and CutMix: `(image, label)` pairs -> `(mixed, (y, y_partner, lam))`.

    Images are float or uint8, all of one shape; `mixed` is `(B, *)` and the labels are `(B,)`.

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

    Raises:
        InputError: An option is out of range, or `label_smoothing` is given without `num_classes`.
        CollateError: When called: images differ in shape or are neither float nor uint8, or a
            label is outside `num_classes`.

    Examples:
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
        """Tell it the epoch, for `off_epoch`. Our DataModules and `PlannedLoader` call this."""
        self.epoch = epoch

    def __call__(self, batch: Sequence[Any]) -> MixedBatch:
        field = Field.of(batch)
        if self.base_collate is not default_collate:
            collated = self.base_collate(batch)
            if not isinstance(collated, (tuple, list)) or len(collated) != 2:
                raise CollateError("base_collate must return (images, labels).")
            return self.mix(*collated)
        images, labels = split_pairs(as_samples(batch), field)
        labels, field = _batched(labels, field.child(1)), field.child(0)
        if type(images[0]) is not Tensor or not 0 < images[0].numel() < LARGE_IMAGE:
            return self._mix(_large_alike(images, field) or _batched(images, field), labels)
        # The small steps come first: they are much slower once the images have filled the cache.
        mix, targets = self._draw_with_targets(len(images), images[0].shape, labels)
        stacked = stack_values(images, field)
        _require_mixable(stacked.dtype)
        return MixedBatch(mix_images(stacked, mix), targets)

    def mix(self, images: Tensor, labels: Tensor) -> MixedBatch:
        """Mix a batch that is already stacked, with the draws that a call would make.

        Args:
            images: `(B, *)`, on any device. They are left unchanged.
            labels: Class numbers `(B,)` or class weights `(B, C)`.

        Returns:
            The same as a call on the samples.
        """
        return self._mix(images, labels)

    def _mix(self, images: Tensor | _Unstacked, labels: Tensor) -> MixedBatch:
        if isinstance(images, _Unstacked):
            count, shape, dtype = len(images), images[0].shape, images[0].dtype
        elif isinstance(images, Tensor) and images.ndim and images.numel():
            count, shape, dtype = images.shape[0], images.shape[1:], images.dtype
        else:
            raise CollateError("mixing needs images that are tensors or arrays. Convert them.")
        _require_mixable(dtype)
        mix, targets = self._draw_with_targets(count, shape, labels)
        return MixedBatch(mix_images(images, mix), targets)

    def _draw_with_targets(self, count: int, shape: torch.Size, labels: Tensor) -> tuple[Mix, Any]:
        if not isinstance(labels, Tensor) or labels.shape[:1] != (count,):
            raise CollateError(
                f"mixing needs one label for each of the {count} images: a class number, or a "
                "tensor of class weights."
            )
        if self.cutmix_alpha and len(shape) < 2:
            raise CollateError(f"CutMix needs images (*, H, W), not {tuple(shape)}.")
        mix = self._draw(count, shape)
        return mix, self._targets(labels, mix)

    def _draw(self, count: int, shape: Sequence[int]) -> Mix:
        # One draw from torch seeds the rest, which are far cheaper in plain Python.
        rng = Random(int(torch.randint(1 << 62, (), device="cpu")))
        draws = count if self.per_sample else 1
        if count == 1 or (self.off_epoch is not None and self.epoch >= self.off_epoch):
            return Mix(0, [Share()] * draws)
        shares = [self._draw_share(rng, shape) for _ in range(draws)]
        mixes = any(share.lam < 1 for share in shares)
        return Mix(rng.randrange(1, count) if mixes else 0, shares)

    def _draw_share(self, rng: Random, shape: Sequence[int]) -> Share:
        if rng.random() >= self.prob:
            return Share()
        if self.cutmix_alpha and (not self.alpha or rng.random() < self.cutmix_prob):
            scale = math.sqrt(1 - rng.betavariate(self.cutmix_alpha, self.cutmix_alpha))
            rows, columns = (_draw_span(rng, size, scale) for size in shape[-2:])
            area = (rows.stop - rows.start) * (columns.stop - columns.start)
            return Share(1 - area / (shape[-2] * shape[-1]), (rows, columns))
        return Share(rng.betavariate(self.alpha, self.alpha)) if self.alpha else Share()

    def _targets(self, labels: Tensor, mix: Mix) -> MixedTargets | Tensor:
        lam: Any = mix.shares[0].lam
        if self.per_sample:
            lam = labels.new_tensor([share.lam for share in mix.shares], dtype=torch.float32)
        if self.num_classes is None:
            return MixedTargets(labels.clone(), labels.roll(mix.shift, 0), lam)
        soft = soft_targets(labels, self.num_classes, mix.shift, lam)
        return smoothed(soft, self.label_smoothing, self.multi_label)


def _require_mixable(dtype: torch.dtype) -> None:
    if not dtype.is_floating_point and dtype != torch.uint8:
        raise CollateError(f"cannot mix {dtype} images. Convert them to float or uint8.")


def _batched(values: Sequence[Any], field: Field) -> Any:
    if type(values[0]) in (Tensor, int):
        return stack_values(values, field)
    return Walk().visit(values, field, None)


def _large_alike(images: Sequence[Any], field: Field) -> _Unstacked | None:
    """The images, if they can be mixed straight into the batch and are large enough to gain."""
    arrays = (Tensor, np.ndarray)
    if not isinstance(images[0], arrays) or math.prod(images[0].shape) < LARGE_IMAGE:
        return None
    if not all(isinstance(image, arrays) for image in images):
        return None
    tensors = _Unstacked(as_tensor(image, field, row) for row, image in enumerate(images))
    kinds = {(x.shape, x.dtype, x.is_cpu and not x.requires_grad) for x in tensors}
    return tensors if len(kinds) == 1 and kinds.pop()[2] else None


def _draw_span(rng: Random, size: int, scale: float) -> slice:
    """A stretch of `scale * size` about a uniform centre, clipped to the image."""
    extent = round(scale * size)
    start = rng.randrange(size) - extent // 2
    return slice(max(start, 0), min(start + extent, size))
