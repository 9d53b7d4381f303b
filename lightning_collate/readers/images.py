"""Image files -> pixels as they are displayed, whole or reduced.

libjpeg can decode at 1/2, 1/4 or 1/8 of the size with less work.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from lightning_collate.errors import InputError
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.readers.limits import MAX_IMAGE_PIXELS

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
# In a JPEG's compressed data, the next marker that is no restart. A progressive one has more scans.
JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
PROGRESSIVE_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff\xc4\xda\xdd]")
JPEG_END = b"\xff\xd9"
PNG_METADATA = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")  # each may hold an orientation
Shape = tuple[int, int]  # height, width
FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # the segment that holds a JPEG's size
SPARE_ROWS = 32  # a row's colours are blended with those of the next
FEWEST_SKIPPED_PIXELS = 20_000  # decoding these takes as long as reading the header again


class Frame(NamedTuple):
    """An image's size as stored, and its EXIF orientation, from 1 to 8."""

    width: int
    height: int
    orientation: int

    @property
    def displayed(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def load_image(path: Path, channels: int = 3) -> np.ndarray:
    """A writable uint8 array (H, W, channels), for 1 or 3 channels."""
    return decode(path, str(path), channels)


def decode(file: Path | IO[bytes], where: str, channels: int | None = None) -> np.ndarray:
    with opened(file, where) as image:
        return to_pixels(image, channels)


def to_pixels(image: Image.Image, channels: int | None = None) -> np.ndarray:
    """Upright 8-bit pixels. Without `channels`, grey images keep one and others get three."""
    if channels not in (None, 1, 3):
        raise InputError(f"images have 1 or 3 channels, not {channels}")
    image.load()
    if (orientation := orientation_of(image)) != 1:
        image = image.transpose(UPRIGHT[orientation])
    return upright_pixels(image, channels)


def upright_pixels(image: Image.Image, channels: int | None) -> np.ndarray:
    """`to_pixels` of an image that has been turned upright already."""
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


def check_images(paths: Iterable[Path], decode: bool = True) -> Iterator[Future[Frame]]:
    """Check each file in a thread. `result()` gives its frame, or raises its `InputError`.

    Without `decode`, a JPEG or PNG whose structure is whole is taken to be sound.
    """
    return in_threads(_decoded_frame if decode else read_frame, paths)


def read_frame(path: Path) -> Frame:
    """From the header, if the file is neither cut short nor garbled. Else decoding decides."""
    with suppress(InputError, OSError), open(path, "rb") as file, opened(file, "") as image:
        if is_jpeg(image):
            marker = PROGRESSIVE_JPEG_MARKER if "progressive" in image.info else JPEG_MARKER
            found = marker.search(file.read())
            if found and found[0] == JPEG_END:
                return Frame(*image.size, orientation_of(image))
        elif image.format == "PNG":
            image.verify()  # each chunk's checksum
            file.seek(0)
            content = file.read()
            if not any(name in content for name in PNG_METADATA):
                return Frame(*image.size, 1)
    return _decoded_frame(path)


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")  # cameras add a preview, which makes it an MPO


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 if absent or invalid. Both pixels and boxes are turned by it."""
    stated = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(stated) if stated in UPRIGHT else 1


def _decoded_frame(path: Path) -> Frame:
    with opened(path, str(path)) as image:
        size = image.size
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the size
        image.load()
        # Pillow turns a TIFF upright while it loads, and then removes the tag.
        return Frame(*(image.size if image.format == "TIFF" else size), orientation_of(image))


@contextmanager
def opened(file: Path | IO[bytes], where: str) -> Iterator[Image.Image]:
    """An image whose header is read. Whatever fails within is an `InputError` that names it."""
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
