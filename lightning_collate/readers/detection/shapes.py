"""An object's outline and keypoints: checked, and put in the frame of the upright image."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_collate import rle
from lightning_collate.errors import InputError
from lightning_collate.readers.faults import explained

FARTHEST_POINT = 10  # in image sizes: filling a polygon takes memory for the length of its edges
SIDES = [  # how names such as left_eye, LeftEye, eye_l and lwrist state their side
    (re.compile("left|right"), {"left": "right", "right": "left"}),
    (re.compile(r"(?<![a-z])[lr](?![a-z])"), {"l": "r", "r": "l"}),
    (re.compile(r"^[lr]|[lr]$"), {"l": "r", "r": "l"}),
]


def mask_of(
    outline: Any, size: tuple[int, int], scale: Sequence[float], where: str
) -> rle.Rle | None:
    """COCO's polygons or RLE as a mask of `size`, height first; `None` if it outlines nothing."""
    with explained(f"{where}: the outline is neither polygons nor RLE", TypeError, ValueError):
        if isinstance(outline, dict):
            return _checked_rle(outline, size, where) if outline.get("counts") else None
        parts = outline or []
        parts = parts if all(isinstance(part, list) for part in parts) else [parts]
        polygons = [np.array(part, np.float64).reshape(-1, 2) * scale for part in parts]
    if not all((abs(polygon) <= FARTHEST_POINT * max(size)).all() for polygon in polygons):
        raise InputError(f"{where}: the outline has a point far outside its image, or no number")
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    return rle.of_polygons([p.ravel().tolist() for p in polygons], size) if polygons else None


def upright_mask(mask: rle.Rle, orientation: int) -> rle.Rle:
    """Turn a mask as EXIF orientations 5 to 8 turn its image: a transposition, then flips."""
    pixels = rle.decode([mask], mask["size"]).transpose(0, 2, 1)
    return rle.encode(np.flip(pixels, _flipped_axes(orientation)))[0]


def stored_mask(mask: rle.Rle, orientation: int) -> rle.Rle:
    """The inverse of `upright_mask`."""
    pixels = np.flip(rle.decode([mask], mask["size"]), _flipped_axes(orientation))
    return rle.encode(pixels.transpose(0, 2, 1))[0]


def upright_points(points: np.ndarray, orientation: int, upright: Sequence[int]) -> np.ndarray:
    """The same for points `(*, 2)`. `upright` is the height and width after the turn."""
    return _flipped(points[..., ::-1], orientation, upright)


def stored_points(points: np.ndarray, orientation: int, upright: Sequence[int]) -> np.ndarray:
    """The inverse of `upright_points`."""
    return _flipped(points, orientation, upright)[..., ::-1]


def counterparts(names: Sequence[str]) -> list[int] | None:
    """The place of each keypoint's mirror image, by its name; `None` if no name has a side."""
    known = [str(name).lower() for name in names]

    def counterpart(place: int) -> int:
        for pattern, other in SIDES:
            for side in pattern.finditer(name := known[place]):
                if (swapped := name[: side.start()] + other[side[0]] + name[side.end() :]) in known:
                    return known.index(swapped)
        return place

    order = list(map(counterpart, range(len(known))))
    return order if order != sorted(order) and is_flip(order) else None


def is_flip(order: Any) -> bool:
    """Whether this lists each keypoint's counterpart, so that mirroring twice changes nothing."""
    if not isinstance(order, Sequence) or not all(type(place) is int for place in order):
        return False
    return all(0 <= other < len(order) and order[other] == n for n, other in enumerate(order))


def _checked_rle(outline: dict[str, Any], size: tuple[int, int], where: str) -> rle.Rle:
    counts = outline["counts"]
    runs = rle.runs_of(counts) if isinstance(counts, str) else [int(run) for run in counts]
    stated = tuple(outline.get("size", size))
    if stated != size or sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise InputError(
            f"{where}: the RLE has the size {list(stated)} and covers {sum(runs)} pixels, but its "
            f"image has the height and width {list(size)}"
        )
    return rle.of_runs(runs, size)


def _flipped_axes(orientation: int) -> tuple[int, ...]:
    return (-1,) * (orientation in (6, 7)) + (-2,) * (orientation in (7, 8))


def _flipped(points: np.ndarray, orientation: int, size: Sequence[int]) -> np.ndarray:
    is_flipped = [orientation in (6, 7), orientation in (7, 8)]
    return np.where(is_flipped, np.array([size[1], size[0]]) - points, points)
