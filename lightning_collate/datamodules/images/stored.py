"""How images lie in a store: a row is a `path`, or `pixels` of a `shape`. Files stay in place."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate import InputError, Notes, Record
from lightning_collate.readers.refusals import skippable
from lightning_collate.readers.images import load_image
from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.images import Region
from lightning_collate.readers.images import Shape
from lightning_collate.readers.images import load_region
from lightning_collate.readers.images import load_shrunk
from lightning_collate.readers.images import shrunk
from lightning_collate.storage.flat import Store, StoredSplit
from lightning_collate.storage.prepared import Schema


class StoredImages(StoredSplit):
    """Its DataModule sets the three attributes below."""

    store_size: int | None = None
    decoded: Store | None = None  # holds what `store_size` gives, so that no file is read
    may_reduce = False  # whether a resize may read the image by `region`

    def __init__(self, store: Store, split: str, channels: int) -> None:
        super().__init__(store, split)
        self.channels = channels

    @property
    def has_files(self) -> bool:
        return len(self.store.array("path")) > 0

    def image(self, row: int) -> Tensor:
        """A fresh uint8 `(C, H, W)`, whose short side is at most `store_size`."""
        return torch.from_numpy(np.require(self._pixels(row), requirements="W")).permute(2, 0, 1)

    def region(self, row: int, choose: Callable[[Shape], Region]) -> tuple[np.ndarray, Region]:
        """The part of `image` that `choose` picks, as from `load_region`. It may be read-only."""
        if self.store_size is None and isinstance(source := source_of(self.store, row), Path):
            with naming_skip_corrupt():
                return load_region(source, self.channels, choose)
        pixels = self._pixels(row)
        region = choose((pixels.shape[0], pixels.shape[1]))
        return region.of(pixels), region

    def _pixels(self, row: int) -> np.ndarray:
        if self.decoded is not None:
            return self.decoded.ragged("pixels")[row].reshape(self.decoded.array("shape")[row])
        return as_pixels(source_of(self.store, row), self.channels, self.store_size)


def source_of(store: Store, row: int) -> Path | np.ndarray:
    if path := store.ragged("path").text(row):
        return Path(path)
    return store.ragged("pixels")[row].reshape(store.array("shape")[row])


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


def as_pixels(image: Path | np.ndarray, channels: int, short_side: int | None = None) -> np.ndarray:
    """A fresh uint8 `(H, W, channels)`, shrunk if its short side is over `short_side`."""
    if isinstance(image, Path):
        with naming_skip_corrupt():
            if short_side is None:
                return load_image(image, channels)
            return load_shrunk(image, str(image), channels, short_side)
    if image.shape[2] > channels:
        pixels = (image @ [[0.299], [0.587], [0.114]]).round().astype(np.uint8)
    else:
        pixels = image.repeat(channels // image.shape[2], axis=2)
    return pixels if short_side is None else shrunk(pixels, short_side)


def naming_skip_corrupt() -> AbstractContextManager[None]:
    """For damage that only decoding shows. With that option, set-up decodes every file."""
    return skippable("", ReadOptions(), Notes())


def image_statistics(images: Iterable[np.ndarray]) -> Schema:
    """Of `(H, W, C)` images from 0 to 255; the mean and std are on a scale of 0 to 1."""
    return pooled_statistics((image.shape[:2], moments(image)) for image in images)


def moments(image: np.ndarray) -> list[np.ndarray]:
    step = 1 + max(image.shape) // 128
    pixels = image[::step, ::step].reshape(-1, image.shape[2]) / 255
    return [pixels.mean(axis=0), (pixels**2).mean(axis=0)]


def pooled_statistics(measured: Iterable[tuple[Any, list[np.ndarray]]]) -> Schema:
    """Of each image's shape and `moments`."""
    sizes, each = zip(*measured, strict=True)
    mean, square = np.mean(each, axis=0)
    return {
        "channels": len(mean),
        "median_size": np.median(sizes, axis=0).astype(int).tolist(),
        "mean": mean.tolist(),
        "std": np.sqrt(np.maximum(square - mean**2, 1e-6)).tolist(),
    }
