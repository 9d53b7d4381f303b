"""Tells whether the training transforms choose each image's scale."""

import warnings
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor

from lightning_collate.datamodules.detection.nesting import nested

# The classes of torchvision and of albumentations.
RANDOM_RESIZES = {"RandomShortestSize", "RandomResize", "ScaleJitter", "RandomScale"}
RESIZES = {"Resize", "RandomResizedCrop", "SmallestMaxSize", "LongestMaxSize"}
CHOICES = {"RandomChoice", "OneOf"}


def chooses_scale(transform: Any) -> bool:
    def holds(names: set[str], whole: Any) -> bool:
        return any(kind.__name__ in names for t in nested(whole) for kind in type(t).__mro__)

    def has_several_sizes(each: Any) -> bool:
        if type(each).__name__ in CHOICES:
            return sum(holds(RESIZES, choice) for choice in each.transforms) > 1
        sizes = getattr(each, "max_size", None)
        return type(each).__name__ in RESIZES and isinstance(sizes, Sized) and len(sizes) > 1

    return holds(RANDOM_RESIZES, transform) or any(map(has_several_sizes, nested(transform)))


def warn_if_rescaled(before: tuple[Tensor, Any], after: tuple[Tensor, Any]) -> None:
    """For a function of the user's own, of which only the result can be seen."""

    def shares(image: Tensor, target: Any) -> Tensor:
        boxes = target["boxes"]
        return (boxes[:, 2:] - boxes[:, :2]) / torch.tensor([image.shape[2], image.shape[1]])

    if before[0].shape == after[0].shape or not len(after[1]["boxes"]):
        return
    old, new = shares(*before), shares(*after)
    if old.shape == new.shape and torch.allclose(old, new, rtol=1e-3):
        warnings.warn(
            "train_transforms resize the images, and Detector or min_size would resize them again: "
            "set multi_scale=true to train at the transforms' sizes, or false if that is meant",
            stacklevel=1,
        )
