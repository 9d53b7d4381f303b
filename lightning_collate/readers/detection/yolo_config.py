"""A YOLO data set's class names and splits: from its YAML file, or from Darknet's lists."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.detection.shapes import is_flip
from lightning_collate.readers.faults import explained, skippable
from lightning_collate.readers.images import is_image
from lightning_collate.readers.lines import first_lines, read_lines, read_whole, suffix_of
from lightning_collate.readers.records import Notes, ReadOptions

MOST_CLASSES = 1_000_000
NAME_FILES = ("classes.txt", "_darknet.labels")


@dataclass
class Config:
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[Path]] = field(default_factory=dict)  # empty: go by the folders
    files: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    unused: dict[Path, str] = field(default_factory=dict)
    missing: list[Path] = field(default_factory=list)
    keypoint_shape: tuple[int, int] | None = None  # the points, and 2 or 3 numbers for each
    keypoint_flip: list[int] | None = None


def find_config(data: Path, index: ImageIndex, options: ReadOptions) -> Config:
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


def _described(settings: dict[str, Any], path: Path) -> Config:
    """The classes and their keypoints."""
    config = Config(_names(settings, path), files=[path])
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
) -> Config:
    config = _described(settings, path)
    if settings.get("nc", str(len(config.names))) != str(len(config.names)):
        config.doubts.append(f"{path}: 'nc' is not the number of 'names', which are used")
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
                config.doubts.append(f"{path}: the test images, {entry}, are not there")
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


def _from_darknet(index: ImageIndex, files: Sequence[Path], encoding: str) -> Config:
    config = Config()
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
