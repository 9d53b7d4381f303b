"""What every table format gives: named columns of text."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes

HEAD_ROWS = 1000
SURROGATE = re.compile("[\ud800-\udfff]")
Rows = Iterator[tuple[list[str], str]]  # the cells of each row, and its place
Fields = dict[str, Any]
# Given the keys that are wanted, yields each flattened record with its place.
Records = Callable[[Sequence[str], Notes], Iterator[tuple[Fields, str]]]


@dataclass
class Table:
    format: str
    name: str
    columns: list[str]  # "" where a column has no name
    head: list[list[str]]  # the first rows, from which columns are inferred
    select: Callable[[Sequence[int], Notes], Rows]  # reads those columns, stripped
    classes: dict[str, list[str]] = field(default_factory=dict)  # the declared classes of a column

    def describe(self, column: int) -> str:
        return repr(self.columns[column]) if self.columns[column] else f"column {column}"

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.head if row[column]]


def flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """Spread nested records, so that `translation` becomes `translation.en` and so on."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": cell for inner, cell in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def cell_text(value: Any, column: str, where: str) -> str:
    """A typed cell as text; a missing value is blank."""
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise InputError(f"{where}: a \\u escape gives half of a character")
        return value.strip()
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{where}: {column!r} holds {type(value).__name__} data, not one text or label"
        )
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # one missing value turns a data frame's whole numbers into floats
    return str(value).lower() if isinstance(value, bool) else str(value)


def record_table(format: str, name: str, head: Sequence[Fields], records: Records) -> Table:
    """A table of typed records, as JSON, Parquet and Hugging Face hold them.

    `head` is the first records, flattened. Their keys become the columns.
    """
    if not head:
        raise InputError(f"{name} holds no rows")
    columns = list(dict.fromkeys(key for record in head for key in record))

    def select(wanted: Sequence[int], notes: Notes) -> Rows:
        keys = [columns[i] for i in wanted]
        for record, where in records(keys, notes):
            yield [cell_text(record.get(key), key, where) for key in keys], where

    def head_cell(value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            return ""
        return value.strip() if isinstance(value, str) else cell_text(value, "", "")

    cells = [[head_cell(record.get(column)) for column in columns] for record in head]
    return Table(format, name, columns, cells, select)
