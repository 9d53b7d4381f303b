"""Runs the user's transforms on an image and its target, a step at a time."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import convert_bounding_box_format, get_size

from lightning_collate.datamodules.detection import keypoints
from lightning_collate.datamodules.detection.fields import aligned, object_fields, row_count
from lightning_collate.datamodules.detection.nesting import nested, warn_of_unchecked
from lightning_collate.datamodules.detection.tracking import Target, origins_of, with_tracked_labels
from lightning_collate.datamodules.images.albumentations_adapter import Albumentations
from lightning_collate.errors import InputError

Sample = tuple[Any, Target]
POINTS = ("keypoints", keypoints.AXES)


class Step(NamedTuple):
    transform: Callable[..., Any]
    only_moves: bool  # it is known to keep every object and field, so nothing need be checked
    draws_samples: bool

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)


def steps_of(transform: Any, has_keypoints: bool = False) -> list[Step]:
    """A `Compose` is taken apart, so that each of its transforms gets a sound target.

    So is one of albumentations for keypoints, which a later step could bring back into the image.
    """
    if type(transform) is v2.Compose:
        return [step for each in transform.transforms for step in steps_of(each, has_keypoints)]
    if transform is None:
        return []
    is_split = has_keypoints and type(transform) is Albumentations
    parts = transform.one_by_one() if is_split else [transform]
    for each in parts:
        warn_of_unchecked(each, has_keypoints)
    return [Step(each, all(map(_only_moves, nested(each))), _draws_samples(each)) for each in parts]


def typed(image: Tensor, target: Target) -> Sample:
    """A sample as transforms get it."""
    if "keypoints" in target:
        target = target | keypoints.split_keypoints(target["keypoints"], get_size(image))
    return _wrapped(image, target, "XYXY")


def transformed(
    steps: Sequence[Step],
    sample: Sample,
    draw_sample: Callable[[], Sample],
    image_fields: Collection[str],
    flips: keypoints.Flips,
) -> tuple[Any, Target, int]:
    """The image, the target with plain xyxy boxes, and how many of its objects were removed."""
    (image, target), removed = sample, 0
    for step in steps:
        if step.only_moves:
            image, target = step.transform(image, target)
        else:
            try:
                image, target, count = _checked(step, image, target, draw_sample, image_fields)
            except InputError as error:
                raise InputError(f"the transform {step.name}: {error}") from error
            removed += count
        if keypoints.VISIBILITY in target:
            target = keypoints.settled(target, get_size(image), flips)
    return image, target | {"boxes": corners(target["boxes"])}, removed


def corners(boxes: Any) -> Tensor:
    """Plain float32 xyxy `(N, 4)`."""
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        if boxes.format is not tv_tensors.BoundingBoxFormat.XYXY:
            boxes = convert_bounding_box_format(boxes, new_format="XYXY")
        boxes = boxes.as_subclass(Tensor)
    return torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)


def as_masks(masks: Any, size: Sequence[int]) -> Tensor:
    """A plain tensor, of that, an array or a list of masks of an image of this size."""
    if not len(masks):
        return torch.zeros(0, *size, dtype=torch.uint8)
    if isinstance(masks, list | tuple):
        masks = torch.stack([torch.as_tensor(mask) for mask in masks])
    if tuple(masks.shape[-2:]) != tuple(size):
        shape = tuple(masks.shape)
        raise InputError(f"the image is {size[0]}x{size[1]}, but 'masks' has the shape {shape}")
    return torch.as_tensor(masks).as_subclass(Tensor)


def _checked(
    step: Step,
    image: Any,
    before: Target,
    draw_sample: Callable[[], Sample],
    image_fields: Collection[str],
) -> tuple[Any, Target, int]:
    def draw_tracked() -> Sample:
        other_image, other = draw_sample()
        return other_image, _handed(other)

    options = {"draw_sample": draw_tracked} if step.draws_samples else {}
    result = _called(step, options, image, before, image_fields)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping) and {"boxes", "labels"} <= set(result[1])):
        raise InputError("it must return (image, target), with the target's 'boxes' and 'labels'")
    new_image, after = result[0], dict(result[1])
    if not isinstance(after["boxes"], tv_tensors.BoundingBoxes):
        after["boxes"] = corners(after["boxes"])
    if row_count(after["labels"]) != len(after["boxes"]):
        raise InputError(f"it gave {len(after['boxes'])} boxes and not as many labels")
    origins = origins_of(before, after["boxes"], after["labels"])
    if new_image is not image:
        _warn_of_unmoved(step, before, after)
    target = aligned(before, after, origins, image_fields)
    target["labels"] = torch.as_tensor(target["labels"], dtype=torch.int64)
    left = {origin.row for origin in origins if origin and origin.target is before}
    # Of the boxes that cannot be traced, any may be one of those that seem to be gone.
    is_traced = torch.is_tensor(after["labels"]) and type(after["labels"]) is not Tensor
    removed = len(before["labels"]) - len(left) - (0 if is_traced else origins.count(None))
    return *_wrapped(new_image, target, before["boxes"].format), max(0, removed)


def _called(
    step: Step, options: Any, image: Any, target: Target, image_fields: Collection[str]
) -> Any:
    given, random_state = _handed(target), torch.get_rng_state()
    if step.name == "SanitizeKeyPoints":  # it takes one field of points
        given.pop(keypoints.AXES, None)
    try:
        return step.transform(image, given, **options)
    except (IndexError, TypeError):
        # `{k: v[keep] for k, v in target.items()}` fails on a field such as `image_id`. It worked
        # when transforms got only boxes and labels, so it gets a second try with what is indexable.
        given = _handed(target)
        rows = {
            k: given[k] for k in object_fields(target, image_fields) if torch.is_tensor(given[k])
        }
        torch.set_rng_state(random_state)
        with suppress(IndexError, TypeError, KeyError):
            return step.transform(image, rows, **options)
        raise


def _handed(target: Target) -> Target:
    target["area"] = box_area(corners(target["boxes"]))
    return with_tracked_labels(target)


def _wrapped(image: Any, target: Target, box_format: Any) -> Sample:
    """Nearly any operation makes a tv_tensor plain, and the next transform would pass it by."""
    if not hasattr(image, "getexif"):
        image = v2.functional.to_image(image)
    height, width = get_size(image)
    boxes = target["boxes"]
    options = {"format": getattr(boxes, "format", box_format), "canvas_size": (height, width)}
    options["clamping_mode"] = getattr(boxes, "clamping_mode", "soft")
    target = target | {"boxes": tv_tensors.BoundingBoxes(boxes, **options)}
    if "masks" in target:
        target["masks"] = tv_tensors.Mask(as_masks(target["masks"], (height, width)))
    for name in POINTS if keypoints.AXES in target else ():
        target[name] = tv_tensors.KeyPoints(target[name], canvas_size=(height, width))
    return image, target


def _warn_of_unmoved(step: Step, before: Target, after: Target) -> None:
    old, new = (each["boxes"].sort(dim=0).values for each in (before, after))
    is_moved = old.shape == new.shape and not torch.equal(old, new)
    for name in ("masks", "keypoints") if is_moved else ():
        if name in before and after.get(name, before[name]) is before[name]:
            warnings.warn(
                f"the transform {step.name} changes the image and moves its boxes, but leaves "
                f"{name!r} as it was",
                stacklevel=1,
            )


def _only_moves(transform: Any) -> bool:
    kind = type(transform)
    is_torchvisions = kind.__module__.startswith("torchvision.transforms.v2.")
    return is_torchvisions and not kind.__name__.startswith(("Sanitize", "Lambda", "ToPure"))


def _draws_samples(transform: Any) -> bool:
    try:
        return (
            "draw_sample" in inspect.signature(getattr(transform, "forward", transform)).parameters
        )
    except (TypeError, ValueError):  # it has no signature
        return False
