"""A table in JSON Lines or Parquet shards, read in place: on disk, or behind an fsspec URL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_collate.errors import InputError, Setting
from lightning_collate.files import hide_secrets
from lightning_collate.readers import layout
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.files.locate import distinct_names, matches
from lightning_collate.readers.files.remote import (
    ListedFile,
    find,
    has_protocol,
    local_file,
    name_of,
)
from lightning_collate.readers.joining import (
    are_named_folds,
    group_by_split,
    is_plain_choice,
    missing_shards,
    open_alike,
)
from lightning_collate.readers.layout import listed_splits
from lightning_collate.readers.records import Columns, Location, Notes, Skipped, Source, Unused
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.tables.cursors import (
    LineCursor,
    RowCursor,
    declared_classes,
    estimate_lines,
    is_packed,
    lines_at,
    parse_line,
    row_groups,
)
from lightning_collate.readers.tables.formats import TABLE_SUFFIXES
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table

STREAMED_FORMATS = ("jsonl", "parquet")
Result = TypeVar("Result")
Row = tuple[Any, str]  # an unparsed line or a Parquet row, and its place
# Small parts mix data that is sorted, and large ones need fewer requests.
USUAL_PARTS, FEWEST_PART_BYTES, MOST_PART_BYTES = 1024, 2**16, 4 * 2**20
MOST_FOOTERS = 64  # with more Parquet files than this, each is one part
HEAD_PARTS, HEAD_REQUEST_BYTES, MOST_HEAD_BYTES = 32, 2**18, 32 * 2**20
FILES_TO_ESTIMATE_BY = 4
USUALLY = 0.9  # the share of the first rows that have a column, if every shard must have it
ROWS_TO_CHECK, CHECK_REQUEST_BYTES = 50, 2**16
MOST_BYTES_TO_COUNT_LINES_IN = 256 * 2**20


class ShardListing(NamedTuple):
    splits: dict[str, list[ListedFile]]
    unused: dict[str, str]  # a file's URL -> why it is not read
    remarks: list[str]
    faults: list[str]


def list_shards(location: Any, format: str | None, taken: Sequence[str]) -> ShardListing:
    """Names give the splits, as for cached data. `taken` are splits that are given elsewhere."""
    found = {
        path: files for name in distinct_names(location) for path, files in _find(name).items()
    }
    by_path = {Path("/", file.path): file for files in found.values() for file in files}
    data = {p: file for p, file in by_path.items() if not _is_bookkeeping(p) or len(by_path) == 1}
    unused: dict[str, str] = {
        file.url: Unused.NOT_STREAMABLE for file in data.values() if not format_of(file, format)
    }
    paths = [path for path, file in data.items() if file.url not in unused]
    # A list or a glob is exact, and a folder may hold other things too.
    if not paths or not unused.keys().isdisjoint(data[p].url for p in _named(found) if p in data):
        raise InputError(
            f"streaming reads JSON Lines and Parquet, and {hide_secrets(str(location))} has "
            f"{layout.listing(unused, 3) or 'no files'}. Set {Setting('streaming', False)}, or "
            f"{Setting('format', 'jsonl')} or {Setting('format', 'parquet')} "
            "if only the names do not say so"
        )
    [root, *others] = _named(found)
    if is_exact := bool(others) or root in by_path:
        groups = listed_splits(paths, taken) if len(paths) > 1 else {"train": paths}
    else:
        groups = _folders_splits(root, paths, data)
    used = {path for group in groups.values() for path in group}
    unused |= {data[path].url: Unused.NOT_A_SHARD for path in paths if path not in used}
    faults = (
        [] if is_exact else list(filter(None, map(missing_shards, filter(None, groups.values()))))
    )
    # Not an error: Spark writes such a file for a partition that has no rows.
    empty = [data[path].url for path in paths if path in used and not data[path].size]
    remarks = [f"{len(empty)} shard(s) have 0 bytes: {layout.listing(empty)}"] if empty else []
    splits = {split: [data[path] for path in group] for split, group in groups.items()}
    return ShardListing(splits, unused, remarks, faults)


def format_of(file: ListedFile, stated: str | None) -> str | None:
    found = stated or TABLE_SUFFIXES.get(suffix_of(name_of(file.path)))
    return found if found in STREAMED_FORMATS else None


def _named(found: dict[str, list[ListedFile]]) -> list[Path]:
    return [Path("/", path) for path in found]


def _find(name: str) -> dict[str, list[ListedFile]]:
    if has_protocol(name):
        return find(name)
    paths = [Path(match).expanduser().absolute() for match in matches(name)]
    return {str(p): list(map(local_file, layout.walk(p) if p.is_dir() else [p])) for p in paths}


def _is_bookkeeping(path: Path) -> bool:
    return layout.is_document(path) or path.name.lower() in layout.SYSTEM_NAMES


def _folders_splits(
    root: Path, paths: list[Path], files: dict[Path, ListedFile]
) -> dict[str, list[Path]]:
    """A stream cannot compare the files' rows, so only their names can show them to be shards."""
    grouping = group_by_split(paths, lambda path: layout.split_of_path(path, root))
    chosen, rivals = grouping.chosen.get("train"), grouping.rivals.get("train", [])
    is_plain = not chosen or is_plain_choice(chosen, rivals)
    if chosen and (not is_plain or are_named_folds(grouping.chosen)):
        first = files[chosen[0]].url
        folder = first.removesuffix(chosen[0].relative_to(root).as_posix())
        suffix = mode(path.suffix for path in paths)
        raise Ambiguous(
            f"{folder}: {layout.listing([*chosen[:2], *(rival[0] for rival in rivals)], 5)} are "
            "not named like the shards of one split; a glob reads all that it matches",
            [{"path": f"{folder}**/*{suffix}"}, {"path": first}],
        )
    return grouping.chosen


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
        rows = sum(sum(row_groups(f)) if self.is_parquet(f) else estimate_lines(f) for f in some)
        return rows * _size(self.files) / max(_size(some), 1)

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """Column -> the classes that the first file declares for it."""
        return declared_classes(self.files[0]) if self.is_parquet(self.files[0]) else {}

    @cached_property
    def _firsts(self) -> np.ndarray:
        """Each file's first part, and then the number of parts."""
        part_bytes = int(
            np.clip(_size(self.files) / USUAL_PARTS, FEWEST_PART_BYTES, MOST_PART_BYTES)
        )
        tables = list(filter(self.is_parquet, self.files))
        tables = tables if len(tables) <= MOST_FOOTERS else []
        with ThreadPoolExecutor(8) as pool:
            groups = dict(zip(tables, pool.map(row_groups, tables), strict=True))

        def count(file: ListedFile) -> int:
            if self.is_parquet(file):
                return len(groups[file]) if file in groups else 1
            return 1 if is_packed(file) else -(-file.size // part_bytes)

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


class ShardedTable:
    """The columns are chosen once, from the first rows, and hold for all shards.

    Args:
        open_table: A task's reader. It must pickle.
    """

    def __init__(self, parts: Parts, encoding: str, open_table: Callable[[Table], Source[Any]]):
        self.parts, self.encoding, self.open_table = parts, encoding, open_table
        others = len(parts.files) - 1
        self.name = f"{parts.files[0].url} and {others} more" if others else parts.files[0].url
        self.like: Columns | None = None  # of the data that it is read beside
        self._rows: Iterable[Row] = ()
        self._keys: Sequence[str] = []
        first = parts.first_rows(HEAD_ROWS)
        self._head = self.with_line_numbers(self._records, first)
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
            try:
                yield from self._read(rows, notes)
            except InputError:
                if isinstance(rows, Sequence):
                    self.with_line_numbers(lambda rows: list(self._read(rows, Notes())), rows)
                raise

        source = replace(self._opened, splits={"train": read})
        first = Source[Any]("", [], {}, columns=self.like)
        return open_alike(lambda: source, first, "train") or source

    def open(self, part: int, state: Any = None) -> LineCursor | RowCursor:
        if state is None:
            self.require_columns(part)
        return self.parts.open(part, state)

    def all_rows(self) -> Iterator[Row]:
        """Each file is read from its start to its end, so that its lines have their numbers."""
        part = 0
        while part < len(self.parts):
            cursor = self.open(part)
            cursor.stop = None
            yield from cursor
            part += self.parts.file_of(part)[2]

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

    def with_line_numbers(
        self, work: Callable[[Sequence[Row]], Result], rows: Sequence[Row]
    ) -> Result:
        """`work(rows)`. If it fails, it is done again, so that its error can name a line.

        A part in the middle of a file knows its rows only by byte, as counting lines is slow.
        """
        try:
            return work(rows)
        except InputError as error:
            fault = error
        offsets: dict[str, set[int]] = {}
        for where in (Location.of(where) for _, where in rows):
            if where.line is None and where.byte and where.byte <= MOST_BYTES_TO_COUNT_LINES_IN:
                offsets.setdefault(where.file, set()).add(where.byte)
        lines = {
            Location(file.url, part=f":byte {offset}"): Location(file.url, line)
            for file in self.parts.files
            if file.url in offsets
            for offset, line in lines_at(file, offsets[file.url]).items()
        }
        if lines:
            work([(row, lines.get(Location.of(where), where)) for row, where in rows])
        raise fault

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

    def _read(self, rows: Iterable[Row], notes: Notes) -> Iterator[Any]:
        self._rows = rows
        yield from self._opened.splits["train"](notes)
        self._rows = ()

    def _records(self, rows: Iterable[Row]) -> list[Fields]:
        return [record for record, _ in self._parsed(rows, Notes())]

    def _parsed(self, rows: Iterable[Row], notes: Notes) -> Iterator[tuple[Fields, str]]:
        for row, where in rows:
            is_line = isinstance(row, bytes)
            record = parse_line(row, where, self.encoding) if is_line else flatten(row)
            if record is None:
                notes.drop(Skipped.EMPTY_ROW, where)
            else:
                yield record, where
