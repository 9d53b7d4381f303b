"""Parsed annotations of any detection format -> checked images with clean boxes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.images import Frame, check_images
from lightning_collate.readers.records import AnnotatedImage, Notes, ReadOptions


class Box(NamedTuple):
    corners: Sequence[float]  # xyxy from 0
    label: str
    where: str
    crowd: bool = False
    difficult: bool = False


class Annotation(NamedTuple):
    image: Path
    boxes: list[Box]
    where: str
    size: tuple[float, float] | None = None  # the width and height that the annotation states
    normalised: bool = False


def numbers(values: Iterable[Any], where: str) -> list[float]:
    found = []
    for value in values:
        try:
            found.append(float(value))
        except (TypeError, ValueError, OverflowError):
            found.append(math.nan)
        if not math.isfinite(found[-1]):
            raise InputError(f"{where}: expected a number, not {str(value)[:40]!r}")
    return found


def is_true(flag: Any) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def box_splits(
    groups: Mapping[str, Sequence[Path]],
    annotations: Callable[[Sequence[Path], Notes], Iterator[Annotation]],
    options: ReadOptions,
    unused: Sequence[tuple[str, Path]] = (),
) -> dict[str, Callable[[Notes], Iterator[AnnotatedImage]]]:
    """A reader for each split's files. `unused` files are counted, by reason, with the first."""

    def read(split: str, notes: Notes) -> Iterator[AnnotatedImage]:
        for reason, file in unused if split == next(iter(groups)) else ():
            notes.drop(reason, str(file))
        ours, ahead = tee(annotations(groups[split], notes))
        for annotation, frame in zip(ours, check_images(a.image for a in ahead), strict=True):
            with skippable(annotation.image, options, notes):
                yield _annotated_image(annotation, frame.result(), notes)

    return {split: partial(read, split) for split in groups}


def _annotated_image(annotation: Annotation, frame: Frame, notes: Notes) -> AnnotatedImage:
    corners = _displayed_corners(annotation, frame, notes)
    inside = corners.clip(0, frame.displayed * 2).astype(np.float32)
    sound = (inside[:, 2] > inside[:, 0]) & (inside[:, 3] > inside[:, 1])
    if (abs(inside - corners)[sound] > 1).any():
        notes.tell("boxes that pass the edge of their image are cut at it")
    for box in compress(annotation.boxes, ~sound):
        notes.drop("degenerate box", box.where)
    kept = list(compress(annotation.boxes, sound))
    return AnnotatedImage(
        annotation.image,
        *frame.displayed,
        inside[sound],
        [box.label for box in kept],
        np.array([box.crowd for box in kept], bool),
        np.array([box.difficult for box in kept], bool),
        annotation.where,
    )


def _displayed_corners(annotation: Annotation, frame: Frame, notes: Notes) -> np.ndarray:
    corners = np.array([box.corners for box in annotation.boxes], np.float64).reshape(-1, 4)
    if annotation.normalised:
        corners *= frame.displayed * 2
    if annotation.size is None or 0 in annotation.size or annotation.size == frame.displayed:
        if frame.orientation != 1:
            notes.tell("boxes on EXIF-rotated images are taken as drawn on the upright image")
        return corners
    if annotation.size != (frame.width, frame.height):
        stated = "x".join(f"{side:g}" for side in annotation.size)
        actual = "x".join(map(str, frame.displayed))
        raise InputError(
            f"{annotation.where} is for a {stated} image, but {annotation.image} is {actual}"
        )
    notes.tell("boxes that were drawn before an image's EXIF rotation are turned with it")
    corners = corners[:, [1, 0, 3, 2]]  # orientations 5 to 8 are a transposition, then flips
    if frame.orientation in (6, 7):
        corners[:, [0, 2]] = frame.height - corners[:, [2, 0]]
    if frame.orientation in (7, 8):
        corners[:, [1, 3]] = frame.width - corners[:, [3, 1]]
    return corners
