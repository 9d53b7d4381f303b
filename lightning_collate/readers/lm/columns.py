"""Which columns hold a text, a prompt and its completion, or a conversation."""

from collections.abc import Collection
from itertools import permutations
from typing import NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.readers.choices import Choice, UnknownColumns
from lightning_collate.readers.layout import listing
from lightning_collate.readers.lm.messages import ROLE_KEYS
from lightning_collate.readers.lm.options import LmOptions
from lightning_collate.readers.tables.columns import stated_columns
from lightning_collate.readers.tables.names import same_name
from lightning_collate.readers.tables.table import Table

TEXT = ("text", "content", "document", "body", "story", "code")
PROMPT = ("prompt", "instruction", "question", "problem", "query")
WITH_THE_PROMPT = ("input", "context")  # as in Alpaca's and Dolly's data
COMPLETION = ("completion", "response", "output", "answer", "solution", "target")
SYSTEM = ("system", "system_prompt")
MESSAGES = ("messages", "conversations", "conversation")


class Roles(NamedTuple):
    """The columns for each use. A list of messages is spread over several, one a key."""

    text: list[int] = []
    prompt: list[int] = []
    completion: list[int] = []
    system: list[int] = []
    history: list[int] = []  # messages that are context only
    messages: list[int] = []
    tools: list[int] = []


def find_roles(table: Table, options: LmOptions, *, predicting: bool = False) -> Roles:
    """As stated, else by name. To predict on, a table needs no completion."""
    system = _named(table, SYSTEM)[:1]
    if options.text_column is not None:
        return Roles(text=stated_columns(table, options.text_column, "text_column"))
    is_pair = options.source is not None or options.target is not None
    if not is_pair and (chat := _chat_roles(table, options, predicting)):
        return chat._replace(system=system, tools=_spread(table, "tools"))
    prompt = stated_columns(table, options.source, "prompt_column") or _prompt(table)
    if predicting and prompt:
        return Roles(prompt=prompt, system=[c for c in system if c not in prompt])
    completion = [] if predicting else stated_columns(table, options.target, "completion_column")
    if len(named := [c for c in _named(table, COMPLETION) if c not in prompt]) == 1:
        completion = completion or named
    prompt = [column for column in prompt if column not in completion]
    if prompt and completion:
        return Roles([], prompt, completion, [c for c in system if c not in prompt])
    text = _named(table, TEXT) or [0] * (len(table.columns) == 1 and not prompt)
    if len(text) == 1 and (predicting or not (is_pair or named)):
        return Roles(text=text)
    raise _unknown(table, named, predicting)


def _chat_roles(table: Table, options: LmOptions, predicting: bool) -> Roles | None:
    if options.messages_column is not None:
        stated = _spread(table, options.messages_column)
        return Roles(
            messages=stated or stated_columns(table, options.messages_column, "messages_column")
        )
    parts = [column.rpartition(".") for column in table.columns]
    lists = [
        name
        for column, (name, _, key) in enumerate(parts)
        if key.strip().lower() in ROLE_KEYS and column in table.lists
    ]
    lists = list(dict.fromkeys(lists + [table.columns[c] for c in _named(table, MESSAGES)]))
    prompt, completion = _spread(table, "prompt"), _spread(table, "completion")
    if sorted(name.lower() for name in lists) == ["completion", "prompt"]:
        return Roles(messages=prompt) if predicting else Roles(history=prompt, messages=completion)
    lists = [name for name in lists if name.lower() in MESSAGES] or lists
    if len(lists) > 1:
        problem = f"{table.name}: {listing(lists)} all hold conversations"
        raise UnknownColumns(problem, [{"messages_column": name} for name in lists], table.columns)
    return Roles(messages=_spread(table, lists[0])) if lists else None


def _prompt(table: Table) -> list[int]:
    main, beside = _named(table, PROMPT), _named(table, WITH_THE_PROMPT)
    if len(main) > 1:
        return []
    return main + beside or _named(table, ["source"])


def _named(table: Table, known: Collection[str]) -> list[int]:
    columns = list(enumerate(table.columns))
    return [column for name in known for column, found in columns if same_name(found, name)]


def _spread(table: Table, name: str) -> list[int]:
    columns = enumerate(table.columns)
    return [column for column, found in columns if same_name(found.partition(".")[0], name)]


def _unknown(table: Table, answers: list[int], predicting: bool) -> InputError:
    filled = [column for column in range(len(table.columns)) if table.values(column)]
    prompts = _named(table, PROMPT + WITH_THE_PROMPT) or filled
    pairs = [
        (p, c) for p, c in permutations(filled, 2) if p in prompts and c in (answers or filled)
    ]
    choices: list[Choice] = [
        {"prompt_column": table.option(p), "completion_column": table.option(c)}
        for p, c in pairs[:4]
    ]
    choices += [{"text_column": table.option(column)} for column in filled[:3]]
    if predicting:
        choices = [{"prompt_column": table.option(column)} for column in filled]
    columns = listing(map(table.describe, range(len(table.columns))), 40)
    return UnknownColumns(
        f"{table.name}: cannot tell a text, a prompt with its completion, or messages among the "
        f"columns {columns}",
        choices,
        table.columns,
    )
