"""Open a table of any format. JSON Lines, Parquet and Hugging Face Datasets hold typed records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.files.lines import (
    first_lines,
    parse_json,
    placed_lines,
    read_json,
    suffix_of,
)
from lightning_collate.readers.records import Location, Notes, ReadOptions, Skipped
from lightning_collate.readers.refusals import explained
from lightning_collate.readers.tables.delimited import open_delimited
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table

TABLE_FORMATS = ("csv", "tsv", "jsonl", "parquet")
ALIASES = {".tab": "tsv", ".ndjson": "jsonl", ".json": "jsonl", ".pq": "parquet"}
TABLE_SUFFIXES = {f".{name}": name for name in TABLE_FORMATS} | ALIASES


def open_table(path: Path, options: ReadOptions) -> Table:
    kind = (options.format or "").lower() or TABLE_SUFFIXES.get(suffix_of(path))
    if kind is None and "".join(first_lines(path, options.encoding, 1)).startswith('{"'):
        kind = "jsonl"
    if kind == "parquet":
        return open_parquet(path)
    if kind == "jsonl":
        return open_json_lines(path, options.encoding)
    return open_delimited(path, options)


class JsonNumber(str):
    """A number as it was written, so that a label such as 1.10 keeps its spelling."""


DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False)


def open_json_lines(path: Path, encoding: str) -> Table:
    head = [record for record, _ in islice(_json_records(path, encoding, Notes()), HEAD_ROWS)]
    return record_table(
        "jsonl", str(path), head, lambda _, notes: _json_records(path, encoding, notes)
    )


def as_record(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{where}: expected a record such as {{"text": ..., "label": ...}}')
    return flatten(value)


def _json_records(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[dict[str, Any], str]]:
    return ((as_record(value, at), at) for value, at in _json_values(path, encoding, notes))


def _json_values(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[Any, str]]:
    top = [line.strip() for line in first_lines(path, encoding, 2)]
    if top and top[0].startswith("[") and not (len(top) > 1 and top[0].endswith("]")):
        for index, value in enumerate(read_json(path, encoding, DECODER)):
            yield value, Location(str(path), part=f"[{index}]")
        return
    for line, where in placed_lines(path, encoding):
        if line:
            yield parse_json(line, where, DECODER), where
        else:
            notes.drop(Skipped.EMPTY_ROW, where)


def open_parquet(path: Path) -> Table:
    with opened_parquet(path, str(path)) as file:
        batch = next(file.iter_batches(HEAD_ROWS), None)
        head = [] if batch is None else rows_of(batch, lenient=True)
        classes = class_labels(file.schema_arrow)
    field_of = {name: key for row in head for key in row for name in flatten({key: row[key]})}

    def records(keys: Sequence[str], notes: Notes) -> Iterator[tuple[Fields, str]]:
        with opened_parquet(path, str(path)) as file:
            batches = file.iter_batches(HEAD_ROWS, columns=sorted({field_of[key] for key in keys}))
            for number, row in enumerate((row for each in batches for row in rows_of(each)), 1):
                yield flatten(row), Location(str(path), part=f":row {number}")

    return record_table("parquet", str(path), [flatten(row) for row in head], records, classes)


@contextmanager
def opened_parquet(source: Any, name: str, **options: Any) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    damage = (ArrowException, OSError, ValueError, OverflowError)
    with (
        explained(f"{name} is not a readable Parquet file", *damage),
        parquet.ParquetFile(source, **options) as file,
    ):
        yield file


def rows_of(batch: Any, lenient: bool = False) -> list[Fields]:
    """With `lenient`, a column that Python cannot hold is blank: it may never be used."""
    from pyarrow import types

    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if types.is_temporal(column.type) and getattr(column.type, "unit", "") == "ns":
            column = column.cast("string")  # Python's own types hold no nanoseconds
        columns[name] = [None] * len(batch)
        try:
            columns[name] = column.to_pylist()
        except (ValueError, OverflowError):
            if not lenient:
                raise
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The names of the `ClassLabel` columns, which Hugging Face keeps in the file's metadata."""
    classes, metadata = {}, schema.metadata or {}
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                classes[name] = list(map(str, feature["names"]))
    return classes


def as_table(dataset: Any, name: str) -> Table:
    dataset, classes, images = dataset.with_format(None), {}, []
    for key, feature in (dataset.features or {}).items():
        if type(feature).__name__ == "Image":  # we decode it, with the same limits as for files
            dataset = dataset.cast_column(key, type(feature)(decode=False))
            images.append(key)
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            classes[key] = list(names)

    def records(*_: object) -> Iterator[tuple[Fields, str]]:
        numbers = count()
        for batch in dataset.iter(batch_size=HEAD_ROWS):
            for key in images:  # an image is either its bytes or the path of its file
                batch[key] = [x and (x["bytes"] or Path(x["path"] or "")) for x in batch[key]]
            for cells in zip(*batch.values(), strict=True):
                yield flatten(dict(zip(batch, cells, strict=True))), f"{name}[{next(numbers)}]"

    head = [record for record, _ in islice(records(), HEAD_ROWS)]
    return record_table("huggingface", name, head, records, classes)


def list_table(rows: list[Any], name: str) -> Table:
    def records(*_: object) -> Iterator[tuple[dict[str, Any], str]]:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(
                    f"{name}[{number}] is a {type(row).__name__}, not a dict such as "
                    '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'
                )
            yield flatten(row), f"{name}[{number}]"

    head = [record for (record, _), _ in zip(records(), range(HEAD_ROWS), strict=False)]
    return record_table("list", name, head, records)
