"""Hugging Face `Dataset` and `DatasetDict` objects, used without importing their package."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.images import decode
from lightning_collate.readers.layout import group_by_split, join, listing, telling
from lightning_collate.readers.records import Item, LabelledImage, Notes, ReadOptions, Source
from lightning_collate.readers.tables.columns import label_alone
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table


def open_dataset(data: Any, open_one: Callable[[Any, str], Source[Item]]) -> Source[Item]:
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


def as_table(dataset: Any, name: str) -> Table:
    features = dataset.features or {}
    classes = {key: list(kind.names) for key, kind in features.items() if hasattr(kind, "names")}

    def records(*_: object) -> Iterator[tuple[Fields, str]]:
        numbers = count()
        for batch in dataset.iter(batch_size=HEAD_ROWS):
            for column, known in classes.items():  # -1 stands for a withheld label
                batch[column] = [None if i is None or i < 0 else known[i] for i in batch[column]]
            for cells in zip(*batch.values(), strict=True):
                yield flatten(dict(zip(batch, cells, strict=True))), f"{name}[{next(numbers)}]"

    head = [record for record, _ in islice(records(), HEAD_ROWS)]
    return replace(record_table("huggingface", name, head, records), classes=classes)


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
            with skippable(where, options, notes):
                file = None if stored.get("bytes") else stored.get("path")
                content = Path(file) if file else io.BytesIO(stored.get("bytes") or b"")
                yield LabelledImage(decode(content, where), text, where)

    return Source("huggingface", [], {"train": read}, table.classes.get(table.columns[label], []))
