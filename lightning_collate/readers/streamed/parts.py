"""A split's shards, cut into parts that can each be read without the others."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.remote import ListedFile
from lightning_collate.readers.streamed import json_lines, parquet
from lightning_collate.readers.streamed.files import format_of
from lightning_collate.readers.streamed.json_lines import LineCursor
from lightning_collate.readers.streamed.parquet import RowCursor

Row = tuple[Any, str]  # an unparsed line or a Parquet row, and its place
# Small parts mix data that is sorted, and large ones need fewer requests.
USUAL_PARTS, FEWEST_PART_BYTES, MOST_PART_BYTES = 1024, 2**16, 4 * 2**20
MOST_FOOTERS = 64  # with more Parquet files than this, each is one part
HEAD_PARTS, HEAD_REQUEST_BYTES, MOST_HEAD_BYTES = 32, 2**18, 32 * 2**20
FILES_TO_ESTIMATE_BY = 4


class Head(NamedTuple):
    rows: list[Row]
    parts: list[int]  # that they are of
    is_whole: bool  # there are no others


@dataclass
class Parts:
    """A part is a range of bytes of JSON Lines, a Parquet row group, or else a whole file."""

    files: list[ListedFile]
    format: str | None  # if the user stated it
    fields: list[str] | None = field(default=None, init=False)  # the Parquet columns to fetch

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def file_of(self, part: int) -> tuple[ListedFile, int, int]:
        """The part's file, its number in that, and how many parts that has."""
        number = int(self._firsts.searchsorted(part, side="right")) - 1
        first, end = self._firsts[number : number + 2].tolist()
        return self.files[number], part - first, end - first

    def is_parquet(self, file: ListedFile) -> bool:
        return format_of(file, self.format) == "parquet"

    def open(
        self, part: int, state: Any = None, request_bytes: int = 2 * MOST_PART_BYTES
    ) -> LineCursor | RowCursor:
        file, number, count = self.file_of(part)
        length = count if self.is_parquet(file) else file.size
        start = length * number // count
        stop = length * (number + 1) // count if number + 1 < count else None
        if self.is_parquet(file):
            return RowCursor(file, start, stop, state, request_bytes, self.fields, self.classes)
        return LineCursor(file, start, stop, state, request_bytes)

    def first_rows(self, count: int, part: int = 0) -> list[Row]:
        """Those from this part on, in order."""
        cursors = (self.open(n, None, HEAD_REQUEST_BYTES) for n in range(part, len(self)))
        return list(_bounded((row for cursor in cursors for row in cursor), count))

    def head(self, count: int) -> Head:
        """The first rows of parts from all over the data, in the order of the data."""
        step, numbers = -(-len(self) // HEAD_PARTS), []

        def in_turns() -> Iterator[Row]:
            for first in range(step):
                parts = range(first, len(self), step)
                waiting = {n: iter(self.open(n, None, HEAD_REQUEST_BYTES)) for n in parts}
                while waiting:
                    for number, rows in list(waiting.items()):
                        if (row := next(rows, None)) is None:
                            del waiting[number]
                        else:
                            numbers.append(number)
                            yield row

        taken = list(_bounded(rest := in_turns(), count))
        order = sorted(range(len(taken)), key=numbers.__getitem__)
        return Head([taken[n] for n in order], sorted(set(numbers)), next(rest, None) is None)

    def estimate_rows(self) -> float:
        some = self.files[:: -(-len(self.files) // FILES_TO_ESTIMATE_BY)]
        rows = sum(
            sum(parquet.row_groups(f)) if self.is_parquet(f) else json_lines.estimate_lines(f)
            for f in some
        )
        return rows * _size(self.files) / max(_size(some), 1)

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """Column -> the classes that the first file declares for it."""
        return parquet.declared_classes(self.files[0]) if self.is_parquet(self.files[0]) else {}

    @cached_property
    def _firsts(self) -> np.ndarray:
        """Each file's first part, and then the number of parts."""
        part_bytes = int(
            np.clip(_size(self.files) / USUAL_PARTS, FEWEST_PART_BYTES, MOST_PART_BYTES)
        )
        tables = list(filter(self.is_parquet, self.files))
        tables = tables if len(tables) <= MOST_FOOTERS else []
        with ThreadPoolExecutor(8) as pool:
            groups = dict(zip(tables, pool.map(parquet.row_groups, tables), strict=True))

        def count(file: ListedFile) -> int:
            if self.is_parquet(file):
                return len(groups[file]) if file in groups else 1
            return 1 if json_lines.is_packed(file) else -(-file.size // part_bytes)

        firsts = np.cumsum([0, *map(count, self.files)])
        if not firsts[-1]:
            raise InputError(f"{self.files[0].url} holds no rows")
        return firsts


def _size(files: Sequence[ListedFile]) -> int:
    return sum(file.size for file in files)


def _bounded(rows: Iterator[Row], count: int) -> Iterator[Row]:
    size = 0
    for row in islice(rows, count):
        yield row
        size += len(row[0] if isinstance(row[0], bytes) else str(row[0]))
        if size > MOST_HEAD_BYTES:
            return
