"""COCO JSON, as COCO itself, Roboflow and CVAT lay it out."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os.path import commonpath
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    Legend,
    box_splits,
    counterparts,
    is_class,
    is_true,
    numbers,
)
from lightning_collate.readers.files.lines import parse_json, read_json, read_whole, suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.images import check_images
from lightning_collate.readers.joining import open_by_split, with_notes, with_unused_files
from lightning_collate.readers.layout import describe_unused
from lightning_collate.readers.records import Location, Notes, ReadOptions, Skipped, Source, Unused

KEYPOINT_FILES = "person_keypoints_"
OTHER_TASKS = ("captions_", KEYPOINT_FILES, "stuff_", "panoptic_", "image_info_", "labels_")


def _without_outlines(record: dict[str, Any]) -> dict[str, Any]:
    if "segmentation" in record:  # most of the memory that a COCO file would take
        record["segmentation"] = bool(record["segmentation"])
    return record


DECODER = json.JSONDecoder(object_hook=_without_outlines)


def open_coco(data: Path, index: ImageIndex, options: ReadOptions) -> Source[AnnotatedImage] | None:
    every = [f for f in index.files if suffix_of(f) == ".json"] if data.is_dir() else [data]
    posed = [file for file in every if options.keypoints and file.name.startswith(KEYPOINT_FILES)]
    wanted = posed or [file for file in every if not file.name.startswith(OTHER_TASKS)] or every
    categories = {file: categories_in(file, options.encoding) for file in wanted}
    found = [file for file in wanted if categories[file] is not None]
    if not found and not data.is_dir():
        read_json(data, options.encoding, DECODER)  # names the fault, if it is not valid JSON
    if not found:
        return None

    def open_file(file: Path) -> Source[AnnotatedImage]:
        listed = categories[file] or {}

        def annotations(_: object, notes: Notes) -> Iterator[Annotation]:
            return _annotations(file, listed, index, options, notes)

        splits = box_splits({"train": [file]}, annotations, options)
        ids = {name: n for name, n in ids_by_name(listed).items() if is_class(name, options)}
        return Source("coco", [file], splits, list(ids), ids)

    if not data.is_dir():
        source = open_file(data)
    else:
        source = open_by_split(found, open_file, partial(layout.split_of_path, root=index.root))
    remarks = [
        f"{name!r} has the ids {source.category_ids[name]} and {number}; it is one class"
        for file in source.files
        for number, name in _classes(categories[file] or {}).items()
        if source.category_ids.get(name, number) != number
    ]
    source = with_unused_files(source, [f for f in every if f not in wanted], Unused.OTHER_TASK)
    # Which images are listed is known only once the files are parsed, so all key the cache.
    source = replace(source, files=source.files + index.images)
    return with_notes(_counting_unlisted(source, index) if data.is_dir() else source, remarks)


def listed_images(path: Path, options: ReadOptions, notes: Notes) -> Iterator[AnnotatedImage]:
    """The images of a COCO file without their objects, which it need not have."""
    categories, index = categories_in(path, options.encoding) or {}, ImageIndex(path)

    def annotations(_: object, notes: Notes) -> Iterator[Annotation]:
        return _annotations(path, categories, index, options, notes, annotated=False)

    return box_splits({"inputs": [path]}, annotations, options)["inputs"](notes)


def _counting_unlisted(source: Source[AnnotatedImage], index: ImageIndex) -> Source[AnnotatedImage]:
    """After the last split, report the images that no annotation file lists."""

    def read(split: str, notes: Notes) -> Iterator[AnnotatedImage]:
        yield from source.splits[split](notes)
        unlisted = [str(image) for image in index.images if image not in index.found]
        if unlisted and split == list(source.splits)[-1]:
            notes.tell(describe_unused(Unused.NOT_LISTED, unlisted))

    return replace(source, splits={split: partial(read, split) for split in source.splits})


def categories_in(path: Path, encoding: str) -> dict[int, dict[str, Any]] | None:
    """The categories by id, or None if the file is not COCO. For speed, only they are parsed."""
    text = read_whole(path, encoding, limits.MAX_DOCUMENT_CHARACTERS)
    if not re.search(r'"images"\s*:\s*\[', text):
        if '"categories"' in text or '"annotations"' in text:
            parse_json(text, str(path), DECODER)  # report a broken COCO file, do not skip it
        return None
    starts = [match.end() for match in re.finditer(r'"categories"\s*:\s*', text)]
    with suppress(ValueError, KeyError, TypeError, RecursionError, OverflowError):
        if len(starts) == 1:
            listed = DECODER.raw_decode(text, starts[0])[0]
        else:  # Where the key is nested somewhere too, only parsing it all finds the outer one.
            listed = DECODER.decode(text)["categories"]
        return {int(category["id"]): category for category in listed}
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


def ids_by_name(categories: dict[int, dict[str, Any]]) -> dict[str, int]:
    """A name that has several ids gets the lowest."""
    ids: dict[str, int] = {}
    for number, name in _classes(categories).items():
        ids.setdefault(name, number)
    return ids


def _legend(categories: dict[int, dict[str, Any]]) -> Legend:
    posed = [each for each in categories.values() if isinstance(each.get("keypoints"), list)]
    names = {_name(each): list(map(str, each["keypoints"])) for each in posed}
    flips = {name: flip for name, points in names.items() if (flip := counterparts(points))}
    return Legend(ids_by_name(categories), flips, names)


def _annotations(
    path: Path,
    categories: dict[int, dict[str, Any]],
    index: ImageIndex,
    options: ReadOptions,
    notes: Notes,
    annotated: bool = True,
) -> Iterator[Annotation]:
    document = read_json(path, options.encoding, json.JSONDecoder() if options.masks else DECODER)
    names = {str(number): _name(category) for number, category in categories.items()}
    images = list(_records(document, "images", ("id",), path))
    boxes: dict[str, list[Box]] = {}
    for image, where in images:
        if _key(image["id"]) in boxes:
            raise InputError(f"{where}: the image id {image['id']} is used twice")
        boxes[_key(image["id"])] = []
    if not annotated:
        document["annotations"] = []
    for record, where in _records(document, "annotations", ("image_id", "category_id"), path):
        label, bbox = names.get(_key(record["category_id"])), record.get("bbox")
        if label is None:
            raise InputError(f"{where}: category_id {record['category_id']} is not in 'categories'")
        if _key(record["image_id"]) not in boxes:
            notes.drop(Skipped.BOX_OF_UNLISTED_IMAGE, where)
        elif not bbox:
            notes.drop(Skipped.ANNOTATION_WITHOUT_BOX, where)
        elif not isinstance(bbox, list) or len(bbox) != 4:
            raise InputError(f"{where}: 'bbox' must be [x, y, width, height]")
        else:
            box = _box(record, label, where)
            if options.keypoints:
                category = categories[int(_key(record["category_id"]))]
                box = box._replace(keypoints=_keypoints(record, category, where))
                box = box._replace(area=max(0, *numbers([record.get("area") or 0], where)))
            boxes[_key(record["image_id"])].append(box)
    legend = _legend(categories)
    for image, where in images:
        name = _file_name(image, where)
        width, height = numbers([image.get("width") or 0, image.get("height") or 0], where)
        file = index.find(name, path) or path.parent / name
        index.found.add(file)
        if (group := image.get(str(options.group_column))) is not None:
            where = Location.of(where).of_row(group=_key(group))
        own = boxes[_key(image["id"])]
        yield Annotation(file, own, where, (width, height), image_id=image["id"], legend=legend)


def _file_name(image: dict[str, Any], where: str) -> str:
    """LVIS has only a URL, which ends in the image's folder and name."""
    if "file_name" not in image and "coco_url" not in image:
        raise InputError(f"{where} has no 'file_name'")
    path = PurePosixPath(urlsplit(str(image.get("coco_url"))).path)
    return str(image.get("file_name", "/".join(path.parts[-2:])))


def _box(record: dict[str, Any], label: str, where: str) -> Box:
    x, y, width, height = numbers(record["bbox"], where)
    outline, points = record.get("segmentation"), record.get("keypoints") or ()
    crowd = is_true(record.get("iscrowd"))
    return Box(
        (x, y, x + width, y + height), label, where, crowd, outline=outline, keypoints=points
    )


def _keypoints(record: dict[str, Any], category: dict[str, Any], where: str) -> list[float]:
    listed, names = record.get("keypoints") or [], category.get("keypoints")
    if not isinstance(listed, list) or len(listed) % 3:
        raise InputError(f"{where}: 'keypoints' must list x, y and visibility for each point")
    if listed and names and isinstance(names, list) and len(listed) != 3 * len(names):
        raise InputError(f"{where} has {len(listed) // 3} keypoints; its category has {len(names)}")
    return numbers(listed, where)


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
    file = str(path)
    for position, record in enumerate(records):
        where = Location(file, part=f":{key}[{position}]")
        for field in fields:
            if not isinstance(record, dict) or field not in record:
                raise InputError(f"{where} has no {field!r}")
        yield record, where


class ListedImage(NamedTuple):
    id: Any
    turned: int  # the EXIF orientation, if the file states the size before it; or else 1


class CocoListing(NamedTuple):
    path: Path
    images: list[ListedImage]
    category_ids: dict[str, int]


def find_listing(images: Sequence[Path]) -> CocoListing | None:
    """The nearest COCO file that lists all these images, each once and at its size."""
    for path in _files_near(Path(commonpath([image.parent for image in images]))):
        try:
            listed, categories = _listed(path, images), categories_in(path, "utf-8")
        except (InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
            continue  # nobody asked for this file to be read
        if listed and categories is not None:
            return CocoListing(path, listed, ids_by_name(categories))
    return None


def _files_near(folder: Path) -> Iterator[Path]:
    """In the folder, the two above it, and their `annotations`; but not of another split."""
    places = [folder, *folder.parents[:2]]
    split = next(filter(None, (layout.split_of(place.name) for place in places[:2])), None)
    for place in places:
        files = [*place.glob("*.json"), *place.glob("[aA]nnotations/*.json")]
        for file in sorted(files, key=lambda f: (f.name.startswith(OTHER_TASKS), f)):
            if split is None or layout.split_of(file.name) in (split, None):
                yield file


def _listed(path: Path, images: Sequence[Path]) -> list[ListedImage] | None:
    text = read_whole(path, "utf-8", limits.MAX_DOCUMENT_CHARACTERS)
    start = re.search(r'"images"\s*:\s*(?=\[)', text)
    by_name: dict[str, list[tuple[str, Any]]] = {}
    for record in json.JSONDecoder().raw_decode(text, start.end())[0] if start else ():
        stated = PurePosixPath(_file_name(record, str(path)).replace("\\", "/"))
        by_name.setdefault(stated.name, []).append((f"/{stated}", record))
    records = []
    for image in images:
        named = by_name.get(image.name, [])
        named = [(n, r) for n, r in named if len(named) == 1 or image.as_posix().endswith(n)]
        if len(named) != 1:
            return None
        records.append(named[0][1])
    listed = []
    for record, checked in zip(records, check_images(images), strict=True):
        frame, size = (
            checked.result(),
            tuple(float(record.get(s) or 0) for s in ("width", "height")),
        )
        is_upright = 0 in size or size == frame.displayed
        if not (is_upright or size == frame[:2]):
            return None
        listed.append(ListedImage(record["id"], 1 if is_upright else frame.orientation))
    return listed
