"""How images lie in a store: a row is a `path`, or `pixels` of a `shape`. Files stay in place."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate import InputError, Record
from lightning_collate.readers.images import load_image
from lightning_collate.storage.flat import Store, StoredSplit
from lightning_collate.storage.prepared import Schema


class StoredImages(StoredSplit):
    def __init__(self, store: Store, split: str, channels: int) -> None:
        super().__init__(store, split)
        self.channels = channels

    def image(self, row: int) -> Tensor:
        """uint8 `(C, H, W)`."""
        path = self.store.ragged("path").text(row)
        pixels = self.store.ragged("pixels")[row].reshape(self.store.array("shape")[row])
        image = as_pixels(Path(path) if path else pixels, self.channels)
        return torch.from_numpy(image).permute(2, 0, 1)


def image_columns(records: list[Record]) -> dict[str, Any]:
    arrays = [array_of(record) for record in records]
    return {
        "path": [os.path.abspath(r.input) if isinstance(r.input, Path) else "" for r in records],
        "pixels": [array.reshape(-1) for array in arrays],
        "shape": np.array([array.shape for array in arrays], np.int64),
    }


def array_of(record: Record) -> np.ndarray:
    """The record's pixels; for a file, an empty array of three channels."""
    if isinstance(record.input, str):
        raise InputError(f"{record.where} starts with a text: give an image, or a Path")
    return np.zeros((0, 0, 3), np.uint8) if isinstance(record.input, Path) else record.input


def as_pixels(image: Path | np.ndarray, channels: int) -> np.ndarray:
    """A fresh uint8 `(H, W, channels)`."""
    if isinstance(image, Path):
        return load_image(image, channels)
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
