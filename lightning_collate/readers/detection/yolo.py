"""YOLO: a text file of boxes an image, as Ultralytics, Roboflow, CVAT and labelImg lay them out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    Legend,
    box_splits,
    is_flip,
    numbers,
)
from lightning_collate.readers.files.lines import (
    first_lines,
    placed_lines,
    read_lines,
    read_whole,
    suffix_of,
)
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.joining import with_notes
from lightning_collate.readers.layout import is_image
from lightning_collate.readers.records import Dropped, Notes, ReadOptions, Source, Unused
from lightning_collate.readers.refusals import Ambiguous, explained, skippable

MOST_CLASSES = 1_000_000
NAME_FILES = ("classes.txt", "_darknet.labels")
# A box may pass the edge of its image, but one this far out is in pixels.
LARGEST_FRACTION = 1.5


@dataclass
class YoloConfig:
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[Path]] = field(default_factory=dict)  # empty: go by the folders
    files: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unused: dict[Path, str] = field(default_factory=dict)
    missing: list[Path] = field(default_factory=list)
    keypoint_shape: tuple[int, int] | None = None  # the points, and 2 or 3 numbers for each
    keypoint_flip: list[int] | None = None


def open_yolo(data: Path, index: ImageIndex, options: ReadOptions) -> Source[AnnotatedImage] | None:
    config = find_config(data, index, options)
    groups = config.splits or index.by_folder(index.images)
    labels = {image: _label_file(image) for group in groups.values() for image in group}
    used = {file for file in labels.values() if file}
    if not used:
        return None
    # An image without a label file has no objects; a whole split of them is just not labelled.
    unlabelled = [
        split
        for split, group in groups.items()
        if not any(labels[image] for image in group) and all(map(Path.exists, group))
    ]
    folders = {file.parent for file in used}
    orphans = [
        file
        for file in index.files
        if file.suffix == ".txt" and file.parent in folders and file not in used
        if file not in config.files and not layout.is_document(file)
    ]

    ids = {name: number for number, name in reversed(config.names.items())}
    legend = Legend(ids, dict.fromkeys(ids, config.keypoint_flip) if config.keypoint_flip else {})

    def annotations(group: Sequence[Path], notes: Notes) -> Iterator[Annotation]:
        for image in group:
            file = labels[image]
            if file is None:
                notes.tell("images without a label file are kept, as images without objects")
            with skippable(file, options, notes):
                boxes = list(_boxes(file, config, options)) if file else []
                yield Annotation(image, boxes, str(file or image), normalised=True, legend=legend)

    unused = [(Dropped.LABELS_WITHOUT_IMAGE, file) for file in orphans]
    unused += [(Dropped.IMAGE_IN_NO_SPLIT, image) for image in index.images if image not in labels]
    unused += [(Dropped.CORRUPT_FILE, place) for place in config.missing]
    labelled = {split: group for split, group in groups.items() if split not in unlabelled}
    splits = box_splits(labelled, annotations, options, unused)
    classes = list(dict.fromkeys(config.names.values()))
    withheld = {image for split in unlabelled for image in groups[split]}
    images = sorted(image for image in {*labels, *index.images} - withheld if image.exists())
    reasons = config.unused | dict.fromkeys(sorted({i.parent for i in withheld}), Unused.UNLABELLED)
    source = Source(
        "yolo", [*config.files, *sorted(used), *orphans, *images], splits, classes, ids, reasons
    )
    return with_notes(source, config.remarks, config.warnings)


def _label_file(image: Path) -> Path | None:
    """Under `labels` in place of the innermost `images`, or else beside the image."""
    parts = image.with_suffix(".txt").parts
    places = [i for i, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    candidates = [
        Path(*parts[:place], name, *parts[place + 1 :])
        for place in places[-1:]
        for name in ("labels", "Labels")
    ]
    return next(filter(Path.is_file, [*candidates, Path(*parts)]), None)


def _boxes(path: Path, config: YoloConfig, options: ReadOptions) -> Iterator[Box]:
    for line, where in placed_lines(path, options.encoding):
        if not line:
            continue
        label, *values = numbers(line.split(), where)
        points, outline = [], None
        if config.keypoint_shape:
            values, points = values[:4], values[4:]
            points = (
                _keypoints(points, config.keypoint_shape, where) if options.keypoints else points
            )
        if len(values) == 5 and values[4].is_integer():
            values.pop()  # CVAT appends a track id
        if not label.is_integer() or label < 0 or (config.names and label not in config.names):
            raise InputError(f"{where}: {label:g} is not one of the class numbers")
        if len(values) == 4:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:  # an outline, or a rotated box
            xs, ys, outline = values[::2], values[1::2], values
            corners = (min(xs), min(ys), max(xs), max(ys))
        else:
            raise InputError(f"{where}: {len(values) + 1} numbers; expected class x y width height")
        if max(map(abs, values)) > LARGEST_FRACTION:
            raise InputError(f"{where}: YOLO coordinates are fractions of the image, not pixels")
        name = config.names.get(int(label), str(int(label)))
        yield Box(corners, name, where, outline=outline, keypoints=points)


def _keypoints(values: list[float], shape: tuple[int, int], where: str) -> list[float]:
    """x, y and visibility of each. Without a visibility, a point at or below 0 is not labelled."""
    count, width = shape
    if width not in (2, 3) or len(values) not in (0, count * width):
        raise InputError(f"{where}: {len(values)} numbers follow the box; kpt_shape is {[*shape]}")
    points = [values[start : start + width] for start in range(0, len(values), width)]
    if any(max(point[:2]) > LARGEST_FRACTION for point in points):
        raise InputError(f"{where}: YOLO coordinates are fractions of the image, not pixels")
    return [
        value for point in points for value in [*point, 2 * (min(point) >= 0 and any(point))][:3]
    ]


def find_config(data: Path, index: ImageIndex, options: ReadOptions) -> YoloConfig:
    files, encoding = index.files, options.encoding
    found = _with_names(index.files if data.is_dir() else [data], encoding)
    # Ultralytics prefers the file that is named after the folder; Roboflow writes data.yaml.
    usual = [p for p in found if p.parent == index.root and p.stem.lower() == "data"]
    usual = usual or [path for path in found if path.stem == index.root.name]
    if len(found) > 1 and len(usual) != 1:
        problem = f"{data}: {layout.listing(found)} each describe a data set"
        raise Ambiguous(problem, [{"path": path} for path in found])
    if found:
        [path] = usual or found
        config = _from_yaml(path, found.pop(path), index, options)
        config.unused = dict.fromkeys(found, f"{path.name} describes the data")
        return config
    if layout.split_of(index.root.name):  # `valid` or `images/val`, given on its own
        parent = index.root.parent
        above, _ = layout.entries(parent.parent if parent.name.lower() == "images" else parent)
        for path, settings in _with_names(above, encoding).items():
            return _described(settings, path)
        files = [*files, *filter(_is_name_list, above)]
    return _from_darknet(index, files, encoding)


def _is_name_list(file: Path) -> bool:
    return file.name.lower() in NAME_FILES or file.suffix == ".names"


def _with_names(paths: Sequence[Path], encoding: str) -> dict[Path, dict[str, Any]]:
    found = {}
    for path in (p for p in paths if suffix_of(p) in (".yaml", ".yml")):
        text = read_whole(path, encoding, limits.MAX_MARKUP_CHARACTERS)
        with explained(f"{path} is not valid YAML", yaml.YAMLError, RecursionError):
            # This loader leaves every scalar as text, so classes such as `no` and `007` survive.
            settings = yaml.load(text, yaml.BaseLoader)
        if isinstance(settings, dict) and ("names" in settings or {"nc", "train"} <= set(settings)):
            found[path] = settings
    return found


def _names(settings: dict[str, Any], path: Path) -> dict[int, str]:
    count = settings.get("nc")
    if "names" not in settings:
        if not (isinstance(count, str) and count.isdecimal() and int(count) <= MOST_CLASSES):
            raise InputError(f"{path}: 'nc' must be the number of classes")
        return {number: f"class_{number}" for number in range(int(count))}  # as Ultralytics does
    listed = settings["names"]
    pairs = dict(enumerate(listed)) if isinstance(listed, list) else listed
    if not isinstance(pairs, dict) or not all(
        str(number).isdecimal() and isinstance(name, str) for number, name in pairs.items()
    ):
        raise InputError(f"{path}: 'names' must be a list, or map class numbers to names")
    return dict(sorted((int(n), name.strip() or str(n)) for n, name in pairs.items()))


def _described(settings: dict[str, Any], path: Path) -> YoloConfig:
    """The classes and their keypoints."""
    config = YoloConfig(_names(settings, path), files=[path])
    if "kpt_shape" in settings:
        problem = f"{path}: 'kpt_shape' must be [points, 2 or 3], and 'flip_idx' their numbers"
        with explained(problem, TypeError, ValueError):
            points, width = map(int, settings["kpt_shape"])
            flip = [int(place) for place in settings.get("flip_idx") or ()]
        config.keypoint_shape = points, width
        config.keypoint_flip = flip if len(flip) == points and is_flip(flip) else None
    return config


def _from_yaml(
    path: Path, settings: dict[str, Any], index: ImageIndex, options: ReadOptions
) -> YoloConfig:
    config = _described(settings, path)
    if settings.get("nc", str(len(config.names))) != str(len(config.names)):
        config.warnings.append(f"{path}: 'nc' is not the number of 'names', which are used")
    base = settings.get("path")
    bases = [path.parent, path.parent / base] if isinstance(base, str) else [path.parent]
    if isinstance(base, str) and Path(base).is_absolute() and Path(base).is_dir():
        bases = [Path(base)]
        index = index if bases[0].samefile(index.root) else ImageIndex(bases[0])
    stated = {layout.SPLIT_WORDS.get(key.lower()): value for key, value in settings.items()}
    for split in layout.SPLITS:
        value = stated.get(split) or []
        images: list[Path] = []
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise InputError(f"{path}: {split!r} must be a path or a list of paths")
            place = _locate(entry, bases)
            if place is None and split == "train":
                raise InputError(f"{path}: the train images, {entry}, are not there")
            if place is None and split == "test":  # Roboflow lists it even where there is none
                config.warnings.append(f"{path}: the test images, {entry}, are not there")
            elif place is None:
                with skippable(entry, options, Notes()):
                    raise InputError(f"{path}: the {split} images, {entry}, are not there")
                config.missing.append(bases[-1] / entry)
            elif place.is_dir():
                images += filter(is_image, layout.walk(place))
            else:
                config.files.append(place)
                images += _image_list(place, index, options.encoding)
        if images and images in config.splits.values():
            config.remarks.append(f"{path}: {split} repeats another split, so it is not read")
        elif images:
            config.splits[split] = images
    return config


def _locate(entry: str, bases: Sequence[Path]) -> Path | None:
    """Find a stated path. Exports often hold stale ones, so its shorter endings are tried too."""
    stated = PurePosixPath(entry.replace("\\", "/"))
    parts = [part for part in stated.parts if part not in ("/", "..")]
    shortest = 2 if len(parts) > 1 and layout.split_of(parts[-2]) else 1
    tails = [parts[start:] for start in range(len(parts) - shortest + 1)]
    candidates = [base.joinpath(*tail) for base in bases for tail in tails]
    candidates.insert(0 if ".." not in stated.parts else len(candidates), bases[0] / stated)
    return next((place for place in [*candidates, bases[-1] / stated] if place.exists()), None)


def _image_list(path: Path, index: ImageIndex, encoding: str) -> list[Path]:
    names = filter(None, map(str.strip, read_lines(path, encoding)))
    return [index.find(name, path) or path.parent / name for name in names]


def _from_darknet(index: ImageIndex, files: Sequence[Path], encoding: str) -> YoloConfig:
    config = YoloConfig()
    for file in files:
        if _is_name_list(file):
            lines = enumerate(map(str.strip, read_lines(file, encoding)))
            names = {number: name for number, name in lines if name}
            if any(config.names.setdefault(n, name) != name for n, name in names.items()):
                raise InputError(f"{file} and {config.files[0]} list different classes")
            config.files.append(file)
        elif file.suffix == ".txt" and (split := layout.SPLIT_WORDS.get(file.stem.lower())):
            first = "".join(first_lines(file, encoding, 1))
            if is_image(Path(first.strip())):
                config.splits.setdefault(split, []).extend(_image_list(file, index, encoding))
                config.files.append(file)
    config.splits = {s: config.splits[s] for s in layout.SPLITS if s in config.splits}
    if not config.names:
        config.remarks.append("no data.yaml or classes.txt names the classes; using their numbers")
    return config
