"""Image files -> pixels as they are displayed."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from lightning_collate.errors import InputError
from lightning_collate.readers.limits import MAX_IMAGE_PIXELS

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
}
# Not every format of Pillow's: a mislabelled EPS file would be handed to Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Frame(NamedTuple):
    """An image's size as stored, and its EXIF orientation, from 1 to 8."""

    width: int
    height: int
    orientation: int

    @property
    def displayed(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def load_image(path: Path, channels: int = 3) -> np.ndarray:
    """A writable uint8 array (H, W, channels), for 1 or 3 channels."""
    return decode(path, str(path), channels)


def decode(file: Path | IO[bytes], where: str, channels: int | None = None) -> np.ndarray:
    with _opened(file, where) as image:
        return to_pixels(image, channels)


def to_pixels(image: Image.Image, channels: int | None = None) -> np.ndarray:
    """Upright 8-bit pixels. Without `channels`, grey images keep one and others get three."""
    if channels not in (None, 1, 3):
        raise InputError(f"images have 1 or 3 channels, not {channels}")
    image.load()
    if (orientation := _orientation(image)) != 1:
        image = image.transpose(UPRIGHT[orientation])
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    channels = channels or (1 if image.mode in ("1", "L", "LA") else 3)
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, channels)


def check_images(paths: Iterable[Path]) -> Iterator[Future[Frame]]:
    """Decode each file in a thread. `result()` gives its frame, or raises its `InputError`."""
    remaining = iter(paths)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        while batch := list(islice(remaining, 256)):
            yield from [pool.submit(_check, path) for path in batch]


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 if absent or invalid. Both pixels and boxes are turned by it."""
    stated = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(stated) if stated in UPRIGHT else 1


def _check(path: Path) -> Frame:
    with _opened(path, str(path)) as image:
        size = image.size
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the size
        image.load()
        # Pillow turns a TIFF upright while it loads, and then removes the tag.
        return Frame(*(image.size if image.format == "TIFF" else size), _orientation(image))


@contextmanager
def _opened(file: Path | IO[bytes], where: str) -> Iterator[Image.Image]:
    too_large = f"{where} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    Image.init()
    try:
        with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        raise InputError(f"{where} is not a readable image ({error})") from None
