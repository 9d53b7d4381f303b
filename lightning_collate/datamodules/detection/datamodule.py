"""Images with boxes -> `(list of images, list of target dicts)`."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from attrs import field

from lightning_collate import InputError, Notes, PreparedData, Record, Source, detection_collate
from lightning_collate.core.batches import DetectionBatch
from lightning_collate.datamodules.detection import batches
from lightning_collate.datamodules.detection.pictures import draw_boxes
from lightning_collate.datamodules.images.base import ImageDataModule, as_image
from lightning_collate.datamodules.images.samples import write_scenes
from lightning_collate.datamodules.images.stored import as_pixels, image_columns
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.options import with_options
from lightning_collate.readers.detection import open_detection
from lightning_collate.storage.prepared import Schema

log = logging.getLogger(__name__)


class Objects(NamedTuple):
    """A record's target. Its fields, in this order, go into the digest that checkpoints hold."""

    boxes: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    labels: list[str]


@with_options
class DetectionDataModule(ImageDataModule):
    """Object detection: `(float32 (3, H, W) images, target dicts)` as two lists, 4 by default.

    A target has xyxy `boxes` `(N, 4)` and `labels` `(N,)`. Label `n` is `classes[n - 1]`; 0 is the
    background. Ready Datasets hold `(image, {"boxes": xyxy, "labels": from 1})`. `dropped_boxes`
    counts the boxes of this rank's batches that had no area, or lost it to a transform. It takes
    the options of `TaskDataModule` and `CollateDataModule` too, but for those of a token budget.

    Args:
        train_transforms: A torchvision v2 transform, or a list of them. They move the boxes too.
        skip_corrupt: Drop and count the images that do not decode.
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
    dropped_boxes: int = field(default=0, init=False)
    _exact_targets: list[dict[str, Any]] = field(factory=list, init=False)

    @property
    def num_classes(self) -> int:
        """With the background, as torchvision's detectors count."""
        return len(self.classes) + 1

    @property
    def data_info(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "short_side": self.data_schema["short_side"]}

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        if self.normalize_on_device and self.trainer is not None:
            return detection_collate
        return Staged(
            batches.collate_for_to_float, batches.to_float
        )  # images leave a worker as uint8

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Sides scaled to a short side of 100: a detector rescales, so only the shape pads."""
        if isinstance(dataset, batches.StoredAnnotatedImages):
            sizes = dataset.store.array("size")[dataset.rows]
        elif self.group:
            sizes = np.array(read_each(dataset, lambda sample: as_image(sample[0]).shape[1:]))
        else:
            return None
        return 100 * sizes // sizes.min(axis=1, keepdims=True)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """An image counts as its rarest class."""
        if isinstance(dataset, batches.StoredAnnotatedImages):
            return super().sample_labels(dataset, split)
        labels = read_each(dataset, _labels)
        counts = Counter(label for image in labels for label in image)
        return [min(image, key=counts.__getitem__, default=0) for image in labels]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # Half precision has by now cast every float, and bfloat16 turns a corner at 257 into 256.
        if isinstance(batch, DetectionBatch) and self._exact_targets:
            return DetectionBatch(batch.images, self._exact_targets)
        return batch

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.normalize_on_device or self.trainer is None:
            return batch
        images = self.trainer.precision_plugin.convert_input(batches.to_float(batch).images)
        return DetectionBatch(images, batch.targets)

    def teardown(self, stage: str) -> None:
        if self.dropped_boxes and stage == "fit":
            log.warning("Data: %d box(es) had no area left, and were dropped", self.dropped_boxes)

    def on_batch_loaded(self, batch: Any) -> None:
        self._exact_targets = batch.targets if isinstance(batch, DetectionBatch) else []
        self.dropped_boxes += sum(target.pop(batches.DROPPED, 0) for target in self._exact_targets)

    def write_sample(self, folder: Path) -> Path:
        return write_scenes(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        def records(read: Callable[[Notes], Any], notes: Notes) -> Iterator[Record]:
            for image in read(notes):
                objects = Objects(image.boxes, image.crowd, image.difficult, image.labels)
                yield Record(image.path, objects, image.where, extra=(image.height, image.width))

        source: Source[Any] = open_detection(path, self.read_options)
        return replace(source, splits={s: partial(records, r) for s, r in source.splits.items()})

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        nothing = Objects(np.zeros((0, 4), np.float32), np.zeros(0, bool), np.zeros(0, bool), [])
        for record in super().read_inputs(inputs, notes):
            yield record._replace(target=nothing, extra=as_pixels(record.input, 3).shape[:2])

    def record_labels(self, record: Record) -> list[str]:
        if not isinstance(record.target, Objects):
            raise InputError(f"{record.where} must start with an image, not a text or a Path")
        return record.target.labels

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        return {"short_side": int(np.median([min(record.extra) for record in records]))}

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        return image_columns(records) | {
            "size": np.array([record.extra for record in records], np.int64),
            "boxes": [record.target.boxes for record in records],
            "flags": [np.c_[record.target.crowd, record.target.difficult] for record in records],
        }

    def make_dataset(self, data: PreparedData, split: str) -> batches.StoredAnnotatedImages:
        return batches.StoredAnnotatedImages(data.store, split, channels=3)

    def wrap_dataset(self, dataset: Any, split: str) -> batches.TransformedAnnotations:
        training = split == "train"
        return batches.TransformedAnnotations(
            dataset, self.train_transform if training else None, training
        )

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        def measure(sample: Any) -> tuple[int, int]:
            return max(_labels(sample), default=0), min(as_image(sample[0]).shape[1:])

        labels, sides = np.concatenate([read_each(d, measure) for d in datasets.values()]).T
        classes = [str(n + 1) for n in range(labels.max())]
        return {"classes": classes, "short_side": int(np.median(sides))}

    def decode_predictions(self, predictions: Sequence[Any]) -> list[Any]:
        rows = ([p[key].tolist() for key in ("boxes", "labels", "scores")] for p in predictions)
        return [list(map(self._named_box, *image)) for image in rows]

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        names = [self.classes[label - 1] for label in _labels(self.dataset_of(split)[index])]
        return self._image_name(split, index), [{"label": name} for name in names]

    def data_facts(self) -> dict[str, Any]:
        data = self.prepared_data
        # The sizes are shapes, and say nothing as lengths.
        return {"lengths": {}} | ({"boxes": len(data.store.array("boxes"))} if data else {})

    draw_samples = draw_boxes

    def _named_box(self, box: list[float], label: int, score: float) -> dict[str, Any]:
        name, ids = self.classes[label - 1], self.data_schema.get("category_ids", {})
        found = {"label": name, "score": round(score, 4), "box": [round(x, 2) for x in box]}
        return found | ({"category_id": ids[name]} if name in ids else {})


def _labels(sample: Any) -> list[int]:
    return [int(label) for label in sample[1]["labels"]]
