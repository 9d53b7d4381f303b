"""The mean, std and usual size of the training images, from a sample of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate import Record
from lightning_collate.datamodules.images import stored
from lightning_collate.loading.seeding import keyed_random
from lightning_collate.readers.images import Region
from lightning_collate.readers.images import Shape
from lightning_collate.readers.images import load_region
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema

MOST_IMAGES = 1000
SMALLEST_SIDE = 224  # shrinking averages pixels, and would lower the std below what a model sees


def fit_statistics(records: Sequence[Record]) -> Schema:
    """Files are drawn with a fixed seed, and decoded small. Arrays are taken at even steps."""
    if not isinstance(records[0].input, Path):
        channels = max(stored.array_of(record).shape[2] for record in records)
        some = spread(records, MOST_IMAGES)
        return stored.image_statistics(stored.as_pixels(record.input, channels) for record in some)
    rows = keyed_random("image statistics").permutation(len(records))[:MOST_IMAGES]
    images = (records[row].input for row in np.sort(rows))
    return stored.pooled_statistics(f.result() for f in in_threads(_measured, images))


def released_statistics(dataset: stored.StoredImages) -> Schema:
    """As the first release found them: its checkpoints hold them only if the app wrote them."""
    sources = (stored.source_of(dataset.store, row) for row in spread(dataset.rows, MOST_IMAGES))
    return stored.image_statistics(stored.as_pixels(each, dataset.channels) for each in sources)


def _measured(image: Path | np.ndarray) -> tuple[Shape, Any]:
    def whole(shape: Shape) -> Region:
        return Region(0, 0, *shape, needed=(SMALLEST_SIDE, SMALLEST_SIDE))

    if not isinstance(image, Path):
        return image.shape[:2], stored.moments(stored.as_pixels(image, 3))
    with stored.naming_skip_corrupt():
        pixels, region = load_region(image, 3, whole)
    return (region.height, region.width), stored.moments(pixels)
