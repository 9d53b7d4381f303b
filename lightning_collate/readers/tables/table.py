"""What every table format gives: named columns, and a way to read some of them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import Column, Notes
from lightning_collate.readers.refusals import UnknownColumns
from lightning_collate.readers.tables.names import as_list, same_name

HEAD_ROWS = 1000
TEXT_FORMATS = ("csv", "tsv", "excel")  # Their cells are all text.
SURROGATE = re.compile("[\ud800-\udfff]")
Rows = Iterator[tuple[list[Any], str]]  # the cells of each row, and its place
Fields = dict[str, Any]
# Given the keys that are wanted, yields each flattened record with its place.
Records = Callable[[Sequence[str], Notes], Iterator[tuple[Fields, str]]]


class Flat(dict[str, Any]):
    """A flattened record. `nested` is the record itself."""

    nested: Mapping[str, Any]


class Spread(list[Any]):
    """One field's values in a list of records. `records` is that list."""

    records: list[Fields]


@dataclass
class Table:
    format: str
    name: str
    columns: list[str]  # "" where a column has no name
    head: list[list[str]]  # the first rows, from which columns are inferred; lists are blank
    cells: Callable[[Sequence[int], Notes], Rows]  # those columns of each row, as stored
    classes: dict[str, list[str]] = field(default_factory=dict)  # a column's declared classes
    lists: dict[int, list[list[str]]] = field(default_factory=dict)  # the head of list columns
    binary: set[int] = field(default_factory=set)  # the columns that hold files, mostly as bytes
    files: list[Path] = field(default_factory=list)  # those that hold it

    def select(self, wanted: Sequence[int], notes: Notes, as_stored: Collection[int] = ()) -> Rows:
        """These columns of each row as stripped text, but for those wanted `as_stored`.

        The other columns are reported as unused.
        """
        self._tell_unused(wanted, notes)
        if self.format in TEXT_FORMATS:
            return self.cells(wanted, notes)
        names = [None if column in as_stored else self.columns[column] for column in wanted]
        return (
            (
                [
                    v if n is None else cell_text(v, n, where)
                    for n, v in zip(names, row, strict=True)
                ],
                where,
            )
            for row, where in self.cells(wanted, notes)
        )

    def select_whole(self, wanted: Sequence[int], names: Sequence[str], notes: Notes) -> Rows:
        """These columns as stored, and then a dict of what the row has under these `names`.

        Those are nested as they are in the file, and need not be among its first rows.
        """
        named = [c for c, name in enumerate(self.columns) if _outer(name) in names]
        self._tell_unused([*wanted, *named], notes)
        if self.format not in TEXT_FORMATS:
            return self.cells(wanted, notes, names)  # type: ignore[call-arg]
        keys, rows = [_outer(self.columns[c]) for c in named], self.cells([*wanted, *named], notes)
        return (
            ([*row[: len(wanted)], dict(zip(keys, row[len(wanted) :], strict=True))], where)
            for row, where in rows
        )

    def _tell_unused(self, wanted: Sequence[int], notes: Notes) -> None:
        if unused := [self.describe(c) for c in range(len(self.columns)) if c not in wanted]:
            notes.tell(f"{self.name}: not using {listing(unused, 40)}: no option selects them")

    def describe(self, column: int) -> str:
        return repr(self.columns[column]) if self.columns[column] else f"column {column}"

    def option(self, column: int) -> str | int:
        """The value of an option that selects this column."""
        name = self.columns[column]
        return name if name and self.columns.count(name) == 1 else column

    def column(self, stated: Column, option: str) -> int | None:
        """The column that an option names. Of a list, the first."""
        return next(iter(self.stated_columns(stated, option)), None)

    def stated_columns(self, stated: Column, option: str) -> list[int]:
        chosen, columns = [], list(enumerate(self.columns))
        for name in map(str, as_list(stated)):
            found = (
                [i for i, column in columns if column == name]
                or [i for i, column in columns if same_name(column, name)]
                or [i for i, column in columns if same_name(column.rpartition(".")[2], name)]
                or [i for i, _ in columns if str(i) == name]
            )
            if len(found) != 1:
                problem = f"{Setting(option, name)} matches {len(found) or 'none'} of the columns"
                problem = f"{self.name}: {problem}: {self.listed_columns()}"
                raise UnknownColumns(problem, (), self.columns)
            chosen += found
        return chosen

    def listed_columns(self) -> str:
        first = self.head[0] if self.head else [""] * len(self.columns)
        named = enumerate(self.columns)
        return listing([repr(n) if n else f"{i} ({first[i][:20]!r})" for i, n in named], 40)

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.head if row[column]]


def record_table(
    format: str,
    name: str,
    head: Sequence[Fields],
    records: Records,
    classes: Mapping[str, list[str]] | None = None,
) -> Table:
    """A table of typed records, as JSON, Parquet and Hugging Face hold them.

    `head` is the first records, flattened. `classes` names the numbers of some columns.
    """
    if not head:
        raise InputError(f"{name} holds no rows")
    # The fullest record sets the order, which decides the direction of pairs.
    columns = list(dict.fromkeys(key for record in (max(head, key=len), *head) for key in record))
    declared, known = dict(classes or {}), set(columns)

    def stored(record: Fields, key: str, where: str) -> Any:
        value = record.get(key)
        return _class_names(value, declared[key], where) if key in declared else value

    def cells(wanted: Sequence[int], notes: Notes, whole: Sequence[str] = ()) -> Rows:
        keys = [columns[i] for i in wanted]
        parts = [column for column in columns if _outer(column) in whole]
        for record, where in records(keys + parts, notes):
            if not known.issuperset(record):
                for key in record.keys() - known:
                    if record[key] not in (None, []) and _outer(key) not in whole:
                        notes.tell(f"{name}: not using {key!r}: the first rows do not have it")
            row = [stored(record, key, where) for key in keys]
            yield [*row, _unflattened(record, whole)] if whole else row, where

    rows = [[stored(record, key, name) for key in columns] for record in head]
    table = Table(format, name, columns, [list(map(_shown, r)) for r in rows], cells, declared)
    for column, values in enumerate(zip(*rows, strict=True)):
        if lists := [list(map(_shown, value)) for value in values if isinstance(value, list)]:
            table.lists[column] = lists
        if any(isinstance(value, bytes | Path) for value in values):
            table.binary.add(column)
    return table


def flatten(record: Mapping[str, Any]) -> Fields:
    """Spread nested records into keys such as `translation.en`. A list of records gives lists.

    >>> flatten({"a": {"b": 1}, "marks": [{"by": "x", "tags": ["p"]}, {"by": "y"}]})
    {'a.b': 1, 'marks.by': ['x', 'y'], 'marks.tags': ['p']}
    """
    flat = Flat()
    flat.nested = record
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": cell for inner, cell in flatten(value).items()})
        elif isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
            spread: dict[str, Spread] = {}
            for inner, cell in (pair for item in value for pair in flatten(item).items()):
                cells = spread.setdefault(f"{key}.{inner}", Spread())
                cells.extend(cell if isinstance(cell, list) else [cell])
                cells.records = value
            flat.update(spread)
        else:
            flat[key] = value
    return flat


def _outer(key: str) -> str:
    return key.partition(".")[0].strip().lower()


def _unflattened(record: Any, names: Collection[str]) -> Fields:
    return {_outer(key): value for key, value in record.nested.items() if _outer(key) in names}


def cell_text(value: Any, column: str, where: str) -> str:
    """A typed cell as text. A missing value is blank, and a list of one stands for its item."""
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise InputError(f"{where}: a \\u escape gives half of a character")
        return value.strip()
    if isinstance(value, list) and len(value) < 2:
        return cell_text(value[0] if value else None, column, where)
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{where}: {column!r} holds {type(value).__name__} data, not one text or label"
        )
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # one missing value turns a data frame's whole numbers into floats
    return str(value).lower() if isinstance(value, bool) else str(value)


def _shown(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        return ""
    return value.strip() if isinstance(value, str) else cell_text(value, "", "")


def _class_names(value: Any, names: list[str], where: str) -> Any:
    if isinstance(value, list):
        return [_class_names(each, names, where) for each in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise InputError(f"{where}: the label is {value}, but {len(names)} classes are declared")
    return None if value < 0 else names[value]  # -1 stands for a withheld label
