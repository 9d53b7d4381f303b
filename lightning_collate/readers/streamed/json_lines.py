"""The lines of a JSON Lines shard, from any byte on."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lightning_collate.errors import InputError
from lightning_collate.readers import limits
from lightning_collate.readers.faults import explained
from lightning_collate.readers.json_text import parse_json
from lightning_collate.readers.lines import DAMAGE, UNPACKERS
from lightning_collate.readers.remote import ListedFile
from lightning_collate.readers.streamed.files import open_bytes
from lightning_collate.readers.tables.json_lines import DECODER, as_record
from lightning_collate.readers.tables.table import Fields

MEBIBYTE = 2**20
USUAL_LINE_BYTES = 2**14  # fetched beyond a part's end, where its last line goes on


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
                where = f"{url}:{self._number}" if self._number else f"{url}:byte {self._offset}"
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
    return Path(file.path).suffix.lower() in UNPACKERS


def parse_line(line: bytes, where: str, encoding: str) -> Fields | None:
    """The flattened record, or `None` for a blank line."""
    try:
        text = line.decode(encoding).strip()
    except UnicodeError:
        raise InputError(
            f"{where} is not {encoding} text; state its own, as in datamodule.encoding=cp1252"
        ) from None
    if text.startswith("["):
        raise InputError(
            f"{where}: a JSON array cannot be streamed: write a record a line, or set "
            "datamodule.streaming=false"
        )
    if "}\r{" in text and not line.endswith(b"\n"):
        raise InputError(
            f"{where}: lines that end in a lone CR cannot be streamed: end them in LF, or set "
            "datamodule.streaming=false"
        )
    return as_record(parse_json(text, where, DECODER), where) if text else None


def line_at(file: ListedFile, offset: int) -> int:
    """The number of the line that starts at this byte."""
    with open_bytes(file, 8 * MEBIBYTE) as stored:
        sizes = (min(MEBIBYTE, offset - start) for start in range(0, offset, MEBIBYTE))
        return 1 + sum(stored.read(size).count(b"\n") for size in sizes)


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
    unpack = UNPACKERS.get(Path(file.path).suffix.lower())
    return io.BufferedReader(unpack(stored), 2**16) if unpack else stored
