"""A table's rows as texts, pairs or chats."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_collate.readers.choices import UnknownColumns
from lightning_collate.readers.lm.columns import Roles, find_roles
from lightning_collate.readers.lm.messages import (
    Message,
    as_list,
    as_messages,
    as_text,
    chat_record,
    is_learnt,
)
from lightning_collate.readers.lm.options import LmOptions
from lightning_collate.readers.records import Notes, Record, Source, placed
from lightning_collate.readers.tables.columns import id_column, stated_columns
from lightning_collate.readers.tables.rows import PART_SEPARATOR, chosen
from lightning_collate.readers.tables.table import Spread, Table, cell_text

LISTS = ("history", "messages", "tools")
Row = dict[str, Any]  # by the name of its role


def open_lm_table(table: Table, files: list[Path], options: LmOptions) -> Source[Record]:
    roles = find_roles(table, options)

    def read(notes: Notes) -> Iterator[Record]:
        for row, where in _rows(table, roles, options, notes):
            if roles.messages:
                messages = _conversation(row, where)
                if any(map(_teaches, messages)):
                    yield chat_record(messages, as_list(row["tools"], "tools", where), where)
                else:
                    notes.drop("no answer by the assistant", where)
            elif row["text"].strip():
                yield Record(row["text"], None, where)
            elif row["prompt"].strip() and row["completion"].strip():
                yield Record(row["prompt"], row["completion"], where, extra=_system(row))
            else:
                notes.drop("blank text" if roles.text else "blank prompt or completion", where)

    columns = chosen(table, roles.prompt[0], roles.completion[0]) if roles.prompt else None
    return Source(table.format, files, {"train": read}, columns=columns)


def table_prompts(table: Table, options: LmOptions, notes: Notes) -> Iterator[Record]:
    """A record for every row, blank ones too, so that the answers can be joined to the table."""
    roles = find_roles(table, options, predicting=True)
    for row, where in _rows(table, roles, options, notes, ids=True):
        if not roles.messages:
            extra = {"prompt": True, **_system(row)}
            yield Record(row["text"] or row["prompt"], None, where, extra=extra)
            continue
        messages = _conversation(row, where)
        if messages and messages[-1]["role"] == "assistant":
            notes.count("{} conversation(s) end with an answer, which is generated anew", 1)
            messages.pop()
        yield chat_record(messages, as_list(row["tools"], "tools", where), where, prompt=True)


def _rows(
    table: Table, roles: Roles, options: LmOptions, notes: Notes, *, ids: bool = False
) -> Iterator[tuple[Row, str]]:
    parts = roles._asdict()
    told = (f"{role} from {_described(table, found)}" for role, found in parts.items() if found)
    notes.tell(f"{table.name}: {', '.join(told)}")
    group, identifier = [], id_column(table, options) if ids else None
    with suppress(UnknownColumns):  # only the rows that we split need a group
        group = stated_columns(table, options.group_column, "group_column")
    used = [column for found in parts.values() for column in found]
    wanted = list(dict.fromkeys(used + group + ([] if identifier is None else [identifier])))
    for cells, where in table.select(wanted, notes, as_stored=used):
        cell = dict(zip(wanted, cells, strict=True))
        row: Row = {}
        for role, found in parts.items():
            if role in LISTS:
                value = next((cell[column] for column in found if cell[column]), None)
                row[role] = value.records if isinstance(value, Spread) else value
            else:
                texts = (as_text(cell[column], table.columns[column], where) for column in found)
                row[role] = PART_SEPARATOR.join(filter(str.strip, texts))
        its_group = cell_text(cell[group[0]], "group", where) if group else None
        its_id = None if identifier is None else (table.columns[identifier], cell[identifier])
        yield row, placed(where, id=its_id, group=its_group)


def _described(table: Table, columns: list[int]) -> str:
    names = (table.columns[column].partition(".")[0] for column in columns)
    is_spread = len(set(names)) == 1 < len(columns) and columns[0] in table.lists
    if is_spread:
        return repr(table.columns[columns[0]].partition(".")[0])
    return " and ".join(map(table.describe, columns))


def _conversation(row: Row, where: str) -> list[Message]:
    messages = [message | {"weight": 0} for message in as_messages(row["history"], where)]
    messages += as_messages(row["messages"], where)
    if row["system"] and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages


def _teaches(message: Message) -> bool:
    return is_learnt(message) and bool(message["content"].strip() or message.get("tool_calls"))


def _system(row: Row) -> dict[str, str]:
    return {"system": row["system"]} if row["system"] else {}
