"""CSV, TSV and Anki's text export: the dialect, where the data starts, and the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat, takewhile
from pathlib import Path
from typing import NamedTuple

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import limits
from lightning_collate.readers.files.lines import read_lines, suffix_of
from lightning_collate.readers.records import Column, Location, Notes, ReadOptions, Skipped
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.table import HEAD_ROWS, Rows, Table

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
# Excel's `sep=;` and Anki's `#separator:tab`, `#tags column:3` and so on.
DIRECTIVE = re.compile(
    r"#?(sep(?==)|separator|html|tags|columns|deck|notetype|\w+ column)[:=](.*)", re.IGNORECASE
)
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
SAMPLE_CHARACTERS = 2_000_000
TITLE_ROWS = 10
Cells = Sequence[str]


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool


def open_delimited(path: Path, options: ReadOptions) -> Table:
    sample = _sample(path, options.encoding)
    leading = takewhile(lambda line: line.startswith(("#", "sep=")), sample)
    matches = [match for match in takewhile(bool, map(DIRECTIVE.fullmatch, leading)) if match]
    directives = {match[1].lower(): match[2] for match in matches}
    sample = sample[len(matches) :]
    dialect = _dialect(path, sample, options, directives)
    numbered = _parse_sample(sample, dialect)
    if not numbered:
        list(_parse(sample, dialect, path, len(matches)))  # names the fault, if there is one
        raise InputError(f"{path} holds no rows")
    rows = [row for _, row in numbered]
    titles, has_header, width = find_start(rows, options)
    header = rows[titles] if has_header else []
    columns = header or directives.get("columns", "").split(dialect.delimiter)
    columns = (columns + [""] * width)[:width]
    for key, value in directives.items():
        if key.endswith(" column") and value.strip().isdecimal() and 0 < int(value) <= width:
            columns[int(value) - 1] = key.replace("column", "id")
    start = len(matches) + numbered[titles][0]

    def read(wanted: Sequence[int], notes: Notes) -> Rows:
        notes.tell(
            f"{path}: cells split at {dialect.delimiter!r}, quotes "
            f"{'enclose cells' if dialect.quoted else 'are text'}, "
            + (f"header on line {start}" if has_header else "no header")
        )
        if directives.get("html") == "true":
            notes.tell(f"{path}: Anki's HTML markup is kept as text")
        file = str(path)
        for number, _ in numbered[:titles]:
            notes.drop(Skipped.TITLE, Location(file, len(matches) + number))
        lines = islice(read_lines(path, options.encoding), start - 1, None)
        parsed = _parse(lines, dialect, path, start - 1)
        heading = [header[i] for i in wanted if i < len(header)]
        for number, row in islice(parsed, int(has_header), None):
            where = Location(file, number)
            if not "".join(row).strip():
                notes.drop(Skipped.EMPTY_ROW, where)
                continue
            if len(row) != width:
                row = _fit(row, width, wanted, where, dialect)
            cells = [row[i].strip() for i in wanted]
            if cells == heading and [cell.strip() for cell in row] == header:
                notes.drop(Skipped.REPEATED_HEADER, where)
            else:
                yield cells, where

    head = [(row + [""] * width)[:width] for row in rows[titles + has_header :]]
    return Table("tsv" if dialect.delimiter == "\t" else "csv", str(path), columns, head, read)


def _sample(path: Path, encoding: str) -> list[str]:
    lines, size = [], 0
    for line in read_lines(path, encoding):
        lines.append(line)
        size += len(line) + 1
        if size > SAMPLE_CHARACTERS or (len(lines) > HEAD_ROWS and size > 2 * len(lines)):
            break
    return lines


def _parse(
    lines: Iterable[str], dialect: Dialect, path: Path | str, skipped: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    if not dialect.quoted:
        yield from enumerate(map(str.split, lines, repeat(dialect.delimiter)), skipped + 1)
        return
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.delimiter != " ",
        strict=True,
    )
    number = skipped + 1
    try:
        for row in reader:
            yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{number}: broken quoting ({error}); if quotes are plain text here, "
            f"set {Setting('format', 'tsv')}, with {Setting('delimiter')} unless it is a tab"
        ) from None


def _parse_sample(sample: Sequence[str], dialect: Dialect) -> list[tuple[int, list[str]]]:
    """The non-blank rows up to the first fault: a sample may end inside a quoted cell."""
    rows = []
    with suppress(InputError):
        for number, row in _parse(sample, dialect, ""):
            if any(cells := [cell.strip() for cell in row]):
                rows.append((number, cells))
    return rows


def _dialect(
    path: Path, sample: Sequence[str], options: ReadOptions, directives: dict[str, str]
) -> Dialect:
    kind = (options.format or "").lower()

    def with_quoting(delimiter: str) -> Dialect:
        if kind in ("csv", "tsv"):
            return Dialect(delimiter, kind == "csv")
        return Dialect(delimiter, delimiter != "\t" or bool(directives) or _is_quoted_tsv(sample))

    stated = options.delimiter or directives.get("sep") or directives.get("separator")
    if stated or kind == "tsv":
        delimiter = {**DELIMITERS, "\\t": "\t"}.get((stated or "tab").lower(), stated or "")
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise InputError(
                f"{path}: {stated!r} cannot separate cells; set {Setting('delimiter')} "
                f"to one character, or to one of {', '.join(DELIMITERS)}"
            )
        return with_quoting(delimiter)

    def evidence(dialect: Dialect) -> tuple[bool, bool, float]:
        rows = [row for _, row in _parse_sample(sample, dialect)]
        width = usual_width(rows)
        if width == 1:
            return False, False, 0
        share = sum(len(row) == width for row in rows) / len(rows)
        first = next(row for row in rows if len(row) > 1)
        named = sum(cell.casefold() in names.KNOWN for cell in first) > 1
        return named, dialect.delimiter == "\t" and share >= 0.5, share

    scores = {dialect: evidence(dialect) for dialect in map(with_quoting, DELIMITERS.values())}
    best = max(scores, key=lambda dialect: scores[dialect])
    # Prose has commas too: unless the file is a .csv, most rows must split into equal parts.
    if scores[best] > (False, False, 0 if suffix_of(path) == ".csv" or kind else 0.8):
        return best
    return with_quoting("," if suffix_of(path) == ".csv" else "\t")


def _is_quoted_tsv(sample: Sequence[str]) -> bool:
    """Quotes in TSV are text, unless the file shows that a spreadsheet or pandas wrote them."""
    literal = [line.split("\t") for line in sample if line.strip()]
    cells = [cell for row in literal for cell in row if '"' in cell]
    if not cells:
        return False
    if all(map(QUOTED_CELL.fullmatch, cells)):
        if any('""' in cell[1:-1] for cell in cells):
            return True
        if len(literal) > 1 and all(any(c.startswith('"') for c in row) for row in literal):
            return all(cell.startswith('"') for cell in literal[0] if not names.is_number(cell))
    numbered = _parse_sample(sample, Dialect("\t", True))
    width = usual_width([row for _, row in numbered])

    def misfits(rows: Iterable[Sequence[str]]) -> int:
        return sum(len(row) != width for row in rows)

    reached_end = bool(numbered) and numbered[-1][0] > len(sample) // 2 - 5
    joins_lines = any("\n" in cell or "\t" in cell for _, row in numbered for cell in row)
    return reached_end and joins_lines and misfits(r for _, r in numbered) < misfits(literal)


def _fit(
    row: list[str], width: int, wanted: Sequence[int], where: str, dialect: Dialect
) -> list[str]:
    """Trim or pad a ragged row, or refuse it if a wanted cell may be in the wrong column."""
    if len(row) > width and all(not c.strip() or names.is_attribution(c) for c in row[width:]):
        return row[:width]
    if max(wanted) < len(row) < width:
        return row + [""] * (width - len(row))
    raise InputError(
        f"{where}: {len(row)} cells where the table has {width}, split at {dialect.delimiter!r}; "
        f"mend the row, quote cells that hold that character, or set {Setting('delimiter')}"
    )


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
    given += (options.image_column, options.group_column, options.split_column, options.id_column)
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
