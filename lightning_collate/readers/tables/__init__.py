"""Tables in any format, behind one interface."""

from pathlib import Path

from lightning_collate.readers.lines import first_lines, suffix_of
from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.tables.delimited import open_delimited
from lightning_collate.readers.tables.json_lines import open_json_lines
from lightning_collate.readers.tables.parquet import open_parquet
from lightning_collate.readers.tables.table import Table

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
