"""LabelMe: a JSON file of shapes for each image."""

import base64
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    box_splits,
    numbers,
)
from lightning_collate.readers.files.lines import read_json, suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.records import Notes, ReadOptions, Skipped, Source
from lightning_collate.readers.refusals import explained, skippable

PROBED_BYTES = 2**12
CIRCLE_POINTS = 32


def open_labelme(
    data: Path, index: ImageIndex, options: ReadOptions
) -> Source[AnnotatedImage] | None:
    files = [file for file in (index.files if data.is_dir() else [data]) if is_labelme(file)]
    if not files:
        return None

    def annotations(group: Sequence[Path], notes: Notes) -> Iterator[Annotation]:
        for file in group:
            with skippable(file, options, notes):
                yield _annotation(file, index, options, notes)

    stems = {file.stem for file in files}
    splits = box_splits(index.by_folder(files), annotations, options)
    # An image with no file of shapes has not been labelled, so it is no image without objects.
    return Source(
        "labelme", files + [image for image in index.images if image.stem in stems], splits
    )


def is_labelme(file: Path) -> bool:
    if suffix_of(file) != ".json":
        return False
    with explained(f"{file} cannot be read", OSError), open(file, "rb") as opened:
        start = opened.read(PROBED_BYTES)
    return any(key in start for key in (b'"shapes"', b'"imagePath"', b'"imageData"'))


def _annotation(file: Path, index: ImageIndex, options: ReadOptions, notes: Notes) -> Annotation:
    document = read_json(file, options.encoding, json.JSONDecoder())
    with explained(
        f"{file} is not as LabelMe writes it", KeyError, TypeError, ValueError, AttributeError
    ):
        name = str(document.get("imagePath") or file.stem)
        image = index.find(f"{file.parent.name}/{file.stem}", file) or index.find(name, file)
        if image is None and document.get("imageData"):
            image = index.file_of(base64.b64decode(document["imageData"]))
        if image is None:
            raise InputError(f"{file}: its image {name} is missing")
        objects: dict[Any, list[Box]] = {}
        for number, shape in enumerate(document["shapes"]):
            if box := _box(shape, f"{file}:shapes[{number}]", notes):
                # Shapes of one label and group are the parts of one object.
                group = shape.get("group_id")
                objects.setdefault(number if group is None else (box.label, group), []).append(box)
        sides = [document.get(side) or 0 for side in ("imageWidth", "imageHeight")]
    width, height = numbers(sides, str(file))
    return Annotation(image, list(map(_joined, objects.values())), str(file), (width, height))


def _box(shape: dict[str, Any], where: str, notes: Notes) -> Box | None:
    kind = shape.get("shape_type") or "polygon"
    points = [numbers(point, where) for point in shape["points"]]
    if kind in ("point", "points", "line", "linestrip") or len(points) < 2:
        notes.drop(Skipped.ANNOTATION_WITHOUT_BOX, where)
        return None
    if kind == "circle":
        (x, y), radius = points[0], math.dist(*points[:2])
        angles = (math.tau * n / CIRCLE_POINTS for n in range(CIRCLE_POINTS))
        points = [[x + radius * math.cos(a), y + radius * math.sin(a)] for a in angles]
    xs, ys = zip(*points, strict=True)
    outline = [[value for point in points for value in point]] if len(points) > 2 else []
    corners = (min(xs), min(ys), max(xs), max(ys))
    return Box(corners, str(shape["label"]).strip(), where, outline=outline)


def _joined(parts: list[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*(part.corners for part in parts), strict=True)
    corners = (min(lefts), min(tops), max(rights), max(bottoms))
    return parts[0]._replace(corners=corners, outline=[p for part in parts for p in part.outline])
