"""Writes a conversation with a chat template, and finds the assistant's answers in the text."""

import re
from itertools import product
from typing import Any

from jinja2 import TemplateError

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.chats import Message, is_learnt

Span = tuple[int, int]  # of characters
MARK = "@@the answer is here@@"
REASONING = ("reasoning_content", "reasoning", "thinking")
# How other trainers mark an answer that is not to be learnt.
FOREIGN_MASKS = {"train": False, "training": False, "loss": False, "masked": True}


class ChatWriter:
    """Few templates mark their answers, so we find them by rendering parts of the conversation."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self.special_token = re.compile("|".join(map(re.escape, special)))
        self._end_of_turn = re.compile(rf"\s*({self.special_token.pattern})")

    def render(self, messages: list[Message], tools: Any, where: str, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next answer would begin."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{where} is a conversation, and the tokenizer has no chat template: set "
                f"{Setting('chat_template', 'plain')}, or name a Jinja file there"
            )
        plain = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                plain, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"{where}: the chat template refuses it: {error}") from None

    def with_answers(
        self, messages: list[Message], tools: Any, where: str
    ) -> tuple[str, list[Span]]:
        """The text, and the span of each answer with the token that ends its turn."""
        text = self.render(messages, tools, where)
        without_calls = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
        if without_calls != messages and self.render(without_calls, tools, where) == text:
            raise InputError(f"{where} has tool calls, which the chat template leaves out")
        turns = [turn for turn, message in enumerate(messages) if is_learnt(message)]
        for turn, (key, value) in product(turns, FOREIGN_MASKS.items()):
            if messages[turn].get(key) == value:
                raise InputError(
                    f'{where}: message {turn + 1} has "{key}": {str(value).lower()}, and would be '
                    'trained on all the same. Write "weight": 0 to make it context only'
                )
        spans = [
            self._by_prefixes(text, messages[: turn + 1], tools, where)
            or self._by_mark(text, messages, turn, tools, where)
            for turn in turns
        ]
        return text, spans

    def left_out(self, messages: list[Message], tools: Any, where: str) -> list[str]:
        """Which of `tools` and the messages' reasoning the template does not write."""
        names = [key for key in REASONING if any(message.get(key) for message in messages)]
        if not (names or tools):
            return []
        text = self.render(messages, tools, where)
        without = [{k: v for k, v in m.items() if k not in names} for m in messages]
        lost = names if names and self.render(without, tools, where) == text else []
        return lost + ["tools"] * bool(tools and self.render(messages, None, where) == text)

    def end_of_turn(self) -> str | None:
        """The special token that follows an answer, which need not be the tokenizer's EOS."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        found = self._end_of_turn.match(self.render(chat, None, "a greeting").partition(MARK)[2])
        return found[1] if found else None

    def _by_prefixes(
        self, text: str, messages: list[Message], tools: Any, where: str
    ) -> Span | None:
        """What an answer adds to the prompt before it, if the template only ever appends."""
        if len(messages) == 1:
            return None
        before = self.render(messages[:-1], tools, where, prompt=True)
        after = self.render(messages, tools, where)
        if (
            text.startswith(after)
            and after.startswith(before)
            and len(before) < len(after.rstrip())
        ):
            return len(before), len(after.rstrip())
        return None

    def _by_mark(
        self, text: str, messages: list[Message], turn: int, tools: Any, where: str
    ) -> Span:
        """What changes when the answer is replaced, for a template that rewrites earlier turns."""
        marked = [
            {"role": "assistant", "content": MARK} if n == turn else m
            for n, m in enumerate(messages)
        ]
        before, found, after = self.render(marked, tools, where).partition(MARK)
        if not (found and text.startswith(before) and text[len(before) :].endswith(after)):
            raise InputError(
                f"{where}: message {turn + 1} cannot be found in what the chat template writes, so "
                f"its loss cannot be told from the prompt's. Set another {Setting('chat_template')}"
            )
        end = len(text) - len(after)
        closing = self._end_of_turn.match(text, end)
        return len(before), closing.end() if closing else end
