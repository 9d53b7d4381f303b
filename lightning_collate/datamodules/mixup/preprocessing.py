"""Settles the size, crop, mean and std of a classifier's images.

Each is the first of: the user's option, the checkpoint's, the model's, and the training data's.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from lightning_collate.datamodules.images.transforms import (
    Effect,
    Geometry,
    as_image,
    effect_of,
    flat_probe,
    flatten,
    is_sequence,
    noise_probe,
    normalization_of,
    trial_of,
)
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.storage.prepared import Schema

LARGEST_DEFAULT_SIDE = 128
ROUNDING_LEVELS = 2.5  # Pillow and torch resize alike to within so many of 255.

# Scale to `resize`, or with `keep_aspect` until that box is covered; then crop the centre.
Crop = dict[str, Any]


@dataclass(frozen=True)
class ImagePreprocessing:
    """What is done to an image. These fields are also entries of the schema.

    Attributes:
        size: The height and width of a batch's images.
        mean: From 0 to 1, for images that are uint8 after the user's transforms.
        std: Likewise.
        crop: Ours, for images that no transform gives a size. `None` squashes them.
        is_float: The user's transforms or Dataset give floats, which we leave as they are.
        evaluation: What the user's transforms and ours do together, if the user has any.
    """

    size: list[int]
    mean: list[float]
    std: list[float]
    crop: Crop | None = None
    is_float: bool = False
    evaluation: dict[str, Any] | None = None

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any]) -> Self:
        return cls(**{name: schema[name] for name in cls.__dataclass_fields__ if name in schema})

    def as_schema(self) -> Schema:
        return asdict(self)

    def with_size(self, size: list[int]) -> Self:
        """It shows the same share of an image."""
        crop = self.crop and rescaled(self.crop, self.size, size)
        evaluation = self.evaluation and rescaled(self.evaluation, self.size, size) | {"size": size}
        return replace(self, size=size, crop=crop, evaluation=evaluation)

    def described(self) -> dict[str, Any]:
        """What happens outside training, in plain values. An unknown mean and std are `None`.

        `transforms` names the user's steps, if the other entries cannot express them.
        """
        crop = self.crop or centre_crop(self.size, keep_aspect=False)
        return self.evaluation or {"size": self.size} | crop | {"mean": self.mean, "std": self.std}


class PreprocessingOptions(NamedTuple):
    size: list[int] | None
    crop_share: float | bool | None
    scale: dict[str, list[float]]  # the mean and std, where they are set

    @classmethod
    def checked(cls, image_size: Any, eval_crop: Any, mean: Any, std: Any) -> Self:
        size = list(image_size) if isinstance(image_size, Sequence) else [image_size] * 2
        for side in size:
            require_count(image_size=side)
        if len(size) != 2:
            raise InputError(f"image_size must be a number or [height, width], not {image_size}")
        is_share = isinstance(eval_crop, int | float) and 0 < eval_crop <= 1
        if not (is_share or eval_crop is None or eval_crop is False):
            raise InputError(
                f"eval_crop must be above 0 and at most 1, or false, not {eval_crop!r}"
            )
        given = {"mean": mean, "std": std}
        scale = {name: np.atleast_1d(v).tolist() for name, v in given.items() if v is not None}
        return cls(None if image_size is None else np.array(size).tolist(), eval_crop, scale)


class ProbedTransforms:
    """Transforms that an image goes through in turn. Each fact is probed when first asked for."""

    def __init__(self, transforms: Sequence[Any], channels: int) -> None:
        self.transforms, self.channels = transforms, channels
        self.steps = [s for each in flatten(transforms, is_sequence) for s in _preset_steps(each)]
        self._fixed_sizes: dict[tuple[int, ...], list[int] | None] = {}

    @cached_property
    def effects(self) -> list[Effect]:
        return [effect_of(step, self.channels) for step in self.steps]

    @property
    def sizes_images(self) -> bool:
        return any(effect.fixes_size for effect in self.effects)

    @cached_property
    def normalization(self) -> dict[str, list[float]] | None:
        steps = [e.step for e in self.effects if e.geometry is Geometry.KEEPS and not e.is_random]
        return normalization_of(steps, self.channels) if steps else None

    @cached_property
    def makes_floats(self) -> bool:
        trial = trial_of(self.steps, self.channels) if self.steps else None
        if trial is None:
            return False
        return trial(flat_probe(self.channels, trial.side, trial.side)).is_floating_point()

    def fixed_size(self, image: Tensor, median: Sequence[int]) -> list[int] | None:
        """The size that they give to images of any shape, if there is one."""
        if not self.steps:
            return None
        if (key := tuple(median)) not in self._fixed_sizes:
            height, width = [8, 8] if self._starts_with_resized_crop else median
            shapes = ([2 * height, 3 * width], [3 * height, 2 * width])
            images = (v2.functional.resize(self._enough_of(image), shape) for shape in shapes)
            sizes = {self.applied_to(each).shape[1:] for each in images}
            self._fixed_sizes[key] = list(sizes.pop()) if len(sizes) == 1 else None
        return self._fixed_sizes[key]

    def applied_to(self, image: Tensor) -> Tensor:
        """For one of the user's own images, so an error is a real one."""
        if not self.steps:
            return image
        image = self._enough_of(image).clone()
        with globals_restored():
            try:
                return self._run(image)
            except (TypeError, AttributeError, ValueError) as error:
                if not self._accepts_as_pil(image):
                    raise
                raise InputError(
                    "the transforms get uint8 tensors, but these need PIL images: put "
                    f"torchvision.transforms.v2.ToPILImage() first ({error})"
                ) from error

    @property
    def _starts_with_resized_crop(self) -> bool:
        """Then a small image tells as much as a large one, and sooner."""
        flips = v2.RandomHorizontalFlip | v2.RandomVerticalFlip | v2.ToImage
        first = next((step for step in self.steps if not isinstance(step, flips)), None)
        return type(first) is v2.RandomResizedCrop

    def _enough_of(self, image: Tensor) -> Tensor:
        return image[:, :32, :32] if self._starts_with_resized_crop else image

    def _run(self, image: Any) -> Tensor:
        for transform in self.transforms:
            image = transform(image)
        return as_image(image)

    def _accepts_as_pil(self, image: Tensor) -> bool:
        try:
            self._run(v2.functional.to_pil_image(image))
        except Exception:  # The first error is the one to show.
            return False
        return True


class UserImages(NamedTuple):
    """The user's images, and what the user does to them.

    Attributes:
        first: The first image of the first Dataset. It is `None` if there is a checkpoint to go by.
        dataset: The transform that this Dataset has of its own.
        training: `train_transforms`.
        evaluation: `eval_transforms`.
        held_out: The own transform of a held-out Dataset, and then `eval_transforms`.
    """

    first: Tensor | None
    dataset: ProbedTransforms
    training: ProbedTransforms
    evaluation: ProbedTransforms
    held_out: ProbedTransforms


def resolve_preprocessing(
    options: PreprocessingOptions,
    restored: ImagePreprocessing | None,
    expected: Mapping[str, Any],
    measured: Schema,
    images: UserImages,
) -> ImagePreprocessing:
    """From the options, a checkpoint's value, what the model expects, and the data's schema."""
    if {len(values) for values in options.scale.values()} - {1, measured["channels"]}:
        raise InputError(f"mean and std need {measured['channels']} value(s), one a channel")
    if restored:
        settled = restored.with_size(options.size or restored.size)
    else:
        settled = _from_model_and_data(options.size, expected, measured, images)
    if images.held_out.makes_floats:
        settled = replace(settled, is_float=True)
    if scale := images.held_out.normalization:
        # Images that come without these transforms, as from another DataModule, get the same.
        count = max(len(scale["mean"]), len(settled.mean))
        mean, std = (np.resize(scale[name], count).tolist() for name in ("mean", "std"))
        settled = replace(settled, mean=mean, std=std)
    if (share := options.crop_share) is not None:
        mode = (settled.crop or expected).get("interpolation", "bilinear")
        box = [math.floor(side / (share or 1)) for side in settled.size]
        settled = replace(settled, crop=centre_crop(box, mode=mode) if share else None)
    settled = replace(settled, **options.scale)  # type: ignore[arg-type]
    if images.held_out.steps or (settled.is_float and not settled.evaluation):
        evaluation = _described(settled, images.held_out, measured["median_size"])
        return replace(settled, evaluation=evaluation)
    if settled.evaluation and share is None:
        return replace(settled, evaluation=settled.evaluation | options.scale)
    return replace(settled, evaluation=None)


def restored_crop(preprocessing: ImagePreprocessing) -> Crop | None:
    """The crop for held-out images that lack the transforms with which a checkpoint was scored."""
    evaluation = preprocessing.evaluation
    if evaluation is None:
        return preprocessing.crop
    if "transforms" in evaluation or evaluation["mean"] is None:
        steps = ", ".join(evaluation.get("transforms", ["a Dataset that gave floats"]))
        raise InputError(
            f"the checkpoint's images were prepared by {steps}, which it cannot hold: give the "
            f"same preparation as {Setting('eval_transforms')}"
        )
    return {name: evaluation[name] for name in ("resize", "keep_aspect", "interpolation")}


def mismatches(training: ProbedTransforms, evaluation: ProbedTransforms) -> Iterator[str]:
    """The ways in which a user's transforms make evaluation unlike training by mistake."""
    if evaluation.normalization and training.normalization not in (None, evaluation.normalization):
        yield (
            f"training normalises with {training.normalization}, but evaluation with "
            f"{evaluation.normalization}"
        )
    keeps_shape = evaluation.sizes_images or _has(evaluation, Geometry.PADS)
    if _letterboxes(training) and not keeps_shape:
        yield (
            "training pads the images, but evaluation squashes them: pad in "
            f"{Setting('eval_transforms')} too"
        )
    if random := [effect.step for effect in evaluation.effects if effect.is_random]:
        yield (
            f"held-out images go through {_name(random[0])} too, which changes their scores: give "
            f"augmentations as {Setting('train_transforms')}, and not to a Dataset that is split"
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


def crop_steps(crop: Crop, size: list[int]) -> list[Callable[..., Any]]:
    box, mode = crop["resize"], InterpolationMode(crop["interpolation"])
    if crop["keep_aspect"] and box[0] != box[1]:
        return [Cover(box, mode), v2.CenterCrop(size)]
    return [v2.Resize(box[0] if crop["keep_aspect"] else box, mode), v2.CenterCrop(size)]


def rescaled(crop: Crop, size: Sequence[int], new_size: Sequence[int]) -> Crop:
    """The same share of the image, at another size."""
    sides = zip(crop["resize"], size, new_size, strict=True)
    return crop | {"resize": [max(new, side * new // old) for side, old, new in sides]}


def _from_model_and_data(
    size: list[int] | None, expected: Mapping[str, Any], measured: Schema, images: UserImages
) -> ImagePreprocessing:
    assert images.first is not None
    is_float = images.evaluation.applied_to(images.first).is_floating_point()
    own_size, effects = _size_by_transforms(expected, measured, images.first, images)
    median = measured["median_size"]
    size = size or own_size or expected.get("size") or measured.get("size") or _default_size(median)
    crop = _expected_crop(expected, size)
    if own_size:
        crop = _matching_crop(effects, size, median, crop)
    mean, std = (expected.get(name) or measured[name] for name in ("mean", "std"))
    return ImagePreprocessing(list(size), list(mean), list(std), crop, is_float)


def _size_by_transforms(
    expected: Mapping[str, Any], measured: Schema, first: Tensor, images: UserImages
) -> tuple[list[int] | None, list[Effect]]:
    """The size that the user's transforms or Dataset give, and the steps that give it."""
    median = measured["median_size"]
    if size := images.training.fixed_size(first, median):
        return size, images.training.effects
    if images.dataset.sizes_images:
        return measured.get("size") or (median if expected else None), images.dataset.effects
    if expected and (size := images.evaluation.fixed_size(first, median)):
        return size, images.evaluation.effects
    # Floats that all have the weights' size have been prepared for them.
    size = measured.get("size") if first.is_floating_point() else None
    return size if size == expected.get("size") else None, []


def _default_size(median: Sequence[int]) -> list[int]:
    scale = min(1, LARGEST_DEFAULT_SIDE / max(median))
    return [max(1, round(side * scale)) for side in median]


def _expected_crop(expected: Mapping[str, Any], size: list[int]) -> Crop | None:
    if "resize" not in expected:
        return None
    crop = {name: expected[name] for name in ("resize", "keep_aspect", "interpolation")}
    crop = rescaled(crop, expected["size"], size)
    return None if crop == centre_crop(size, keep_aspect=False) else crop


def _matching_crop(
    effects: list[Effect], size: list[int], median: Sequence[int], usual: Crop | None
) -> Crop | None:
    """The centre crop that shows as much as the steps do; `None` if they squash whole images.

    Where the scale differs from image to image, it is `usual`, or else the largest.
    """
    crop = centre_crop([min(median)] * 2)
    for effect in effects:
        geometry, mode = effect.geometry, _interpolation([effect.step])
        if geometry is Geometry.SQUASHES:
            crop = centre_crop(effect.size, keep_aspect=False, mode=mode)
        elif geometry is Geometry.RESIZES and not effect.is_random:
            crop = centre_crop(effect.size, mode=mode)
        elif geometry is Geometry.CROPS:
            return rescaled(crop, effect.size, size)
        elif geometry not in (Geometry.KEEPS, Geometry.PADS):
            is_cropped = any(each.crops for each in effects)
            return (usual or centre_crop(size)) if is_cropped else None
    return None


def _interpolation(steps: list[Any]) -> str:
    modes = (str(getattr(step, "interpolation", "")).lower() for step in steps)
    return "bicubic" if any("bicubic" in mode for mode in modes) else "bilinear"


def _described(
    ours: ImagePreprocessing, users: ProbedTransforms, median: Sequence[int]
) -> dict[str, Any]:
    """What the user's steps and then ours do."""
    facts = replace(ours, evaluation=None).described()
    if users.sizes_images:
        squash = centre_crop(ours.size, keep_aspect=False, mode=_interpolation(users.steps))
        facts |= _matching_crop(users.effects, ours.size, median, None) or squash
    if ours.is_float and (users.makes_floats or not users.steps):
        facts |= users.normalization or dict.fromkeys(("mean", "std"))
    if users.steps and not _expresses(facts, users):
        facts["transforms"] = list(map(_shown, users.steps))
    return facts


def _expresses(facts: dict[str, Any], users: ProbedTransforms) -> bool:
    """Whether the crop, mean and std in `facts` do to a probe what the user's steps do."""
    size, trial = facts["size"], trial_of(users.steps, users.channels)
    if trial is None or facts["mean"] is None or any(each.is_random for each in users.effects):
        return False
    height, width = (max(side, trial.side) for side in size)
    probe = noise_probe(users.channels, height * 5 // 4, width * 7 // 2)
    crop = v2.Compose(crop_steps(facts, size))
    try:
        result = trial(probe)
    except Exception:  # The steps may accept one size alone.
        return False
    result = v2.functional.resize(result, size) if users.sizes_images else crop(result)
    if result.is_floating_point():
        mean, std = (torch.tensor(facts[name])[:, None, None] for name in ("mean", "std"))
        result = (result * std + mean) * 255
    return bool((result.float() - crop(probe)).abs().max() <= ROUNDING_LEVELS)


def _preset_steps(step: Any) -> list[Any]:
    """What torchvision's `weights.transforms()` does. Any other step stays as it is."""
    settings = ("resize_size", "crop_size", "mean", "std", "interpolation")
    if not all(hasattr(step, name) for name in settings):
        return [step]
    return [
        v2.Resize(step.resize_size, step.interpolation),
        v2.CenterCrop(step.crop_size),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(step.mean, step.std),
    ]


def _letterboxes(transforms: ProbedTransforms) -> bool:
    rescales_and_pads = _has(transforms, Geometry.RESCALES) and _has(transforms, Geometry.PADS)
    return rescales_and_pads and not transforms.sizes_images


def _has(transforms: ProbedTransforms, geometry: Geometry) -> bool:
    return any(effect.geometry is geometry for effect in transforms.effects)


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _shown(step: Any) -> str:
    """Its `repr`, unless that holds an address, which differs between runs."""
    return _name(step) if " at 0x" in repr(step) else repr(step)
