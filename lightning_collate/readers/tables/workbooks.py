"""Excel and OpenDocument workbooks. A sheet is a table, and sheets may be named as splits."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout, limits
from lightning_collate.readers.records import Location, Notes, ReadOptions, Skipped
from lightning_collate.readers.refusals import Ambiguous, explained
from lightning_collate.readers.tables.delimited import find_start
from lightning_collate.readers.tables.table import HEAD_ROWS, Rows, Table, cell_text

Sheet = list[list[str]]
SPLIT_COLUMN = "sheet split"


def open_workbook(path: Path, options: ReadOptions) -> Table:
    sheets = _sheets(path)
    chosen = _chosen(path, list(sheets), options.sheet)
    first, *others = (_table(path, name, sheets[name], options) for name in chosen)
    if not others:
        return first
    if any(table.columns != first.columns for table in others):
        problem = f"the sheets of {path} have different columns"
        raise Ambiguous(problem, [{"sheet": name} for name in chosen])
    tables = dict(zip(chosen, (first, *others), strict=True))

    def cells(wanted: Sequence[int], notes: Notes) -> Rows:
        for name, table in tables.items():
            for row, where in table.cells(range(len(first.columns)), notes):
                row.append(str(layout.split_of(name)))
                yield [row[column] for column in wanted], where

    head = [[*row, str(layout.split_of(name))] for name, t in tables.items() for row in t.head]
    return Table("excel", str(path), [*first.columns, SPLIT_COLUMN], head, cells)


def _sheets(path: Path) -> dict[str, Sheet]:
    """The visible sheets that hold anything, with each cell as text."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    with explained(f"{path} is not a readable workbook", CalamineError, OSError, zipfile.error):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > (allowed := limits.unpacked_limit(path.stat().st_size)):
                raise InputError(f"{path} unpacks past the limit of {allowed:,} bytes")
        with CalamineWorkbook.from_path(path) as book:
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            sheets = {n: book.get_sheet_by_name(n).to_python(skip_empty_area=False) for n in names}
    texts = {n: [[cell_text(c, "", n) for c in row] for row in rows] for n, rows in sheets.items()}
    return {name: rows for name, rows in texts.items() if any(map(any, rows))}


def _chosen(path: Path, names: list[str], stated: str | int | None) -> list[str]:
    if not names:
        raise InputError(f"{path} holds no rows")
    choices = [{"sheet": name} for name in names]
    if stated is not None:
        found = [name for name in names if name.casefold() == str(stated).casefold()]
        found = found or [name for number, name in enumerate(names) if number == stated]
        if not found:
            raise Ambiguous(f"{path} has no {Setting('sheet', stated)}", choices)
        return found
    if len(names) > 1 and not all(map(layout.split_of, names)):
        raise Ambiguous(f"{path} has several sheets", choices)
    return names


def _table(path: Path, name: str, sheet: Sheet, options: ReadOptions) -> Table:
    used = [column for column in range(len(sheet[0])) if any(row[column] for row in sheet)]
    rows = [[row[column] for column in used] for row in sheet]
    filled = [number for number, row in enumerate(rows) if any(row)]
    # A sheet's rows are all as wide, so a title is known by its one cell.
    top = [rows[n] for n in filled[: HEAD_ROWS + 1]]
    titles = next((n for n, row in enumerate(top[:10]) if sum(map(bool, row)) > 1), 0)
    more, has_header, _ = find_start(top[titles:], options)
    start = filled[titles + more]
    header = rows[start] if has_header else [""] * len(used)

    def cells(wanted: Sequence[int], notes: Notes) -> Rows:
        notes.tell(
            f"{path}: sheet {name!r}, "
            + (f"header in row {start + 1}" if has_header else "no header")
        )
        for number, row in enumerate(rows):
            where = Location(str(path), part=f":{name}:{number + 1}")
            if not any(row):
                notes.drop(Skipped.EMPTY_ROW, where)
            elif number < start:
                notes.drop(Skipped.TITLE, where)
            elif row != header:
                yield [row[column] for column in wanted], where
            elif number > start:
                notes.drop(Skipped.REPEATED_HEADER, where)

    return Table("excel", str(path), header, top[titles + more + has_header :], cells)
