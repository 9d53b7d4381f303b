"""Reads how a user's transforms size images, and makes the crop that matches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2

from lightning_collate.datamodules.images.base import as_image
from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import globals_restored

Transform = Callable[..., Any] | None
# Scale to `resize`, or with `keep_aspect` until that box is covered; then crop the centre.
Crop = dict[str, Any]

RANDOM_SCALES = (
    "ResizedCrop",
    "SizedCrop",
    "RandomResize",
    "ShortestSize",
    "ScaleJitter",
    "MaxSize",
)


@dataclass
class Cover:
    """Scales an image, keeping its aspect ratio, until it covers `box`."""

    box: Sequence[int]
    interpolation: InterpolationMode

    def __call__(self, image: Tensor) -> Tensor:
        sides = list(zip(self.box, image.shape[1:], strict=True))
        scale = max(wanted / side for wanted, side in sides)
        size = [max(wanted, int(side * scale)) for wanted, side in sides]
        return v2.functional.resize(image, size, self.interpolation)


def centre_crop(resize: Sequence[int], keep_aspect: bool = True, mode: str = "bilinear") -> Crop:
    return {"resize": list(resize), "keep_aspect": keep_aspect, "interpolation": mode}


def crop_steps(crop: Crop, size: list[int]) -> list[Any]:
    box, mode = crop["resize"], InterpolationMode(crop["interpolation"])
    if crop["keep_aspect"] and box[0] != box[1]:
        return [Cover(box, mode), v2.CenterCrop(size)]
    return [v2.Resize(box[0] if crop["keep_aspect"] else box, mode), v2.CenterCrop(size)]


def rescaled(crop: Crop, size: Sequence[int], new_size: Sequence[int]) -> Crop:
    """The same share of the image, at another size."""
    sides = zip(crop["resize"], size, new_size, strict=True)
    return crop | {"resize": [max(new, side * new // old) for side, old, new in sides]}


def crop_of_share(share: float, size: Sequence[int], mode: str) -> Crop:
    return centre_crop([math.floor(side / share) for side in size], mode=mode)


def steps_of(transform: Any) -> list[Any]:
    """The transforms inside any Compose, Sequential or list."""
    if name_of(transform) == "ImageClassification" and hasattr(transform, "crop_size"):
        return _preset_steps(transform)
    inner = getattr(transform, "transforms", transform)
    if isinstance(inner, list | tuple | nn.Sequential | nn.ModuleList):
        return [step for each in inner for step in steps_of(each)]
    return steps_of(inner) if inner is not transform else [] if inner is None else [inner]


def sizes_images(steps: list[Any]) -> bool:
    return any("Crop" in name_of(step) or len(_resize_of(step)) == 2 for step in steps)


def matching_crop(
    steps: list[Any], size: list[int], median: Sequence[int], usual: Crop | None
) -> Crop | None:
    """The centre crop that shows as much as `steps` do; `None` if they squash whole images.

    Where they choose the scale at random, it is `usual`, or else the largest.
    """
    crop = centre_crop([min(median)] * 2)
    for step in steps:
        name = name_of(step)
        if any(word in name for word in RANDOM_SCALES):
            is_cropped = any("Crop" in name_of(each) for each in steps)
            return (usual or centre_crop(size)) if is_cropped else None
        if box := _resize_of(step):
            crop = centre_crop((box * 2)[:2], len(box) == 1, interpolation_of([step]))
        elif "Crop" in name:
            view = (size_of(step) * 2)[:2]
            return rescaled(crop, view, size) if view else usual or centre_crop(size)
    return None


def interpolation_of(steps: list[Any]) -> str:
    modes = (str(getattr(step, "interpolation", "")).lower() for step in steps)
    return "bicubic" if any("bicubic" in mode for mode in modes) else "bilinear"


def fixed_size(transform: Transform, image: Tensor, median: Sequence[int]) -> list[int] | None:
    """The size that the transform gives to images of any shape, if there is one."""
    if transform is None:
        return None
    if _starts_with_resized_crop(transform):
        image, median = image[:, :32, :32], [8, 8]
    height, width = median
    shapes = ([n * height, m * width] for n, m in ((2, 3), (3, 2)))
    sizes = {tried(transform, v2.functional.resize(image, shape)).shape[1:] for shape in shapes}
    return list(sizes.pop()) if len(sizes) == 1 else None


def tried(transform: Transform, image: Tensor) -> Tensor:
    if _starts_with_resized_crop(transform):
        image = image[:, :32, :32]
    if transform is None:
        return image
    with globals_restored():
        try:
            return as_image(transform(image.clone()))
        except (TypeError, AttributeError, ValueError) as error:
            if not _takes_pillows(transform, image):
                raise
            raise InputError(
                "the transforms get uint8 tensors, but these need PIL images: put "
                f"torchvision.transforms.v2.ToPILImage() first ({error})"
            ) from error


def _takes_pillows(transform: Callable[..., Any], image: Tensor) -> bool:
    try:
        transform(v2.functional.to_pil_image(image))
    except Exception:  # the first error is the one to show
        return False
    return True


def _preset_steps(preset: Any) -> list[Any]:
    """What torchvision's `weights.transforms()` does."""
    resize = v2.Resize(preset.resize_size, preset.interpolation)
    to_float = v2.ToDtype(torch.float32, scale=True)
    return [
        resize,
        v2.CenterCrop(preset.crop_size),
        to_float,
        v2.Normalize(preset.mean, preset.std),
    ]


def _resize_of(step: Any) -> list[int]:
    return size_of(step) if name_of(step) == "Resize" else []


def _starts_with_resized_crop(transform: Transform) -> bool:
    """Then a small image tells as much as a large one, and sooner."""
    names = (name_of(step) for step in steps_of(transform))
    return next((n for n in names if "Flip" not in n and n != "ToImage"), "") == "RandomResizedCrop"


def name_of(step: Any) -> str:
    """By name, so that torchvision's two versions, timm and albumentations are read alike."""
    return type(step).__name__


def size_of(step: Any) -> list[int]:
    size = getattr(step, "size", None)
    if size is None and hasattr(step, "width"):  # albumentations'
        size = [step.height, step.width]
    return [size] if isinstance(size, int) else list(size or ())
