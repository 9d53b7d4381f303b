"""Parquet, read a batch of rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_collate.readers.faults import explained
from lightning_collate.readers.records import Notes
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table


def open_parquet(path: Path) -> Table:
    with opened(path, str(path)) as file:
        batch = next(file.iter_batches(HEAD_ROWS), None)
        head = [] if batch is None else rows_of(batch, lenient=True)
        classes = class_labels(file.schema_arrow)
    field_of = {name: key for row in head for key in row for name in flatten({key: row[key]})}

    def records(keys: Sequence[str], notes: Notes) -> Iterator[tuple[Fields, str]]:
        with opened(path, str(path)) as file:
            batches = file.iter_batches(HEAD_ROWS, columns=sorted({field_of[key] for key in keys}))
            for number, row in enumerate((row for each in batches for row in rows_of(each)), 1):
                yield flatten(row), f"{path}:row {number}"

    return record_table("parquet", str(path), [flatten(row) for row in head], records, classes)


@contextmanager
def opened(source: Any, name: str, **options: Any) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    damage = (ArrowException, OSError, ValueError, OverflowError)
    with (
        explained(f"{name} is not a readable Parquet file", *damage),
        parquet.ParquetFile(source, **options) as file,
    ):
        yield file


def rows_of(batch: Any, lenient: bool = False) -> list[Fields]:
    """With `lenient`, a column that Python cannot hold is blank: it may never be used."""
    from pyarrow import types

    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if types.is_temporal(column.type) and getattr(column.type, "unit", "") == "ns":
            column = column.cast("string")  # Python's own types hold no nanoseconds
        columns[name] = [None] * len(batch)
        with suppress(*(ValueError, OverflowError) if lenient else ()):
            columns[name] = column.to_pylist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The names of the `ClassLabel` columns, which Hugging Face keeps in the file's metadata."""
    classes, metadata = {}, schema.metadata or {}
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                classes[name] = list(map(str, feature["names"]))
    return classes
