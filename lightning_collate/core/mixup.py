"""MixUp and CutMix: the collator that draws the parameters, its kernel, targets and loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from lightning_collate.core.arrays import as_tensor, empty, prefer_numpy, stack_values
from lightning_collate.core.containers import split_pairs
from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.kernels import positive_int
from lightning_collate.core.walk import Walk, as_samples
from lightning_collate.errors import InputError

# Images of this many elements are blended one by one: they need no stacking first, and what is
# computed on the way stays in the cache. Smaller ones would spend their time on the calls.
LARGE_IMAGE = 1 << 14

_FEW_CLASSES = 256


class MixedTargets(NamedTuple):
    """`lam` is the share of `y`: a float, or float32 `(B,)` when each sample has its own."""

    y: Tensor
    y_partner: Tensor
    lam: float | Tensor


class MixedBatch(NamedTuple):
    """`(mixed, (y, y_partner, lam))`, or `(mixed, soft targets (B, classes))`."""

    images: Tensor
    targets: MixedTargets | Tensor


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
    return Walk(values, {}).visit(values, field, None)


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
