"""The rows of a Parquet shard, from any row on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.remote import ListedFile
from lightning_collate.readers.streamed.files import open_bytes
from lightning_collate.readers.tables.parquet import class_labels, opened, rows_of
from lightning_collate.readers.tables.table import Fields

BATCH_ROWS = 256
FOOTER_BYTES = 2**16


class RowCursor:
    """Yields (row, place) for a range of row groups; `None` is the end.

    `state` is the next row's group, and its number in that. Only `fields` are fetched, if given,
    and they must declare these `classes`.
    """

    def __init__(
        self,
        file: ListedFile,
        start: int,
        stop: int | None,
        state: Any,
        request_bytes: int,
        fields: Sequence[str] | None,
        classes: dict[str, list[str]],
    ) -> None:
        self.file, self.stop, self.fields, self.classes = file, stop, fields, classes
        place: tuple[int, int] = state or (start, 0)
        self._group, self._row = place
        self._request_bytes = request_bytes

    def state(self) -> list[int]:
        return [self._group, self._row]

    def __iter__(self) -> Iterator[tuple[Fields, str]]:
        with _opened(self.file, buffer_size=self._request_bytes) as table:
            self._require_alike(table.schema_arrow)
            before = sum(table.metadata.row_group(n).num_rows for n in range(self._group))
            for group in range(self._group, self.stop or table.num_row_groups):
                to_skip = self._row
                for batch in table.iter_batches(BATCH_ROWS, [group], self.fields, False):
                    rest, to_skip = batch.slice(to_skip), max(0, to_skip - len(batch))
                    for row in rows_of(rest, lenient=self.fields is None) if len(rest) else ():
                        self._row += 1
                        yield row, f"{self.file.url}:row {before + self._row}"
                before, self._group, self._row = before + self._row, group + 1, 0

    def _require_alike(self, schema: Any) -> None:
        declared = class_labels(schema)
        for field in self.fields or ():
            if field not in schema.names:
                raise InputError(f"{self.file.url} lacks the first shard's column {field!r}")
            if declared.get(field) != self.classes.get(field):
                raise InputError(f"{self.file.url} numbers {field!r} unlike the first shard")


def row_groups(file: ListedFile) -> list[int]:
    """The rows in each."""
    with _opened(file) as table:
        return [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]


def declared_classes(file: ListedFile) -> dict[str, list[str]]:
    with _opened(file) as table:
        return class_labels(table.schema_arrow)


@contextmanager
def _opened(file: ListedFile, **options: Any) -> Iterator[Any]:
    with (
        open_bytes(file, FOOTER_BYTES) as stored,
        opened(stored, file.url, pre_buffer=False, **options) as table,
    ):
        yield table
