"""Recognise images with one class each: class folders or `.npz`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.hugging_face import open_dataset, open_dataset_images
from lightning_collate.readers.images import check_images, is_image
from lightning_collate.readers.npz import open_npz
from lightning_collate.readers.npz_rows import image_rows
from lightning_collate.readers.records import LabelledImage, Notes, ReadOptions, Source

FORMATS = ("class_folders", "npz")


def open_images(data: Path | Any, options: ReadOptions) -> Source[LabelledImage]:
    """A folder, an `.npz` file, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, partial(open_dataset_images, options=options))
    kind = layout.stated_format(options, FORMATS)
    if data.is_dir():
        return _open_folder(data, kind, options)
    if kind == "npz" or data.suffix.lower() == ".npz":
        return _open_arrays(data)
    raise InputError(f"{data}: images are read from a folder of class folders, or an .npz file")


def _open_arrays(path: Path) -> Source[LabelledImage]:
    return open_npz(path, image_rows, LabelledImage)


def _open_folder(folder: Path, kind: str | None, options: ReadOptions) -> Source[LabelledImage]:
    files, folders = layout.data_entries(folder)
    every = files + folders
    filled = [inner for inner in folders if _has_images(inner)]
    arrays = [file for file in files if file.suffix.lower() == ".npz"]
    if arrays and (kind == "npz" or not (kind or filled)):
        return layout.open_by_split(arrays, _open_arrays, every)
    # A folder called `train` may be a class. It is a split only if it holds class folders.
    nested = [inner for inner in filled if any(map(_has_images, layout.entries(inner)[1]))]
    splits = [inner for inner in nested if layout.split_of(inner.name) and _is_labelled(inner)]
    if len(splits) > 1 or (splits and sum(not layout.split_of(f.name) for f in filled) < 2):
        return layout.open_by_split(splits, lambda f: _open_classes(_class_root(f), options), every)
    wrapped = nested if len(filled) == 1 else folders if not filled else []
    if len(wrapped) == 1 and not wrapped[0].samefile(folder):
        unread = layout.ignoring(path for path in every if path not in wrapped)
        return layout.telling(_open_folder(wrapped[0], kind, options), unread)
    if not filled or (len(filled) > 1 and all(layout.split_of(inner.name) for inner in filled)):
        raise InputError(
            f"{folder} holds no class folders and no .npz file; "
            "put each class's images in a folder named after it"
        )
    return _open_classes(folder, options)


def _has_images(folder: Path) -> bool:
    return any(map(is_image, layout.walk(folder)))


def _class_root(split: Path) -> Path:
    """The folder that holds a split's classes, stepping through a doubled `train/train`."""
    _, folders = layout.entries(split)
    doubled = [inner.name for inner in folders] == [split.name] and layout.entries(folders[0])[1]
    return folders[0] if doubled else split


def _is_labelled(split: Path) -> bool:
    """False if the split's only folder is one like `images` or `unknown`, not a class."""
    inner = [folder.name.lower() for folder in layout.entries(_class_root(split))[1]]
    return len(inner) > 1 or inner[0] not in ("images", "unknown", "unlabeled", split.name.lower())


def _open_classes(folder: Path, options: ReadOptions) -> Source[LabelledImage]:
    loose, folders = layout.data_entries(folder)
    found = [(file, inner.name) for inner in folders for file in layout.walk(inner)]
    images = [(file, label) for file, label in found if is_image(file)]
    classes = list(dict.fromkeys(label for _, label in images))

    def read(notes: Notes) -> Iterator[LabelledImage]:
        for file in loose:
            if is_image(file):
                notes.drop("image outside the class folders", str(file))
        for file, _ in found:
            if not is_image(file):
                notes.drop("not an image", str(file))
        for (file, label), frame in zip(images, check_images(f for f, _ in images), strict=True):
            with skippable(file, options, notes):
                frame.result()
                yield LabelledImage(file, label, str(file))

    files = [file for file, _ in found] + [file for file in loose if is_image(file)]
    unread = [f for f in loose if not is_image(f)] + [f for f in folders if f.name not in classes]
    source = Source("class_folders", files, {"train": read}, classes)
    return layout.telling(source, layout.ignoring(unread))
