"""From a Dataset's image and target to a sample that is ready to batch."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_collate.datamodules.detection import keypoints
from lightning_collate.datamodules.detection.fields import (
    IMAGE_FIELDS,
    ZERO_IF_ADDED,
    keeping,
    row_count,
)
from lightning_collate.datamodules.detection.scales import warn_if_rescaled
from lightning_collate.datamodules.detection.stored import StoredAnnotatedImages
from lightning_collate.datamodules.detection.tracking import Target
from lightning_collate.datamodules.detection.transforms import (
    Sample,
    Step,
    as_masks,
    corners,
    steps_of,
    transformed,
    typed,
)
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.errors import InputError

DROPPED = "dropped_boxes"  # rides in the target from a worker, until the DataModule counts it
KNOWN_FIELDS = IMAGE_FIELDS | {"boxes", "labels", "masks", "keypoints", *ZERO_IF_ADDED}
PROBED_SAMPLES = 16


@dataclass
class TransformedAnnotations(Dataset[Any]):
    """Moves the objects with the image, and drops those that lose their area, with their fields."""

    dataset: Any
    transform: Callable[..., Any] | None
    drop_crowds: bool
    required: tuple[str, ...] = ()  # of `masks` and `keypoints`
    flips: keypoints.Flips = field(default_factory=dict)
    keep_size: bool | None = False  # the transforms choose the scale; `None` if that is unknown

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        try:
            image, target = self._read(index)
            removed, states_area = 0, "keypoints" in target and not self._steps
            if self._steps:
                image, target, removed = self._transformed(image, target)
        except InputError as error:
            raise InputError(f"sample {index}: {error}") from error
        # In NumPy, whose calls cost a fraction of torch's.
        height, width = image.shape[1:]
        boxes = target["boxes"].numpy().clip(0, np.array([width, height] * 2, np.float32))
        sides = boxes[:, 2:] - boxes[:, :2]
        target["boxes"] = torch.from_numpy(boxes)
        if not (states_area and "area" in target):  # keypoints are scored by the outline's area
            target["area"] = torch.from_numpy(sides[:, 0] * sides[:, 1])
        if not (sides > 0).all():
            target = keeping(target, np.flatnonzero((sides > 0).all(1)), self._image_fields(target))
        if self.keep_size:
            target["keep_size"] = torch.tensor(True)
        target[DROPPED] = removed + len(boxes) - len(target["labels"])
        return image, target

    @cached_property
    def _steps(self) -> list[Step]:
        return steps_of(self.transform)

    @cached_property
    def _keypoint_steps(self) -> list[Step]:
        return steps_of(self.transform, has_keypoints=True)

    def _read(self, index: int) -> tuple[Tensor, Target]:
        image, target = self.dataset[index]
        if not isinstance(self.dataset, StoredAnnotatedImages):
            image = as_image(image)
            target = _checked(target, self.required, image.shape[1:])
            if not all(step.only_moves for step in self._steps):  # it may edit them in place
                image, target = image.clone(), {k: _copied(v) for k, v in target.items()}
        # A crowd is a region to ignore, not an object.
        if self.drop_crowds and (crowds := np.asarray(target.get("iscrowd", 0))).any():
            target = keeping(target, np.flatnonzero(crowds == 0), self._image_fields(target))
        return image, target

    def _transformed(self, image: Tensor, target: Target) -> tuple[Tensor, Target, int]:
        def draw_sample() -> Sample:
            # The loader seeds torch for each sample, so a resumed run draws the same one.
            return typed(*self._read(int(torch.randint(len(self.dataset), ()))))

        before, fields = (image, target), self._image_fields(target)
        steps = self._keypoint_steps if "keypoints" in target else self._steps
        image, target, removed = transformed(steps, typed(*before), draw_sample, fields, self.flips)
        image = as_image(image)
        _warn_if_normalised(before[0], image)
        if self.keep_size is None and not all(step.only_moves for step in self._steps):
            warn_if_rescaled(before, (image, target))
        _require_classes(target["labels"], len(target["boxes"]))
        if keypoints.AXES in target:
            target = keypoints.joined_keypoints(target)
        if "masks" in target:
            target["masks"] = target["masks"].as_subclass(Tensor)
        return image, target, removed

    def _image_fields(self, target: Target) -> frozenset[str]:
        is_known = isinstance(self.dataset, StoredAnnotatedImages) or target.keys() <= KNOWN_FIELDS
        return IMAGE_FIELDS if is_known else self._probed_image_fields

    @cached_property
    def _probed_image_fields(self) -> frozenset[str]:
        """A field of the image, such as a camera's position, may by chance be N long too."""

        def unlike_the_boxes(sample: Any) -> list[str]:
            count = len(with_objects(sample[1])["labels"])
            return [k for k, v in sample[1].items() if count and row_count(v) not in (count, None)]

        count = min(len(self.dataset), PROBED_SAMPLES)
        return IMAGE_FIELDS.union(*read_each(self.dataset, unlike_the_boxes, count))


def with_objects(target: Any, required: Sequence[str] = ()) -> Target:
    """torchvision's wrapper of `CocoDetection` gives an image without objects only its id."""
    if isinstance(target, Mapping) and set(target) == {"image_id"}:
        return {name: [] for name in ("boxes", "labels", *required)} | dict(target)
    if "boxes" not in target or "labels" not in target:
        raise InputError("the target needs 'boxes' and 'labels'")
    return target


def _checked(target: Any, required: tuple[str, ...], size: Sequence[int]) -> Target:
    target = with_objects(target, required)
    boxes = corners(target["boxes"]).detach()
    labels = torch.as_tensor(target["labels"], dtype=torch.int64)
    _require_classes(labels, len(boxes))
    target = {**target, "boxes": boxes, "labels": labels}
    for name in required:
        if row_count(target.get(name)) != len(boxes):
            raise InputError(f"with {name}=true, the target needs {name!r} for each of its boxes")
    if "keypoints" in required:
        target["keypoints"] = keypoints.as_keypoints(target["keypoints"])
    if "masks" in required:
        target["masks"] = as_masks(target["masks"], size)
    return target


def _require_classes(labels: Tensor, count: int) -> None:
    if labels.shape != (count,) or (labels.numpy() < 1).any():
        raise InputError(
            f"{count} boxes need as many labels, each 1 or more since 0 is the background, not "
            f"{labels.tolist()}"
        )


def _warn_if_normalised(before: Tensor, after: Tensor) -> None:
    def is_off_scale(image: Tensor) -> bool:
        if not image.is_floating_point():
            return False
        low, high = image[:, ::8, ::8].aminmax()
        return bool(low < -0.5 or high > 2)  # a bicubic resize, or noise, passes 0 and 1 a little

    if is_off_scale(after) and not is_off_scale(before):
        warnings.warn(
            "train_transforms give floats that are not from 0 to 1, as the images of evaluation "
            "are: leave out Normalize, which Detector and padded=true do for every split, and "
            "give ToDtype scale=true",
            stacklevel=1,
        )


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict) else value
