"""Images in the cache, and how they are decoded.

A row of the prepared data is a `path`, or `pixels` of a `shape`. Files stay where they are. With
`store_size`, a second store holds every image decoded and shrunk, in one mapped file.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lightning_collate import InputError, Notes, Record
from lightning_collate.errors import Setting
from lightning_collate.loading.identity import digest
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.readers.images import (
    Region,
    Shape,
    load_image,
    load_region,
    load_shrunk,
    read_frame,
    shrunk,
    shrunk_shape,
)
from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.refusals import skippable
from lightning_collate.storage import cache
from lightning_collate.storage.flat import Store, StoredSplit, StoreWriter
from lightning_collate.storage.keys import input_key

log = logging.getLogger(__name__)

SPARE_BYTES = 256 * 2**20  # a store must not leave the disk too full for a checkpoint


class StoredImages(StoredSplit):
    """A split's images. Its DataModule sets the two attributes below."""

    store_size: int | None = None
    decoded: Store | None = None  # holds what `store_size` gives, so that no file is read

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


def open_decoded(prepared: Store, channels: int, short_side: int, cache_dir: Path) -> Store:
    """`pixels` of a `shape`, for each row of the prepared data. One process builds it.

    Its key is the images' content, so runs that differ in splits, labels or transforms share it.
    """
    key = [digest(prepared.array("keys")), digest(prepared.array("shape")), channels, short_side]
    build = partial(_build, prepared=prepared, channels=channels, short_side=short_side)
    return cache.open_or_build(cache_dir, key, build, kind="images")[0]


def _build(writer: StoreWriter, prepared: Store, channels: int, short_side: int) -> dict[str, Any]:
    def shape_of(row: int) -> tuple[int, int, int]:
        source: Any = source_of(prepared, row)
        with naming_skip_corrupt():
            shape = read_frame(source).displayed[::-1] if isinstance(source, Path) else source.shape
        return *shrunk_shape(shape[:2], short_side), channels

    def pixels_of(row: int) -> np.ndarray:
        source = source_of(prepared, row)
        pixels = as_pixels(source, channels, short_side)
        # Else the store would hold, for good, other pixels than its key stands for.
        is_same = input_key(source) == prepared.array("keys")[row].tobytes()
        if not is_same or pixels.shape != tuple(shapes[row]):
            raise InputError(f"{source} has changed since this run read it: start the run again")
        return pixels.reshape(-1)

    count = len(prepared.array("keys"))
    shapes = np.array(list(_each_row(shape_of, count, "Measuring images")), np.int64)
    sizes = shapes.prod(axis=1)
    _require_room(writer.folder, int(sizes.sum()), short_side, count)
    writer.append("shape", shapes)
    writer.append("pixels.offsets", np.r_[0, sizes.cumsum()])
    for pixels in _each_row(pixels_of, count, "Storing images"):
        writer.append("pixels", pixels)
    return {}


def _each_row(work: Callable[[int], Any], count: int, doing: str) -> Iterator[Any]:
    futures = in_threads(work, range(count))
    for future in tqdm(futures, doing, count, leave=False, delay=1, disable=None, unit="image"):
        yield future.result()


def _require_room(draft: Path, needed: int, short_side: int, count: int) -> None:
    free, folder = shutil.disk_usage(draft).free, draft.parents[1]
    need = f"store_size={short_side} needs {_amount(needed)} in {folder} for {count:,} images"
    if needed + SPARE_BYTES > free:
        others = sum(file.stat().st_size for file in folder.glob("*/pixels.bin"))
        removal = f"delete the other stores there ({_amount(others)}), " if others else ""
        raise InputError(
            f"{need}, and {_amount(SPARE_BYTES)} to spare, but {_amount(free)} is free: {removal}"
            f"set {Setting('cache_dir')} to a larger disk, or lower or unset "
            f"{Setting('store_size')}"
        )
    log.info("Data: %s; %s is free. Later runs use them again", need, _amount(free))


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
