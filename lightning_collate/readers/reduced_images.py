"""Images at less than their full size. libjpeg can decode at 1/2, 1/4 or 1/8 with less work."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from lightning_collate.readers.images import (
    UPRIGHT,
    Frame,
    is_jpeg,
    opened,
    orientation_of,
    to_pixels,
    upright_pixels,
)

Shape = tuple[int, int]  # height, width

FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # the segment that holds a JPEG's size
SPARE_ROWS = 32  # a row's colours are blended with those of the next
FEWEST_SKIPPED_PIXELS = 20_000  # decoding these takes as long as reading the header again


class Region(NamedTuple):
    """A part of an upright image, and the size that it is about to be resized to."""

    top: int
    left: int
    height: int
    width: int
    needed: Shape

    @property
    def reduction(self) -> int:
        """The largest of libjpeg's factors that leaves at least the needed pixels both ways."""
        most = min(self.height // self.needed[0], self.width // self.needed[1])
        return next((factor for factor in (8, 4, 2) if factor <= most), 1)

    def of(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def load_region(
    path: Path, channels: int, choose: Callable[[Shape], Region]
) -> tuple[np.ndarray, Region]:
    """The region that `choose` picks for the image's shape, and its uint8 `(h, w, channels)`.

    A JPEG may give fewer pixels than the region has, but never fewer than it needs.
    """
    with opened(path, str(path)) as image:
        if not is_jpeg(image):
            pixels = to_pixels(image, channels)
            region = choose((pixels.shape[0], pixels.shape[1]))
            return region.of(pixels), region
        frame = Frame(*image.size, orientation_of(image))
        region = choose(frame.displayed[::-1])
        rows = region.top + region.height + SPARE_ROWS
        if frame.orientation == 1 and (frame.height - rows) * frame.width > FEWEST_SKIPPED_PIXELS:
            image = Image.open(io.BytesIO(_with_height(path.read_bytes(), rows)), formats=["JPEG"])
        size, factor = image.size, region.reduction
        image.draft(None, (size[0] // factor, size[1] // factor))
        factor = 1 if image.size == size else factor  # not every JPEG can be drafted
        if frame.orientation != 1:
            image = image.transpose(UPRIGHT[frame.orientation])
        return upright_pixels(
            image.crop(_reduced_box(region, factor, image.size)), channels
        ), region


def shrunk_shape(shape: Shape, short_side: int) -> Shape:
    """`shape` in proportion, with its short side at most `short_side`."""
    scale = min(1, short_side / min(shape))
    return round(shape[0] * scale), round(shape[1] * scale)


def load_shrunk(file: Path | IO[bytes], where: str, channels: int, short_side: int) -> np.ndarray:
    """uint8 `(h, w, channels)` of `shrunk_shape`. It spans the whole image, edge to edge."""
    with opened(file, where) as image:
        if not is_jpeg(image):
            return shrunk(to_pixels(image, channels), short_side)
        height, width = shrunk_shape((image.height, image.width), short_side)
        # The box leaves out what libjpeg adds to a side that its factor does not divide.
        _, box = image.draft(None, (width, height)) or (None, None)
        small = image.resize((width, height), Image.Resampling.BICUBIC, box)
        if (orientation := orientation_of(image)) != 1:
            small = small.transpose(UPRIGHT[orientation])
        return upright_pixels(small, channels)


def shrunk(pixels: np.ndarray, short_side: int) -> np.ndarray:
    """Of uint8 `(H, W, 1 or 3)`."""
    height, width = shrunk_shape((pixels.shape[0], pixels.shape[1]), short_side)
    if (height, width) == pixels.shape[:2]:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return upright_pixels(image.resize((width, height), Image.Resampling.BICUBIC), pixels.shape[2])


def _with_height(jpeg: bytes, rows: int) -> bytes:
    """The file with a header that claims fewer rows: libjpeg then passes over the others."""
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] >= 0xC0 and jpeg[at + 1] not in (0xDA, 0xFF):
        if jpeg[at + 1] in FRAME_MARKERS:
            return b"".join([jpeg[: at + 5], rows.to_bytes(2), memoryview(jpeg)[at + 7 :]])
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return jpeg


def _reduced_box(region: Region, factor: int, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The nearest whole pixels: an edge moves by less than one pixel of the output."""
    width, height = round(region.width / factor), round(region.height / factor)
    left = min(round(region.left / factor), size[0] - width)
    top = min(round(region.top / factor), size[1] - height)
    return left, top, left + width, top + height
