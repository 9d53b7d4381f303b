"""Images with boxes -> `(list of images, list of target dicts)`."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_collate.core.batches import DetectionBatch
from lightning_collate.core.detection import detection_collate
from lightning_collate.datamodules.detection.batches import (
    DROPPED,
    StoredAnnotatedImages,
    TransformedAnnotations,
    collate_for_to_float,
    to_float,
)
from lightning_collate.datamodules.images.base import ImageDataModule, as_image
from lightning_collate.datamodules.images.stored import BoxCodec
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.loader import BatchInfo
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.images import load_image
from lightning_collate.readers.records import AnnotatedImage, Notes, Source
from lightning_collate.storage.flat import Store
from lightning_collate.storage.prepare import Codec, Schema

log = logging.getLogger(__name__)


class DetectionDataModule(ImageDataModule):
    """Object detection. Label `n` is `classes[n - 1]`; 0 is the background.

    Ready Datasets hold `(image, {"boxes": xyxy, "labels": from 1})`. `dropped_boxes` counts the
    boxes of this rank's batches that had no area, or lost it to a transform.

    >>> image = torch.zeros(3, 20, 30, dtype=torch.uint8)
    >>> rows = [(image, {"boxes": [[2, 2, 6, 6]], "labels": [1]})]
    >>> images, targets = next(iter(DetectionDataModule(val_dataset=rows).val_dataloader()))
    >>> images[0].dtype, targets[0]["boxes"].tolist()
    (torch.float32, [[2.0, 2.0, 6.0, 6.0]])
    """

    _task = "detection"
    _default_batch_size = 4

    def __init__(self, path: Any = None, **options: Any) -> None:
        super().__init__(path, **options)
        self.dropped_boxes = 0
        self._exact_targets: list[dict[str, Any]] = []

    @property
    def num_classes(self) -> int:
        """With the background, as torchvision's detectors count."""
        return len(self.classes) + 1

    @property
    def data_info(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "short_side": self._schema["short_side"]}

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        if self.normalize_on_device and self.trainer is not None:
            return detection_collate
        return Staged(collate_for_to_float, to_float)  # images leave a worker as uint8

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Sides scaled to a short side of 100: a detector rescales, so only the shape pads."""
        if isinstance(dataset, StoredAnnotatedImages):
            sizes = dataset.store.array("size")[dataset.rows]
        elif self.group:
            sizes = np.array(read_each(dataset, lambda sample: as_image(sample[0]).shape[1:]))
        else:
            return None
        return 100 * sizes // sizes.min(axis=1, keepdims=True)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """An image counts as its rarest class."""
        if isinstance(dataset, StoredAnnotatedImages):
            return BoxCodec().strata(dataset.store)[dataset.rows]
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
        images = self.trainer.precision_plugin.convert_input(to_float(batch).images)
        return DetectionBatch(images, batch.targets)

    def teardown(self, stage: str) -> None:
        if self.dropped_boxes and stage == "fit":
            log.warning("Data: %d box(es) had no area left, and were dropped", self.dropped_boxes)

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        super()._on_batch(batch, info)
        self._exact_targets = batch.targets if isinstance(batch, DetectionBatch) else []
        self.dropped_boxes += sum(target.pop(DROPPED, 0) for target in self._exact_targets)

    def _transformed(self, dataset: Any, split: str) -> TransformedAnnotations:
        training = split == "train"
        return TransformedAnnotations(dataset, self.train_transform if training else None, training)

    def _open(self, data: Any) -> Source[Any]:
        return open_detection(data, self._read_options)

    def _codec(self, source: Source[Any]) -> Codec:
        return BoxCodec()

    def _dataset(self, store: Store, split: str) -> StoredAnnotatedImages:
        return StoredAnnotatedImages(store, split, channels=3)

    def _schema_of_ready(self) -> Schema:
        found = self._ready_samples(lambda s: (max(_labels(s), default=0), as_image(s[0]).shape))
        return {
            "classes": [str(n + 1) for n in range(max(label for label, _ in found))],
            "short_side": int(np.median([min(shape[1:]) for _, shape in found])),
        }

    def _unlabelled(self, inputs: Path | list[Any]) -> Source[Any]:
        def read(notes: Notes) -> Any:
            boxes, flags = np.zeros((0, 4), np.float32), np.zeros(0, bool)
            for image, where in self._input_images(inputs, notes):
                height, width, _ = (load_image(image) if isinstance(image, Path) else image).shape
                yield AnnotatedImage(image, width, height, boxes, [], flags, flags, where)

        return Source("inputs", [], {"predict": read})

    def _in_users_terms(self, prediction: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
        ids = self._schema.get("category_ids", {})
        columns = (prediction[name].tolist() for name in ("boxes", "labels", "scores"))
        objects = []
        for box, label, score in zip(*columns, strict=True):
            name = self.classes[label - 1]
            found = {"label": name, "score": round(score, 4), "box": [round(x, 2) for x in box]}
            objects.append(found | ({"category_id": ids[name]} if name in ids else {}))
        return objects

    def _example(self, split: str, index: int) -> tuple[str, Any]:
        names = [self.classes[label - 1] for label in _labels(self._loaded[split][index])]
        return self._image_name(split, index), [{"label": name} for name in names]


def _labels(sample: Any) -> list[int]:
    return [int(label) for label in sample[1]["labels"]]
