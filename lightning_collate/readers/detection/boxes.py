"""Parsed annotations of any detection format -> checked images with clean boxes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_collate import rle
from lightning_collate.errors import InputError
from lightning_collate.readers.detection import shapes
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.images import Frame, check_images
from lightning_collate.readers.records import Notes, ReadOptions

NO_OUTLINE = "some objects have no outline"


class Box(NamedTuple):
    corners: Sequence[float]  # xyxy from 0
    label: str
    where: str
    crowd: bool = False
    difficult: bool = False
    outline: Any = None  # COCO's polygons or RLE, unchecked
    keypoints: Sequence[float] = ()  # x, y and visibility of each
    area: float | None = None


class Legend(NamedTuple):
    """What an annotation file says of each class. All its images share one."""

    category_ids: Mapping[str, int]
    flips: Mapping[str, Sequence[int]]  # each keypoint's counterpart in a mirror
    keypoint_names: Mapping[str, Sequence[str]] = {}


class Annotation(NamedTuple):
    image: Path
    boxes: list[Box]
    where: str
    size: tuple[float, float] | None = None  # the width and height that the annotation states
    normalised: bool = False
    image_id: Any = None
    legend: Legend = Legend({}, {})


class AnnotatedImage(NamedTuple):
    path: Path  # known to decode
    width: int  # as displayed, after EXIF rotation; the objects are in the same frame
    height: int
    boxes: np.ndarray  # float32 (N, 4) xyxy pixels from 0, inside the image, none degenerate
    labels: list[str]
    crowd: np.ndarray  # bool (N,)
    difficult: np.ndarray  # bool (N,)
    where: str
    masks: list[rle.Rle]  # none unless they are asked for
    keypoints: np.ndarray  # float32 (N, K, 3); K is 0 unless they are asked for
    areas: np.ndarray  # float32 (N,): as stated, or else the box's
    image_id: Any  # the user's own, where the format has one
    turned: int  # the EXIF orientation that the objects were turned by; 1 if they were not
    legend: Legend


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
        objects = outlined = pointed = 0
        frames = check_images((each.image for each in ahead), decode=options.skip_corrupt)
        for annotation, frame in zip(ours, frames, strict=True):
            objects += len(annotation.boxes)
            outlined += sum(bool(box.outline) for box in annotation.boxes)
            pointed += sum(bool(box.keypoints) for box in annotation.boxes)
            with skippable(annotation.image, options, notes):
                yield _annotated_image(annotation, frame.result(), options, notes)
        for option, what, count in (
            ("masks", "outlines", outlined),
            ("keypoints", "keypoints", pointed),
        ):
            if not getattr(options, option):
                notes.count(
                    f"the {what} of {{}} object(s) are not read without datamodule.{option}=true",
                    count,
                )
            elif objects and not count:
                first = groups[split][0]
                raise InputError(
                    f"datamodule.{option}=true, but the split of {first} has no {what}"
                )

    return {split: partial(read, split) for split in groups}


def _annotated_image(
    annotation: Annotation, frame: Frame, options: ReadOptions, notes: Notes
) -> AnnotatedImage:
    turned, size = _turn(annotation, frame, notes), frame.displayed[::-1]
    scale = frame.displayed if annotation.normalised else (1, 1)
    corners: np.ndarray = np.array([box.corners for box in annotation.boxes], np.float64)
    corners = corners.reshape(-1, 2, 2) * scale
    if turned != 1:
        corners = shapes.upright_points(corners, turned, size)
        corners = np.where([turned in (6, 7), turned in (7, 8)], corners[:, ::-1], corners)
    corners = corners.reshape(-1, 4)
    inside = corners.clip(0, frame.displayed * 2).astype(np.float32)
    sound = (inside[:, 2] > inside[:, 0]) & (inside[:, 3] > inside[:, 1])
    if (abs(inside - corners)[sound] > 1).any():
        notes.tell("boxes that pass the edge of their image are cut at it")
    for box in compress(annotation.boxes, ~sound):
        notes.drop("degenerate box", box.where)
    kept, boxes = list(compress(annotation.boxes, sound)), inside[sound]
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return AnnotatedImage(
        annotation.image,
        *frame.displayed,
        boxes,
        [box.label for box in kept],
        np.array([box.crowd for box in kept], bool),
        np.array([box.difficult for box in kept], bool),
        annotation.where,
        [_mask(box, size, scale, turned, notes) for box in kept if options.masks],
        _keypoints(
            [box.keypoints if options.keypoints else () for box in kept], size, scale, turned
        ),
        np.array([box.area or area for box, area in zip(kept, box_areas, strict=True)], np.float32),
        annotation.image_id,
        turned,
        annotation.legend,
    )


def _turn(annotation: Annotation, frame: Frame, notes: Notes) -> int:
    """The EXIF orientation that the objects have yet to be turned by, or 1."""
    if annotation.size is None or 0 in annotation.size or annotation.size == frame.displayed:
        if frame.orientation != 1:
            notes.tell("boxes on EXIF-rotated images are taken as drawn on the upright image")
        return 1
    if annotation.size != (frame.width, frame.height):
        stated = "x".join(f"{side:g}" for side in annotation.size)
        actual = "x".join(map(str, frame.displayed))
        raise InputError(
            f"{annotation.where} is for a {stated} image, but {annotation.image} is {actual}"
        )
    notes.tell("boxes that were drawn before an image's EXIF rotation are turned with it")
    return frame.orientation


def _mask(
    box: Box, size: tuple[int, int], scale: Sequence[float], turned: int, notes: Notes
) -> rle.Rle:
    size = size if turned == 1 else size[::-1]
    mask = shapes.mask_of(box.outline, size, scale, box.where)
    if mask is None:
        notes.count("{} object(s) have no outline", 1)
        if not any(doubt.startswith(NO_OUTLINE) for doubt in notes.warnings):
            notes.warn(f"{NO_OUTLINE}, such as {box.where}, and their masks fill their boxes")
        left, top, right, bottom = np.clip(np.multiply(box.corners, [*scale] * 2), 0, max(size))
        mask = rle.of_polygons([[left, top, right, top, right, bottom, left, bottom]], size)
    return mask if turned == 1 else shapes.upright_mask(mask, turned)


def _keypoints(
    listed: list[Sequence[float]], size: tuple[int, int], scale: Sequence[float], turned: int
) -> np.ndarray:
    """An object with fewer points than another has the rest unlabelled."""
    points = np.zeros((len(listed), max(map(len, listed), default=0) // 3, 3), np.float32)
    if points.size:
        for own, values in zip(points, listed, strict=True):
            own.flat[: len(values)] = values
        places = points[..., :2] * scale
        places = places if turned == 1 else shapes.upright_points(places, turned, size)
        points[..., :2] = places * (points[..., 2:] > 0)
    return points
