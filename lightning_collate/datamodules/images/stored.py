"""How images and their boxes lie in a store. Image files stay where they are."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.readers.images import load_image
from lightning_collate.readers.records import AnnotatedImage, LabelledImage
from lightning_collate.storage.cache import file_digest
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.prepare import Codec, Schema, spread

MOST_IMAGES_TO_FIT = 1000


class ImageCodec(Codec):
    """A row is a `path`, or `pixels` of a `shape`."""

    chunk_rows = 256

    def input_bytes(self, record: LabelledImage | AnnotatedImage) -> bytes:
        image = record[0]
        return file_digest(image).encode() if isinstance(image, Path) else image.tobytes()

    def write(self, writer: StoreWriter, records: list[Any]) -> None:
        images = [record[0] for record in records]
        paths = [os.path.abspath(image) if isinstance(image, Path) else "" for image in images]
        arrays = [np.zeros((0, 0, 3), np.uint8) if isinstance(i, Path) else i for i in images]
        writer.append_texts("path", paths)
        writer.append_rows("pixels", [array.reshape(-1) for array in arrays])
        writer.append("shape", np.array([array.shape for array in arrays], np.int64))

    def fit(self, store: Store, training_rows: np.ndarray) -> Schema:
        channels = int(store.array("shape")[training_rows, 2].max())
        rows = spread(training_rows, MOST_IMAGES_TO_FIT)
        return image_statistics(stored_image(store, row, channels) for row in rows)


class BoxCodec(ImageCodec):
    """`labels` and `flags` (crowd, difficult) run beside `boxes`, and share its offsets."""

    needs_two_classes = False

    def target_bytes(self, record: AnnotatedImage) -> bytes:
        arrays = (record.boxes, record.crowd, record.difficult)
        return b"".join(array.tobytes() for array in arrays) + ascii(record.labels).encode()

    def labels(self, record: AnnotatedImage) -> Sequence[str]:
        return record.labels

    def write(self, writer: StoreWriter, records: list[AnnotatedImage]) -> None:
        super().write(writer, records)
        writer.append("size", np.array([(r.height, r.width) for r in records], np.int64))
        writer.append_rows("boxes", [record.boxes for record in records])
        writer.append("flags", np.concatenate([np.c_[r.crowd, r.difficult] for r in records]))

    def fit(self, store: Store, training_rows: np.ndarray) -> Schema:
        return {"short_side": int(np.median(store.array("size")[training_rows].min(axis=1)))}

    def strata(self, store: Store) -> np.ndarray:
        """An image counts as its rarest class; one without objects, as a class of its own."""
        labels, offsets = store.array("labels"), store.array("boxes.offsets")
        rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
        strata = np.full(len(offsets) - 1, -1)
        np.maximum.at(strata, np.arange(len(strata)).repeat(np.diff(offsets)), rarity[labels])
        return strata


def stored_image(store: Store, row: int, channels: int) -> np.ndarray:
    """A fresh uint8 `(H, W, channels)`."""
    if path := store.ragged("path").text(row):
        return load_image(Path(path), channels)
    image = store.ragged("pixels")[row].reshape(store.array("shape")[row])
    if image.shape[2] > channels:
        return (image @ [[0.299], [0.587], [0.114]]).round().astype(np.uint8)
    return image.repeat(channels // image.shape[2], axis=2)


def image_statistics(images: Iterable[np.ndarray]) -> Schema:
    """Of `(H, W, C)` images from 0 to 255; the mean and std are on a scale of 0 to 1."""
    sizes, moments = [], []
    for image in images:
        sizes.append(image.shape[:2])
        step = 1 + max(image.shape) // 128
        pixels = image[::step, ::step].reshape(-1, image.shape[2]) / 255
        moments.append([pixels.mean(axis=0), (pixels**2).mean(axis=0)])
    mean, square = np.mean(moments, axis=0)
    return {
        "channels": len(mean),
        "median_size": np.median(sizes, axis=0).astype(int).tolist(),
        "mean": mean.tolist(),
        "std": np.sqrt(np.maximum(square - mean**2, 1e-6)).tolist(),
    }
