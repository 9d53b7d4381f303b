"""Where a delimited file's data starts, and whether a header names its columns."""

import re
from collections import Counter
from collections.abc import Sequence

from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.tables import names

TITLE_ROWS = 10
Cells = Sequence[str]


def find_start(rows: Sequence[Cells], width: int, options: ReadOptions) -> tuple[int, bool]:
    """How many of the non-blank `rows` are a title, and whether a header follows them."""
    stated = [
        column
        for column in (options.text_column, options.label_column, options.source, options.target)
        if isinstance(column, str) and not column.isdecimal()
    ]
    top = rows[:TITLE_ROWS]
    first = next((i for i, row in enumerate(top) if len(row) >= width), 0)
    if options.header is False:
        return first, False
    full = next((i for i, row in enumerate(top) if i >= first and _filled(row) > 1), first)
    for index, row in enumerate(top):
        if len(row) >= width and any(names.same_name(c, name) for c in row for name in stated):
            return index, True
    if _is_header(rows[full], rows[full + 1 :]):
        return full, True
    for index, row in enumerate(top):  # a title may be as wide as the table
        known = {cell.casefold() for cell in row if cell.casefold() in names.KNOWN}
        if len(known) > 1 and _is_header(row, rows[index + 1 :]):
            return index, True
    return (full, True) if options.header else (first, False)


def _filled(row: Cells) -> int:
    return sum(map(bool, row))


def _is_header(row: Cells, below: Sequence[Cells]) -> bool:
    cells = {i: cell for i, cell in enumerate(row) if cell}
    columns = {i: [r[i] for r in below if i < len(r) and r[i] and r != row] for i in cells}
    if not all(_could_be_name(cell) and cell not in columns[i] for i, cell in cells.items()):
        return False
    if any(cell.casefold() in names.KNOWN - set(names.LANGUAGES) for cell in cells.values()):
        return True
    known = [cell for cell in cells.values() if names.KNOWN.intersection(names.words(cell))]
    return len(known) > 1 or any(map(_is_uniform, columns.values()))


def _could_be_name(cell: str) -> bool:
    return len(cell.split()) <= 4 and not (
        names.is_number(cell) or re.search(r"[.!?。！？]$", cell)
    )


def _is_uniform(values: Sequence[str]) -> bool:
    """All numbers, or classes that recur: either way, a cell unlike them is not one of them."""
    counts = Counter(values)
    lone = sum(count == 1 for count in counts.values())
    numbers = len(values) > 1 and all(map(names.is_number, counts))
    return numbers or (len(values) >= 4 * len(counts) > 0 and lone * 20 <= len(values))
