"""Images with objects -> `(list of images, list of target dicts)`, or one padded batch."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from attrs import field
from matplotlib.figure import Figure
from torch.utils.data import Subset
from torchvision.transforms import v2

from lightning_collate import InputError, Notes, PreparedData, Record, Source
from lightning_collate.coco_records import Objects, in_original_pixels, with_encoded_masks
from lightning_collate.core.detection import DetectionBatch
from lightning_collate.datamodules.detection import annotations, coco_results, collators
from lightning_collate.datamodules.detection.augmentation import (
    DROPPED,
    PROBED_SAMPLES,
    TransformedAnnotations,
    chooses_scale,
    with_objects,
)
from lightning_collate.datamodules.detection.collators import PaddingOptions
from lightning_collate.datamodules.detection.drawing import (
    SHOWN_SAMPLES,
    draw_annotated,
    draw_found,
    drawn_summary,
)
from lightning_collate.datamodules.detection.targets import Flips, as_keypoints
from lightning_collate.datamodules.images.albumentations_adapter import warn_if_unseeded
from lightning_collate.datamodules.images.datamodule import (
    Conversion,
    DeviceStaged,
    ImageDataModule,
    require_numbered_alike,
)
from lightning_collate.datamodules.images.decoding import as_pixels
from lightning_collate.datamodules.images.generated import write_scenes
from lightning_collate.datamodules.images.transforms import as_image, flatten
from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.errors import Setting, require_choice
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.datasets import leaves
from lightning_collate.loading.steps import Position
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.detection.box_tables import BOX_FORMATS
from lightning_collate.readers.detection.boxes import is_flip
from lightning_collate.readers.detection.coco import categories_in, listed_images
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.storage.prepared import Schema

log = logging.getLogger(__name__)


@with_options
class DetectionDataModule(ImageDataModule):
    """Object detection: `(float32 (3, H, W) images, target dicts)` as two lists, 4 by default.

    A target has xyxy `boxes` `(N, 4)` and `labels` `(N,)`. Label `n` is `classes[n - 1]`; 0 is the
    background. Ready Datasets hold `(image, {"boxes": xyxy, "labels": from 1})`. `dropped_boxes`
    counts the boxes of this rank's batches that had no area, or that a transform removed. It takes
    the options of `TaskDataModule` and `CollateDataModule` too, but for those of a token budget.

    Args:
        train_transforms: A torchvision v2 transform or a function of `(image, target)`, or a list
            of them. They get tv_tensors, and may add or remove objects.
        box_format: Of boxes in a table, where its columns' names and its images do not tell.
        image_column: Of such a table: its name or number.
        label_column: Of such a table: the column of the classes.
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
    _kept_options = ("store_size", *PaddingOptions._fields)

    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = None
    image_column: str | int | None = None
    label_column: str | int | None = None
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

    def _check_options(self) -> None:
        super()._check_options()
        require_choice(BOX_FORMATS, box_format=self.box_format)
        PaddingOptions(*(getattr(self, name) for name in PaddingOptions._fields)).check(self.padded)
        if self.padded and any(isinstance(t, v2.Normalize) for t in flatten(self.train_transform)):
            raise InputError(
                f"padded batches are normalised in every split: set {Setting('mean')} and "
                f"{Setting('std')}, not Normalize"
            )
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
        short_side = min(short_side, self._kept_option("store_size") or short_side)
        info = {"num_classes": self.num_classes, "short_side": short_side}
        info |= {"masks": True} if self.masks else {}
        count = self.data_schema.get("num_keypoints", 0)
        return info | ({"num_keypoints": count} if self.keypoints else {})

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        # Images leave a worker as uint8, and masks as runs of bits.
        on_device = self.normalize_on_device and self._is_in_a_run
        convert: Callable[[Any], Any]
        if self.padded:
            options = PaddingOptions(*map(self._kept_option, PaddingOptions._fields))
            padding = options.collator(split)
            collate, convert = padding.collate, padding.finish
        else:
            collate = collators.collate_for_device if on_device else collators.collate_compactly
            convert = collators.to_float
        if on_device:
            return DeviceStaged(collate, collators.unpack_masks, convert, self._defer)
        return Staged(collate, convert)

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Sides scaled to a short side of 100: where images are rescaled, only the shape pads."""
        if isinstance(dataset, annotations.StoredAnnotatedImages):
            sizes = dataset.store.array("size")[dataset.rows]
        elif self.group is not False:
            sizes = np.array(read_each(dataset, lambda sample: as_image(sample[0]).shape[1:]))
        else:
            return None
        short_sides = sizes.min(axis=1, keepdims=True)
        if self.padded and self._kept_option("min_size") is None:
            kept = np.minimum(short_sides, self._kept_option("store_size") or short_sides)
            return kept * sizes // short_sides
        return 100 * sizes // short_sides

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """An image counts as its rarest class."""
        if isinstance(dataset, annotations.StoredAnnotatedImages):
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

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self.dropped_boxes and stage == "fit":
            count = self.dropped_boxes
            log.info("Data: %d box(es) had no area left, or a transform removed them", count)

    def write_sample(self, folder: Path) -> Path:
        return write_scenes(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        def records(read: Callable[[Notes], Any], notes: Notes) -> Iterator[Record]:
            return annotations.as_records(read(notes))

        source: Source[Any] = open_detection(path, self._read_options, self._cache)
        return replace(source, splits={s: partial(records, r) for s, r in source.splits.items()})

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        is_json = isinstance(inputs, Path) and inputs.is_file() and suffix_of(inputs) == ".json"
        if (
            isinstance(inputs, Path)
            and is_json
            and categories_in(inputs, self.encoding) is not None
        ):
            listed = annotations.as_records(listed_images(inputs, self._read_options, notes))
            yield from (record._replace(where=str(record.input)) for record in listed)
            return
        for record in super().read_inputs(inputs, notes):
            details = annotations.Details(*as_pixels(record.input, 3).shape[:2])
            yield record._replace(target=annotations.StoredObjects(), extra=details)

    def record_labels(self, record: Record) -> list[str]:
        if not isinstance(record.target, annotations.StoredObjects):
            raise InputError(f"{record.where} must start with an image, not a text or a Path")
        return record.target.labels

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        return annotations.fitted_schema(records, self.keypoints)

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        return annotations.columns_of(records, schema, self.masks, self.keypoints)

    def make_dataset(self, data: PreparedData, split: str) -> annotations.StoredAnnotatedImages:
        return annotations.StoredAnnotatedImages(data.store, split, channels=3)

    def wrap_dataset(self, dataset: Any, split: str) -> TransformedAnnotations:
        if self._fixed_schema and split != "predict":
            names = _own_class_names([dataset])
            # A longer list may start with a background of another name.
            if len(names) <= len(self.classes):
                require_numbered_alike(names, self.classes, split)
        wanted = [name for name in ("masks", "keypoints") if getattr(self, name)]
        required = () if split == "predict" else tuple(wanted)
        if split != "train":  # the losses of DETR-style models know no crowds
            return TransformedAnnotations(dataset, None, self.padded, required)
        warn_if_unseeded(dataset)
        transform = self.train_transform
        keep_size = self.multi_scale
        if keep_size is None and chooses_scale(transform):
            keep_size = True
        wrapped = TransformedAnnotations(
            dataset, transform, True, required, self._flips(), keep_size, self._on_fault
        )
        if self.keypoints and transform:  # A mirror is random, and is to be met before training.
            read_each(Subset(wrapped, [n % len(wrapped) for n in range(PROBED_SAMPLES)]), len)
        return wrapped

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        def measure(sample: Any) -> tuple[int, int, int]:
            largest = max(_labels(sample), default=0)
            short_side = min(as_image(sample[0]).shape[1:])
            points = as_keypoints(sample[1].get("keypoints", []) if self.keypoints else [])
            return largest, short_side, points.shape[1]

        labels, sides, points = np.concatenate([read_each(d, measure) for d in datasets.values()]).T
        classes, count = _own_class_names(datasets.values()), int(labels.max())
        if not len(set(classes)) == len(classes) == count:  # They may not be those of the labels.
            classes = [str(n + 1) for n in range(count)]
        posed = {"num_keypoints": int(points.max())} if self.keypoints else {}
        return {"classes": classes, "short_side": int(np.median(sides))} | posed

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        names = [self.classes[label - 1] for label in _labels(self._split(split).raw[index])]
        return self._image_name(split, index), [{"label": name} for name in names]

    def data_facts(self) -> dict[str, Any]:
        data = self.prepared_data
        # The sizes are shapes, and say nothing as lengths.
        return {"lengths": {}} | ({"boxes": len(data.store.array("boxes"))} if data else {})

    def draw_samples(self, figure: Figure) -> None:
        steps = self.make_plan("train").steps(Position())[:SHOWN_SAMPLES]
        indices = [index for step in steps for index in step.indices.tolist()][:SHOWN_SAMPLES]
        samples = read_each(Subset(self._split("train").dataset, indices), lambda sample: sample)
        names = [self._image_name("train", index) for index in indices]
        draw_annotated(figure, samples, names, self.classes)

    def decode_predictions(self, predictions: Sequence[Any]) -> list[Any]:
        """A prediction is a dict of `boxes`, `labels` and `scores`; maybe `masks`, `keypoints`.

        It is in the pixels of the batch's image or, if it has a `canvas_size`, of the image's file.
        For a `padded` batch it is in those of `orig_size`, and its labels count from 0.
        """
        found = (self._original("predict", index, each) for index, each in enumerate(predictions))
        return [[self._named(each, row) for row in range(len(each["labels"]))] for each in found]

    def write_results(
        self,
        split: str,
        predictions: Mapping[int, Any],
        folder: str | Path,
        truths: Mapping[int, Any] | None = None,
    ) -> list[Path]:
        """Write `coco_results.json` for these samples of a split, and return the files written.

        Beside it goes a COCO file of their images: with `truths`, the objects that were scored.
        """
        found = [self._original(split, index, each) for index, each in predictions.items()]
        dataset, indices = self._resolved(split, list(predictions))
        if isinstance(dataset, annotations.StoredAnnotatedImages):
            images = coco_results.stored_images(dataset, indices)
            stated = dataset.category_ids(indices[0])
            if dataset.split == "predict" and not stated:
                images, stated = coco_results.with_listed_ids(images)
        else:
            images, stated = [coco_results.ready_image(*dataset[index]) for index in indices], {}
        ids = coco_results.complete_ids(
            self.classes, stated, self.data_schema.get("category_ids", {})
        )
        scored = [truths[index] for index in predictions] if truths else None
        return coco_results.write_coco(Path(folder), images, ids, found, scored)

    def draw_prediction(self, figure: Figure, split: str, index: int, prediction: Any) -> None:
        """Fill the figure with a sample's image, and the objects with a score of 0.5 or more."""
        dataset, [own] = self._resolved(split, [index])
        image, target = dataset[own]
        image = as_image(image)
        size = [int(side) for side in target.get("original_size", image.shape[1:])]
        draw_found(figure, image, size, self._original(split, index, prediction), self.classes)

    def describe_drawn(self, predictions: Sequence[Any]) -> str:
        """How many of their objects `draw_prediction` shows, and why."""
        return drawn_summary(predictions)

    def _groups_by_default(self) -> bool:
        return True  # An aspect ratio says little of a label, and batches are padded to it.

    def _resolved(self, split: str, indices: list[int]) -> tuple[Any, list[int]]:
        """The one Dataset that holds these samples, beneath any Subset, and their indices in it."""
        dataset = self._split(split).raw
        first, *others = leaves(dataset, indices)
        return (dataset, indices) if others else (first.dataset, first.indices.tolist())

    def _original(self, split: str, index: int, found: Any) -> Objects:
        if not (isinstance(found, Mapping) and {"boxes", "labels", "scores"} <= set(found)):
            raise InputError("predict_step must give each image a dict of boxes, labels and scores")
        first = 0 if self.padded else 1  # as in the batch
        found = {**found, "labels": found["labels"] + 1 - first}
        if not all(1 <= label <= len(self.classes) for label in found["labels"].tolist()):
            last = first + len(self.classes) - 1
            raise InputError(f"predicted labels must be from {first} to {last}, as in the batch")
        if "canvas_size" not in found and self._kept_option("store_size") and not self.padded:
            if split not in self.splits or index >= len(self._split(split).raw):
                raise InputError("with store_size, these must be the predict split's predictions")
            dataset, [own] = self._resolved(split, [index])
            image, target = dataset[own]
            if "original_size" in target:
                found["canvas_size"] = target["original_size"]
                return in_original_pixels(found, image.shape[1:], target["original_size"])
        return with_encoded_masks(found)

    def _named(self, found: Objects, row: int) -> dict[str, Any]:
        name, ids = self.classes[found["labels"][row] - 1], self.data_schema.get("category_ids", {})
        box = [round(x, 2) for x in found["boxes"][row].tolist()]
        named = {"label": name, "score": round(float(found["scores"][row]), 4), "box": box}
        named |= {"category_id": ids[name]} if name in ids else {}
        if "masks" in found:
            named["mask"] = found["masks"][row]
        if "keypoints" in found:
            named["keypoints"] = found["keypoints"][row].double().round(decimals=2).tolist()
        return named

    def _cast_images(self, batch: Any, cast: Conversion) -> Any:
        if self.padded:
            return batch | {"pixel_values": cast(batch["pixel_values"])}
        return DetectionBatch(cast(batch.images), batch.targets)

    def _is_padded(self, batch: Any) -> bool:
        return self.padded and isinstance(batch, dict) and "labels" in batch

    def _flips(self) -> Flips:
        schema = self.prepared_data.schema if self.prepared_data else {}
        if self.keypoint_flip is None:
            flips = schema.get("keypoint_flips", {})
            return {schema["classes"].index(name) + 1: order for name, order in flips.items()}
        count = schema.get("num_keypoints", len(self.keypoint_flip))
        if len(self.keypoint_flip) != count:
            raise InputError(f"keypoint_flip must have a number for each of the {count} keypoints")
        return {None: list(self.keypoint_flip)}


def _own_class_names(datasets: Iterable[Any]) -> list[str]:
    """The Datasets' own `classes`, if they agree, without any background."""
    parts = (leaf.dataset for dataset in datasets for leaf in leaves(dataset, []))
    listed = (getattr(part, "classes", None) for part in parts)
    stated = {tuple(map(str, names)) for names in listed if isinstance(names, list | tuple)}
    names = list(stated.pop()) if len(stated) == 1 else []
    has_background = names and names[0].lower().strip("_") in ("background", "bg")
    return names[1:] if has_background else names


def _labels(sample: Any) -> list[int]:
    return [int(label) for label in with_objects(sample[1])["labels"]]
