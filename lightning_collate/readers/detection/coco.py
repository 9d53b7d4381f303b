"""COCO JSON, as COCO itself, Roboflow and CVAT lay it out."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.detection.boxes import Annotation, Box, box_splits, is_true, numbers
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.json_text import parse_json, read_json
from lightning_collate.readers.lines import read_whole, suffix_of
from lightning_collate.readers.records import AnnotatedImage, Notes, ReadOptions, Source

OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")


def _without_outlines(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("segmentation", None)  # most of the memory that a COCO file would take
    return record


DECODER = json.JSONDecoder(object_hook=_without_outlines)


def open_coco(data: Path, index: ImageIndex, options: ReadOptions) -> Source[AnnotatedImage] | None:
    every = [f for f in index.files if suffix_of(f) == ".json"] if data.is_dir() else [data]
    wanted = [file for file in every if not file.name.startswith(OTHER_TASKS)] or every
    categories = {file: _categories(file, options.encoding) for file in wanted}
    found = [file for file in wanted if categories[file] is not None]
    if not found and not data.is_dir():
        read_json(data, options.encoding, DECODER)  # names the fault, if it is not valid JSON
    if not found:
        return None
    groups = {"train": found}
    if data.is_dir():
        groups = layout.group_by_split(found, partial(layout.split_of_path, root=index.root))
    used = [file for group in groups.values() for file in group]
    remarks = layout.ignoring(file for file in every if file not in used)
    ids: dict[str, int] = {}
    for file in used:
        for number, name in _classes(categories[file] or {}).items():
            if ids.setdefault(name, number) != number:
                remarks.append(f"{name!r} has the ids {ids[name]} and {number}; it is one class")

    def annotations(group: Sequence[Path], notes: Notes) -> Iterator[Annotation]:
        for file in group:
            yield from _annotations(file, categories[file] or {}, index, options, notes)

    splits = box_splits(groups, annotations, options)
    source = Source("coco", used + index.images, splits, list(ids), ids)
    return layout.telling(source, remarks)


def _categories(path: Path, encoding: str) -> dict[int, dict[str, Any]] | None:
    """The categories by id, or None if the file is not COCO. For speed, only they are parsed."""
    text = read_whole(path, encoding, limits.MAX_DOCUMENT_CHARACTERS)
    if not re.search(r'"images"\s*:\s*\[', text):
        if '"categories"' in text or '"annotations"' in text:
            parse_json(text, str(path), DECODER)  # report a broken COCO file, do not skip it
        return None
    for match in re.finditer(r'"categories"\s*:\s*(?=\[\s*[{\]])', text):
        try:
            listed, _ = DECODER.raw_decode(text, match.end())
            return {int(category["id"]): category for category in listed}
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            break
    parse_json(text, str(path), DECODER)  # names the place, if the JSON itself is at fault
    raise InputError(f"{path}: 'categories' must list each class with a whole-number id and a name")


def _name(category: dict[str, Any]) -> str:
    return str(category.get("name", "")).strip() or str(category["id"])


def _classes(categories: dict[int, dict[str, Any]]) -> dict[int, str]:
    """Without the entry that Roboflow adds as the parent of the real classes."""
    first = categories.get(0, {})
    parents = [c.get("supercategory") for number, c in categories.items() if number]
    is_parent = first.get("supercategory") == "none" and first.get("name") in parents
    return {n: _name(c) for n, c in sorted(categories.items()) if n or not is_parent}


def _annotations(
    path: Path,
    categories: dict[int, dict[str, Any]],
    index: ImageIndex,
    options: ReadOptions,
    notes: Notes,
) -> Iterator[Annotation]:
    document = read_json(path, options.encoding, DECODER)
    names = {str(number): _name(category) for number, category in categories.items()}
    images = list(_records(document, "images", ("id", "file_name"), path))
    boxes: dict[str, list[Box]] = {}
    for image, where in images:
        if _key(image["id"]) in boxes:
            raise InputError(f"{where}: the image id {image['id']} is used twice")
        boxes[_key(image["id"])] = []
    for record, where in _records(document, "annotations", ("image_id", "category_id"), path):
        label, bbox = names.get(_key(record["category_id"])), record.get("bbox")
        if label is None:
            raise InputError(f"{where}: category_id {record['category_id']} is not in 'categories'")
        if _key(record["image_id"]) not in boxes:
            notes.drop("box of an image that is not listed", where)
        elif not bbox:
            notes.drop("annotation without a box", where)
        elif not isinstance(bbox, list) or len(bbox) != 4:
            raise InputError(f"{where}: 'bbox' must be [x, y, width, height]")
        else:
            x, y, width, height = numbers(bbox, where)
            crowd = is_true(record.get("iscrowd"))
            box = Box((x, y, x + width, y + height), label, where, crowd)
            boxes[_key(record["image_id"])].append(box)
    for image, where in images:
        name = str(image["file_name"])
        width, height = numbers([image.get("width") or 0, image.get("height") or 0], where)
        file = index.find(name, path) or path.parent / name
        yield Annotation(file, boxes[_key(image["id"])], where, (width, height))


def _key(identifier: Any) -> str:
    """Exports write the same id as 7, 7.0 or "7"."""
    is_whole = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if is_whole else identifier)


def _records(
    document: Any, key: str, fields: Sequence[str], path: Path
) -> Iterator[tuple[dict[str, Any], str]]:
    records = document.get(key) if isinstance(document, dict) else None
    if not isinstance(records, list):
        raise InputError(f"{path} has no list of {key!r} at its top level")
    for position, record in enumerate(records):
        where = f"{path}:{key}[{position}]"
        for field in fields:
            if not isinstance(record, dict) or field not in record:
                raise InputError(f"{where} has no {field!r}")
        yield record, where
