"""Hugging Face `Dataset` and `DatasetDict` objects, used without importing their package."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.images import decode, skip_or_raise
from lightning_collate.readers.layout import group_by_split, join, listing, telling
from lightning_collate.readers.records import LabelledImage, Notes, ReadOptions, Record, Source
from lightning_collate.readers.tables.columns import label_alone
from lightning_collate.readers.tables.table import (
    HEAD_ROWS,
    Rows,
    Table,
    cell_text,
    flatten,
    head_row,
)


def open_dataset(data: Any, open_one: Callable[[Any, str], Source[Record]]) -> Source[Record]:
    """Apply `open_one(dataset, name)` to a Dataset, or to each split of a DatasetDict."""
    datasets = dict(data) if isinstance(data, Mapping) else {"dataset": data}
    if not datasets or not all(hasattr(d, "with_format") for d in datasets.values()):
        raise InputError(f"expected a path or a Hugging Face Dataset, not {type(data).__name__}")
    datasets = {str(name): dataset.with_format(None) for name, dataset in datasets.items()}
    groups = group_by_split([Path(name) for name in datasets])
    names = {split: [str(path) for path in group] for split, group in groups.items()}
    unread = [name for name in datasets if not any(name in group for group in names.values())]
    source = join({s: [open_one(datasets[n], n) for n in group] for s, group in names.items()})
    return telling(source, [f"not reading the splits {listing(unread)}"] if unread else [])


def class_names(dataset: Any, column: str) -> list[str]:
    return list(getattr((dataset.features or {}).get(column), "names", []))


def as_table(dataset: Any, name: str) -> Table:
    classes = {column: class_names(dataset, column) for column in dataset.features or {}}

    def records() -> Iterator[dict[str, Any]]:
        for batch in dataset.iter(batch_size=HEAD_ROWS):
            for column, known in classes.items():
                if known:  # -1 stands for a withheld label
                    batch[column] = [
                        None if i is None or i < 0 else known[i] for i in batch[column]
                    ]
            for cells in zip(*batch.values(), strict=True):
                yield flatten(dict(zip(batch, cells, strict=True)))

    head = list(islice(records(), HEAD_ROWS))
    if not head:
        raise InputError(f"{name} holds no rows")
    columns = list(dict.fromkeys(key for record in head for key in record))

    def select(wanted: Sequence[int], notes: Notes) -> Rows:
        keys = [columns[i] for i in wanted]
        for index, record in enumerate(records()):
            where = f"{name}[{index}]"
            yield [cell_text(record.get(key), key, where) for key in keys], where

    return Table("huggingface", name, columns, [head_row(row, columns) for row in head], select)


def open_dataset_images(dataset: Any, name: str, options: ReadOptions) -> Source[LabelledImage]:
    features = dataset.features or {}
    pictures = [key for key, feature in features.items() if type(feature).__name__ == "Image"]
    if len(pictures) != 1 or len(features) < 2:
        raise InputError(
            f"{name} needs one column of type Image and one of labels; it has {listing(features)}"
        )
    # Decoding here applies the same limits and corrections as for files.
    encoded = dataset.cast_column(pictures[0], type(features[pictures[0]])(decode=False))
    table = as_table(dataset.remove_columns(pictures), name)
    label = label_alone(table, options)

    def read(notes: Notes) -> Iterator[LabelledImage]:
        notes.tell(f"{name}: images from {pictures[0]!r}, labels from {table.describe(label)}")
        for row, ([text], where) in zip(encoded, table.select([label], notes), strict=True):
            stored = row[pictures[0]] or {}
            if not text:
                notes.drop("blank label", where)
                continue
            try:
                file = stored.get("path") if not stored.get("bytes") else None
                pixels = decode(
                    Path(file) if file else io.BytesIO(stored.get("bytes") or b""), where
                )
            except InputError as error:
                skip_or_raise(error, where, options, notes)
            else:
                yield LabelledImage(pixels, text, where)

    return Source("huggingface", [], {"train": read}, class_names(dataset, table.columns[label]))
