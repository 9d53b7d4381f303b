"""Does a transform's first resize as the image is read, so that no more is decoded than it needs.

That resize gets the crop and the output size that it would get from the whole image. So the same
seed gives the same view, and the steps after it, which may count in pixels, see the same size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.readers.reduced_images import Region, Shape

# Exact types: a subclass may do anything.
RESIZES = (v2.RandomResizedCrop, v2.Resize)
FLIPS = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip)
SMOOTH = ("bilinear", "bicubic", "lanczos")  # these average pixels, as a reduced decoding does


@dataclass
class FirstResize:
    flips: list[Any]
    resize: Any
    rest: list[Any]

    def __call__(self, images: StoredImages, row: int) -> Any:
        """What the whole transform makes of the image."""
        down, across = self._draw_flips()
        pixels, region = images.region(row, partial(self._draw_region, down, across))
        image = torch.from_numpy(np.require(pixels[::down, ::across], requirements="CW"))
        image = v2.functional.resize_image(
            image.permute(2, 0, 1), list(region.needed), self.resize.interpolation
        )
        for step in self.rest:
            image = step(image)
        return image

    def _draw_flips(self) -> tuple[int, int]:
        """The step through rows and through columns: 1 or -1."""
        if not self.flips:
            return 1, 1
        corners = torch.tensor([[[0, 1], [2, 3]]])
        for flip in self.flips:
            corners = flip(corners)
        row, column = divmod(int(corners[0, 0, 0]), 2)
        return 1 - 2 * row, 1 - 2 * column

    def _draw_region(self, down: int, across: int, shape: Shape) -> Region:
        blank = torch.empty(0, *shape)  # it has a size and no pixels
        if type(self.resize) is v2.Resize:
            return Region(0, 0, *shape, needed=tuple(self.resize(blank).shape[1:]))
        crop = self.resize.make_params([blank])
        top = crop["top"] if down > 0 else shape[0] - crop["top"] - crop["height"]
        left = crop["left"] if across > 0 else shape[1] - crop["left"] - crop["width"]
        return Region(top, left, crop["height"], crop["width"], needed=self.resize.size)


def first_resize(transform: Callable[..., Any] | None, last: v2.Resize) -> FirstResize | None:
    """`None` if a step that may need the whole image comes first. `last` follows the transform."""
    steps = _steps(transform)
    before = list(takewhile(lambda step: type(step) in (*FLIPS, v2.ToImage), steps))
    resize, *after = steps[len(before) :] or [last]
    if type(resize) not in RESIZES or not resize.antialias:
        return None
    if getattr(resize.interpolation, "value", resize.interpolation) not in SMOOTH:
        return None
    flips = [step for step in before if type(step) in FLIPS]
    return FirstResize(flips, resize, [step for step in before if step not in flips] + after)


def _steps(transform: Callable[..., Any] | None) -> list[Any]:
    if type(transform) is v2.Compose:
        return [step for part in transform.transforms for step in _steps(part)]
    return [] if transform is None else [transform]
