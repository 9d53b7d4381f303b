"""Images that a table lists by file name or id, or holds as bytes."""

import io
import re
from collections.abc import Iterator
from itertools import tee
from pathlib import Path, PurePosixPath
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.choices import Ambiguous, UnknownColumns
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.images import check_images, decode, is_image
from lightning_collate.readers.labelled_texts import keep_complete
from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import LabelledImage, Notes, ReadOptions, Source
from lightning_collate.readers.tables.columns import label_beside, named_label, stated_column
from lightning_collate.readers.tables.rows import chosen, declared_classes, read_rows
from lightning_collate.readers.tables.table import Table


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
        for cell, y, where in keep_complete(found, options.label_separator, notes, "image"):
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
    files = [] if index is None else [Path(table.name)]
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
    is_label = are_parts or named_label(table, [image or 0]) == label
    if is_label and any(len(found) > 1 for found in labels.values()):
        raise Ambiguous(
            f"{table.name}: the classes may be {table.describe(label)}, or the folders beside it",
            [{"format": "class_folders"}, {"label_column": table.option(label)}],
        )


def image_column(table: Table, index: ImageIndex | None, options: ReadOptions) -> int | None:
    """The stated column, else the one that holds bytes or whose cells name images."""
    if options.image_column is not None:
        inner = [c for c in table.binary if table.columns[c] == f"{options.image_column}.bytes"]
        return inner[0] if inner else stated_column(table, options.image_column, "image_column")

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
