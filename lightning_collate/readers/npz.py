"""NumPy `.npz` files: which arrays are the inputs, labels and lengths of each split."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers import limits
from lightning_collate.readers.layout import SPLIT_WORDS, SPLITS, listing
from lightning_collate.readers.records import (
    Dropped,
    Item,
    Label,
    Location,
    Notes,
    ReadOptions,
    Remark,
    Source,
)
from lightning_collate.readers.refusals import Ambiguous, explained, offer_prediction
from lightning_collate.readers.tables.names import words

ROLES = {
    **dict.fromkeys(["x", "data", "inputs", "features", "series", "sequences", "arr 0"], "x"),
    **dict.fromkeys(["image", "images", "img", "imgs"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets", "arr 1"], "y"),
    **dict.fromkeys(["length", "lengths"], "lengths"),
    **dict.fromkeys(["classes", "class names", "label names", "target names"], "classes"),
}
DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError)


class Arrays(NamedTuple):
    x: np.ndarray
    lengths: np.ndarray | None
    file: str
    key: str  # The name of x in the file.

    @property
    def name(self) -> str:
        return f"{self.file}:{self.key}"

    def location(self, row: int) -> Location:
        return Location(self.file, part=f":{self.key}[{row}]")


# Turns a split's arrays into each kept row's position and values.
Samples = Callable[[Arrays, Notes], Iterator[tuple[int, np.ndarray]]]


def open_npz(
    path: Path,
    samples: Samples,
    record: Callable[[np.ndarray, Label, str], Item],
    options: ReadOptions,
) -> Source[Item]:
    keys, class_key, unread = _keys(path, options.group_column or None)
    classes = [] if class_key is None else _texts(_load(path, class_key).ravel(), str(path))
    labelled = {split: roles for split, roles in keys.items() if "y" in roles}
    if not labelled or ("train" in keys and "train" not in labelled):
        raise InputError(f"{path} has no labels: expected an array named y or y_train")
    unlabelled = [roles["x"] for split, roles in keys.items() if split not in labelled]

    def read(roles: dict[str, str], notes: Notes) -> Iterator[Item]:
        if unread:
            notes.tell(f"{path}: not using the arrays {listing(unread)}: their names state no role")
        if unlabelled:
            problem = f"{path}: {listing(unlabelled)} is unlabelled. "
            notes.tell(Remark(problem, offer_prediction(path)))
        arrays, y = _arrays(path, roles), _load(path, roles["y"])
        labels = _labels(y, classes, f"{path}:{roles['y']}", bool(options.multi_label))
        groups = list(map(str, _load(path, roles["group"]).ravel())) if "group" in roles else []
        for found, what in ((labels, "labels"), (groups or labels, "groups")):
            if len(found) != len(arrays.x):
                raise InputError(f"{arrays.name} has {len(arrays.x)} rows but {len(found)} {what}")
        for index, values in samples(arrays, notes):
            where = arrays.location(index)
            if labels[index] == "":
                notes.drop(Dropped.BLANK_LABEL, where)
            else:
                yield record(
                    values, labels[index], where.of_row(group=groups[index] if groups else None)
                )

    if len(labelled) == 1:  # one split alone is unsplit data, whatever its name
        labelled = {"train": next(iter(labelled.values()))}
    return Source("npz", [path], {s: partial(read, r) for s, r in labelled.items()}, classes)


def read_npz_inputs(path: Path, samples: Samples, notes: Notes) -> Iterator[tuple[np.ndarray, str]]:
    """The inputs alone. Of several splits, the last is the one to predict."""
    keys, _, _ = _keys(path)
    arrays = _arrays(path, list(keys.values())[-1])
    if len(keys) > 1:
        notes.tell(f"reading only {arrays.name}")
    for index, values in samples(arrays, notes):
        yield values, arrays.location(index)


def _keys(
    path: Path, group: object = None
) -> tuple[dict[str, dict[str, str]], str | None, list[str]]:
    """Each split's keys by role, the key of the class names, and the keys that are left."""
    with _archive(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    found: dict[str, dict[str, str]] = {split: {} for split in SPLITS}
    for name in names:
        parts = words(re.sub(r"^([xyXY])(?=train|val|test)", r"\1_", name))
        split = next((SPLIT_WORDS[part] for part in parts if part in SPLIT_WORDS), "train")
        rest = [part for part in parts if part not in SPLIT_WORDS]
        is_group = group is not None and words(str(group)) in (rest, parts)
        role = "group" if is_group else ROLES.get(" ".join(rest))
        if role or len(names) == 1:
            found[split].setdefault(role or "x", name)
    keys = {split: roles for split, roles in found.items() if "x" in roles}
    if not keys:
        raise InputError(
            f"{path}: expected arrays named x and y, or x_train, y_train, x_test and so on; "
            f"it has {listing(names) or 'none'}"
        )
    class_key = found["train"].get("classes")
    used = {class_key, *(name for roles in keys.values() for name in roles.values())}
    return keys, class_key, [name for name in names if name not in used]


def _arrays(path: Path, roles: dict[str, str]) -> Arrays:
    x, name = _load(path, roles["x"]), f"{path}:{roles['x']}"
    if x.dtype.kind not in "biuf" or x.ndim < 2:
        raise InputError(f"{name} is {x.dtype} {x.shape}; expected numbers, a row a sample")
    return Arrays(
        x, _load(path, roles["lengths"]) if "lengths" in roles else None, str(path), roles["x"]
    )


def _labels(y: np.ndarray, classes: list[str], name: str, multi_label: bool) -> Sequence[Label]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all():
        if multi_label:
            names = _labels(np.arange(y.shape[1]), classes, name, False)
            return [tuple(str(names[n]) for n in np.flatnonzero(row).tolist()) for row in y]
        if (y.sum(1) != 1).any():
            raise Ambiguous(f"{name} has rows with no label or several", [{"multi_label": True}])
        y = y.argmax(1)
    if y.ndim != 1:
        raise InputError(f"{name} has shape {y.shape}; expected one label a row, or one-hot rows")
    labels = _texts(y, name)
    if not classes or y.dtype.kind in "US" or set(labels) <= set(classes):
        return labels
    by_number = {"": "", "-1": "", **{str(index): text for index, text in enumerate(classes)}}
    if unknown := sorted(set(labels) - set(by_number)):
        raise InputError(f"{name} holds {unknown[0]}, but classes names 0 to {len(classes) - 1}")
    return [by_number[label] for label in labels]


def _texts(values: np.ndarray, name: str) -> list[str]:
    if values.dtype.kind == "f":
        if not (np.isnan(values) | (np.isfinite(values) & (values == values.round()))).all():
            raise InputError(f"{name} holds fractions; class labels are whole numbers or text")
        return ["" if math.isnan(value) else str(int(value)) for value in values.tolist()]
    with explained(f"{name} holds bytes that are not UTF-8", UnicodeDecodeError):
        return [(v.decode() if isinstance(v, bytes) else str(v)).strip() for v in values.tolist()]


def _load(path: Path, key: str) -> np.ndarray:
    """Load one array, after checking from its header that it is safe to allocate."""
    allowed, npy = limits.unpacked_limit(path.stat().st_size), np.lib.format
    with _archive(path) as archive, archive.open(f"{key}.npy") as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{path}:{key} holds Python objects, and pickles are never loaded; save plain "
                "arrays, with series padded to one length and a 'lengths' array beside them"
            )
        if math.prod(shape) * dtype.itemsize > allowed:
            raise InputError(f"{path}:{key} unpacks past the limit of {allowed:,} bytes")
        if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{key}.npy").file_size:
            raise InputError(f"{path}:{key} is damaged: it is smaller than its shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with explained(f"{path} is not a readable .npz file", *DAMAGE), zipfile.ZipFile(path) as file:
        yield file
