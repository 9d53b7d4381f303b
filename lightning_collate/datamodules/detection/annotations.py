"""How annotated images lie in the cache, and how they are read back."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_collate import InputError, Record, rle
from lightning_collate.coco_records import scaled
from lightning_collate.datamodules.images.decoding import StoredImages, image_columns
from lightning_collate.readers.detection.boxes import AnnotatedImage
from lightning_collate.storage.prepared import Schema


class StoredObjects(NamedTuple):
    """A record's target. Its fields, in this order, go into the digest that checkpoints hold."""

    boxes: np.ndarray = np.zeros((0, 4), np.float32)
    crowd: np.ndarray = np.zeros(0, bool)
    difficult: np.ndarray = np.zeros(0, bool)
    labels: list[str] = []
    masks: str = ""  # the RLE of each, with spaces between
    keypoints: np.ndarray = np.zeros((0, 0, 3), np.float32)


class Details(NamedTuple):
    """A record's `extra`."""

    height: int
    width: int
    image_id: Any = None
    turned: int = 1
    areas: np.ndarray = np.zeros(0, np.float32)
    flips: Mapping[str, Sequence[int]] = {}  # of the classes in this image
    keypoint_names: Mapping[str, Sequence[str]] = {}  # likewise
    category_ids: Mapping[str, int] | None = None  # only where the last image had others


def as_records(images: Iterable[AnnotatedImage]) -> Iterator[Record]:
    last = None
    for image in images:
        masks = " ".join(mask["counts"] for mask in image.masks)
        flags, legend = (image.crowd, image.difficult), image.legend
        objects = StoredObjects(image.boxes, *flags, image.labels, masks, image.keypoints)
        posed = image.labels if image.keypoints.size else []
        flips = {name: legend.flips[name] for name in posed if name in legend.flips}
        names = {
            name: legend.keypoint_names[name] for name in posed if name in legend.keypoint_names
        }
        ids = None if legend is last else legend.category_ids
        size, last = (image.height, image.width), legend
        details = Details(*size, image.image_id, image.turned, image.areas, flips, names, ids)
        yield Record(image.path, objects, image.where, extra=details)


def fitted_schema(records: Iterable[Record], with_keypoints: bool) -> Schema:
    sides = []
    posed: Schema = {"num_keypoints": 0, "keypoint_flips": {}, "keypoint_names": {}}
    for record in records:
        sides.append(min(record.extra[:2]))
        posed["num_keypoints"] = max(posed["num_keypoints"], record.target.keypoints.shape[1])
        posed["keypoint_flips"] |= record.extra.flips
        posed["keypoint_names"] |= record.extra.keypoint_names
    return {"short_side": int(np.median(sides))} | (posed if with_keypoints else {})


def columns_of(
    records: list[Record], schema: Schema, masks: bool, keypoints: bool
) -> dict[str, Any]:
    details = [record.extra for record in records]
    columns = image_columns(records) | {
        "size": np.array([each[:2] for each in details], np.int64),
        "boxes": [record.target.boxes for record in records],
        "flags": [np.c_[record.target.crowd, record.target.difficult] for record in records],
        "image_id": [json.dumps(each.image_id) for each in details],
        "turned": np.array([each.turned for each in details], np.uint8),
        "category_ids": [
            "" if d.category_ids is None else json.dumps(d.category_ids) for d in details
        ],
    }
    if masks:
        columns["masks"] = [record.target.masks for record in records]
    if keypoints:
        count = schema.get("num_keypoints", 0)
        columns["keypoints"] = [_padded_keypoints(record, count) for record in records]
        columns["areas"] = [each.areas for each in details]
    return columns


class StoredAnnotatedImages(StoredImages):
    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Any]]:
        store, row = self.store, self.rows[index]
        span = slice(*store.array("boxes.offsets")[row : row + 2])
        flags = store.array("flags")[span].T.astype(np.int64, order="C")
        image, boxes = self.image(row), store.array("boxes")[span]
        size, original = image.shape[1:], self.original_size(index)
        y, x = size[0] / original[0], size[1] / original[1]
        target: dict[str, Any] = {
            "boxes": torch.from_numpy(boxes * np.array([x, y, x, y], np.float32)),
            "labels": torch.from_numpy(store.array("labels")[span] + 1),
            "iscrowd": torch.from_numpy(flags[0]),
            "difficult": torch.from_numpy(flags[1]),
            "image_id": torch.from_numpy(np.array(index, np.int64)),
        }
        is_shrunk = self.store_size is not None
        if is_shrunk:
            target["original_size"] = torch.from_numpy(np.array(original))
        if "masks" in store.layouts:
            texts = store.ragged("masks").text(row).split()
            masks = [{"size": list(original), "counts": text} for text in texts]
            target["masks"] = torch.from_numpy(rle.decode(masks, size))
            if is_shrunk and self.split != "train":  # to be scored by
                target["original_masks"] = masks
        if "keypoints" in store.layouts:
            points, areas = (
                torch.tensor(store.array(name)[span]) for name in ("keypoints", "areas")
            )
            target |= scaled({"keypoints": points, "area": areas}, original, size)
        return image, target

    def original_size(self, index: int) -> list[int]:
        """The height and width of the upright image, as its file has them."""
        return self.store.array("size")[self.rows[index]].tolist()

    def category_ids(self, index: int) -> dict[str, int]:
        """Those of the sample's own annotation file, which need not be the training data's."""
        column = self.store.ragged("category_ids")
        # The last text that ends by this row's end. It is stored once for each run of images.
        end = column.offsets[self.rows[index] + 1]
        return json.loads(column.text(int(np.searchsorted(column.offsets, end)) - 1)) if end else {}


def _padded_keypoints(record: Record, count: int) -> np.ndarray:
    points = record.target.keypoints
    if points.shape[1] > count:
        raise InputError(
            f"{record.where} has {points.shape[1]} keypoints an object, but the training data "
            f"has {count}"
        )
    return np.pad(points, [(0, 0), (0, count - points.shape[1]), (0, 0)])
