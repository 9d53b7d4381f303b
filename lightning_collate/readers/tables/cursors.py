"""The rows of one JSON Lines or Parquet shard, from any position on."""

import codecs
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import limits
from lightning_collate.readers.files.lines import DAMAGE, UNPACKERS, parse_json
from lightning_collate.readers.files.remote import ListedFile, name_of, open_bytes
from lightning_collate.readers.records import Location
from lightning_collate.readers.refusals import explained
from lightning_collate.readers.tables.formats import (
    DECODER,
    as_record,
    class_labels,
    opened_parquet,
    rows_of,
)
from lightning_collate.readers.tables.table import Fields

MEBIBYTE = 2**20
USUAL_LINE_BYTES = 2**14  # fetched beyond a part's end, where its last line goes on
BATCH_ROWS = 256
FOOTER_BYTES = 2**16


class LineCursor:
    """Yields (line, place) for the lines that start in a range of bytes; `None` is the end.

    `state` is the next line's byte, and its number, which only a file's first part knows.
    """

    def __init__(
        self, file: ListedFile, start: int, stop: int | None, state: Any, request_bytes: int
    ) -> None:
        self.file, self.stop = file, stop
        place: tuple[int, int] = state or (start, 0 if start else 1)
        self._offset, self._number = place
        self._is_within_line = bool(start) and state is None
        wanted = (stop or file.size) - (0 if is_packed(file) else self._offset)
        self._request_bytes = min(request_bytes, max(wanted, 0) + USUAL_LINE_BYTES)

    def state(self) -> list[int] | None:
        return None if self._is_within_line else [self._offset, self._number]

    def __iter__(self) -> Iterator[tuple[bytes, str]]:
        url, longest = self.file.url, limits.MAX_LINE_CHARACTERS
        with (
            explained(f"{url} is cut short or damaged", *DAMAGE),
            open_bytes(self.file, self._request_bytes) as stored,
        ):
            lines = self._positioned(stored)
            while self.stop is None or self._offset < self.stop:
                if not (line := lines.readline(4 * longest + 1)):
                    if not is_packed(self.file) and self._offset < self.file.size:
                        raise EOFError(f"it ends at byte {self._offset} of {self.file.size}")
                    return
                where = Location(url, self._number or None, f":byte {self._offset}")
                where.byte = self._offset
                if len(line) > longest and len(line.decode(errors="replace")) > longest:
                    raise InputError(
                        f"{where}: the line is longer than the limit of {longest:,} characters"
                    )
                text = line if self._offset else line.removeprefix(codecs.BOM_UTF8)
                self._offset += len(line)
                self._number += bool(self._number)
                yield text, where

    def _positioned(self, stored: IO[bytes]) -> IO[bytes]:
        if is_packed(self.file):
            if not self.file.size:
                raise EOFError("it is empty")
            lines, left = _unpacked(self.file, stored), self._offset
            while left and (skipped := lines.read(min(left, MEBIBYTE))):
                left -= len(skipped)
            return lines
        stored.seek(self._offset - self._is_within_line)
        while self._is_within_line:  # the rest of a line belongs to the part that it starts in
            rest = stored.readline(MEBIBYTE)
            self._offset, self._is_within_line = stored.tell(), rest[-1:] not in (b"\n", b"")
        return stored


def is_packed(file: ListedFile) -> bool:
    return name_of(file.path).suffix.lower() in UNPACKERS


def parse_line(line: bytes, where: str, encoding: str) -> Fields | None:
    """The flattened record, or `None` for a blank line."""
    try:
        text = line.decode(encoding).strip()
    except UnicodeError:
        raise InputError(
            f"{where} is not {encoding} text; state its own, as in {Setting('encoding', 'cp1252')}"
        ) from None
    if text.startswith("["):
        raise InputError(
            f"{where}: a JSON array cannot be streamed: write a record a line, or set "
            f"{Setting('streaming', False)}"
        )
    if "}\r{" in text and not line.endswith(b"\n"):
        raise InputError(
            f"{where}: lines that end in a lone CR cannot be streamed: end them in LF, or set "
            f"{Setting('streaming', False)}"
        )
    return as_record(parse_json(text, where, DECODER), where) if text else None


def lines_at(file: ListedFile, offsets: Iterable[int]) -> dict[int, int]:
    """Each of these bytes -> the number of the line that starts at it."""
    lines, line, position = {}, 1, 0
    with open_bytes(file, 8 * MEBIBYTE) as stored:
        for offset in sorted(offsets):
            for start in range(position, offset, MEBIBYTE):
                line += stored.read(min(MEBIBYTE, offset - start)).count(b"\n")
            lines[offset], position = line, offset
    return lines


def estimate_lines(file: ListedFile) -> float:
    """By the lines in its first stored bytes."""
    with open_bytes(file, MEBIBYTE) as stored:
        first = stored.read(2 * MEBIBYTE)
    count = 0
    with suppress(*DAMAGE):  # compressed data ends early here
        for _ in _unpacked(file, io.BytesIO(first)):
            count += 1
    return count * file.size / max(len(first), 1)


def _unpacked(file: ListedFile, stored: IO[bytes]) -> IO[bytes]:
    unpack = UNPACKERS.get(name_of(file.path).suffix.lower())
    return io.BufferedReader(unpack(stored), 2**16) if unpack else stored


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
        with _opened_shard(self.file, buffer_size=self._request_bytes) as table:
            self._require_alike(table.schema_arrow)
            before = sum(table.metadata.row_group(n).num_rows for n in range(self._group))
            for group in range(self._group, self.stop or table.num_row_groups):
                to_skip = self._row
                for batch in table.iter_batches(BATCH_ROWS, [group], self.fields, False):
                    rest, to_skip = batch.slice(to_skip), max(0, to_skip - len(batch))
                    if not len(rest):
                        continue
                    for row in rows_of(rest, lenient=self.fields is None):
                        self._row += 1
                        yield row, Location(self.file.url, part=f":row {before + self._row}")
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
    with _opened_shard(file) as table:
        return [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]


def declared_classes(file: ListedFile) -> dict[str, list[str]]:
    with _opened_shard(file) as table:
        return class_labels(table.schema_arrow)


@contextmanager
def _opened_shard(file: ListedFile, **options: Any) -> Iterator[Any]:
    with (
        open_bytes(file, FOOTER_BYTES) as stored,
        opened_parquet(stored, file.url, pre_buffer=False, **options) as table,
    ):
        yield table
