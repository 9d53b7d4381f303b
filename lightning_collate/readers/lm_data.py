"""Recognise a language model's data: plain text, prompts with completions, or chats.

A record's `extra` says what it is, beyond a text (no target) or a prompt and its completion:
`chat` marks a target that is a conversation as JSON, `system` holds a pair's system prompt,
`unfinished` and `continued` mark the parts of a long text, and `prompt` an input to predict on.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.chats import (
    Message,
    as_list,
    as_messages,
    as_text,
    chat_record,
    is_learnt,
)
from lightning_collate.readers.files.lines import first_lines, placed_lines, read_lines, suffix_of
from lightning_collate.readers.joining import open_by_split, open_dataset
from lightning_collate.readers.layout import describe_unused, is_plain_text, unused_files
from lightning_collate.readers.records import (
    Dropped,
    LmOptions,
    Location,
    Notes,
    Record,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.tables.columns import (
    LmColumns,
    lm_columns,
    preference_refusal,
)
from lightning_collate.readers.tables.formats import (
    TABLE_FORMATS,
    TABLE_SUFFIXES,
    is_partitioned,
    list_table,
    open_table,
    without_side_files,
)
from lightning_collate.readers.tables.names import ROLES, is_number
from lightning_collate.readers.tables.row_facts import facts_for
from lightning_collate.readers.tables.rows import PART_SEPARATOR, chosen
from lightning_collate.readers.tables.table import Spread, Table, cell_text

FORMATS = (*TABLE_FORMATS, "text")
UNITS = ("file", "paragraph", "line")
ABOUT_THE_DATA = re.compile(r"read_?me|licen[cs]e|copying|notice|changelog|citation", re.I)
LISTS = ("history", "messages")
RATINGS = ("label", "kto_tag", "rating", "thumbs_up", "is_correct", "correct")
# These bear on what is learnt, so they are looked for in every row.
ROW_KEYS = (
    "tools",
    "functions",
    "system",
    "system_prompt",
    "chat_template_kwargs",
    "chosen",
    "rejected",
    *RATINGS,
)
CALL_KEYS = {"tool_calls", "function_call"}
Row = dict[str, Any]  # by the name of its role


def open_lm_data(data: Any, options: LmOptions) -> Source[Record]:
    """A file, a folder, a list of dicts, or a Hugging Face Dataset or DatasetDict."""
    if isinstance(data, list):
        return open_lm_table(list_table(data, "data"), options)
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: open_lm_table(table, options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    return (
        _open_folder(layout.unwrap(data), options) if data.is_dir() else _open_file(data, options)
    )


def read_prompts(inputs: Path | list[Any], options: LmOptions, notes: Notes) -> Iterator[Record]:
    """From a table, a text file with a prompt a line, a folder of those, or a list."""
    if isinstance(inputs, list):
        for number, item in enumerate(inputs):
            if isinstance(item, str):
                yield Record(item, None, f"input {number}", extra={"prompt": True})
                continue
            row = {"messages": item} if isinstance(item, list) else item
            [record] = table_prompts(list_table([row], f"input {number}"), options, Notes())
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
                notes.drop(Dropped.BLANK_TEXT, where)


def _open_file(file: Path, options: LmOptions) -> Source[Record]:
    if _is_table(file, options):
        return open_lm_table(open_table(file, options), options)
    return open_documents({"train": [file]}, options)


def _open_folder(folder: Path, options: LmOptions) -> Source[Record]:
    if is_partitioned(folder):
        return open_lm_table(open_table(folder, options), options)
    files, folders = layout.data_entries(folder)
    files = without_side_files(files, options.encoding)
    named = [inner for inner in folders if layout.split_of(inner.name)]
    if any(layout.split_of(inner.name) == "train" for inner in named):
        return open_by_split(named, lambda inner: _open_folder(inner, options))
    tables = [file for file in files if _is_table(file, options)]
    texts = [file for file in layout.walk(folder) if is_text_file(file) and file not in tables]
    states_splits = any(layout.split_of(file.name) for file in tables)
    if tables and (len(tables) >= len(texts) or states_splits):
        return open_by_split(tables, lambda file: _open_file(file, options))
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
    return replace(source, unused=dict.fromkeys(unnamed, Unused.NO_SPLIT))


def _is_table(file: Path, options: LmOptions) -> bool:
    if options.format:
        return options.format != "text"
    if suffix_of(file) in TABLE_SUFFIXES:
        return True
    return is_text_file(file) and "".join(first_lines(file, options.encoding, 1)).startswith('{"')


def is_text_file(file: Path) -> bool:
    """Other tasks take Markdown for a description of the data; here it may be the data."""
    is_prose = suffix_of(file) in (".md", ".rst") and not ABOUT_THE_DATA.match(file.name)
    return is_prose or is_plain_text(file)


def open_documents(groups: Mapping[str, Sequence[Path]], options: LmOptions) -> Source[Record]:
    """`groups` holds the files of each split."""

    def read(split: str, notes: Notes) -> Iterator[Record]:
        files = layout.listing(groups[split])
        notes.tell(f"{files}: plain text, and each {options.documents} is one document")
        for file in groups[split]:
            for record in _documents(file, options, notes):
                if record.input.strip():
                    yield record
                else:
                    notes.drop(Dropped.BLANK_TEXT, record.where)

    files = [file for group in groups.values() for file in group]
    return Source("text", files, {split: partial(read, split) for split in groups})


def _documents(file: Path, options: LmOptions, notes: Notes) -> Iterator[Record]:
    lines = enumerate(read_lines(file, options.encoding), 1)
    if options.documents == "line":
        yield from (
            Record(line.strip(), None, Location(str(file), number)) for number, line in lines
        )
    elif options.documents == "file":
        yield from _in_parts(lines, file, options, notes)
    else:
        for has_text, paragraph in groupby(lines, lambda line: bool(line[1].strip())):
            if has_text:
                yield from _in_parts(paragraph, file, options, notes)


def _in_parts(
    lines: Iterator[tuple[int, str]], file: Path, options: LmOptions, notes: Notes
) -> Iterator[Record]:
    """A long text comes in parts, so that memory stays bounded and some can be held out."""
    part: list[str] = []
    extra: dict[str, bool] = {}
    size, first = 0, 0
    for number, line in lines:
        if not first and not line.strip():
            continue
        first = first or number
        if size >= options.part_characters and line.strip():
            notes.count("long texts are read in parts, with {} break(s) at line ends", 1)
            text = "\n".join(part) + "\n"
            yield Record(text, None, Location(str(file), first), extra=extra | {"unfinished": True})
            # A sample's first token is not predicted, so the next part repeats the line end.
            part, size, first, extra = [""], 0, number, {"continued": True}
        part.append(line)
        size += len(line) + 1
    yield Record("\n".join(part).rstrip(), None, Location(str(file), first or 1), extra=extra)


def open_lm_table(table: Table, options: LmOptions) -> Source[Record]:
    roles = lm_columns(table, options)

    def read(notes: Notes) -> Iterator[Record]:
        for row, where in _rows(table, roles, options, notes):
            if _is_rated_bad(row, roles, options, where):
                notes.drop(Dropped.BAD_ANSWER, where)
            elif roles.messages or roles.history or (roles.chosen and not row["completion"]):
                messages = _conversation(row, where)
                if any(map(_teaches, messages)):
                    yield _chat(messages, row, options, where)
                else:
                    notes.drop(Dropped.NO_ANSWER, where)
            elif roles.chosen and not roles.prompt:  # The text holds its own prompt.
                yield Record(row["completion"], None, where)
            elif row["text"].strip():
                yield Record(row["text"], None, where)
            elif row["prompt"].strip() and row["completion"].strip():
                yield Record(row["prompt"], row["completion"], where, extra=_system(row))
            else:
                notes.drop(
                    Dropped.BLANK_TEXT if roles.text else Dropped.BLANK_PROMPT_OR_COMPLETION, where
                )

    columns = chosen(table, roles.prompt[0], roles.completion[0]) if roles.completion else None
    return Source(table.format, table.files, {"train": read}, columns=columns)


def table_prompts(table: Table, options: LmOptions, notes: Notes) -> Iterator[Record]:
    """A record for every row, blank ones too, so that the answers can be joined to the table."""
    roles = lm_columns(table, options, predicting=True)
    for row, where in _rows(table, roles, options, notes, ids=True):
        if not roles.messages:
            extra = {"prompt": True, **_system(row)}
            yield Record(row["text"] or row["prompt"], None, where, extra=extra)
            continue
        messages = _conversation(row, where)
        if messages and messages[-1]["role"] == "assistant":
            notes.count("{} conversation(s) end with an answer, which is generated anew", 1)
            messages.pop()
        yield _chat(messages, row, options, where, prompt=True)


def _rows(
    table: Table, roles: LmColumns, options: LmOptions, notes: Notes, *, ids: bool = False
) -> Iterator[tuple[Row, str]]:
    parts = roles._asdict()
    told = (f"{role} from {_described(table, found)}" for role, found in parts.items() if found)
    notes.tell(f"{table.name}: {', '.join(told)}")
    used = list(dict.fromkeys(column for found in parts.values() for column in found))
    facts = facts_for(table, options, used, notes, ids)
    for (*cells, whole), where in table.select_whole(used + facts.columns, ROW_KEYS, notes):
        cell = dict(zip(used, cells, strict=False))
        row: Row = {"whole": whole}
        for role, found in parts.items():
            if role in LISTS:
                value = next((cell[column] for column in found if cell[column]), None)
                row[role] = value.records if isinstance(value, Spread) else value
            elif role == "chosen":
                row[role] = whole.get("chosen") if found else None
            else:
                texts = (as_text(cell[column], table.columns[column], where) for column in found)
                row[role] = PART_SEPARATOR.join(filter(str.strip, texts))
        if isinstance(row["chosen"], str):
            row["completion"] = row["chosen"]
        if options.adapts and not (roles.system or roles.text or _has_column(table, "system")):
            row["system"] = as_text(
                whole.get("system") or whole.get("system_prompt"), "system", where
            )
        about = [cell_text(each, "id", where) for each in cells[len(used) :]]
        if place := facts.located(about, where, notes):
            yield row, place


def _has_column(table: Table, role: str) -> bool:
    return any(name.strip().lower() in ROLES[role] for name in table.columns)


def _is_rated_bad(row: Row, roles: LmColumns, options: LmOptions, where: str) -> bool:
    """Refuses the first such row, unless the user has said what to do."""
    if roles.text or roles.chosen or options.preferred is False or not options.adapts:
        return False
    whole, is_stated = (
        row["whole"],
        options.target is not None or options.messages_column is not None,
    )
    if whole.get("chosen") and whole.get("rejected") and not is_stated:
        raise InputError(
            f"{where} has a chosen and a rejected answer, and the first rows do not: give such "
            "rows a file of their own"
        )
    if is_number(rating := str(whole.get("rating"))) and float(rating) not in (-1, 0, 1):
        raise Ambiguous(
            f"{where} has the rating {rating}, and only you know from where an answer is good: "
            "leave the others out of the file, or learn all",
            [{"preferred": False}],
        )
    ratings = (str(whole[key]).strip().lower() for key in RATINGS if key in whole)
    is_bad = any(rating in ("false", "0", "0.0", "-1", "bad") for rating in ratings)
    if is_bad and not options.preferred:
        refusal = preference_refusal(where, "The good ones can be, or all if this is no rating")
        refusal.choices.append({"preferred": False})
        raise refusal
    return is_bad


def _chat(
    messages: list[Message], row: Row, options: LmOptions, where: str, **extra: bool
) -> Record:
    whole = row["whole"]
    functions, variables = (
        whole.get(key) if options.adapts else None for key in ("functions", "chat_template_kwargs")
    )
    tools = as_list(whole.get("tools") or functions, "tools", where)
    return chat_record(messages, tools, where, options.adapts, variables=variables, **extra)


def _described(table: Table, columns: list[int]) -> str:
    names = (table.columns[column].partition(".")[0] for column in columns)
    is_spread = len(set(names)) == 1 < len(columns) and columns[0] in table.lists
    if is_spread:
        return repr(table.columns[columns[0]].partition(".")[0])
    return " and ".join(map(table.describe, columns))


def _conversation(row: Row, where: str) -> list[Message]:
    messages = [message | {"weight": 0} for message in as_messages(row["history"], where)]
    messages += as_messages(row["messages"], where)
    if row["chosen"]:
        answer = (
            [{"role": "assistant", "content": row["chosen"]}]
            if row["completion"]
            else row["chosen"]
        )
        chosen = as_messages(answer, where)
        if any(message["role"] == "user" for message in chosen):  # It is the whole conversation.
            messages = []
        elif row["prompt"]:
            messages.append({"role": "user", "content": row["prompt"]})
        elif messages and messages[-1]["role"] == "assistant":
            messages.pop()
        messages += chosen
    if row["system"] and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages


def _teaches(message: Message) -> bool:
    return is_learnt(message) and bool(message["content"].strip() or message.keys() & CALL_KEYS)


def _system(row: Row) -> dict[str, str]:
    return {"system": row["system"]} if row["system"] else {}
