"""CSV, TSV and Anki's text export."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat, takewhile
from pathlib import Path
from typing import NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.readers import limits
from lightning_collate.readers.lines import read_lines, suffix_of
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.header import find_start, usual_width
from lightning_collate.readers.tables.table import HEAD_ROWS, Rows, Table

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
# Excel's `sep=;` and Anki's `#separator:tab`, `#tags column:3` and so on.
DIRECTIVE = re.compile(
    r"#?(sep(?==)|separator|html|tags|columns|deck|notetype|\w+ column)[:=](.*)", re.IGNORECASE
)
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
SAMPLE_CHARACTERS = 2_000_000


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
        for number, _ in numbered[:titles]:
            notes.drop("line above the table", f"{path}:{len(matches) + number}")
        lines = islice(read_lines(path, options.encoding), start - 1, None)
        parsed = _parse(lines, dialect, path, start - 1)
        heading = [header[i] for i in wanted if i < len(header)]
        prefix = f"{path}:"
        for number, row in islice(parsed, int(has_header), None):
            where = f"{prefix}{number}"
            if not "".join(row).strip():
                notes.drop("empty row", where)
                continue
            if len(row) != width:
                row = _fit(row, width, wanted, where, dialect)
            cells = [row[i].strip() for i in wanted]
            if cells == heading and [cell.strip() for cell in row] == header:
                notes.drop("repeated header", where)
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
            "set datamodule.format=tsv, with datamodule.delimiter= unless it is a tab"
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
                f"{path}: {stated!r} cannot separate cells; set datamodule.delimiter= "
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
        "mend the row, quote cells that hold that character, or set datamodule.delimiter="
    )
