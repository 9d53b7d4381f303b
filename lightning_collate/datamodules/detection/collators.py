"""From samples to a batch: two lists for torchvision's detectors, or padded for DETR.

Both stay compact until they arrive: images as uint8, and masks as runs of bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import InterpolationMode, pad, resize

from lightning_collate.coco_records import scaled
from lightning_collate.core.detection import DetectionBatch, with_borrowed_images
from lightning_collate.datamodules.detection.targets import Target, as_keypoints
from lightning_collate.datamodules.images.buffers import recycled
from lightning_collate.errors import InputError, Setting, require_count

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PackedMasks(NamedTuple):
    """Masks of 0 and 1 on their way from a worker: a bit a pixel, and equal bytes as one run."""

    values: Tensor
    lengths: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def unpacked(self) -> Tensor:
        packed = self.values.numpy().repeat(self.lengths.numpy())
        bits = np.unpackbits(packed, count=int(np.prod(self.shape)))
        return torch.from_numpy(bits).view(self.shape).view(self.dtype)


def collate_compactly(samples: Any) -> DetectionBatch:
    """`detection_collate`, with packed masks, and no copy of images that will be converted."""
    images, targets = with_borrowed_images(samples, _with_packed_masks)
    return DetectionBatch([x if x.dtype == torch.uint8 else x.clone() for x in images], targets)


def collate_for_device(samples: Any) -> DetectionBatch:
    """The same for images that stay uint8 until they are on the device."""
    images, targets = with_borrowed_images(samples, _with_packed_masks)
    return DetectionBatch([image.clone() for image in images], targets)


def unpack_masks(batch: DetectionBatch) -> DetectionBatch:
    for target in batch.targets:
        if isinstance(target.get("masks"), PackedMasks):
            target["masks"] = target["masks"].unpacked()
    return batch


def to_float(batch: DetectionBatch) -> DetectionBatch:
    images = list(batch.images)
    rows = [row for row, image in enumerate(images) if image.dtype == torch.uint8]
    if rows:
        # One allocation is large enough for huge pages. With one an image, page faults dominate.
        sizes = [images[row].numel() for row in rows]
        if images[rows[0]].is_cpu:
            block = recycled([sum(sizes)], np.float32)
        else:
            block = images[rows[0]].new_empty(sum(sizes), dtype=torch.float32)
        for row, part in zip(rows, block.split_with_sizes(sizes), strict=True):
            images[row] = part.view(images[row].shape).copy_(images[row]).div_(255)
    return unpack_masks(DetectionBatch(images, batch.targets))


def _with_packed_masks(target: dict[str, Any]) -> dict[str, Any]:
    masks = target.get("masks")
    if not (isinstance(masks, Tensor) and torch.utils.data.get_worker_info() and masks.numel()):
        return target
    if type(masks) is not Tensor or masks.dtype not in (torch.uint8, torch.bool):
        return target
    if (pixels := masks.numpy()).max() > 1:
        return target
    packed = np.packbits(pixels)
    starts = np.flatnonzero(np.r_[True, packed[1:] != packed[:-1]])
    runs = packed[starts], np.diff(starts, append=len(packed)).astype(np.int32)
    values, lengths = map(torch.from_numpy, runs)
    return target | {"masks": PackedMasks(values, lengths, tuple(masks.shape), masks.dtype)}


@dataclass
class PaddedCollator:
    """`collate` resizes, in a worker. `finish` makes the large float tensors, wherever it runs."""

    short_sides: Sequence[int]  # each image draws one; none leaves the sizes as they are
    max_size: int | None
    mean: Sequence[float]
    std: Sequence[float]
    boxes_relative_to: str

    def collate(self, samples: Sequence[Any]) -> DetectionBatch:
        return collate_for_device([self._resized(*sample) for sample in samples])

    def finish(self, batch: DetectionBatch) -> dict[str, Any]:
        images, targets = unpack_masks(batch)
        size = [max(image.shape[side] for image in images) for side in (1, 2)]
        # Not the default dtype: `bf16-true` changes that while the pinning thread runs this.
        floats: Any = {"dtype": torch.float32, "device": images[0].device}
        mean, std = (torch.tensor(v, **floats)[:, None, None] for v in (self.mean, self.std))
        pixels = torch.zeros(len(images), len(mean), *size, **floats)
        mask = torch.zeros(len(images), *size, dtype=torch.int64, device=pixels.device)
        for row, image in enumerate(images):
            white, (height, width) = 255 if image.dtype == torch.uint8 else 1, image.shape[1:]
            pixels[row, :, :height, :width].copy_(image).sub_(mean * white).div_(std * white)
            mask[row, :height, :width] = 1
        labels = [self._labels(t, i.shape[1:], size) for i, t in zip(images, targets, strict=True)]
        return {"pixel_values": pixels, "pixel_mask": mask, "labels": labels}

    def _resized(self, image: Tensor, target: Target) -> tuple[Tensor, Target]:
        size = list(image.shape[1:])
        target = dict(target)
        target.setdefault("orig_size", target.pop("original_size", torch.tensor(size)))
        if target.pop("keep_size", False) or not self.short_sides:
            return image, target
        short_side = self.short_sides[int(torch.randint(len(self.short_sides), ()))]
        new_size = fitted_size(size, short_side, self.max_size)
        if "keypoints" in target:
            target["keypoints"] = as_keypoints(target["keypoints"])
        if "masks" in target:
            masks = torch.as_tensor(target["masks"]).as_subclass(Tensor)
            target["masks"] = resize(masks, new_size, InterpolationMode.NEAREST_EXACT)
        return resize(image, new_size), scaled(target, size, new_size)

    def _labels(self, target: Target, own_size: Sequence[int], size: Sequence[int]) -> Target:
        height, width = size if self.boxes_relative_to == "batch" else own_size
        labels = {name: value for name, value in target.items() if name != "labels"}
        boxes = box_convert(target["boxes"], "xyxy", "cxcywh")
        labels["boxes"] = boxes / boxes.new_tensor([width, height, width, height])
        labels["class_labels"] = target["labels"] - 1  # these models put the background last
        labels["size"] = target["labels"].new_tensor([height, width])
        if isinstance(target.get("image_id"), Tensor):
            labels["image_id"] = target["image_id"].reshape(-1)
        if isinstance(target.get("masks"), Tensor):
            margins = [0, 0, size[1] - own_size[1], size[0] - own_size[0]]
            labels["masks"] = pad(target["masks"], margins).bool()
        return labels


class PaddingOptions(NamedTuple):
    """The options of `DetectionDataModule` that shape a padded batch."""

    min_size: int | Sequence[int] | None
    max_size: int | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    boxes_relative_to: str | None

    def check(self, padded: bool) -> None:
        for name, value in self._asdict().items():
            if value is not None and not padded:
                message = f"{Setting(name)} has an effect only with {Setting('padded', True)}"
                if name.endswith("size"):
                    message += f"; Detector resizes to its own {Setting('min_size', of='model')}"
                raise InputError(message)
        for side in self._short_sides:
            require_count(min_size=side)
        require_count(max_size=self.max_size)
        if self.max_size is not None and not self.min_size:
            raise InputError(f"max_size bounds a resize: set {Setting('min_size')} too")
        if self.boxes_relative_to not in (None, "batch", "image"):
            raise InputError("boxes_relative_to must be batch or image")
        for name, values in ("mean", self.mean), ("std", self.std):
            if values is None:
                continue
            if np.shape(values) != (3,) or (name == "std" and min(values) <= 0):
                raise InputError(
                    f"{name} must be a number for each of the 3 channels, not {values!r}"
                )

    def collator(self, split: str) -> PaddedCollator:
        sides = sorted(self._short_sides)
        return PaddedCollator(
            sides if split == "train" else sides[-1:],
            self.max_size,
            IMAGENET_MEAN if self.mean is None else self.mean,
            IMAGENET_STD if self.std is None else self.std,
            self.boxes_relative_to or "batch",
        )

    @property
    def _short_sides(self) -> list[int]:
        return [] if self.min_size is None else np.atleast_1d(self.min_size).tolist()


def fitted_size(size: Sequence[int], short_side: int, max_size: int | None) -> list[int]:
    """The size with that short side, or less if the long one would pass `max_size`.

    It rounds as transformers' processors do.
    """
    short, long = sorted(size)
    exact: float = short_side
    if max_size is not None and long / short * short_side > max_size:
        exact = max_size * short / long
    if round(exact) == short:
        return list(size)
    sides = [max(1, round(exact)), int(exact * long / short)]
    return sides if size[0] <= size[1] else sides[::-1]
