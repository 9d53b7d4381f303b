"""Conversations in any dialect -> one form.

A message has a `role` and a text `content`. An answer may have `reasoning_content`, `weight` 0 if
it is context only, and `tool_calls` as `{"type", "function": {"name", "arguments"}}` whose
arguments are an object. Other keys go to the chat template as they are.
"""

import json
import re
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Record
from lightning_collate.readers.tables.formats import JsonNumber
from lightning_collate.readers.tables.table import cell_text

Message = dict[str, Any]
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "text", "parts", "refusal")
CALL_ROLES = ("function_call", "tool_call", "function-call")
ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", *CALL_ROLES], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
    **dict.fromkeys(["function_response", "function-response", "tool_result"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# How trainers say whether an answer is to be learnt, and the value that says it is.
WEIGHT_KEYS = dict.fromkeys(("weight", "loss_weight", "train", "training", "loss", "loss_mask"), 1)
WEIGHT_KEYS |= {"masked": 0, "mask": 0}
SPAN_KEYS = ("train_detail", "training_detail", "loss_scale")
INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def as_messages(value: Any, where: str) -> list[Message]:
    """From a list of records, or that list as JSON text. Only roles and texts are unified."""
    found = as_list(value, "the conversation", where)
    return [m for n, each in enumerate(found, 1) for m in _messages(each, f"{where}: message {n}")]


def as_list(value: Any, what: str, where: str) -> list[Any]:
    """The list, or each of its items, may be JSON text."""
    value = _parsed(value, what, where)
    if value and not isinstance(value, list | dict):
        raise InputError(f"{where}: {what} is not a list")
    items = [value] if value and isinstance(value, dict) else value or []
    return [_parsed(x, what, where) if str(x).lstrip().startswith("{") else x for x in items]


def is_learnt(message: Message) -> bool:
    weights = (message.get(key, learnt) == learnt for key, learnt in WEIGHT_KEYS.items())
    return message["role"] == "assistant" and all(weights)


def chat_record(
    messages: list[Message], tools: list[Any], where: str, adapts: bool, **extra: Any
) -> Record:
    """Its input is what the user says, so that equal questions stay on one side of a split."""
    if adapts:
        tools = [_tool(each, where) for each in _with_numbers(tools)]
        messages = _joined_calls([_unified(each, tools, where) for each in messages])
    else:
        messages, tools = _without_nulls(messages), _without_nulls(_with_numbers(tools))
    question = "\n".join(message["content"] for message in messages if message["role"] == "user")
    chat = {"messages": messages, "tools": tools or None}
    if variables := extra.pop("variables", None):
        chat["variables"] = _without_nulls(
            _with_numbers(_parsed(variables, "the variables", where))
        )
    question = question or "".join(message["content"] for message in messages)
    return Record(question, json.dumps(chat, default=str), where, extra={"chat": True, **extra})


def as_text(value: Any, column: str, where: str) -> str:
    """A cell as text. The spaces around a text stay, as a model sees them."""
    stripped = cell_text(value, column, where)
    return str(value).replace("\r\n", "\n") if isinstance(value, str) else stripped


def _messages(given: Any, where: str) -> list[Message]:
    """One, or more where a user's turn holds the results of tools."""
    if not isinstance(given, dict):
        raise InputError(f'{where} is not a record such as {{"role": "user", "content": ...}}')
    rest = {key.strip().lower(): value for key, value in given.items() if value not in (None, [])}
    role = next((rest.pop(key) for key in ROLE_KEYS if key in rest), None)
    if (name := str(role).strip().lower()) not in ROLES:
        raise InputError(f"{where} has the role {role!r}; use user, assistant, system or tool")
    content = next((rest.pop(key) for key in CONTENT_KEYS if key in rest), None)
    if content is None and rest.keys().isdisjoint(("tool_calls", "function_call")):
        raise InputError(f"{where} has no content")
    results: list[Message] = []
    rest = _with_numbers(rest)
    if name in CALL_ROLES:
        thought = INLINE_REASONING.match(content) if isinstance(content, str) else None
        calls = content[thought.end() :] if thought else content  # type: ignore[index]
        rest["tool_calls"] = as_list(_with_numbers(calls), "the call", where)
        content = thought[0] if thought else ""
    elif ROLES[name] == "tool" and isinstance(content, dict):
        content = json.dumps(_with_numbers(content), ensure_ascii=False)
    elif isinstance(content, list):
        content = "".join(_part_text(part, rest, results, where) for part in content)
    for key in rest.keys() & {*WEIGHT_KEYS, *SPAN_KEYS}:
        if key in SPAN_KEYS or rest[key] not in (0, 1):
            raise InputError(
                f"{where} has the {key} {rest[key]!r:.40}; an answer is learnt whole or not at "
                "all, with a weight of 1 or 0"
            )
    message = {"role": ROLES[name], "content": as_text(content, "content", where), **rest}
    return [*results, message] if content or not results else results


def _part_text(part: Any, message: Message, results: list[Message], where: str) -> str:
    """A part that is a thought, a call or a result goes to the `message` or the `results`."""
    if not isinstance(part, dict):
        return str(part)
    part = {key: value for key, value in part.items() if value is not None}
    for key in part.keys() & WEIGHT_KEYS.keys():
        if message.setdefault(key, _with_numbers(part[key])) != _with_numbers(part[key]):
            raise InputError(f"{where} has parts of differing {key}; an answer is learnt whole")
    kind = str(part.get("type", "text"))
    text = next((part[key] for key in (*CONTENT_KEYS, kind) if key in part), None)
    if kind in ("tool_use", *CALL_ROLES):
        message.setdefault("tool_calls", []).append(_with_numbers(part))
    elif kind == "tool_result":
        result = {"role": "tool", "content": text or "", "tool_call_id": part.get("tool_use_id")}
        results += _messages(result, where)
    elif kind in REASONING_KEYS:
        message["reasoning_content"] = message.get("reasoning_content", "") + str(text or "")
    elif (kind.endswith("text") or kind == "refusal") and text is not None:
        return str(text)
    else:
        raise InputError(f"{where} holds something other than text, such as an image")
    return ""


def _unified(given: Message, tools: list[Any], where: str) -> Message:
    message = dict(given)
    for key in WEIGHT_KEYS.keys() - {"weight"}:
        if (
            message.pop(key, None) is not None
            and not is_learnt(given)
            and given["role"] == "assistant"
        ):
            message["weight"] = 0
    if reasoning := [message.pop(key) for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = str(max(reasoning, key=bool))
    calls = message.pop("function_call", None) or message.get("tool_calls")
    if calls := as_list(calls, "the tool call", where):
        message["tool_calls"] = [_call(each, tools, where) for each in calls]
    else:
        message.pop("tool_calls", None)
    return message


def _call(given: Any, tools: list[Any], where: str) -> dict[str, Any]:
    inner = given.get("function") or given if isinstance(given, dict) else {}
    if not (isinstance(inner, dict) and isinstance(name := inner.get("name"), str)):
        raise InputError(f"{where}: a tool call has no name")
    keys = ("arguments", "parameters", "input", "args")
    stated = next((inner[key] for key in keys if inner.get(key) is not None), None)
    arguments = _parsed(stated, f"the arguments of {name}", where) or {}
    if not isinstance(arguments, dict):
        raise InputError(f"{where}: the arguments of {name} are not a JSON object")
    if not isinstance(stated, str):
        functions = (tool["function"] for tool in tools if "function" in tool)
        schema = next((f.get("parameters") for f in functions if f.get("name") == name), None)
        arguments = _meant(arguments, schema)
    function = {"name": name, "arguments": arguments}
    if inner is given:
        given = {"id": given.get("id"), "type": "function"}
    others = {key: value for key, value in given.items() if value is not None}
    return others | {"type": "function", "function": function}


def _meant(value: Any, schema: Any) -> Any:
    """Arrow gives each record all keys of its column, as nulls. A tool's own may be meant."""
    if isinstance(value, list):
        return [_meant(item, isinstance(schema, dict) and schema.get("items")) for item in value]
    known = schema.get("properties") if isinstance(schema, dict) else None
    if not (isinstance(value, dict) and isinstance(known, dict)):
        return value
    return {k: _meant(v, known.get(k)) for k, v in value.items() if v is not None or k in known}


def _tool(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{where}: a tool is not a record with a name and parameters")
    tool = _without_nulls(given, kept=("default", "const"))
    if "name" not in tool or "function" in tool:
        return tool
    if "input_schema" in tool:
        tool["parameters"] = tool.pop("input_schema")
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _joined_calls(messages: list[Message]) -> list[Message]:
    """Calls that follow the assistant's own turn are part of it."""
    joined: list[Message] = []
    for message in messages:
        last: Message = joined[-1] if joined else {"role": ""}
        is_bare_call = "tool_calls" in message and not (
            message["content"] or message.get("reasoning_content")
        )
        if is_bare_call and last["role"] == "assistant" and is_learnt(last) == is_learnt(message):
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        else:
            joined.append(message)
    return joined


def _parsed(value: Any, what: str, where: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {what} is not valid JSON: {error}") from None


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, JsonNumber) else value


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        pairs = ((key, item) for key, item in value.items() if item is not None or key in kept)
        return {key: _without_nulls(item, kept) for key, item in pairs}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value
