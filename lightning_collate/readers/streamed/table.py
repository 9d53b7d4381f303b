"""Turns any rows of a split's shards into records, by the rules for a table."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.joining import open_alike
from lightning_collate.readers.records import Columns, Notes, Source
from lightning_collate.readers.streamed.json_lines import LineCursor, line_at, parse_line
from lightning_collate.readers.streamed.parquet import RowCursor
from lightning_collate.readers.streamed.parts import Parts, Row
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table

USUALLY = 0.9  # the share of the first rows that have a column, if every shard must have it
ROWS_TO_CHECK, CHECK_REQUEST_BYTES = 50, 2**16
MOST_BYTES_TO_COUNT_LINES_IN = 256 * 2**20


class ShardedTable:
    """The columns are chosen once, from the first rows, and hold for all shards.

    Args:
        open_table: A task's reader. It must pickle.
    """

    def __init__(self, parts: Parts, encoding: str, open_table: Callable[[Table], Source[Any]]):
        self.parts, self.encoding, self.open_table = parts, encoding, open_table
        others = len(parts.files) - 1
        self.name = parts.files[0].url + f" and {others} more" * bool(others)
        self.like: Columns | None = None  # of the data that it is read beside
        self._rows: Iterable[Row] = ()
        self._keys: Sequence[str] = []
        first = parts.first_rows(HEAD_ROWS)
        with self.naming_lines():
            self._head = [record for record, _ in self._parsed(first, Notes())]
        list(self.source(()).records(Notes()))  # which tells us the columns that it uses
        field_of: dict[str, str] = {
            key: field
            for row, _ in first
            for field in (row if isinstance(row, dict) else ())
            for key in flatten({field: row[field]})
        }
        parts.fields = sorted({field_of.get(key, key) for key in self._keys})
        enough = USUALLY * len(self._head)
        self._usual = [k for k in self._keys if sum(k in row for row in self._head) >= enough]

    def source(self, rows: Iterable[Row]) -> Source[Any]:
        """The records of these rows, as a `train` split."""

        def read(notes: Notes) -> Iterator[Any]:
            self._rows = rows
            with self.naming_lines():
                yield from self._opened.splits["train"](notes)
            self._rows = ()

        source = replace(self._opened, splits={"train": read})
        first = Source[Any]("", [], {}, columns=self.like)
        return open_alike(lambda: source, first, "train") or source

    def open(self, part: int, state: Any = None) -> LineCursor | RowCursor:
        if state is None:
            self.require_columns(part)
        return self.parts.open(part, state)

    def all_rows(self) -> Iterator[Row]:
        return (row for part in range(len(self.parts)) for row in self.open(part))

    def require_columns(self, part: int) -> None:
        """A shard with other keys would otherwise count as so many blank rows."""
        file, number, _ = self.parts.file_of(part)
        if number or not part or self.parts.is_parquet(file):
            return
        rows = islice(self.parts.open(part, None, CHECK_REQUEST_BYTES), ROWS_TO_CHECK)
        missing, keys = set(self._usual), set[str]()
        for record, _ in self._parsed(rows, Notes()):
            if not (missing := missing - record.keys()):
                return
            keys |= record.keys()
        if keys:
            raise InputError(
                f"{file.url} lacks the first shard's column {min(missing)!r}; it has "
                f"{', '.join(sorted(keys))}. Data of another form can be a source of a mixture"
            )

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """A part in the middle of a file knows its rows by byte. An error is worth a count."""
        try:
            yield
        except InputError as error:
            found = re.match(r"(.*?):byte (\d+)", str(error))
            if not found or int(found[2]) > MOST_BYTES_TO_COUNT_LINES_IN:
                raise
            for file in (file for file in self.parts.files if file.url == found[1]):
                line = line_at(file, int(found[2]))
                raise InputError(f"{file.url}:{line}{str(error)[found.end() :]}") from None
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    @cached_property
    def _opened(self) -> Source[Any]:
        def records(keys: Sequence[str], notes: Notes) -> Iterator[tuple[Fields, str]]:
            self._keys = keys
            return self._parsed(self._rows, notes)

        format = "parquet" if self.parts.is_parquet(self.parts.files[0]) else "jsonl"
        table = record_table(format, self.name, self._head, records, self.parts.classes)
        return self.open_table(table)

    def _parsed(self, rows: Iterable[Row], notes: Notes) -> Iterator[tuple[Fields, str]]:
        for row, where in rows:
            is_line = isinstance(row, bytes)
            record = parse_line(row, where, self.encoding) if is_line else flatten(row)
            if record is None:
                notes.drop("empty row", where)
            else:
                yield record, where
