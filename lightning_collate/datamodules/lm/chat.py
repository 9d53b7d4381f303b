"""Writes a conversation with a chat template, and finds what the assistant wrote in the text.

A second rendering has a label at the end of each text and after each tool's name. Taken out again,
the labels say where each lies, or that the template has left it out. An answer then runs from the
template's header to its stop token. That takes two renderings, however many turns there are.
"""

import re
from bisect import bisect_left
from typing import Any, NamedTuple

from lightning_collate.datamodules.lm.template import ChatTemplate, Span, Stop
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.chats import INLINE_REASONING, Message, is_learnt
from lightning_collate.readers.records import Notes

LABEL = re.compile(r"Zq(\d+)(text|thought|call\d+)qZ")
# Templates look for white space and tags at the end of a text, so a label goes before those.
ENDING = re.compile(r"(</?[\w|]{1,30}>|/no_?think|/think)$")
KEPT_THOUGHT = "<Zqhink>"  # It stands for `</think>`, and is as long.
Places = dict[tuple[int, str], int]  # a message's number and a part of it -> where that part ends


class Chat(NamedTuple):
    text: str
    answers: list[Span]  # each with the token that ends it
    rewritten: list[int] = []  # where the template has replaced such a token by another


class ChatWriter:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def prompt(self, messages: list[Message], tools: Any, where: str, variables: Any = None) -> str:
        try:
            return self._rendered(self._prepared(messages), tools, variables, prompt=True)[1]
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def written(
        self, messages: list[Message], tools: Any, where: str, notes: Notes, variables: Any = None
    ) -> Chat:
        """What the template leaves out is counted in `notes`, or refused."""
        try:
            return self._written(messages, tools, variables, where, notes)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _written(
        self, messages: list[Message], tools: Any, variables: Any, where: str, notes: Notes
    ) -> Chat:
        template = self.template
        messages, text = self._rendered(self._prepared(messages), tools, variables)
        places = self._places(messages, tools, variables, text)
        last = max(number for number, message in enumerate(messages) if is_learnt(message))
        if (
            _reasons(messages[last])
            and (last, "thought") not in places
            and self._prompts_a_thought()
        ):
            messages[last] = _with_kept_thought(messages[last])
            text = template.render(messages, tools, variables=variables)
            places = self._places(messages, tools, variables, text)
        self._account_for(messages, places, last, where, notes)
        if tools and not template.writes_tools:
            notes.count("the chat template leaves out the tools of {} conversation(s)", 1)
        stop = self._stop_of(messages[-1])
        if stop and stop.is_next_role and last == len(messages) - 1:
            text += stop.token
        chat = self._answers(messages, text, places)
        if marks := template.marked_spans(messages, tools, variables):
            chat = chat._replace(answers=_by_marks(chat.answers, marks, places))
        return chat._replace(text=text.replace(KEPT_THOUGHT, "</think>"))

    def _prepared(self, messages: list[Message]) -> list[Message]:
        """With inline reasoning under the key that the template has for it."""

        def prepared(message: Message) -> Message:
            is_inline = message["role"] == "assistant" and not message.get("reasoning_content")
            if not (is_inline and (thought := INLINE_REASONING.match(message["content"]))):
                return message
            parts = {"content": message["content"][thought.end() :]}
            return message | parts | {"reasoning_content": thought[1].strip("\n")}

        return list(map(prepared, messages) if self.template.dialect.reasoning_key else messages)

    def _rendered(
        self, messages: list[Message], tools: Any, variables: Any, prompt: bool = False
    ) -> tuple[list[Message], str]:
        """Some templates insist on ids of calls, in a form of their own."""
        try:
            return messages, self.template.render(
                messages, tools, prompt=prompt, variables=variables
            )
        except InputError:
            if not (self.template.adapts and any("tool_calls" in message for message in messages)):
                raise
        messages = _with_call_ids(messages)
        return messages, self.template.render(messages, tools, prompt=prompt, variables=variables)

    def _places(self, messages: list[Message], tools: Any, variables: Any, text: str) -> Places:
        labelled = [_labelled(message, number) for number, message in enumerate(messages)]
        marked = self.template.render(labelled, tools, variables=variables)
        if LABEL.sub("", marked) != text:
            raise InputError(
                "the chat template changes its texts, so the answers cannot be told from the "
                f"prompts. Set another {Setting('chat_template')}"
            )
        places: Places = {}
        removed = 0
        for label in LABEL.finditer(marked):
            places.setdefault((int(label[1]), label[2]), label.start() - removed)
            removed += len(label[0])
        return places

    def _account_for(
        self, messages: list[Message], places: Places, last: int, where: str, notes: Notes
    ) -> None:
        another = f"Set another {Setting('chat_template')}"
        for number, message in enumerate(messages[: last + 1]):
            calls = [
                (number, f"call{n}") in places for n in range(len(message.get("tool_calls", ())))
            ]
            if not all(calls):
                which = "all but the first of its tool calls" if calls[0] else "its tool calls"
                raise InputError(
                    f"the chat template leaves out {which} in message {number + 1}. {another}"
                )
            if _parts_of(message)[1].strip() and (number, "text") not in places:
                if calls:
                    notes.count("the chat template leaves out the text beside {} tool call(s)", 1)
                elif self.template.adapts or is_learnt(message):
                    role = message["role"]
                    moved = ", or put its text in the user's message" if role == "system" else ""
                    raise InputError(
                        f"the chat template leaves out message {number + 1}, of the {role}. "
                        f"{another}{moved}"
                    )
            if _reasons(message) and is_learnt(message) and (number, "thought") not in places:
                notes.count("the chat template leaves out the reasoning of {} answer(s)", 1)
                if number == last and self.template.adapts and not notes.faults:
                    notes.refuse(
                        f"{where}: the chat template has no place for the reasoning of the last "
                        f"answer, so it would not be learnt. {another}"
                    )

    def _answers(self, messages: list[Message], text: str, places: Places) -> Chat:
        ends: dict[int, list[int]] = {}
        for (number, _), place in places.items():
            ends.setdefault(number, []).append(place)
        chat, cursor, role = Chat(text, [], []), 0, ""
        # The first place of anything after each message bounds the search for its stop token.
        limits = [len(text)] * (len(messages) + 1)
        for number in reversed(range(len(messages))):
            is_placed = number in ends and messages[number]["role"] != "system"
            limits[number] = min(ends[number]) if is_placed else limits[number + 1]
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                if number in ends and max(ends[number]) <= limits[number + 1]:
                    cursor = max(cursor, *ends[number])
                role = message["role"]
                continue
            start = self._start(
                text, cursor, role, limits[number], message, places.get((number, "text"))
            )
            after = max([start, *ends.get(number, ())])
            is_continued = (
                messages[number + 1 : number + 2] and messages[number + 1]["role"] == "assistant"
            )
            cursor, is_rewritten = self._end(
                text, after, limits[number + 1], message, bool(is_continued)
            )
            if is_learnt(message):
                if start < 0 or cursor < 0:
                    raise self._unplaced(number, start < 0, message)
                chat.answers.append((start, cursor))
                chat.rewritten.extend([cursor - 1] if is_rewritten else [])
            cursor, role = max(cursor, after), "assistant"
        return chat

    def _start(
        self, text: str, cursor: int, role: str, limit: int, message: Message, end: int | None
    ) -> int:
        """Just after the header; or where there is none, at the answer's own text. Else -1."""
        always, prompted = self.template.header_after(role)
        found = text.find(always, cursor, limit) if role else -1
        if found >= 0:
            start = found + len(always)
            return (
                start + len(prompted)
                if prompted and text.startswith(prompted, start, limit)
                else start
            )
        if role == "assistant":  # The template has made one turn of the two.
            return cursor
        own = _split_at_label(message["content"])[0].lstrip()
        return end - len(own) if end is not None and text.endswith(own, cursor, end) else -1

    def _end(
        self, text: str, after: int, limit: int, message: Message, is_continued: bool
    ) -> tuple[int, bool]:
        """Just after the stop token, and whether the template has replaced that. Else -1."""
        stop, plain = self._stop_of(message), self.template.stop
        tokens = [*stop[:2], *plain[:2]] if stop and plain else []
        found = [(at, token) for token in tokens if (at := text.find(token, after, limit)) >= 0]
        # A call's own stop may follow a token that would end an answer.
        if found := [each for each in found if stop and each[1] in stop[:2]] or found:
            at, token = min(found)
            return at + len(token), self.template.adapts and token not in self.stop_tokens(True)
        if is_continued or not self.template.adapts:
            return after + len(_split_at_label(message["content"])[1].rstrip()), False
        return -1, False

    def stop_tokens(self, has_calls: bool) -> list[str]:
        stops = [self.template.stop, self.template.call_stop if has_calls else None]
        return [stop.token for stop in stops if stop]

    def _stop_of(self, message: Message) -> Stop | None:
        return self.template.call_stop if "tool_calls" in message else self.template.stop

    def _prompts_a_thought(self) -> bool:
        """Then the model does write its reasoning, though the template hides it once written."""
        return (
            self.template.adapts
            and self.template.header_after("user").prompted.strip() == "<think>"
        )

    def _unplaced(self, number: int, lacks_start: bool, message: Message) -> InputError:
        if lacks_start:
            problem = f"the chat template does not show where message {number + 1} begins"
        elif self.template.stop is None:
            problem = (
                f"the chat template ends an answer with {self.template.ending()!r}, which holds no "
                "token of this tokenizer to stop at"
            )
        else:
            problem = f"the chat template writes no token that ends message {number + 1}"
        return InputError(f"{problem}. Set another {Setting('chat_template')}")


def _parts_of(message: Message) -> tuple[str, str]:
    """Its inline reasoning, up to the closing tag; and the rest of its content."""
    thought, tag, rest = message["content"].rpartition("</think>")
    return (thought, rest) if tag and message["role"] == "assistant" else ("", message["content"])


def _reasons(message: Message) -> bool:
    inline = _parts_of(message)[0].replace("<think>", "")
    return bool(inline.strip() or str(message.get("reasoning_content", "")).strip())


def _with_kept_thought(message: Message) -> Message:
    """With a closing tag that the template does not know, and so does not cut at."""
    thought, rest = _parts_of(message)
    thought = message.get("reasoning_content") or thought.replace("<think>", "")
    plain = {key: value for key, value in message.items() if key != "reasoning_content"}
    return plain | {"content": f"<think>\n{thought.strip()}\n{KEPT_THOUGHT}\n\n{rest.lstrip()}"}


def _split_at_label(text: str) -> tuple[str, str]:
    body = text.rstrip()
    ending = ENDING.search(body, max(len(body) - 40, 1))
    end = ending.start() if ending else len(body)
    return text[:end], text[end:]


def _labelled(message: Message, number: int) -> Message:
    def label(text: str, part: str) -> str:
        return f"Zq{number}{part}qZ".join(_split_at_label(text)) if text.strip() else text

    labelled = dict(message)
    thought, rest = _parts_of(message)
    content = message["content"]
    if KEPT_THOUGHT in content:
        labelled["content"] = label(
            content.replace(KEPT_THOUGHT, f"Zq{number}thoughtqZ{KEPT_THOUGHT}"), "text"
        )
    elif rest is not content:
        has_thought = thought.replace("<think>", "").strip()
        labelled["content"] = (
            f"{label(thought, 'thought') if has_thought else thought}</think>{label(rest, 'text')}"
        )
    else:
        labelled["content"] = label(content, "text")
    if "reasoning_content" in message:
        labelled["reasoning_content"] = label(str(message["reasoning_content"]), "thought")
    if calls := message.get("tool_calls"):
        labelled["tool_calls"] = [
            _renamed(call, f"Zq{number}call{n}qZ") for n, call in enumerate(calls)
        ]
    return labelled


def _renamed(call: dict[str, Any], label: str) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": _renamed(call["function"], label)}
    return call | {"name": f"{call.get('name')}{label}"}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Each call gets nine letters and digits, and its result that id and the tool's name."""
    changed, waiting, count = [], [], 0
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            waiting = [
                (call.get("id"), f"call{count + n:05d}", call) for n, call in enumerate(calls)
            ]
            message["tool_calls"] = [call | {"id": new} for _, new, call in waiting]
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            own = [each for each in waiting if each[0] == message.get("tool_call_id")] or waiting
            waiting.remove(own[0])
            message |= {"tool_call_id": own[0][1], "name": own[0][2]["function"]["name"]}
        changed.append(message)
    return changed


def _by_marks(answers: list[Span], marks: list[Span], places: Places) -> list[Span]:
    """Each answer is what the template marks, with its reasoning and its stop token in any case."""
    starts, parts, spans = [start for start, _ in marks], sorted(places.values()), []
    for start, end in answers:
        near = marks[max(bisect_left(starts, start) - 1, 0) : bisect_left(starts, end)]
        if inside := [mark for mark in near if mark[1] > start]:
            skips_a_part = bisect_left(parts, start + 1) < bisect_left(parts, inside[0][0])
            start, end = start if skips_a_part else inside[0][0], max(end, inside[-1][1])
        spans.append((start, end))
    return spans
