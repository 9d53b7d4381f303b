"""The Datasets of image classification: from a stored image to one of the batch's size.

A transform's first resize is done as the image is read, so that no more is decoded than it needs.
That resize gets the crop and the output size that it would get from the whole image. So the same
seed gives the same view, and the steps after it, which may count in pixels, see the same size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.transforms import v2

from lightning_collate.datamodules.images.decoding import StoredImages
from lightning_collate.datamodules.images.transforms import as_image, flatten, is_compose
from lightning_collate.readers.images import Region, Shape
from lightning_collate.storage.flat import Store, label_flags

# Exact types: a subclass may do anything.
RESIZES = (v2.RandomResizedCrop, v2.Resize)
FLIPS = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip)
SMOOTH = ("bilinear", "bicubic", "lanczos")  # these average pixels, as a reduced decoding does
CROP_ATTEMPTS = 10  # then torchvision takes the largest centre crop of an allowed shape


class StoredClassifiedImages(StoredImages):
    def __init__(self, store: Store, split: str, channels: int, classes: int) -> None:
        super().__init__(store, split, channels)
        self.classes = classes

    def __getitem__(self, index: int) -> tuple[Tensor, int | Tensor]:
        row = self.rows[index]
        return self.image(row), self.label(row)

    def label(self, row: Any) -> int | Tensor:
        if self.store.is_ragged("labels"):
            return torch.from_numpy(label_flags(self.store, row[None], self.classes)[0])
        return int(self.store.array("labels")[row])


class ImagePipeline:
    """Reads an image, transforms it, and resizes it unless it has the batch's size by then."""

    def __init__(self, transform: Any, size: list[int], may_reduce: bool) -> None:
        self.transform, self.size = transform, size
        self._reduced = first_resize(transform, v2.Resize(size)) if may_reduce else None

    def __call__(self, dataset: Any, index: int) -> tuple[Tensor, Any]:
        if self._reduced:
            row = dataset.rows[index]
            image, label = as_image(self._reduced(dataset, row)), dataset.label(row)
        else:
            image, label = dataset[index]
            image = as_image(image)
            if self.transform is not None:
                image = as_image(self.transform(image))
        if list(image.shape[1:]) != self.size:
            image = v2.functional.resize(image, self.size)
        return image, label


@dataclass(eq=False)
class TransformedImages(Dataset[Any]):
    """Its DataModule replaces `pipeline` when a model or checkpoint changes the preprocessing."""

    dataset: Any
    split: str
    pipeline: ImagePipeline

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        return self.pipeline(self.dataset, index)


@dataclass
class FirstResize:
    """A transform in its parts. The flips cost nothing, as they are done in a copy that is due."""

    flips_before: list[Any]
    resize: Any
    mode: str
    flips_after: list[Any]
    rest: list[Any]

    def __call__(self, images: StoredImages, row: int) -> Any:
        """What the whole transform makes of the image."""
        down, across = _draw_flips(self.flips_before, 1, 1)
        pixels, region = images.region(row, partial(self._draw_region, down, across))
        # Not `[None]`: its stride of 0 hides from torch that the channels come last.
        pixels = np.require(pixels, requirements=["C", "W"]).reshape(1, *pixels.shape)
        batch = torch.from_numpy(pixels.transpose(0, 3, 1, 2))
        resized = interpolate(batch, region.needed, mode=self.mode, antialias=True).numpy()
        down, across = _draw_flips(self.flips_after, down, across)
        image = torch.from_numpy(resized[0, :, ::down, ::across].copy())
        for step in self.rest:
            image = step(image)
        return image

    def _draw_region(self, down: int, across: int, shape: Shape) -> Region:
        if type(self.resize) is v2.Resize:
            blank = torch.empty(0, *shape)  # it has a size and no pixels
            return Region(0, 0, *shape, needed=tuple(self.resize(blank).shape[1:]))
        top, left, height, width = draw_crop(shape, self.resize.scale, self.resize.ratio)
        top = top if down > 0 else shape[0] - top - height
        left = left if across > 0 else shape[1] - left - width
        return Region(top, left, height, width, needed=self.resize.size)


def draw_crop(shape: Shape, scale: Any, ratio: Any) -> tuple[int, int, int, int]:
    """Top, left, height and width, from the numbers that `RandomResizedCrop` would draw.

    Its own `make_params` computes in tensors, which takes a seventh of a stored image's time.
    """
    rows, columns = shape
    for _ in range(CROP_ATTEMPTS):
        for_area, for_aspect = torch.rand(2).tolist()
        area = rows * columns * (scale[0] + for_area * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** for_aspect
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = (int(torch.randint(n + 1, ())) for n in (rows - height, columns - width))
            return top, left, height, width
    height = min(rows, max(1, round(columns / min(ratio))))
    width = min(columns, max(1, round(rows * max(ratio))))
    return (rows - height) // 2, (columns - width) // 2, height, width


def first_resize(transform: Callable[..., Any] | None, last: v2.Resize) -> FirstResize | None:
    """`None` if a step that may need the whole image comes first. `last` follows the transform."""
    steps = flatten(transform, is_compose)
    before = list(takewhile(lambda step: type(step) in (*FLIPS, v2.ToImage), steps))
    resize, *after = steps[len(before) :] or [last]
    if type(resize) not in RESIZES or not resize.antialias:
        return None
    if (mode := getattr(resize.interpolation, "value", resize.interpolation)) not in SMOOTH:
        return None
    flips, next_flips = list(filter(_is_flip, before)), list(takewhile(_is_flip, after))
    rest = [step for step in before if not _is_flip(step)] + after[len(next_flips) :]
    return FirstResize(flips, resize, mode, next_flips, rest)


def _is_flip(step: Any) -> bool:
    return type(step) in FLIPS


def _draw_flips(flips: list[Any], down: int, across: int) -> tuple[int, int]:
    """The steps through rows and columns, 1 or -1, after the draws that `flips` would make."""
    for flip in flips:
        if torch.rand(1).item() < flip.p:
            is_vertical = type(flip) is v2.RandomVerticalFlip
            down, across = (-down, across) if is_vertical else (down, -across)
    return down, across
