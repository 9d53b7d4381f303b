"""From a Dataset's image and target to a sample: runs the user's transforms a step at a time."""

import copy
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import convert_bounding_box_format, get_size

from lightning_collate.datamodules.detection.annotations import StoredAnnotatedImages
from lightning_collate.datamodules.detection.targets import (
    AXES,
    IMAGE_FIELDS,
    VISIBILITY,
    ZERO_IF_ADDED,
    Flips,
    Target,
    aligned,
    as_keypoints,
    joined_keypoints,
    keeping,
    origins_of,
    row_count,
    settled_keypoints,
    split_keypoints,
    with_tracked_labels,
)
from lightning_collate.datamodules.images.albumentations_adapter import (
    Albumentations,
    is_albumentations,
)
from lightning_collate.datamodules.images.transforms import (
    PROBE_SIDES,
    Geometry,
    as_image,
    effect_of,
    flatten,
    is_compose,
    parts_of,
)
from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.refusals import refuse

DROPPED = "dropped_boxes"  # rides in the target from a worker, until the DataModule counts it
KNOWN_FIELDS = IMAGE_FIELDS | {"boxes", "labels", "masks", "keypoints", *ZERO_IF_ADDED}
PROBED_SAMPLES = 16
Sample = tuple[Any, Target]
POINTS = ("keypoints", AXES)
MAY_CHANGE_OBJECTS = (v2.SanitizeBoundingBoxes, v2.SanitizeKeyPoints, v2.Lambda, v2.ToPureTensor)


class TransformStep(NamedTuple):
    transform: Callable[..., Any]
    only_moves: bool  # it is known to keep every object and field, so nothing need be checked
    draws_samples: bool
    on_fault: Callable[[str], None]

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)


@dataclass
class TransformedAnnotations(Dataset[Any]):
    """Moves the objects with the image, and drops those that lose their area, with their fields."""

    dataset: Any
    transform: Callable[..., Any] | None
    drop_crowds: bool
    required: tuple[str, ...] = ()  # of `masks` and `keypoints`
    flips: Flips = field(default_factory=dict)
    keep_size: bool | None = False  # the transforms choose the scale; `None` if that is unknown
    on_fault: Callable[[str], None] = refuse  # It is told what gives wrong inputs or targets.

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
    def _steps(self) -> list[TransformStep]:
        return _steps_of(self.transform, self.on_fault)

    @cached_property
    def _keypoint_steps(self) -> list[TransformStep]:
        return _steps_of(self.transform, self.on_fault, has_keypoints=True)

    def _read(self, index: int) -> tuple[Tensor, Target]:
        image, target = self.dataset[index]
        if not isinstance(self.dataset, StoredAnnotatedImages):
            image = as_image(image)
            target = _checked_target(target, self.required, image.shape[1:])
            if not all(step.only_moves for step in self._steps):  # it may edit them in place
                image, target = image.clone(), {k: _copied(v) for k, v in target.items()}
        # A crowd is a region to ignore, not an object.
        if self.drop_crowds and (crowds := np.asarray(target.get("iscrowd", 0))).any():
            target = keeping(target, np.flatnonzero(crowds == 0), self._image_fields(target))
        return image, target

    def _transformed(self, image: Tensor, target: Target) -> tuple[Tensor, Target, int]:
        def draw_sample() -> Sample:
            # The loader seeds torch for each sample, so a resumed run draws the same one.
            return _as_tv_tensors(*self._read(int(torch.randint(len(self.dataset), ()))))

        before, fields = (image, target), self._image_fields(target)
        steps = self._keypoint_steps if "keypoints" in target else self._steps
        image, target, removed = _run_steps(
            steps, _as_tv_tensors(*before), draw_sample, fields, self.flips
        )
        image = as_image(image)
        if _is_off_scale(image) and not _is_off_scale(before[0]):
            self.on_fault(
                "train_transforms give floats that are not from 0 to 1, as the images of "
                "evaluation are: leave out Normalize, which Detector and padded batches do for "
                "every split, and give ToDtype scale=True"
            )
        if self.keep_size is None and not all(step.only_moves for step in self._steps):
            _warn_if_rescaled(before, (image, target))
        _require_classes(target["labels"], len(target["boxes"]))
        if AXES in target:
            target = joined_keypoints(target)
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


def _checked_target(target: Any, required: tuple[str, ...], size: Sequence[int]) -> Target:
    target = with_objects(target, required)
    boxes = _corners(target["boxes"]).detach()
    labels = torch.as_tensor(target["labels"], dtype=torch.int64)
    _require_classes(labels, len(boxes))
    target = {**target, "boxes": boxes, "labels": labels}
    for name in required:
        if row_count(target.get(name)) != len(boxes):
            raise InputError(
                f"with {Setting(name, True)}, the target needs {name!r} for each of its boxes"
            )
    if "keypoints" in required:
        target["keypoints"] = as_keypoints(target["keypoints"])
    if "masks" in required:
        target["masks"] = _as_masks(target["masks"], size)
    return target


def _require_classes(labels: Tensor, count: int) -> None:
    if labels.shape != (count,) or (labels.numpy() < 1).any():
        raise InputError(
            f"{count} boxes need as many labels, each 1 or more since 0 is the background, not "
            f"{labels.tolist()}"
        )


def _is_off_scale(image: Tensor) -> bool:
    if not image.is_floating_point():
        return False
    low, high = image[:, ::8, ::8].aminmax()
    return bool(low < -0.5 or high > 2)  # a bicubic resize, or noise, passes 0 and 1 a little


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict) else value


def _steps_of(
    transform: Any, on_fault: Callable[[str], None], has_keypoints: bool = False
) -> list[TransformStep]:
    """A `Compose` is taken apart, so that each of its transforms gets a sound target.

    So is one of albumentations for keypoints, which a later step could bring back into the image.
    """
    steps = []
    for whole in flatten(transform, is_compose):
        is_split = has_keypoints and type(whole) is Albumentations
        for part in whole.one_by_one() if is_split else [whole]:
            for fault in _unchecked_faults(part, has_keypoints):
                on_fault(fault)
            steps.append(TransformStep(part, _only_moves(part), _draws_samples(part), on_fault))
    return steps


def _as_tv_tensors(image: Tensor, target: Target) -> Sample:
    """A sample as transforms get it."""
    if "keypoints" in target:
        target = target | split_keypoints(target["keypoints"], get_size(image))
    return _wrapped(image, target, "XYXY")


def _run_steps(
    steps: Sequence[TransformStep],
    sample: Sample,
    draw_sample: Callable[[], Sample],
    image_fields: Collection[str],
    flips: Flips,
) -> tuple[Any, Target, int]:
    """The image, the target with plain xyxy boxes, and how many of its objects were removed."""
    (image, target), removed = sample, 0
    for step in steps:
        if step.only_moves:
            image, target = step.transform(image, target)
        else:
            try:
                image, target, count = _checked_step(step, image, target, draw_sample, image_fields)
            except InputError as error:
                raise InputError(f"the transform {step.name}: {error}") from error
            removed += count
        if VISIBILITY in target:
            target = settled_keypoints(target, get_size(image), flips, step.on_fault)
    return image, target | {"boxes": _corners(target["boxes"])}, removed


def _corners(boxes: Any) -> Tensor:
    """Plain float32 xyxy `(N, 4)`."""
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        if boxes.format is not tv_tensors.BoundingBoxFormat.XYXY:
            boxes = convert_bounding_box_format(boxes, new_format="XYXY")
        boxes = boxes.as_subclass(Tensor)
    return torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)


def _as_masks(masks: Any, size: Sequence[int]) -> Tensor:
    """A plain tensor, of that, an array or a list of masks of an image of this size."""
    if not len(masks):
        return torch.zeros(0, *size, dtype=torch.uint8)
    if isinstance(masks, list | tuple):
        masks = torch.stack([torch.as_tensor(mask) for mask in masks])
    if tuple(masks.shape[-2:]) != tuple(size):
        shape = tuple(masks.shape)
        raise InputError(f"the image is {size[0]}x{size[1]}, but 'masks' has the shape {shape}")
    return torch.as_tensor(masks).as_subclass(Tensor)


def _checked_step(
    step: TransformStep,
    image: Any,
    before: Target,
    draw_sample: Callable[[], Sample],
    image_fields: Collection[str],
) -> tuple[Any, Target, int]:
    def draw_tracked() -> Sample:
        other_image, other = draw_sample()
        return other_image, _for_a_transform(other)

    options = {"draw_sample": draw_tracked} if step.draws_samples else {}
    given = _for_a_transform(before)
    if isinstance(step.transform, v2.SanitizeKeyPoints):  # It takes one field of points.
        given.pop(AXES, None)
    result = step.transform(image, given, **options)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping) and {"boxes", "labels"} <= set(result[1])):
        raise InputError("it must return (image, target), with the target's 'boxes' and 'labels'")
    new_image, after = result[0], dict(result[1])
    if not isinstance(after["boxes"], tv_tensors.BoundingBoxes):
        after["boxes"] = _corners(after["boxes"])
    if row_count(after["labels"]) != len(after["boxes"]):
        raise InputError(f"it gave {len(after['boxes'])} boxes and not as many labels")
    origins = origins_of(before, after["boxes"], after["labels"])
    if new_image is not image:
        _require_moved(step, before, after)
    target = aligned(before, after, origins, image_fields)
    target["labels"] = torch.as_tensor(target["labels"], dtype=torch.int64)
    left = {origin.row for origin in origins if origin and origin.target is before}
    # Of the boxes that cannot be traced, any may be one of those that seem to be gone.
    is_traced = torch.is_tensor(after["labels"]) and type(after["labels"]) is not Tensor
    removed = len(before["labels"]) - len(left) - (0 if is_traced else origins.count(None))
    return *_wrapped(new_image, target, before["boxes"].format), max(0, removed)


def _for_a_transform(target: Target) -> Target:
    target["area"] = box_area(_corners(target["boxes"]))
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
        target["masks"] = tv_tensors.Mask(_as_masks(target["masks"], (height, width)))
    for name in POINTS if AXES in target else ():
        target[name] = tv_tensors.KeyPoints(target[name], canvas_size=(height, width))
    return image, target


def _require_moved(step: TransformStep, before: Target, after: Target) -> None:
    old, new = (each["boxes"].sort(dim=0).values for each in (before, after))
    is_moved = old.shape == new.shape and not torch.equal(old, new)
    for name in ("masks", "keypoints") if is_moved else ():
        if name in before and after.get(name, before[name]) is before[name]:
            step.on_fault(
                f"it changes the image and moves its boxes, but leaves {name!r} as it was"
            )


def _only_moves(transform: Any) -> bool:
    steps = flatten(transform, _is_torchvisions)
    return all(_is_torchvisions(s) and not isinstance(s, MAY_CHANGE_OBJECTS) for s in steps)


def _is_torchvisions(transform: Any) -> bool:
    return type(transform).__module__.startswith("torchvision.transforms.v2.")


def _draws_samples(transform: Any) -> bool:
    try:
        return (
            "draw_sample" in inspect.signature(getattr(transform, "forward", transform)).parameters
        )
    except (TypeError, ValueError):  # it has no signature
        return False


def _unchecked_faults(transform: Any, has_keypoints: bool) -> Iterator[str]:
    """No target is checked between the transforms inside a container such as `RandomApply`."""
    name, inner = type(transform).__name__, flatten(transform)
    for number, each in enumerate(inner):
        if isinstance(each, v2.ToPureTensor) and any(map(_moves, inner[number:])):
            yield (
                f"after ToPureTensor, the other transforms in {name} move the image but not its "
                "boxes: leave ToPureTensor out, as batches have plain tensors anyway"
            )
    if has_keypoints and _most_moves(transform) > 1:
        yield (
            f"{name} moves keypoints several times, and they are checked only after it. A point "
            "that was cut off may come back, and a warp may hide a mirror: list those transforms "
            "one by one"
        )


def _most_moves(transform: Any) -> int:
    if not (parts := parts_of(transform)):
        return _moves(transform)
    counts = map(_most_moves, parts)
    return max(counts) if _chooses_one(transform) else sum(counts)


def _moves(transform: Any) -> bool:
    """Whether it is a geometric transform of torchvision or of albumentations."""
    modules = {kind.__module__ for kind in type(transform).__mro__}
    return v2.Resize.__module__ in modules or is_albumentations(transform, "DualTransform")


def _chooses_one(container: Any) -> bool:
    is_choice = isinstance(container, v2.RandomChoice)
    return is_choice or is_albumentations(container, "OneOf", "OneOrOther")


def chooses_scale(transform: Any) -> bool:
    """Whether it holds a random resize, or a choice among resizes, that takes an image alone."""

    def resizes(whole: Any) -> bool:
        effects = (effect_of(step, 3, PROBE_SIDES[:1]) for step in flatten(whole))
        unscaled = (Geometry.KEEPS, Geometry.PADS, Geometry.CROPS)
        return any(effect.geometry not in unscaled for effect in effects)

    if transform is None:
        return False
    if (parts := parts_of(transform)) is None:
        effect = effect_of(transform, 3, PROBE_SIDES[:1])
        return effect.is_random and effect.geometry in (Geometry.RESIZES, Geometry.RESCALES)
    is_choice = _chooses_one(transform) and sum(map(resizes, parts)) > 1
    return is_choice or any(map(chooses_scale, parts))


def _warn_if_rescaled(before: tuple[Tensor, Any], after: tuple[Tensor, Any]) -> None:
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
            f"set {Setting('multi_scale', True)} to train at the transforms' sizes, or "
            f"{Setting('multi_scale', False)} if that is meant",
            stacklevel=1,
        )
