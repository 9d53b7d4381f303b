"""Open a table of any format. JSON Lines, Parquet and Hugging Face Datasets hold typed records."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.files.lines import (
    first_lines,
    parse_json,
    placed_lines,
    read_json,
    read_whole,
    suffix_of,
)
from lightning_collate.readers.records import Location, Notes, ReadOptions, Skipped
from lightning_collate.readers.refusals import explained
from lightning_collate.readers.tables.delimited import open_delimited
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table
from lightning_collate.readers.tables.tmx import open_tmx
from lightning_collate.readers.tables.workbooks import open_workbook

TABLE_FORMATS = ("csv", "tsv", "jsonl", "parquet", "excel", "tmx")
ALIASES = {".tab": "tsv", ".ndjson": "jsonl", ".json": "jsonl", ".pq": "parquet"}
ALIASES |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel")
TABLE_SUFFIXES = {f".{name}": name for name in TABLE_FORMATS if name != "excel"} | ALIASES
PARTITION = re.compile(r"([^=]+)=(.*)")
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
PROBED_PARTITIONS = 20
LARGEST_SIDE_FILE = 2**20


def open_table(path: Path, options: ReadOptions) -> Table:
    """A file, or a folder that `is_partitioned`."""
    if path.is_dir():
        return open_partitions(path)
    kind = (options.format or "").lower() or TABLE_SUFFIXES.get(suffix_of(path))
    if kind is None and "".join(first_lines(path, options.encoding, 1)).startswith('{"'):
        kind = "jsonl"
    if kind == "parquet":
        table = open_parquet(path)
    elif kind == "jsonl":
        table = open_json_lines(path, options.encoding)
    elif kind == "excel":
        table = open_workbook(path, options)
    else:
        table = open_tmx(path) if kind == "tmx" else open_delimited(path, options)
    return replace(table, files=[path])


def is_partitioned(folder: Path) -> bool:
    """Whether it holds Parquet files in folders such as `label=spam`, as Hive and Spark write."""
    files, folders = layout.data_entries(folder)
    keys = [PARTITION.fullmatch(inner.name) for inner in folders]
    # Folders that name splits are read as any others that do.
    is_keyed = keys and all(keys) and not all(layout.split_of(inner.name) for inner in folders)
    return bool(is_keyed and not files and _parquet_files(folder))


def without_side_files(files: list[Path], encoding: str) -> list[Path]:
    """Beside a table, a small JSON file that is no list of records is not data."""

    def is_side_file(file: Path) -> bool:
        if suffix_of(file) != ".json" or layout.split_of(file.name):
            return False
        try:
            value = json.loads(read_whole(file, encoding, LARGEST_SIDE_FILE))
        except (ValueError, RecursionError):
            return False
        return not (isinstance(value, list) and value and isinstance(value[0], dict))

    rest = [file for file in files if not is_side_file(file)]
    return rest if any(suffix_of(file) in TABLE_SUFFIXES for file in rest) else files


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
    return _open_parquet_files(str(path), {path: {}})


def open_partitions(folder: Path) -> Table:
    def keys_of(file: Path) -> Fields:
        found = filter(None, map(PARTITION.fullmatch, file.parent.parts))
        return {unquote(m[1]): None if m[2] == NO_PARTITION else unquote(m[2]) for m in found}

    files = _parquet_files(folder)
    return replace(_open_parquet_files(str(folder), {f: keys_of(f) for f in files}), files=files)


def _parquet_files(folder: Path) -> list[Path]:
    return [f for f in layout.walk(folder) if TABLE_SUFFIXES.get(suffix_of(f)) == "parquet"]


def _open_parquet_files(name: str, partitions: Mapping[Path, Fields]) -> Table:
    """`partitions` holds, for each file, the cells that all its rows share."""
    head: list[Fields] = []
    probed = list(partitions)[:: -(-len(partitions) // PROBED_PARTITIONS)]
    for path in probed:
        with opened_parquet(path, str(path)) as file:
            batch = next(file.iter_batches(HEAD_ROWS // len(probed)), None)
            rows = [] if batch is None else rows_of(batch, lenient=True)
            head += [row | partitions[path] for row in rows]
            classes = class_labels(file.schema_arrow)
    field_of = {name: key for row in head for key in row for name in flatten({key: row[key]})}

    def records(keys: Sequence[str], notes: Notes) -> Iterator[tuple[Fields, str]]:
        for path, shared in partitions.items():
            with opened_parquet(path, str(path)) as file:
                columns = sorted({field_of[key] for key in keys} - shared.keys())
                batches = file.iter_batches(HEAD_ROWS, columns=columns)
                for number, row in enumerate((r for each in batches for r in rows_of(each)), 1):
                    yield flatten(row | shared), Location(str(path), part=f":row {number}")

    return record_table("parquet", name, [flatten(row) for row in head], records, classes)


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
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return dict(_class_features(features, ""))
    return {}


def _class_features(feature: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    feature = feature[0] if isinstance(feature, list) else feature
    if feature.get("_type") == "ClassLabel":
        yield name, list(map(str, feature["names"]))
    elif "_type" not in feature:
        for key, inner in feature.items():
            yield from _class_features(inner, f"{name}.{key}" if name else key)
    elif "feature" in feature:
        yield from _class_features(feature["feature"], name)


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
