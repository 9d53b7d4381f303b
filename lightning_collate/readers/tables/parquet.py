"""Parquet, read a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from lightning_collate.readers.faults import explained
from lightning_collate.readers.records import Notes
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table


def open_parquet(path: Path) -> Table:
    head = list(islice(_rows(path, None, HEAD_ROWS), HEAD_ROWS))
    field_of = {name: key for row in head for key in row for name in flatten({key: row[key]})}

    def records(keys: Sequence[str], notes: Notes) -> Iterator[tuple[Fields, str]]:
        rows = _rows(path, sorted({field_of[key] for key in keys}), 8192)
        return ((flatten(row), f"{path}:row {number}") for number, row in enumerate(rows, 1))

    return record_table("parquet", str(path), [flatten(row) for row in head], records)


def _rows(path: Path, fields: list[str] | None, batch_size: int) -> Iterator[Fields]:
    from pyarrow import ArrowException, parquet

    damage = (ArrowException, OSError, UnicodeError)
    with explained(f"{path} is not a readable Parquet file", *damage):
        for batch in parquet.ParquetFile(path).iter_batches(batch_size, columns=fields):
            yield from batch.to_pylist()
