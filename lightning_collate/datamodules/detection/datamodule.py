"""Images with objects -> `(list of images, list of target dicts)`, or one padded batch."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from attrs import field

from lightning_collate import InputError, Notes, PreparedData, Record, Source
from lightning_collate.core.detection import DetectionBatch
from lightning_collate.datamodules.detection import batches, stored
from lightning_collate.datamodules.detection.keypoints import Flips, as_keypoints
from lightning_collate.datamodules.detection.padded import check_padding_options, padded_collator
from lightning_collate.datamodules.detection.pictures import draw_training_samples
from lightning_collate.datamodules.detection.predictions import DetectionPredictions
from lightning_collate.datamodules.detection.samples import (
    DROPPED,
    TransformedAnnotations,
    with_objects,
)
from lightning_collate.datamodules.detection.scales import chooses_scale
from lightning_collate.datamodules.images.albumentations_adapter import warn_if_unseeded
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.images.samples import write_scenes
from lightning_collate.datamodules.images.stored import as_pixels
from lightning_collate.datamodules.mixup.ready_datasets import parts_of
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.options import with_options
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.detection.coco import categories_in, listed_images
from lightning_collate.readers.detection.boxes import is_flip
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.storage.prepared import Schema

log = logging.getLogger(__name__)


@with_options
class DetectionDataModule(DetectionPredictions):
    """Object detection: `(float32 (3, H, W) images, target dicts)` as two lists, 4 by default.

    A target has xyxy `boxes` `(N, 4)` and `labels` `(N,)`. Label `n` is `classes[n - 1]`; 0 is the
    background. Ready Datasets hold `(image, {"boxes": xyxy, "labels": from 1})`. `dropped_boxes`
    counts the boxes of this rank's batches that had no area, or that a transform removed. It takes
    the options of `TaskDataModule` and `CollateDataModule` too, but for those of a token budget.

    Args:
        train_transforms: A torchvision v2 transform or a function of `(image, target)`, or a list
            of them. They get tv_tensors, and may add or remove objects.
        multi_scale: Whether those choose the scale, which nothing must then undo. By default,
            true if they hold a random resize of torchvision or albumentations.
        masks: Read each object's mask, as uint8 `masks` `(N, H, W)`.
        keypoints: Read `keypoints` `(N, K, 3)`, as x, y and visibility.
        keypoint_flip: Each keypoint's counterpart in a mirror. By default as the data says.
        padded: Give `pixel_values`, `pixel_mask` and `labels`, as DETR-style models take them.
        min_size: With `padded`, the short side to resize to. Of a list, training draws one for
            each image, and evaluation takes the largest.
        max_size: With `min_size`, a bound on the long side.
        mean: With `padded`, each channel's mean. By default ImageNet's.
        std: The same for the standard deviation.
        boxes_relative_to: With `padded`, boxes are shares of the padded `batch`, the default as
            in transformers' processors, or of their own `image`, as DETR was trained.
        skip_corrupt: Drop and count the images that do not decode.
        store_size: Keep decoded images in the cache, their short side at most this. The objects
            scale with them, and a target gains the `original_size`.
        normalize_on_device: Keep images uint8 until they are on the device.

    Raises:
        InputError: For annotations that cannot be read, a corrupt image, or a label of 0.

    >>> import torch
    >>> image = torch.zeros(3, 20, 30, dtype=torch.uint8)
    >>> rows = [(image, {"boxes": [[2, 2, 6, 6]], "labels": [1]})]
    >>> images, targets = next(iter(DetectionDataModule(val_dataset=rows).val_dataloader()))
    >>> images[0].dtype, targets[0]["boxes"].tolist()
    (torch.float32, [[2.0, 2.0, 6.0, 6.0]])
    """

    default_batch_size = 4
    multi_scale: bool | None = None
    masks: bool = False
    keypoints: bool = False
    keypoint_flip: Sequence[int] | None = None
    padded: bool = False
    min_size: int | Sequence[int] | None = None
    max_size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    boxes_relative_to: Literal["batch", "image"] | None = None
    dropped_boxes: int = field(default=0, init=False)
    _exact_targets: list[dict[str, Any]] = field(factory=list, init=False)

    def check_options(self) -> None:
        super().check_options()
        check_padding_options(self)
        for option in ("masks", "keypoints", "padded", "multi_scale"):
            if getattr(self, option) not in (True, False, None):
                raise InputError(f"{option} must be true or false, not {getattr(self, option)!r}")
        if self.keypoint_flip is not None and not is_flip(self.keypoint_flip):
            raise InputError("keypoint_flip must list each keypoint's counterpart, like [0, 2, 1]")

    @property
    def num_classes(self) -> int:
        """With the background, as torchvision's detectors count."""
        return len(self.classes) + 1

    @property
    def data_info(self) -> dict[str, Any]:
        short_side = self.data_schema["short_side"]
        short_side = min(short_side, self.store_size or short_side)
        info = {"num_classes": self.num_classes, "short_side": short_side}
        info |= {"masks": True} if self.masks else {}
        count = self.data_schema.get("num_keypoints", 0)
        return info | ({"num_keypoints": count} if self.keypoints else {})

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        # Images leave a worker as uint8, and masks as runs of bits.
        on_device = self.normalize_on_device and self.trainer is not None
        if self.padded:
            collator = padded_collator(self, split)
            return Staged(collator.collate, batches.unpack_masks if on_device else collator.finish)
        if on_device:
            return Staged(batches.collate_for_device, batches.unpack_masks)
        return Staged(batches.collate_compactly, batches.to_float)

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Sides scaled to a short side of 100: where images are rescaled, only the shape pads."""
        if isinstance(dataset, stored.StoredAnnotatedImages):
            sizes = dataset.store.array("size")[dataset.rows]
        elif self.group:
            sizes = np.array(read_each(dataset, lambda sample: as_image(sample[0]).shape[1:]))
        else:
            return None
        short_sides = sizes.min(axis=1, keepdims=True)
        if self.padded and self.min_size is None:
            kept = np.minimum(short_sides, self.store_size or short_sides)
            return kept * sizes // short_sides
        return 100 * sizes // short_sides

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """An image counts as its rarest class."""
        if isinstance(dataset, stored.StoredAnnotatedImages):
            return super().sample_labels(dataset, split)
        labels = read_each(dataset, _labels)
        counts = Counter(label for image in labels for label in image)
        return [min(image, key=counts.__getitem__, default=0) for image in labels]

    def on_batch_loaded(self, batch: Any) -> None:
        self._exact_targets = batch.targets if isinstance(batch, DetectionBatch) else []
        if self._is_padded(batch):
            self._exact_targets = batch["labels"]
        self.dropped_boxes += sum(target.pop(DROPPED, 0) for target in self._exact_targets)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # Half precision has by now cast every float, and bfloat16 turns a corner at 257 into 256.
        if isinstance(batch, DetectionBatch) and self._exact_targets:
            return DetectionBatch(batch.images, self._exact_targets)
        if self._is_padded(batch) and self._exact_targets:
            return batch | {"labels": self._exact_targets}
        return batch

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.normalize_on_device or self.trainer is None:
            return batch
        cast = self.trainer.precision_plugin.convert_input
        if self.padded:
            batch = padded_collator(self, "val").finish(batch)
            return batch | {"pixel_values": cast(batch["pixel_values"])}
        return DetectionBatch(cast(batches.to_float(batch).images), batch.targets)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self.dropped_boxes and stage == "fit":
            count = self.dropped_boxes
            log.warning("Data: %d box(es) had no area left, or a transform removed them", count)

    def write_sample(self, folder: Path) -> Path:
        return write_scenes(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        def records(read: Callable[[Notes], Any], notes: Notes) -> Iterator[Record]:
            return stored.as_records(read(notes))

        source: Source[Any] = open_detection(path, self.read_options)
        return replace(source, splits={s: partial(records, r) for s, r in source.splits.items()})

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        is_json = isinstance(inputs, Path) and inputs.is_file() and suffix_of(inputs) == ".json"
        if (
            isinstance(inputs, Path)
            and is_json
            and categories_in(inputs, self.encoding) is not None
        ):
            listed = stored.as_records(listed_images(inputs, self.read_options, notes))
            yield from (record._replace(where=str(record.input)) for record in listed)
            return
        for record in super().read_inputs(inputs, notes):
            details = stored.Details(*as_pixels(record.input, 3).shape[:2])
            yield record._replace(target=stored.Objects(), extra=details)

    def record_labels(self, record: Record) -> list[str]:
        if not isinstance(record.target, stored.Objects):
            raise InputError(f"{record.where} must start with an image, not a text or a Path")
        return record.target.labels

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        return stored.fitted_schema(records, self.keypoints)

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        return stored.columns_of(records, schema, self.masks, self.keypoints)

    def make_dataset(self, data: PreparedData, split: str) -> stored.StoredAnnotatedImages:
        return stored.StoredAnnotatedImages(data.store, split, channels=3)

    def wrap_dataset(self, dataset: Any, split: str) -> TransformedAnnotations:
        wanted = [name for name in ("masks", "keypoints") if getattr(self, name)]
        required = () if split == "predict" else tuple(wanted)
        if split != "train":  # the losses of DETR-style models know no crowds
            return TransformedAnnotations(dataset, None, self.padded, required)
        warn_if_unseeded(dataset)
        transform = self.train_transform
        keep_size = (
            chooses_scale(transform) or None if self.multi_scale is None else self.multi_scale
        )
        return TransformedAnnotations(dataset, transform, True, required, self._flips(), keep_size)

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        def measure(sample: Any) -> tuple[int, int, int]:
            largest, short_side = (
                max(_labels(sample), default=0),
                min(as_image(sample[0]).shape[1:]),
            )
            points = as_keypoints(sample[1].get("keypoints", []) if self.keypoints else [])
            return largest, short_side, points.shape[1]

        labels, sides, points = np.concatenate([read_each(d, measure) for d in datasets.values()]).T
        classes = _class_names(datasets, int(labels.max()))
        posed = {"num_keypoints": int(points.max())} if self.keypoints else {}
        return {"classes": classes, "short_side": int(np.median(sides))} | posed

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        names = [self.classes[label - 1] for label in _labels(self._unwrapped(split)[index])]
        return self._image_name(split, index), [{"label": name} for name in names]

    def data_facts(self) -> dict[str, Any]:
        data = self.prepared_data
        # The sizes are shapes, and say nothing as lengths.
        return {"lengths": {}} | ({"boxes": len(data.store.array("boxes"))} if data else {})

    draw_samples = draw_training_samples

    def _is_padded(self, batch: Any) -> bool:
        return self.padded and isinstance(batch, dict) and "labels" in batch

    def _flips(self) -> Flips:
        schema = self._prepared.schema if self._prepared else {}
        if self.keypoint_flip is None:
            flips = schema.get("keypoint_flips", {})
            return {schema["classes"].index(name) + 1: order for name, order in flips.items()}
        if len(self.keypoint_flip) != (
            count := schema.get("num_keypoints", len(self.keypoint_flip))
        ):
            raise InputError(f"keypoint_flip must have a number for each of the {count} keypoints")
        return {None: list(self.keypoint_flip)}


def _class_names(datasets: Mapping[str, Any], count: int) -> list[str]:
    """The Datasets' own `classes`, if they agree and can only be those of the labels from 1."""
    parts = (part for dataset in datasets.values() for part in parts_of(dataset))
    listed = (getattr(part, "classes", None) for part in parts)
    stated = {tuple(map(str, names)) for names in listed if isinstance(names, list | tuple)}
    names = list(stated.pop()) if len(stated) == 1 else []
    if names and names[0].lower().strip("_") in ("background", "bg"):
        del names[0]
    return names if len(set(names)) == len(names) == count else [str(n + 1) for n in range(count)]


def _labels(sample: Any) -> list[int]:
    return [int(label) for label in with_objects(sample[1])["labels"]]
