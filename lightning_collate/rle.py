"""Masks as COCO's run-length encoding, in its compressed text form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Rle = dict[str, Any]  # {"size": [height, width], "counts": text}


def encode(masks: np.ndarray) -> list[Rle]:
    """`masks` is `(N, H, W)`; any value but 0 is the object."""
    if not len(masks):
        return []
    by_column = np.ascontiguousarray((masks != 0).transpose(0, 2, 1)).view(np.uint8).T
    return [_as_text(each) for each in _api().encode(by_column)]


def decode(masks: Sequence[Rle], size: Sequence[int]) -> np.ndarray:
    """uint8 `(N, H, W)` of masks that are known to be sound. Another `size` resizes them."""
    if not masks:
        return np.zeros((0, *size), np.uint8)
    by_column = _api().decode(list(masks)).T
    for axis, side in (1, size[1]), (2, size[0]):
        if by_column.shape[axis] != side:
            centres = (np.arange(side) + 0.5) * by_column.shape[axis] / side
            by_column = by_column.take(centres.astype(np.intp), axis)
    return np.ascontiguousarray(by_column.transpose(0, 2, 1))


def of_polygons(polygons: Sequence[Sequence[float]], size: Sequence[int]) -> Rle:
    """The union of polygons `[x, y, x, y, ...]` of three points or more, as COCO fills them."""
    return _as_text(_api().merge(_api().frPyObjects(list(map(list, polygons)), *size)))


def of_runs(runs: Sequence[int], size: Sequence[int]) -> Rle:
    return _as_text(_api().frPyObjects({"size": list(size), "counts": list(runs)}, *size))


def runs_of(text: str) -> list[int]:
    """The run lengths that a text stands for, so that they can be checked before decoding.

    A character holds 5 bits, and a sixth if more follow. From the fourth run on, a number is the
    difference from the run two before it.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        if not 0 <= bits < 64 or shift > 32:
            raise ValueError(f"{character!r} is out of place")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _as_text(mask: Rle) -> Rle:
    counts = mask["counts"]
    text = counts if isinstance(counts, str) else counts.decode()
    return {"size": [int(side) for side in mask["size"]], "counts": text}


def _api() -> Any:
    from faster_coco_eval.core import mask  # slow to import, and most data has no masks

    return mask
