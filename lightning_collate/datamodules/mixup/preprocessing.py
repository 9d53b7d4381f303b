"""Settles the size, crop, mean and std of a classifier's images, and keeps them in checkpoints.

Each is the first of: the user's, the checkpoint's, the model's, and the training data's.
"""

import copy
import logging
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchvision.transforms import v2

from lightning_collate.core.image_preprocessing import differences
from lightning_collate.datamodules.images.base import Transforms, as_image
from lightning_collate.datamodules.images.classification import ImageClassificationBase
from lightning_collate.datamodules.mixup import batches, sizing
from lightning_collate.datamodules.mixup.describing import described
from lightning_collate.datamodules.mixup.mismatches import mismatches
from lightning_collate.datamodules.mixup.ready_datasets import own_transforms
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.datamodules.splits import split_of
from lightning_collate.errors import InputError, require_count
from lightning_collate.options import with_options
from lightning_collate.storage.prepared import Schema

log = logging.getLogger(__name__)

LONGEST_UNSTATED_SIDE = 128
SETTLED = ("size", "crop", "mean", "std", "is_float")


@with_options
class PreprocessedImages(ImageClassificationBase):
    eval_transforms: Transforms = None
    image_size: int | Sequence[int] | None = None
    eval_crop: float | bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def check_options(self) -> None:
        super().check_options()
        self.eval_transform = self._composed("eval_transforms")
        given, share = self.image_size, self.eval_crop
        size = list(given) if isinstance(given, Sequence) else [given] * 2
        for side in size:
            require_count(image_size=side)
        if len(size) != 2:
            raise InputError(f"image_size must be a number or [height, width], not {given}")
        is_share = isinstance(share, int | float) and 0 < share <= 1
        if not (is_share or share is None or share is False):
            raise InputError(f"eval_crop must be above 0 and at most 1, or false, not {share!r}")
        stated: dict[str, Any] = {"size": given and size, "mean": self.mean, "std": self.std}
        self._stated = {k: np.atleast_1d(v).tolist() for k, v in stated.items() if v is not None}
        self._kept: Schema | None = None  # a checkpoint's; empty for one that holds none
        self._is_resuming = False
        self._expected: dict[str, Any] | None = None  # the model's
        self._told: dict[str, Any] | None = None  # what we last left on the model
        self._logged_size: list[int] | None = None

    def follow_model(self, model: nn.Module) -> None:
        """Size, crop and normalise as the model's weights expect, but for what you have set.

        Under a Trainer this is called for you. The model's `image_preprocessing` is read, and
        replaced by what it will get, so that its checkpoints hold that.
        """
        holder: Any = next((m for m in model.modules() if hasattr(m, "image_preprocessing")), None)
        if holder is None:
            return
        is_new = holder.image_preprocessing != self._told
        if is_new:
            self._expected = holder.image_preprocessing
            if not (self._is_resuming or self._fixed_schema):
                self._kept = None
            self._settle_again()
        self._is_resuming = False
        given = self.image_preprocessing
        told = (self._expected or {}) | {k: v for k, v in given.items() if v is not None}
        if (is_new or told != self._told) and (found := differences(given, self._expected or {})):
            warnings.warn(f"the images differ from what the weights had: {found}", stacklevel=2)
        holder.image_preprocessing = self._told = told

    @property
    def image_preprocessing(self) -> dict[str, Any]:
        """What is done to an image outside training, as plain values. Unknown ones are `None`."""
        schema = self.data_schema
        return described(schema, self._evaluation_steps()) | {"store_size": self.store_size}

    @cached_property
    def data_schema(self) -> Schema:
        schema = dict(self._measured)
        if {len(v) for k, v in self._stated.items() if k != "size"} - {1, schema["channels"]}:
            raise InputError(f"mean and std need {schema['channels']} value(s), one a channel")
        schema |= self._from_checkpoint(self._kept) if self._kept else self._from_model(schema)
        if self.eval_crop is not None:
            mode = (schema["crop"] or self._expected or {}).get("interpolation", "bilinear")
            share = self.eval_crop
            schema["crop"] = sizing.crop_of_share(share, schema["size"], mode) if share else None
        return copy.deepcopy(schema | self._stated)

    def fix_schema(self, schema: Schema) -> None:
        super().fix_schema(schema)
        if "size" in schema:
            self._kept = {key: schema[key] for key in SETTLED if key in schema}

    def wrap_dataset(self, dataset: Any, split: str) -> batches.TransformedImages:
        transform = self.train_transform if split == "train" else self.eval_transform
        schema, added = self.data_schema, []
        if split == "train" and len(self.raw_datasets) > 1:
            self._require_same_scale()
            self._warn_of_mismatches(dataset)
        if split == "train" and self.store_size and self.store_size < min(schema["size"]):
            warnings.warn(
                f"store_size={self.store_size} is below the batches' size of {schema['size']}, so "
                "every image is enlarged: raise it",
                stacklevel=2,
            )
        if schema["crop"] and len(dataset) and not self._sizes_itself(dataset, transform):
            added = sizing.crop_steps(schema["crop"], schema["size"])
        elif split == "val" and self.eval_crop:
            message = f"datamodule.eval_crop={self.eval_crop} has no effect: a transform sizes them"
            warnings.warn(message, stacklevel=2)
        if schema["channels"] == 1 and max(len(schema["mean"]), len(schema["std"])) == 3:
            added.append(v2.RGB())
        if added:
            transform = v2.Compose([transform, v2.ToImage(), *added] if transform else added)
        return batches.TransformedImages(dataset, transform, schema["size"])

    def make_plan(self, split: str, **changes: Any) -> Any:
        if self.trainer is not None and self.trainer.state.status == "running":
            self.follow_model(self.trainer.lightning_module)
        if self.image_size is None and (size := self.data_schema["size"]) != self._logged_size:
            log.info("Data: images are %d x %d; image_size= sets another size", *size)
            self._logged_size = size
        return super().make_plan(split, **changes)

    def state_dict(self) -> dict[str, Any]:
        schema = vars(self).get("data_schema")
        kept = {key: schema[key] for key in SETTLED if key in schema} if schema else self._kept
        return super().state_dict() | ({"preprocessing": kept} if kept else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._kept, self._is_resuming = state_dict.get("preprocessing", {}), True
        self._settle_again()

    def follow_first_release(self) -> None:
        """Such a run goes on as it began: with no crop, and nothing taken from the weights."""
        if self.is_released_run:
            return
        in_use = {name: vars(self)[name] for name in vars(self).keys() & {"datasets"}}
        self._kept = {}
        vars(self).pop("_measured", None)
        super().follow_first_release()
        vars(self).update(in_use)
        self._rewrap()

    @cached_property
    def _measured(self) -> Schema:
        schema = super().data_schema
        del vars(self)["data_schema"]  # the base class has cached its own under this name
        return schema

    @cached_property
    def _first_image(self) -> Tensor:
        dataset = next(iter(self.raw_datasets.values()))
        return read_each(dataset, lambda sample: as_image(sample[0]), count=1)[0]

    @cached_property
    def _fixed_sizes(self) -> dict[int, tuple[Any, list[int] | None]]:
        """By a transform's id. The entry holds the transform, so that no other gets its id."""
        return {}

    def _from_checkpoint(self, kept: Schema) -> Schema:
        size = self._stated.get("size")
        if size is None and not self._fixed_schema:  # a continued run may crop to another size
            size = self._fixed_size(self.train_transform)
        size, crop = size or kept["size"], kept.get("crop")
        return kept | {"size": size, "crop": crop and sizing.rescaled(crop, kept["size"], size)}

    def _from_model(self, measured: Schema) -> Schema:
        is_older = self._kept == {}
        expected = {} if is_older else self._expected or {}
        is_float = sizing.tried(self.eval_transform, self._first_image).is_floating_point()
        own_size, steps = self._size_by_transforms(measured, expected)
        size = self._stated.get("size") or own_size or expected.get("size")
        size = size or measured.get("size") or _modest(measured["median_size"])
        crop = _expected_crop(expected, size)
        if own_size:
            crop = sizing.matching_crop(steps, size, measured["median_size"], crop)
        scale = {key: expected[key] for key in ("mean", "std") if key in expected}
        return scale | {"size": size, "crop": None if is_older else crop, "is_float": is_float}

    def _size_by_transforms(self, measured: Schema, expected: Schema) -> tuple[Any, list[Any]]:
        """The size that the user's transforms or Dataset give, and the steps that give it."""
        if size := self._fixed_size(self.train_transform):
            return size, sizing.steps_of(self.train_transform)
        own = sizing.steps_of(own_transforms(next(iter(self.raw_datasets.values())))[:1])
        if sizing.sizes_images(own):
            return measured.get("size") or (measured["median_size"] if expected else None), own
        if expected and (size := self._fixed_size(self.eval_transform)):
            return size, sizing.steps_of(self.eval_transform)
        # Floats that all have the weights' size have been prepared for them.
        size = measured.get("size") if self._first_image.is_floating_point() else None
        return size if size == expected.get("size") else None, []

    def _fixed_size(self, transform: sizing.Transform) -> list[int] | None:
        if transform is None:
            return None
        if id(transform) not in self._fixed_sizes:
            size = sizing.fixed_size(transform, self._first_image, self._measured["median_size"])
            self._fixed_sizes[id(transform)] = transform, size
        return self._fixed_sizes[id(transform)][1]

    def _sizes_itself(self, dataset: Any, transform: sizing.Transform) -> bool:
        own = sizing.steps_of(own_transforms(dataset))
        return sizing.sizes_images(own) or self._fixed_size(transform) is not None

    def _evaluation_steps(self) -> list[Any]:
        datasets = vars(self).get("raw_datasets", {})  # an export has no data to read
        held_out = [d for name, d in datasets.items() if name != "train"] or [*datasets.values()]
        own = own_transforms(held_out[0])[:1] if held_out else []
        return sizing.steps_of([*own, self.eval_transform])

    def _warn_of_mismatches(self, training: Any) -> None:
        steps = sizing.steps_of([*own_transforms(training)[:1], self.train_transform])
        for message in mismatches(steps, self._evaluation_steps()):
            warnings.warn(message, stacklevel=2)
        size = self._fixed_size(self.train_transform) if self.image_size is None else None
        if size and (own := self._fixed_size(self.eval_transform)) not in (None, size):
            message = f"eval_transforms give {own}, which is then resized to training's {size}"
            warnings.warn(message, stacklevel=2)

    def _require_same_scale(self) -> None:
        transforms = self.train_transform, self.eval_transform
        tried = (sizing.tried(each, self._first_image) for each in transforms)
        if any(transforms) and len({image.is_floating_point() for image in tried}) > 1:
            raise InputError(
                "only one of train_transforms and eval_transforms makes the images float, so the "
                "two would be normalised differently: convert in both, or in neither and set mean "
                "and std"
            )

    def _settle_again(self) -> None:
        vars(self).pop("data_schema", None)
        self._rewrap()

    def _rewrap(self) -> None:
        for name, old in vars(self).get("datasets", {}).items():
            new = self.wrap_dataset(self.raw_datasets[name], split_of(name))
            if isinstance(old, batches.TransformedImages):
                vars(old).update(vars(new))  # in place: a subclass may hold a Subset of it
            else:
                self.datasets[name] = new


def _expected_crop(expected: Schema, size: list[int]) -> sizing.Crop | None:
    if "resize" not in expected:
        return None
    crop = {key: expected[key] for key in ("resize", "keep_aspect", "interpolation")}
    crop = sizing.rescaled(crop, expected["size"], size)
    return None if crop == sizing.centre_crop(size, keep_aspect=False) else crop


def _modest(median: Sequence[int]) -> list[int]:
    scale = min(1, LONGEST_UNSTATED_SIDE / max(median))
    return [max(1, round(side * scale)) for side in median]
