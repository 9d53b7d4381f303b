"""Parsed annotations of any format -> checked, upright images with boxes, masks and keypoints."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_collate import rle
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.images import Frame, check_images
from lightning_collate.readers.records import Dropped, Notes, ReadOptions, Remark, Skipped
from lightning_collate.readers.refusals import explained, skippable

NO_OUTLINE = "{} object(s) have no outline, so their masks fill their boxes"
NO_CLASSES = ("_background_", "__background__", "__ignore__")
FARTHEST_POINT = 10  # in image sizes: filling a polygon takes memory for the length of its edges
SIDES = [  # how names such as left_eye, LeftEye, eye_l and lwrist state their side
    (re.compile("left|right"), {"left": "right", "right": "left"}),
    (re.compile(r"(?<![a-z])[lr](?![a-z])"), {"l": "r", "r": "l"}),
    (re.compile(r"^[lr]|[lr]$"), {"l": "r", "r": "l"}),
]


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


def is_class(label: str, options: ReadOptions) -> bool:
    """LabelMe and its converters list the background, and regions to ignore, among the classes."""
    return options.label_spelling == "exact" or label not in NO_CLASSES


def box_splits(
    groups: Mapping[str, Sequence[Path]],
    annotations: Callable[[Sequence[Path], Notes], Iterator[Annotation]],
    options: ReadOptions,
    unused: Sequence[tuple[Dropped, Path]] = (),
) -> dict[str, Callable[[Notes], Iterator[AnnotatedImage]]]:
    """A reader for each split's files. `unused` files are counted, by reason, with the first."""

    def read(split: str, notes: Notes) -> Iterator[AnnotatedImage]:
        if split == next(iter(groups)):
            for reason, file in unused:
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
                unread = f"the {what} of {{}} object(s) are not read without "
                notes.count(Remark(unread, Setting(option, True)), count)
            elif objects and not count:
                first = groups[split][0]
                raise InputError(f"{Setting(option, True)}, but the split of {first} has no {what}")

    return {split: partial(read, split) for split in groups}


def _annotated_image(
    annotation: Annotation, frame: Frame, options: ReadOptions, notes: Notes
) -> AnnotatedImage:
    for box in annotation.boxes:
        if not is_class(box.label, options):
            notes.drop(Skipped.BACKGROUND, box.where)
    annotation = annotation._replace(
        boxes=[b for b in annotation.boxes if is_class(b.label, options)]
    )
    turned, size = _turn(annotation, frame, notes), frame.displayed[::-1]
    scale = frame.displayed if annotation.normalised else (1, 1)
    corners: np.ndarray = np.array([box.corners for box in annotation.boxes], np.float64)
    corners = corners.reshape(-1, 2, 2) * scale
    if turned != 1:
        corners = upright_points(corners, turned, size)
        corners = np.where([turned in (6, 7), turned in (7, 8)], corners[:, ::-1], corners)
    corners = corners.reshape(-1, 4)
    inside = corners.clip(0, frame.displayed * 2).astype(np.float32)
    sound = (inside[:, 2] > inside[:, 0]) & (inside[:, 3] > inside[:, 1])
    if (abs(inside - corners)[sound] > 1).any():
        notes.tell("boxes that pass the edge of their image are cut at it")
    for box in compress(annotation.boxes, ~sound):
        notes.drop(Skipped.DEGENERATE_BOX, box.where)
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
    mask = mask_of(box.outline, size, scale, box.where)
    if mask is None:
        notes.count(NO_OUTLINE, 1)
        left, top, right, bottom = np.clip(np.multiply(box.corners, [*scale] * 2), 0, max(size))
        mask = rle.of_polygons([[left, top, right, top, right, bottom, left, bottom]], size)
    return mask if turned == 1 else upright_mask(mask, turned)


def _keypoints(
    listed: list[Sequence[float]], size: tuple[int, int], scale: Sequence[float], turned: int
) -> np.ndarray:
    """An object with fewer points than another has the rest unlabelled."""
    points = np.zeros((len(listed), max(map(len, listed), default=0) // 3, 3), np.float32)
    if points.size:
        for own, values in zip(points, listed, strict=True):
            own.flat[: len(values)] = values
        places = points[..., :2] * scale
        places = places if turned == 1 else upright_points(places, turned, size)
        points[..., :2] = places * (points[..., 2:] > 0)
    return points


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
    return {6: (-1,), 7: (-1, -2), 8: (-2,)}.get(orientation, ())


def _flipped(points: np.ndarray, orientation: int, size: Sequence[int]) -> np.ndarray:
    is_flipped = [orientation in (6, 7), orientation in (7, 8)]
    return np.where(is_flipped, np.array([size[1], size[0]]) - points, points)
