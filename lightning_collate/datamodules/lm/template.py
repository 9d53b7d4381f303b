"""What a chat template wants of a conversation, and how it begins and ends a turn.

All of it is learnt by rendering a few tiny chats, whose texts are words that nothing else has.
"""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.chats import REASONING_KEYS, Message

Span = tuple[int, int]  # of characters
ASKED, ANSWER, AGAIN, LAST, RESULT, VALUE, THOUGHT = (
    f"Zq{word}qZ" for word in ("asked", "answer", "again", "last", "result", "value", "thought")
)
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
FUNCTION = {
    "name": "probe",
    "description": "A tool.",
    "parameters": PARAMETERS | {"required": ["key"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "type": "function",
    "id": "call00001",
    "function": {"name": "probe", "arguments": {"key": VALUE}},
}
MARKS = re.compile(r"\{%-?\s*generation\s*-?%\}")
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # what a template's own tokens look like


class Dialect(NamedTuple):
    """The form in which a template takes a message."""

    has_parts: bool = False  # The content is a list of parts.
    arguments_as_text: bool = False
    no_content: str | None = ""  # beside a call
    reasoning_key: str | None = None


class Header(NamedTuple):
    """What lies between the text of a message and the answer to it."""

    always: str
    prompted: str  # It goes on so in a prompt to generate from, and in some answers.


class Stop(NamedTuple):
    """The token that a model writes to end its turn."""

    token: str
    in_history: str  # what the template writes for it once the conversation has gone on
    is_next_role: bool = False  # It begins the next message, so a last turn lacks it.


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _answer(text: str, **more: Any) -> Message:
    return {"role": "assistant", "content": text, **more}


PLAIN = [_user(ASKED), _answer(ANSWER), _user(AGAIN), _answer(LAST)]
RETURNED = {"role": "tool", "content": RESULT, "name": "probe", "tool_call_id": CALL["id"]}
CALLING = [_user(ASKED), _answer("", tool_calls=[CALL]), RETURNED, _answer(LAST)]


class ChatTemplate:
    """A tokenizer's. Without `adapts`, it is given messages as they are."""

    def __init__(self, tokenizer: Any, adapts: bool = True) -> None:
        self.tokenizer, self.adapts = tokenizer, adapts
        added = list(tokenizer.added_tokens_decoder.values())
        self.special_token = _any_of([token.content for token in added if token.special])
        self._added_token = _any_of([token.content for token in added if token.content.strip()])

    def render(
        self,
        messages: list[Message],
        tools: Any = None,
        *,
        prompt: bool = False,
        variables: Any = None,
    ) -> str:
        """With `prompt`, the text ends where the assistant's next answer would begin."""
        return self._render(messages, tools, self.dialect, prompt, variables)

    def marked_spans(self, messages: list[Message], tools: Any, variables: Any) -> list[Span]:
        """What the template itself marks as the assistant's, with `{% generation %}`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.tokenizer.get_chat_template(None, tools)
        if not (self.adapts and MARKS.search(template)):
            return []
        rendered: Any = render_jinja_template(
            [[_in_dialect(message, self.dialect) for message in messages]],
            tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self.tokenizer.special_tokens_map | (variables or {}),
        )
        return rendered[1][0]

    @cached_property
    def dialect(self) -> Dialect:
        if not self.adapts:
            return Dialect()
        dialect = Dialect(
            has_parts=LAST not in self._tried(PLAIN, Dialect())
            and LAST in self._tried(PLAIN, Dialect(True))
        )
        for key in REASONING_KEYS:
            if THOUGHT in self._tried([PLAIN[0], _answer(LAST, **{key: THOUGHT})], dialect):
                dialect = dialect._replace(reasoning_key=key)
                break
        for as_text, no_content in ((False, ""), (True, ""), (False, None), (True, None)):
            tried = dialect._replace(arguments_as_text=as_text, no_content=no_content)
            text = self._tried(CALLING[:2], tried, TOOLS)
            # Neither Python's own spelling of an object, nor JSON within JSON.
            if VALUE in text and "{'key'" not in text and f'\\"{VALUE}' not in text:
                return tried
        return dialect

    @cached_property
    def writes_calls(self) -> bool:
        return VALUE in self._tried(CALLING[:2], self.dialect, TOOLS)

    @cached_property
    def writes_tools(self) -> bool:
        return "probe" in self._tried(PLAIN[:2], self.dialect, TOOLS)

    @cached_property
    def stop(self) -> Stop | None:
        """That of an answer; `None` if the template writes no token of this tokenizer for it."""
        final = self.render(PLAIN[:2]).partition(ANSWER)[2]
        history = _between(self._tried(PLAIN, self.dialect), ANSWER, AGAIN) or final
        closing = commonprefix([final, history])
        if (eos := self.tokenizer.eos_token) in closing:
            return Stop(eos, eos)
        # Some templates always end with a prompt, whose first token any message begins with.
        rest = final[len(closing) :].strip()
        is_prompted = rest and self.header_after("user").always.rstrip().endswith(rest)
        if tokens := self._tokens_in(closing):
            token = tokens[0 if is_prompted else -1]
            return Stop(token, token)
        own, later = self._tokens_in(final), self._tokens_in(history)
        if own:
            return Stop(own[0], later[0] if later else own[0])
        is_next_role = (
            self.adapts and later and not final.strip() and history.lstrip().startswith(later[0])
        )
        return Stop(later[0], later[0], is_next_role=True) if is_next_role else None

    @cached_property
    def call_stop(self) -> Stop | None:
        """That of a turn that ends in a tool call."""
        if not (self.stop and self.writes_calls):
            return self.stop
        final = self._tried(CALLING[:2], self.dialect, TOOLS).rpartition(VALUE)[2]
        history = _between(self._tried(CALLING, self.dialect, TOOLS), VALUE, RESULT)
        if self.stop.token in final:
            return self.stop
        if self.stop.is_next_role:
            later = self._tokens_in(history[len(commonprefix([final.rstrip(), history])) :])
            return Stop(later[0], later[0], is_next_role=True) if later else self.stop
        own = self._tokens_in(final)
        twice = self._tried([PLAIN[0], _answer("", tool_calls=[CALL, CALL])], self.dialect, TOOLS)
        parts_calls = own and own[-1] in "".join(twice.split(VALUE)[1:-1])
        return Stop(own[-1], own[-1]) if own and not parts_calls else self.stop

    def header_after(self, role: str) -> Header:
        return self._headers.get(role, Header("", ""))

    def markers(self) -> list[str]:
        """What looks like a token of the template's own."""
        texts = self._tried(PLAIN, self.dialect), self._tried(CALLING, self.dialect)
        return list(dict.fromkeys(MARKER.findall("".join(texts))))

    def ending(self) -> str:
        """What follows an answer, for a message."""
        return _between(self._tried(PLAIN, self.dialect), ANSWER, AGAIN)

    @cached_property
    def _headers(self) -> dict[str, Header]:
        system = {"role": "system", "content": ASKED}
        probes = {
            "user": ([PLAIN[0]], ASKED, None),
            "system": ([system], ASKED, None),
            "tool": (CALLING[:3], RESULT, TOOLS),
        }
        headers = {}
        for role, (before, word, tools) in probes.items():
            prompted = self._tried(before, self.dialect, tools, prompt=True).rpartition(word)[2]
            reasoned = _answer(ANSWER, reasoning_content=THOUGHT)
            chats = [*before, _answer(ANSWER)], [*before, *PLAIN[1:]], [*before, reasoned]
            texts = (self._tried(chat, self.dialect, tools) for chat in chats)
            gaps = [_between(text, word, ANSWER) for text in texts if ANSWER in text]
            always = re.sub(r"<[^<>]*$", "", commonprefix([prompted, *gaps]))  # Not half a tag.
            headers[role] = Header(always, prompted[len(always) :])
        # Where an answer follows an answer, the first has ended its own turn.
        unprompted = self._tried([PLAIN[0]], self.dialect).rpartition(ASKED)[2]
        always, prompted = headers["user"]
        return headers | {
            "assistant": Header(always[len(commonprefix([always, unprompted])) :], prompted)
        }

    def _tokens_in(self, text: str) -> list[str]:
        return self.special_token.findall(text) or self._added_token.findall(text)

    def _tried(
        self, messages: list[Message], dialect: Dialect, tools: Any = None, prompt: bool = False
    ) -> str:
        with suppress(InputError):
            return self._render(messages, tools, dialect, prompt, None)
        return ""

    def _render(
        self, messages: list[Message], tools: Any, dialect: Dialect, prompt: bool, variables: Any
    ) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "it is a conversation, and the tokenizer has no chat template: set "
                f"{Setting('chat_template', 'plain')}, or name a Jinja file there"
            )
        try:
            return self.tokenizer.apply_chat_template(
                [_in_dialect(message, dialect) for message in messages],
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                **variables or {},
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"the chat template refuses it: {error}") from None


def _in_dialect(given: Message, dialect: Dialect) -> Message:
    message = {key: value for key, value in given.items() if key != "weight"}
    if dialect.reasoning_key and "reasoning_content" in message:
        message[dialect.reasoning_key] = message.pop("reasoning_content")
    if "tool_calls" in message and dialect.arguments_as_text:
        message["tool_calls"] = [
            call
            | {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            }
            for call in message["tool_calls"]
        ]
    if "tool_calls" in message and not message["content"]:
        message["content"] = dialect.no_content
    if dialect.has_parts and message["content"] is not None:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _between(text: str, first: str, second: str) -> str:
    """From the last `first` before `second`. It is empty if either is missing."""
    before, found, _ = text.partition(second)
    return before.rpartition(first)[2] if found and first in before else ""


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@lru_cache(maxsize=1)
def template_of(tokenizer: Any, adapts: bool) -> ChatTemplate:
    """The same object for each chunk of records, so that a template is probed once."""
    return ChatTemplate(tokenizer, adapts)
