"""Recognise classified images: class folders, a table, or `.npz`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.choices import PATH_OPTIONS, Ambiguous, offer
from lightning_collate.readers.class_levels import doubt_class_level
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.hugging_face import open_dataset
from lightning_collate.readers.image_tables import (
    image_column,
    open_image_table,
    refuse_other_labels,
)
from lightning_collate.readers.images import check_images, is_image
from lightning_collate.readers.joining import UNLABELLED, leaving, open_by_split
from lightning_collate.readers.lines import suffix_of
from lightning_collate.readers.npz import open_npz
from lightning_collate.readers.npz_rows import image_rows
from lightning_collate.readers.records import LabelledImage, Notes, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table

FORMATS = ("class_folders", "npz", *TABLE_FORMATS)


def open_images(data: Path | Any, options: ReadOptions) -> Source[LabelledImage]:
    """A folder, a table, an `.npz` file, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: open_image_table(table, None, options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    if data.is_dir():
        return _open_folder(data, options)
    if options.format == "npz" or data.suffix.lower() == ".npz":
        return _open_arrays(data, options)
    if options.format in TABLE_FORMATS or _may_be_table(data):
        return open_image_table(open_table(data, options), ImageIndex(data), options)
    raise InputError(f"{data}: images are read from class folders, a table, or an .npz file")


def _open_arrays(path: Path, options: ReadOptions) -> Source[LabelledImage]:
    return open_npz(path, image_rows, LabelledImage, options)


def _open_folder(folder: Path, options: ReadOptions) -> Source[LabelledImage]:
    files, folders = layout.data_entries(folder)
    filled = [inner for inner in folders if _has_images(inner)]
    arrays = [file for file in files if file.suffix.lower() == ".npz"]
    if arrays and (options.format == "npz" or not (options.format or filled)):
        return open_by_split(arrays, partial(_open_arrays, options=options))
    named = [inner for inner in folders if layout.split_of(inner.name)]
    # A folder called `train` may be a class. It is a split only if it holds labels of its own.
    splits = [inner for inner in named if _has_classes(inner) or _tables(inner, options)]
    if len(splits) > 1 or (splits and sum(inner not in named for inner in filled) < 2):
        every = layout.with_eval_twins(splits, [inner for inner in filled if _has_classes(inner)])
        source = open_by_split(every, lambda inner: _open_split(inner, options))
        for inner in (inner for inner in named if inner in filled and inner not in splits):
            split = str(layout.split_of(inner.name))
            listed = [f for f in files if _may_be_table(f) and layout.split_of(f.name) == split]
            reason = (
                f"to read it by its table, set {offer([{PATH_OPTIONS[split]: f} for f in listed])}"
            )
            source = leaving(source, [inner, *listed], reason if listed else UNLABELLED)
        return source
    if tables := _tables(folder, options):
        classes = [inner for inner in filled if inner not in named]
        if len(classes) < 2 or options.label_column is not None or options.format:
            source = _open_tables(tables, options)
            above = {
                parent
                for each in {f.parent for f in source.files}
                for parent in (each, *each.parents)
            }
            return leaving(source, [f for f in named if f in filled and f not in above], UNLABELLED)
        for file, index in tables.items():
            refuse_other_labels(open_table(file, options), index, options)
    nested = [inner for inner in filled if any(map(_has_images, layout.entries(inner)[1]))]
    wrapped = nested if len(filled) == 1 else folders if not filled else []
    wrapped = wrapped or [f for f in filled if len(filled) == 1 and _tables(f, options)]
    if len(wrapped) == 1 and not wrapped[0].samefile(folder):
        return _open_folder(wrapped[0], options)
    if not filled and options.format == "class_folders" and any(map(is_image, files)):
        return _open_classes([], [folder], options)  # one class of a list of folders
    if not filled or (len(filled) > 1 and all(inner in named for inner in filled)):
        raise InputError(
            f"{folder} holds no class folders, no table of images and no .npz file; put each "
            "class's images in a folder named after it, or list them in a labels.csv"
        )
    if not options.format and all(map(_is_data_set, filled)):
        problem = (
            f"{folder}: {layout.listing(filled)} may be classes, or each a data set with splits"
        )
        raise Ambiguous(problem, [*({"path": f} for f in filled), {"format": "class_folders"}])
    reason = (
        f"the classes are the folders {layout.listing(filled, 4)}; to take them from this table, "
        "name its column in datamodule.label_column"
    )
    return leaving(_open_classes(files, folders, options), list(tables), reason)


def _is_data_set(folder: Path) -> bool:
    training = [f for f in layout.entries(folder)[1] if layout.split_of(f.name) == "train"]
    return any(len(layout.entries(inner)[1]) > 1 for inner in training)


def _open_split(folder: Path, options: ReadOptions) -> Source[LabelledImage]:
    if _has_classes(folder) and not (options.label_column is not None and _tables(folder, options)):
        return _open_classes(*layout.data_entries(_class_root(folder)), options)
    return _open_tables(_tables(folder, options), options)


def _may_be_table(file: Path) -> bool:
    return suffix_of(file) in (*TABLE_SUFFIXES, ".txt")


def _tables(folder: Path, options: ReadOptions) -> dict[Path, ImageIndex]:
    """The folder's tables that hold or list images, each with the index of the images near it."""
    every = layout.data_entries(folder)[0]
    stems = {file.stem for file in every if is_image(file)}  # a caption lies beside its image
    files = [file for file in every if _may_be_table(file) and file.stem not in stems]
    if options.format == "class_folders" or not files:
        return {}
    index, found = ImageIndex(files[0]), []
    for file in files:
        try:
            table = open_table(file, options)
        except InputError:
            if suffix_of(file) in (".parquet", ".pq"):
                raise
            continue  # such as notes or a configuration beside class folders
        if len(table.columns) > 1 or layout.split_of(file.name) == "test":
            try:
                found += [file] * (image_column(table, index, options) is not None)
            except Ambiguous as doubt:
                found += [file] * bool(doubt.choices)
    return dict.fromkeys(found, index)


def _open_tables(tables: dict[Path, ImageIndex], options: ReadOptions) -> Source[LabelledImage]:
    return open_by_split(
        list(tables), lambda f: open_image_table(open_table(f, options), tables[f], options)
    )


def _has_images(folder: Path) -> bool:
    return any(map(is_image, layout.each_file(folder)))


def _class_root(split: Path) -> Path:
    """The folder that holds a split's classes, stepping through a doubled `train/train`."""
    _, folders = layout.entries(split)
    doubled = [inner.name for inner in folders] == [split.name] and layout.entries(folders[0])[1]
    return folders[0] if doubled else split


def _has_classes(split: Path) -> bool:
    """False if the images lie in no folder, or in one like `images` that names no class."""
    folders = layout.entries(_class_root(split))[1]
    inner = [folder.name.lower() for folder in folders]
    is_plain = len(inner) == 1 and inner[0] in (
        "images",
        "unknown",
        "unlabeled",
        split.name.lower(),
    )
    return not is_plain and any(map(_has_images, folders))


def _open_classes(
    loose: list[Path], folders: list[Path], options: ReadOptions
) -> Source[LabelledImage]:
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
        if images:
            doubt_class_level((file for file, _ in images), folders[0].parent, notes)
        frames = check_images((file for file, _ in images), decode=options.skip_corrupt)
        for (file, label), frame in zip(images, frames, strict=True):
            with skippable(file, options, notes):
                frame.result()
                yield LabelledImage(file, label, str(file))

    files = [file for file, _ in found] + [file for file in loose if is_image(file)]
    return Source("class_folders", files, {"train": read}, classes)
