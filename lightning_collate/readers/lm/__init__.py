"""Recognise a language model's data: plain text, prompts with completions, or chats.

A record's `extra` says what it is, beyond a text (no target) or a prompt and its completion:
`chat` marks a target that is a conversation as JSON, `system` holds a pair's system prompt,
`unfinished` and `continued` mark the parts of a long text, and `prompt` an input to predict on.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.accounting import describe_unused, unused_files
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.hugging_face import open_dataset
from lightning_collate.readers.joining import open_by_split
from lightning_collate.readers.lines import first_lines, placed_lines, suffix_of
from lightning_collate.readers.lm.documents import is_text_file, open_documents
from lightning_collate.readers.lm.options import LmOptions
from lightning_collate.readers.lm.tables import open_lm_table, table_prompts
from lightning_collate.readers.records import Notes, Record, Source
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.table import HEAD_ROWS, Table, flatten, record_table

FORMATS = (*TABLE_FORMATS, "text")


def open_lm_data(data: Any, options: LmOptions) -> Source[Record]:
    """A file, a folder, a list of dicts, or a Hugging Face Dataset or DatasetDict."""
    if isinstance(data, list):
        return open_lm_table(_list_table(data, "data"), [], options)
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: open_lm_table(table, [], options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    return _open_folder(layout.unwrap(data), options) if data.is_dir() else _open(data, options)


def read_prompts(inputs: Path | list[Any], options: LmOptions, notes: Notes) -> Iterator[Record]:
    """From a table, a text file with a prompt a line, a folder of those, or a list."""
    if isinstance(inputs, list):
        for number, item in enumerate(inputs):
            if isinstance(item, str):
                yield Record(item, None, f"input {number}", extra={"prompt": True})
                continue
            row = {"messages": item} if isinstance(item, list) else item
            [record] = table_prompts(_list_table([row], f"input {number}"), options, Notes())
            yield record._replace(where=f"input {number}")
        return
    options = replace(options, format=None)  # it describes the training data
    files = [inputs]
    if inputs.is_dir():
        files = [f for f in layout.walk(inputs) if is_text_file(f) or _is_table(f, options)]
        for reason, paths in unused_files([inputs], files, {}).items():
            notes.tell(describe_unused(reason, paths))
    for file in files:
        if _is_table(file, options):
            yield from table_prompts(open_table(file, options), options, notes)
            continue
        for line, where in placed_lines(file, options.encoding):
            if line:
                yield Record(line, None, where, extra={"prompt": True})
            else:
                notes.drop("blank text", where)


def _open(file: Path, options: LmOptions) -> Source[Record]:
    if _is_table(file, options):
        return open_lm_table(open_table(file, options), [file], options)
    return open_documents({"train": [file]}, options)


def _open_folder(folder: Path, options: LmOptions) -> Source[Record]:
    files, folders = layout.data_entries(folder)
    named = [inner for inner in folders if layout.split_of(inner.name)]
    if any(layout.split_of(inner.name) == "train" for inner in named):
        return open_by_split(named, lambda inner: _open_folder(inner, options))
    tables = [file for file in files if _is_table(file, options)]
    texts = [file for file in layout.walk(folder) if is_text_file(file) and file not in tables]
    states_splits = any(layout.split_of(file.name) for file in tables)
    if tables and (len(tables) >= len(texts) or states_splits):
        return open_by_split(tables, lambda file: _open(file, options))
    if not texts:
        raise Ambiguous(
            f"{folder} holds no text files and no table "
            f"(it has {layout.listing(files + folders) or 'nothing'})",
            [{"path": inner} for inner in folders if layout.walk(inner)],
        )
    # Unless a file is named for training, a title such as "The Test" names no split.
    splits = {file: layout.split_of(file.name) for file in texts}
    if "train" not in splits.values():
        splits = dict.fromkeys(texts, "train")
    groups = {split: [file for file in texts if splits[file] == split] for split in layout.SPLITS}
    source = open_documents({split: group for split, group in groups.items() if group}, options)
    unnamed = [file for file in texts if splits[file] is None]
    return replace(source, unused=dict.fromkeys(unnamed, "its name states no split"))


def _is_table(file: Path, options: LmOptions) -> bool:
    if options.format:
        return options.format != "text"
    if suffix_of(file) in TABLE_SUFFIXES:
        return True
    return is_text_file(file) and "".join(first_lines(file, options.encoding, 1)).startswith('{"')


def _list_table(rows: list[Any], name: str) -> Table:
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
