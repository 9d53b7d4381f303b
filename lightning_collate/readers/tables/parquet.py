"""Parquet, read a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes
from lightning_collate.readers.tables.table import (
    HEAD_ROWS,
    Rows,
    Table,
    cell_text,
    flatten,
    head_row,
)


def open_parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    with _explained(path), ParquetFile(path) as file:
        batch = next(file.iter_batches(HEAD_ROWS), None)
        records = [] if batch is None else batch.to_pylist()
    if not records:
        raise InputError(f"{path} holds no rows")
    field_of = {name: key for row in records for key in row for name in flatten({key: row[key]})}
    columns = list(field_of)

    def select(wanted: Sequence[int], notes: Notes) -> Rows:
        keys = [columns[i] for i in wanted]
        number = 0
        with _explained(path), ParquetFile(path) as file:
            for batch in file.iter_batches(8192, columns=sorted({field_of[key] for key in keys})):
                for record in map(flatten, batch.to_pylist()):
                    number += 1
                    where = f"{path}:row {number}"
                    yield [cell_text(record.get(key), key, where) for key in keys], where

    head = [head_row(flatten(record), columns) for record in records]
    return Table("parquet", str(path), columns, head, select)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, UnicodeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not a readable Parquet file: {reason}") from None
