"""Chat messages, in OpenAI's or ShareGPT's form, as chat templates take them."""

import json
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Record
from lightning_collate.readers.tables.formats import JsonNumber
from lightning_collate.readers.tables.table import cell_text

Message = dict[str, Any]
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}


def as_messages(value: Any, where: str) -> list[Message]:
    """From a list of records, or that list as JSON text. A message with `weight` 0 is context."""
    found = as_list(value, "the conversation", where)
    return [_message(each, f"{where}: message {n}") for n, each in enumerate(found, 1)]


def as_list(value: Any, what: str, where: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: {what} is not valid JSON: {error}") from None
    if value and not isinstance(value, list):
        raise InputError(f"{where}: {what} is not a list")
    return value or []


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def chat_record(messages: list[Message], tools: list[Any], where: str, **extra: bool) -> Record:
    """Its input is what the user says, so that equal questions stay on one side of a split."""
    question = "\n".join(message["content"] for message in messages if message["role"] == "user")
    chat = json.dumps({"messages": messages, "tools": _plain(tools) or None}, default=str)
    question = question or "".join(message["content"] for message in messages)
    return Record(question, chat, where, extra={"chat": True, **extra})


def as_text(value: Any, column: str, where: str) -> str:
    """A cell as text. The spaces around a text stay, as a model sees them."""
    stripped = cell_text(value, column, where)
    return str(value).replace("\r\n", "\n") if isinstance(value, str) else stripped


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise InputError(f'{where} is not a record such as {{"role": "user", "content": ...}}')
    rest = {key.strip().lower(): value for key, value in given.items() if value not in (None, [])}
    role = next((rest.pop(key) for key in ROLE_KEYS if key in rest), None)
    if str(role).strip().lower() not in ROLES:
        raise InputError(f"{where} has the role {role!r}; use user, assistant, system or tool")
    content = next((rest.pop(key) for key in CONTENT_KEYS if key in rest), None)
    if content is None and "tool_calls" not in rest:
        raise InputError(f"{where} has no content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise InputError(f"{where} holds something other than text, such as an image")
        content = "".join(str(part["text"]) for part in content)
    rest = _plain(rest)
    if rest.get("weight", 1) not in (0, 1):
        raise InputError(f"{where} has the weight {rest['weight']!r}; it must be 0 or 1")
    text = as_text(content, "content", where)
    return {"role": ROLES[str(role).strip().lower()], "content": text, **rest}


def _plain(value: Any) -> Any:
    """With numbers as numbers, and without the nulls that Arrow gives each record."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return json.loads(value) if isinstance(value, JsonNumber) else value
