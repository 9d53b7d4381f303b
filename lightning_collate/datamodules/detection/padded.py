"""The padded batch that DETR and the models like it take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import InterpolationMode, pad, resize

from lightning_collate.coco_records import scaled
from lightning_collate.core.detection import DetectionBatch
from lightning_collate.datamodules.detection.batches import collate_for_device, unpack_masks
from lightning_collate.datamodules.detection.keypoints import as_keypoints
from lightning_collate.datamodules.detection.nesting import nested
from lightning_collate.datamodules.detection.tracking import Target
from lightning_collate.errors import InputError, require_count

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIONS = ("min_size", "max_size", "mean", "std", "boxes_relative_to")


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


def padded_collator(options: Any, split: str) -> PaddedCollator:
    """`options` is the DataModule."""
    sides = sorted(_short_sides(options.min_size))
    return PaddedCollator(
        sides if split == "train" else sides[-1:],
        options.max_size,
        IMAGENET_MEAN if options.mean is None else options.mean,
        IMAGENET_STD if options.std is None else options.std,
        options.boxes_relative_to or "batch",
    )


def check_padding_options(options: Any) -> None:
    for name in () if options.padded else OPTIONS:
        if getattr(options, name) is not None:
            other = "; Detector resizes to model.min_size" * name.endswith("size")
            raise InputError(f"{name} has an effect only with padded=true{other}")
    for side in _short_sides(options.min_size):
        require_count(min_size=side)
    require_count(max_size=options.max_size)
    if options.max_size is not None and not options.min_size:
        raise InputError("max_size bounds a resize: set min_size too")
    if options.boxes_relative_to not in (None, "batch", "image"):
        raise InputError("boxes_relative_to must be batch or image")
    for name, values in ("mean", options.mean), ("std", options.std):
        if values is not None and (np.shape(values) != (3,) or name == "std" and min(values) <= 0):
            raise InputError(f"{name} must be a number for each of the 3 channels, not {values!r}")
    if options.padded and any(isinstance(t, v2.Normalize) for t in nested(options.train_transform)):
        raise InputError("padded=true normalises every split: set mean and std, not Normalize")


def _short_sides(min_size: Any) -> list[int]:
    return list(min_size) if np.ndim(min_size) else [] if min_size is None else [min_size]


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
