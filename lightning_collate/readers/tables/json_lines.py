"""JSON Lines, or one JSON array of records."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import limits
from lightning_collate.readers.json_text import parse_json
from lightning_collate.readers.lines import first_lines, read_lines, read_whole
from lightning_collate.readers.records import Notes
from lightning_collate.readers.tables.table import (
    HEAD_ROWS,
    Rows,
    Table,
    cell_text,
    flatten,
    head_row,
)

DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def open_json_lines(path: Path, encoding: str) -> Table:
    head = [record for record, _ in islice(_records(path, encoding, Notes()), HEAD_ROWS)]
    if not head:
        raise InputError(f"{path} holds no rows")
    columns = list(dict.fromkeys(key for record in head for key in record))

    def select(wanted: Sequence[int], notes: Notes) -> Rows:
        keys = [columns[i] for i in wanted]
        for record, where in _records(path, encoding, notes):
            cells = [cell_text(record.get(key), key, where) for key in keys]
            try:
                "".join(cells).encode()
            except UnicodeEncodeError:
                raise InputError(f"{where}: a \\u escape gives half of a character") from None
            yield cells, where

    return Table("jsonl", str(path), columns, [head_row(row, columns) for row in head], select)


def _records(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[dict[str, Any], str]]:
    for value, where in _values(path, encoding, notes):
        if not isinstance(value, dict):
            raise InputError(f'{where}: expected a record such as {{"text": ..., "label": ...}}')
        yield flatten(value), where


def _values(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[Any, str]]:
    top = [line.strip() for line in first_lines(path, encoding, 2)]
    if top and top[0].startswith("[") and not (len(top) > 1 and top[0].endswith("]")):
        text = read_whole(path, encoding, limits.MAX_DOCUMENT_CHARACTERS)
        for index, value in enumerate(parse_json(text, str(path), DECODER)):
            yield value, f"{path}[{index}]"
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        where = f"{path}:{number}"
        if line.strip():
            yield parse_json(line, where, DECODER), where
        else:
            notes.drop("empty row", where)
