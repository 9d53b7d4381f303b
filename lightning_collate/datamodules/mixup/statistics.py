"""The mean, std and usual size of the training images, from a sample of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate import Record
from lightning_collate.datamodules.images.decoding import array_of, as_pixels, naming_skip_corrupt
from lightning_collate.loading.seeding import keyed_random
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.readers.images import Region, Shape, load_region
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema

MOST_IMAGES = 1000
SMALLEST_SIDE = 224  # shrinking averages pixels, and would lower the std below what a model sees


def fit_statistics(records: Sequence[Record]) -> Schema:
    """Files are drawn with a fixed seed, and decoded small. Arrays are taken at even steps."""
    if not isinstance(records[0].input, Path):
        channels = max(array_of(record).shape[2] for record in records)
        some = spread(records, MOST_IMAGES)
        return image_statistics(as_pixels(record.input, channels) for record in some)
    rows = keyed_random("image statistics").permutation(len(records))[:MOST_IMAGES]
    images = (records[row].input for row in np.sort(rows))
    return _pooled(f.result() for f in in_threads(_measured, images))


def image_statistics(images: Iterable[np.ndarray]) -> Schema:
    """Of `(H, W, C)` images from 0 to 255; the mean and std are on a scale of 0 to 1."""
    return _pooled((image.shape[:2], _moments(image)) for image in images)


def _moments(image: np.ndarray) -> list[np.ndarray]:
    step = 1 + max(image.shape) // 128
    pixels = image[::step, ::step].reshape(-1, image.shape[2]) / 255
    return [pixels.mean(axis=0), (pixels**2).mean(axis=0)]


def _pooled(measured: Iterable[tuple[Any, list[np.ndarray]]]) -> Schema:
    """Of each image's shape and `_moments`."""
    sizes, each = zip(*measured, strict=True)
    mean, square = np.mean(each, axis=0)
    return {
        "channels": len(mean),
        "median_size": np.median(sizes, axis=0).astype(int).tolist(),
        "mean": mean.tolist(),
        "std": np.sqrt(np.maximum(square - mean**2, 1e-6)).tolist(),
    }


def _measured(image: Path | np.ndarray) -> tuple[Shape, Any]:
    def whole(shape: Shape) -> Region:
        return Region(0, 0, *shape, needed=(SMALLEST_SIDE, SMALLEST_SIDE))

    if not isinstance(image, Path):
        return image.shape[:2], _moments(as_pixels(image, 3))
    with naming_skip_corrupt():
        pixels, region = load_region(image, 3, whole)
    return (region.height, region.width), _moments(pixels)
