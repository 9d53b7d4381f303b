"""Images with a class each: class folders, a table that lists or holds them, or `.npz` arrays."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.images import check_images, decode, to_pixels
from lightning_collate.readers.joining import (
    open_by_split,
    open_dataset,
    with_unused_files,
)
from lightning_collate.readers.layout import in_class_folders, input_files, is_image, listing
from lightning_collate.readers.npz import Arrays, open_npz, read_npz_inputs
from lightning_collate.readers.records import (
    Dropped,
    LabelledImage,
    Notes,
    ReadOptions,
    Remark,
    Skipped,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import (
    PATH_OPTIONS,
    Ambiguous,
    UnknownColumns,
    offer,
    skippable,
)
from lightning_collate.readers.tables.columns import label_beside, named_column
from lightning_collate.readers.tables.formats import (
    TABLE_FORMATS,
    TABLE_SUFFIXES,
    is_partitioned,
    open_table,
)
from lightning_collate.readers.tables.rows import chosen, declared_classes, keep_complete, read_rows
from lightning_collate.readers.tables.table import Table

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
    if is_partitioned(folder):
        return open_image_table(open_table(folder, options), ImageIndex(folder), options)
    files, folders = layout.data_entries(folder)
    filled = [inner for inner in folders if _has_images(inner)]
    arrays = [file for file in files if file.suffix.lower() == ".npz"]
    if arrays and (options.format == "npz" or not (options.format or filled)):
        return open_by_split(arrays, partial(_open_arrays, options=options))
    named = [inner for inner in folders if layout.split_of(inner.name)]
    # A folder called `train` may be a class. It is a split only if it holds labels of its own.
    splits = [inner for inner in named if _has_classes(inner) or _tables(inner, options)]
    if len(splits) > 1 or (splits and sum(inner not in named for inner in filled) < 2):
        every = layout.with_eval_folders(splits, [inner for inner in filled if _has_classes(inner)])
        source = open_by_split(every, lambda inner: _open_split(inner, options))
        for inner in (inner for inner in named if inner in filled and inner not in splits):
            split = str(layout.split_of(inner.name))
            listed = [f for f in files if _may_be_table(f) and layout.split_of(f.name) == split]
            reason = Remark(
                "to read it by its table, set ", offer([{PATH_OPTIONS[split]: f} for f in listed])
            )
            source = with_unused_files(
                source, [inner, *listed], reason if listed else Unused.UNLABELLED
            )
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
            return with_unused_files(
                source, [f for f in named if f in filled and f not in above], Unused.UNLABELLED
            )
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
    reason = Remark(
        f"the classes are the folders {layout.listing(filled, 4)}; to take them from this table, "
        "name its column in ",
        Setting("label_column"),
    )
    return with_unused_files(_open_classes(files, folders, options), list(tables), reason)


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
                lists_images = image_column(table, index, options) is not None
            except Ambiguous as refusal:
                lists_images = bool(refusal.choices)
            if lists_images:
                found.append(file)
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
                notes.drop(Dropped.IMAGE_OUTSIDE_CLASSES, str(file))
        for file, _ in found:
            if not is_image(file):
                notes.drop(Skipped.NOT_AN_IMAGE, str(file))
        paths = [file for file, _ in images]
        places = in_class_folders(paths, folders[0].parent, options, notes) if paths else []
        frames = check_images(paths, decode=options.skip_corrupt)
        for (file, label), frame, where in zip(images, frames, places, strict=True):
            with skippable(file, options, notes):
                frame.result()
                yield LabelledImage(file, label, where)

    files = [file for file, _ in found] + [file for file in loose if is_image(file)]
    return Source("class_folders", files, {"train": read}, classes)


def open_image_table(
    table: Table, index: ImageIndex | None, options: ReadOptions
) -> Source[LabelledImage]:
    """`index` holds the files near the table. A Hugging Face Dataset has none."""
    image = image_column(table, index, options)
    if image is None:
        raise InputError(
            f"{table.name}: no column holds image bytes, or the names of images in its folder; it "
            f"has {listing(map(table.describe, range(len(table.columns))))}"
        )
    # Hugging Face's `image.bytes` and `image.path` are one column.
    stem = table.columns[image].rpartition(".")[0]
    parts = [c for c, name in enumerate(table.columns) if stem and name.startswith(f"{stem}.")]
    label = label_beside(table, options, [image, *parts])

    def rows(notes: Notes) -> Iterator[Any]:
        roles = {"image_column": image, "label_column": label}
        found = ((x, y, where) for (x, y), where in read_rows(table, roles, options, notes))
        for cell, y, where in keep_complete(
            found, options.label_separator, notes, Dropped.BLANK_IMAGE
        ):
            yield LabelledImage(image_of(cell, table, index), y, where)

    def decoded(notes: Notes) -> Iterator[LabelledImage]:
        for content, y, where in rows(notes):
            with skippable(where, options, notes):
                yield LabelledImage(decode(content, where), y, where)

    def checked(notes: Notes) -> Iterator[LabelledImage]:
        ours, ahead = tee(rows(notes))
        frames = check_images((row[0] for row in ahead), decode=options.skip_corrupt)
        for record, frame in zip(ours, frames, strict=True):
            with skippable(record.where, options, notes):
                if fault := frame.exception():
                    raise InputError(f"{record.where}: {fault}")
                yield record

    read = decoded if image in table.binary else checked
    files = [] if index is None else list(table.files)
    if files and image not in table.binary:
        files += [record.image for record in rows(Notes()) if record.image.is_file()]
    classes = declared_classes(table, label, options)
    return Source(
        "image_table", files, {"train": read}, classes, columns=chosen(table, image, label)
    )


def refuse_other_labels(table: Table, index: ImageIndex, options: ReadOptions) -> None:
    """Raise if a table beside what look like class folders labels their images differently."""
    try:
        image = image_column(table, index, options)
        label = label_beside(table, options, [image or 0])
    except UnknownColumns:
        return
    labels: dict[str, set[str]] = {}
    for row in table.head:
        file = index.find(row[image or 0], Path(table.name), prefer="train")
        if file and row[label]:
            labels.setdefault(file.relative_to(index.root).parts[0], set()).add(row[label])
    # Any other column beside real class folders is only metadata.
    are_parts = len({re.sub(r"\d+", "", name) for name in labels}) == 1 and min(labels)[0].isalpha()
    is_label = are_parts or named_column(table, "label", [image or 0]) == label
    if is_label and any(len(found) > 1 for found in labels.values()):
        raise Ambiguous(
            f"{table.name}: the classes may be {table.describe(label)}, or the folders beside it",
            [{"format": "class_folders"}, {"label_column": table.option(label)}],
        )


def image_column(table: Table, index: ImageIndex | None, options: ReadOptions) -> int | None:
    """The stated column, else the one that holds bytes or whose cells name images."""
    if options.image_column is not None:
        inner = [c for c in table.binary if table.columns[c] == f"{options.image_column}.bytes"]
        return inner[0] if inner else table.column(options.image_column, "image_column")

    def names_images(column: int, with_suffix: bool) -> bool:
        cells = table.values(column)[:50]
        if with_suffix:
            return sum(is_image(Path(cell)) for cell in cells) * 2 > len(cells)
        hits = {cell for cell in cells if index and index.has(cell)}
        return len(hits) * 2 > len(cells)  # labels such as 0 and 1 may name a few images too

    columns = range(len(table.columns))
    found = sorted(table.binary) or [c for c in columns if names_images(c, True)]
    found = found or [c for c in columns if names_images(c, False)]
    found = [c for c in found if table.columns[c]] or found  # not a data frame's row numbers
    if len(found) > 1:
        raise UnknownColumns(
            f"{table.name}: {listing(map(table.describe, found))} may each hold the images",
            [{"image_column": table.option(column)} for column in found],
            table.columns,
        )
    return found[0] if found else None


def image_of(cell: Any, table: Table, index: ImageIndex | None, prefer: str = "train") -> Any:
    """A stream of the bytes in a cell, or the file that it names, which may be missing."""
    if isinstance(cell, bytes):
        return io.BytesIO(cell)
    if isinstance(cell, Path) or index is None:
        return Path(cell)
    stated = Path(table.name).parent / PurePosixPath(cell.replace("\\", "/"))
    if "/" in cell and stated.is_file():
        return stated
    return index.find(cell, Path(table.name), prefer) or stated


def image_rows(arrays: Arrays, notes: Notes) -> Iterator[tuple[int, np.ndarray]]:
    """uint8 (H, W, 1 or 3)."""
    x, name = arrays.x, arrays.name
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim == 4 and x.shape[3] not in (1, 3, 4) and x.shape[1] in (1, 3, 4):
        notes.tell(f"{name}: {x.shape} is read as (images, channels, height, width)")
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4) or not x.size:
        raise InputError(
            f"{name} has shape {arrays.x.shape}; images are (N, H, W), (N, H, W, C) "
            "or (N, C, H, W), with 1, 3 or 4 channels"
        )
    white = _white(x, name)
    if white != 255:
        notes.tell(f"{name}: pixel values run from 0 to {white}")
    for index, row in enumerate(x):
        if x.dtype != np.uint8:
            row = (row * (255 / white)).round().astype(np.uint8)
        row = np.ascontiguousarray(row)
        yield index, to_pixels(Image.fromarray(row)) if row.shape[2] == 4 else row


def _white(x: np.ndarray, name: str) -> int:
    if x.dtype == np.uint8:
        return 255
    low, high = float(x.min()), float(x.max())
    if x.dtype == np.uint16 and high > 255:
        return 65535
    if not 0 <= low <= high <= 255:
        raise InputError(f"{name} runs from {low:g} to {high:g}; pixels are 0 to 255, or 0 to 1")
    return 1 if high <= 1 else 255


def read_images(
    path: Path, options: ReadOptions, notes: Notes
) -> Iterator[tuple[Path | np.ndarray, str]]:
    """(a file that decodes or uint8 (H, W, C), where) from images, an `.npz` file or a table."""
    if suffix_of(path) in TABLE_SUFFIXES and path.is_file():
        yield from _table_images(path, options, notes)
        return
    files = input_files(path, lambda f: is_image(f) or suffix_of(f) == ".npz", "images", notes)
    frames = check_images(file for file in files if suffix_of(file) != ".npz")
    for file in files:
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, image_rows, notes)
        else:
            with skippable(file, options, notes):
                next(frames).result()
                yield file, str(file)


def _table_images(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[Any, str]]:
    options = replace(options, format=None)
    table, index = open_table(path, options), ImageIndex(path)
    column = image_column(table, index, options)
    if column is None:
        raise InputError(f"{path}: no column holds image bytes, or the names of images near it")
    for [cell], where in read_rows(table, {"image_column": column}, options, notes, ids=True):
        with skippable(where, options, notes):
            content = image_of(cell or "", table, index, prefer="test")
            pixels = decode(content, where)
            yield content if isinstance(content, Path) else pixels, where
