"""Boxes in a table of any format: a row for each box, or for each image with a list of them."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    box_splits,
    numbers,
)
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.images import check_images
from lightning_collate.readers.joining import open_by_split
from lightning_collate.readers.labelled_images import image_column, image_of
from lightning_collate.readers.records import Dropped, Notes, ReadOptions, Source
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.tables.columns import named_column
from lightning_collate.readers.tables.formats import TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.names import is_number, words
from lightning_collate.readers.tables.row_facts import training_facts
from lightning_collate.readers.tables.table import Table, cell_text

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
# Each of four numbers' names, and the formats that those may mean.
BOX_COLUMNS = {
    ("xmin|x1|left", "ymin|y1|top", "xmax|x2|right", "ymax|y2|bottom"): ("xyxy",),
    ("x0", "y0", "x1", "y1"): ("xyxy",),
    ("xcenter|centerx|cx|xc", "ycenter|centery|cy|yc", "w|width", "h|height"): ("cxcywh",),
    ("xmin|x1|left", "ymin|y1|top", "w|width", "h|height"): ("xywh",),
    ("x", "y", "w|width", "h|height"): ("xywh", "cxcywh"),
}
BOX_WORDS = ("bbox", "bboxes", "box", "boxes")
LABEL_NAMES = (
    "name",
    "classname",
    "labelname",
    "categoryname",
    "categories",
    "classes",
    "categoryid",
    "classid",
    "labelid",
)
PROBED_IMAGES = 200


class BoxTable(NamedTuple):
    table: Table
    image: int
    box: list[int]  # four columns, or one of lists
    label: int | None
    formats: Sequence[str]  # what the names allow


def open_box_tables(
    data: Path, index: ImageIndex, options: ReadOptions
) -> Source[AnnotatedImage] | None:
    found: dict[Path, BoxTable] = {}
    for file in (
        [f for f in index.files if suffix_of(f) in TABLE_SUFFIXES] if data.is_dir() else [data]
    ):
        with suppress(*[InputError] if data.is_dir() else []):  # It may be any other table.
            if table := _box_table(open_table(file, replace(options, format=None)), index, options):
                found[file] = table
    if not found:
        return None

    @functools.cache
    def reading() -> tuple[str, bool]:
        return _reading(list(found.values()), index, options)

    def open_file(file: Path) -> Source[AnnotatedImage]:
        def annotations(_: object, notes: Notes) -> Iterator[Annotation]:
            format, is_relative = reading()
            notes.tell(
                f"{file}: boxes are {format}, in "
                f"{'shares of the image' if is_relative else 'pixels'}"
            )
            for each in _annotations(found[file], index, options, notes):
                boxes = [b._replace(corners=_corners(b.corners, format)) for b in each.boxes]
                yield each._replace(boxes=boxes, normalised=is_relative)

        table, label = found[file].table, found[file].label
        classes = [] if label is None else table.classes.get(table.columns[label], [])
        return Source("table", [file], box_splits({"train": [file]}, annotations, options), classes)

    if not data.is_dir():
        source = open_file(data)
    else:
        source = open_by_split(
            list(found), open_file, lambda f: layout.split_of_path(f, index.root)
        )
    return replace(source, files=source.files + index.images)


def _box_table(table: Table, index: ImageIndex, options: ReadOptions) -> BoxTable | None:
    box, formats = _box_columns(table)
    image = image_column(table, index, options) if box else None
    if image is None:
        return None
    taken = [image, *box]
    label = table.column(options.label_column, "label_column")
    if label is None:
        names = {
            "".join(words(n.rpartition(".")[2])): c
            for c, n in enumerate(table.columns)
            if c not in taken
        }
        # A list of records has its columns under one prefix, which `named_column` passes over.
        known = ("label", "labels", "class", "category", *LABEL_NAMES)
        label = next(
            (names[name] for name in known if name in names), named_column(table, "label", taken)
        )
    rest = [c for c in range(len(table.columns)) if c not in taken]
    if label is None and not any(table.columns) and len(rest) == 1:
        label = rest[0]
    return BoxTable(table, image, box, label, formats)


def _box_columns(table: Table) -> tuple[list[int], Sequence[str]]:
    parts = [words(name) for name in table.columns]
    # Beside `bbox_width` or `w`, `width` is the image's, so it comes last.
    order = sorted(range(len(parts)), key=lambda c: parts[c] in (["width"], ["height"]))
    bare = {c: "".join(w for w in parts[c] if w not in (*BOX_WORDS, "objects")) for c in order}
    for patterns, formats in BOX_COLUMNS.items():
        matches = [[c for c in bare if re.fullmatch(pattern, bare[c])] for pattern in patterns]
        if all(matches):
            return [found[0] for found in matches], formats
    if listed := [c for c, name in enumerate(parts) if name and name[-1] in BOX_WORDS]:
        return listed[:1], BOX_FORMATS
    numeric = [c for c in order if table.values(c) and all(map(is_number, table.values(c)))]
    if not any(table.columns) and len(parts) in (5, 6) and numeric[:4] == [1, 2, 3, 4]:
        return numeric[:4], BOX_FORMATS  # An image, its box and its class, with no header.
    return [], ()


def _annotations(
    found: BoxTable, index: ImageIndex, options: ReadOptions, notes: Notes
) -> Iterator[Annotation]:
    """Each image with all its rows. The boxes hold their four numbers as they are written."""
    table, used = found.table, [found.image, *found.box]
    used += [] if found.label is None else [found.label]
    facts = training_facts(table, options, used, notes)
    files: dict[Any, Path] = {}
    images: dict[tuple[Path, Any], Annotation] = {}
    for cells, where in table.select(used + facts.columns, notes, as_stored=used):
        place, cell = facts.located(cells[len(used) :], where, notes), cells[0]
        if place and not cell:
            notes.drop(Dropped.BLANK_IMAGE, where)
        if not (place and cell):
            continue
        if not isinstance(cell, bytes) and cell not in files:
            files[cell] = image_of(str(cell).strip(), table, index)
        file = index.file_of(cell) if isinstance(cell, bytes) else files[cell]
        own = images.setdefault((file, place.stated_split), Annotation(file, [], place))
        boxes = _numbers_of_boxes(cells[1 : 1 + len(found.box)], where)
        labels = cells[len(used) - 1] if found.label is not None else ["object"] * len(boxes)
        labels = labels if isinstance(labels, list) else [labels] * len(boxes)
        if len(labels) != len(boxes):
            raise InputError(f"{where} has {len(boxes)} boxes and {len(labels)} labels")
        for box, label in zip(boxes, labels, strict=True):
            if not (name := cell_text(label, "the label", where)):
                raise InputError(f"{where}: a box has no label")
            own.boxes.append(Box(box, name, where))
    yield from images.values()


def _numbers_of_boxes(cells: list[Any], where: str) -> list[list[float]]:
    """Blank cells are an image without objects."""

    def flat(cell: Any) -> list[Any]:
        if isinstance(cell, list):
            return [value for item in cell for value in flat(item)]
        text = cell_text(cell, "the box", where)
        return re.findall(r"[^\s,;()\[\]]+", text if len(cells) == 1 else text.replace(",", "."))

    columns = [numbers(flat(cell), where) for cell in cells]
    if len(set(map(len, columns))) > 1 or sum(map(len, columns)) % 4:
        raise InputError(f"{where}: a box needs four numbers")
    return np.array(columns).T.reshape(-1, 4).tolist()


def _corners(box: Sequence[float], format: str) -> list[float]:
    a, b, c, d = box
    if format == "cxcywh":
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [a, b, a + c, b + d] if format == "xywh" else [a, b, c, d]


def _reading(tables: list[BoxTable], index: ImageIndex, options: ReadOptions) -> tuple[str, bool]:
    """The format in which the boxes fit their images, and whether they are shares of those."""
    first = max(tables, key=lambda each: len(each.table.head))
    filled = (each for each in _annotations(first, index, options, Notes()) if each.boxes)
    probed = list(islice(filled, PROBED_IMAGES))
    is_relative = all(max(box.corners) <= 1.01 for each in probed for box in each.boxes)
    formats = [options.box_format] if options.box_format else first.formats
    if len(formats) == 1 or not probed:
        return formats[0], is_relative
    misfits, count = dict.fromkeys(formats, 0), 0
    for each, frame in zip(probed, check_images(each.image for each in probed), strict=True):
        if frame.exception():
            continue
        size, count = np.array(frame.result().displayed), count + len(each.boxes)
        for format in formats:
            corners = np.array([_corners(box.corners, format) for box in each.boxes])
            low, high = corners.reshape(-1, 2, 2).transpose(1, 0, 2) * (size if is_relative else 1)
            misfits[format] += int(((low < -1) | (high > size + 1) | (high <= low)).any(1).sum())
    fitting = [f for f in formats if misfits[f] <= 2 * min(misfits.values()) + count / 100]
    if len(fitting) > 1:
        problem = f"{first.table.name}: the boxes fit their images as {' and as '.join(fitting)}"
        raise Ambiguous(problem, [{"box_format": format} for format in fitting])
    return fitting[0], is_relative
