"""What every table format gives: named columns of text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes

HEAD_ROWS = 1000
Rows = Iterator[tuple[list[str], str]]


@dataclass
class Table:
    format: str
    name: str
    columns: list[str]  # "" where a column has no name
    head: list[list[str]]  # the first rows, from which columns are inferred
    select: Callable[[Sequence[int], Notes], Rows]  # those columns of each row, stripped; where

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


def head_row(record: Mapping[str, Any], columns: Sequence[str]) -> list[str]:
    """A record for `Table.head`, where cells that cannot be text count as blank."""
    cells = [record.get(column) for column in columns]
    return ["" if isinstance(c, list | dict | bytes) else cell_text(c, "", "") for c in cells]
