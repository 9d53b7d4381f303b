"""The store behind `store_size`: every image decoded and shrunk once, in one mapped file."""

import logging
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lightning_collate import InputError
from lightning_collate.datamodules.images.stored import as_pixels, naming_skip_corrupt, source_of
from lightning_collate.loading.identity import digest
from lightning_collate.readers.images import read_frame
from lightning_collate.readers.images import shrunk_shape
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.storage import cache
from lightning_collate.storage.fingerprint import input_key
from lightning_collate.storage.flat import Store, StoreWriter

log = logging.getLogger(__name__)

SPARE_BYTES = 256 * 2**20  # a store must not leave the disk too full for a checkpoint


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
    _require_room(writer.folder, int(sizes.sum()), f"store_size={short_side}", count)
    writer.append("shape", shapes)
    writer.append("pixels.offsets", np.r_[0, sizes.cumsum()])
    for pixels in _each_row(pixels_of, count, "Storing images"):
        writer.append("pixels", pixels)
    return {}


def _each_row(work: Callable[[int], Any], count: int, doing: str) -> Iterator[Any]:
    futures = in_threads(work, range(count))
    for future in tqdm(futures, doing, count, leave=False, delay=1, disable=None, unit="image"):
        yield future.result()


def _require_room(draft: Path, needed: int, option: str, count: int) -> None:
    free, folder = shutil.disk_usage(draft).free, draft.parent
    need = f"{option} needs {_amount(needed)} in {folder} for {count:,} images"
    if needed + SPARE_BYTES > free:
        others = sum(file.stat().st_size for file in folder.glob("*/pixels.bin"))
        removal = f"delete the other stores there ({_amount(others)}), " * bool(others)
        raise InputError(
            f"{need}, and {_amount(SPARE_BYTES)} to spare, but {_amount(free)} is free: {removal}"
            "set datamodule.cache_dir= to a larger disk, or lower or unset datamodule.store_size"
        )
    log.info("Data: %s; %s is free. Later runs use them again", need, _amount(free))


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
