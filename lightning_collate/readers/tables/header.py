"""Where a delimited file's data starts, and whether a header names its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lightning_collate.readers.records import Column, ReadOptions
from lightning_collate.readers.tables import names

TITLE_ROWS = 10
Cells = Sequence[str]


class Start(NamedTuple):
    titles: int  # rows above the table
    has_header: bool
    width: int


def usual_width(rows: Sequence[Cells]) -> int:
    """The commonest number of cells, not counting a few titles."""
    counts = Counter(len(row) for row in rows)
    wide = {width: count for width, count in counts.items() if width > 1}
    if not wide or counts[1] > max(3, sum(wide.values())):
        return 1
    return max(wide, key=lambda width: wide[width])


def find_start(rows: Sequence[Cells], options: ReadOptions) -> Start:
    """`rows` are the first rows that are not blank, with their cells stripped."""
    width, top = usual_width(rows), rows[:TITLE_ROWS]
    first = next((i for i, row in enumerate(top) if len(row) > 1 or width == 1), 0)
    if options.header is False:
        return Start(first, False, width)
    given: tuple[Column, ...] = (
        options.text_column,
        options.label_column,
        options.source,
        options.target,
    )
    given += (options.image_column, options.group_column, options.id_column)
    stated = [
        c for each in given for c in names.as_list(each) if isinstance(c, str) and not c.isdecimal()
    ]
    if width == len(rows[0]) == 2 and not rows[0][0] and _names_in(rows[0], stated, rows[1:]):
        return Start(0, True, 2)  # pandas leaves its row numbers' column without a name
    full = next((i for i, row in enumerate(top) if len(row) >= width and _filled(row) > 1), first)
    for index, row in enumerate(top[: full + 1]):
        if _filled(row) > 1 and _names_in(row, stated, rows[index + 1 :]) > 1:
            return Start(index, True, len(row))
    if _is_header(rows[full], stated, rows[full + 1 :]):
        return Start(full, True, len(rows[full]))
    for index, row in enumerate(top):  # a title may be as wide as the table
        if _names_in(row, stated, rows[index + 1 :]) > 1:
            return Start(index, True, len(row))
    if len(rows[0]) == 1 and _names_in(rows[0], stated, []):
        return Start(0, True, 1)
    return Start(full, True, len(rows[full])) if options.header else Start(first, False, width)


def _filled(row: Cells) -> int:
    return sum(map(bool, row))


def _column(index: int, header: Cells, below: Sequence[Cells]) -> list[str]:
    return [row[index] for row in below if index < len(row) and row[index] and row != header]


def _names_in(row: Cells, stated: Sequence[str], below: Sequence[Cells]) -> int:
    """How many different cells are column names, and do not come back as values."""
    found = {
        cell.casefold()
        for index, cell in enumerate(row)
        if cell.casefold() in names.KNOWN or any(names.same_name(cell, name) for name in stated)
        if cell not in _column(index, row, below)
    }
    return len(found)


def _is_header(row: Cells, stated: Sequence[str], below: Sequence[Cells]) -> bool:
    cells = {index: cell for index, cell in enumerate(row) if cell}
    if any(names.same_name(cell, name) for cell in row for name in stated):
        return True
    columns = {index: _column(index, row, below) for index in cells}
    if not all(_could_be_name(cell) and cell not in columns[i] for i, cell in cells.items()):
        return False
    if any(cell.casefold() in names.KNOWN - set(names.LANGUAGES) for cell in cells.values()):
        return True
    return sum(map(_has_known_word, row)) > 1 or any(map(_is_uniform, columns.values()))


def _could_be_name(cell: str) -> bool:
    is_sentence = len(cell.split()) > 4 or cell.endswith(tuple(".!?。！？"))
    return not is_sentence and not names.is_number(cell)


def _has_known_word(cell: str) -> bool:
    """Whether a cell holds a common column name. Short ones (`it`, `de`) only outside phrases."""
    shortest = 4 if re.search(r"\w\s+\w", cell) else 1
    return any(word in names.KNOWN and len(word) >= shortest for word in names.words(cell))


def _is_uniform(values: Sequence[str]) -> bool:
    """Whether the values are all numbers or a few recurring classes, so a header stands out."""
    counts = Counter(values)
    lone = sum(count == 1 for count in counts.values())
    numbers = len(values) > 1 and all(map(names.is_number, counts))
    return numbers or (len(values) >= 4 * len(counts) > 0 and lone * 20 <= len(values))
