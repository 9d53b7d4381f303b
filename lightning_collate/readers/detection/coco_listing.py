"""The ids that a COCO file gives to images which are to be predicted on."""

import json
import re
from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.detection.coco import OTHER_TASKS, categories_in, ids_by_name
from lightning_collate.readers.images import check_images
from lightning_collate.readers.lines import read_whole


class ListedImage(NamedTuple):
    id: Any
    turned: int  # the EXIF orientation, if the file states the size before it; or else 1


class Listing(NamedTuple):
    path: Path
    images: list[ListedImage]
    category_ids: dict[str, int]


def find_listing(images: Sequence[Path]) -> Listing | None:
    """The nearest COCO file that lists all these images, each once and at its size."""
    for path in _files_near(Path(commonpath([image.parent for image in images]))):
        try:
            listed, categories = _listed(path, images), categories_in(path, "utf-8")
        except (InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
            continue  # nobody asked for this file to be read
        if listed and categories is not None:
            return Listing(path, listed, ids_by_name(categories))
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
        stated = PurePosixPath(str(record["file_name"]).replace("\\", "/"))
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
