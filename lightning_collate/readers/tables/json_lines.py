"""JSON Lines, or one JSON array of records."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.json_text import parse_json, read_json
from lightning_collate.readers.lines import first_lines, placed_lines
from lightning_collate.readers.records import Notes
from lightning_collate.readers.tables.table import HEAD_ROWS, Table, flatten, record_table


class JsonNumber(str):
    """A number as it was written, so that a label such as 1.10 keeps its spelling."""


DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False)


def open_json_lines(path: Path, encoding: str) -> Table:
    head = [record for record, _ in islice(_records(path, encoding, Notes()), HEAD_ROWS)]
    return record_table("jsonl", str(path), head, lambda _, notes: _records(path, encoding, notes))


def as_record(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{where}: expected a record such as {{"text": ..., "label": ...}}')
    return flatten(value)


def _records(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[dict[str, Any], str]]:
    return ((as_record(value, at), at) for value, at in _values(path, encoding, notes))


def _values(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[Any, str]]:
    top = [line.strip() for line in first_lines(path, encoding, 2)]
    if top and top[0].startswith("[") and not (len(top) > 1 and top[0].endswith("]")):
        for index, value in enumerate(read_json(path, encoding, DECODER)):
            yield value, f"{path}[{index}]"
        return
    for line, where in placed_lines(path, encoding):
        if line:
            yield parse_json(line, where, DECODER), where
        else:
            notes.drop("empty row", where)
