"""Records -> token ids, which of them count for the loss, and what becomes of long ones."""

import heapq
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.datamodules.lm.chat import ChatWriter
from lightning_collate.datamodules.lm.template import Span, template_of
from lightning_collate.datamodules.lm.tokenizer import build_tokenizer
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.records import Dropped, Notes, Record
from lightning_collate.readers.tables.rows import PART_SEPARATOR
from lightning_collate.storage.prepared import Schema

SHOWN_CHARACTERS = 200
COUNTS_AS_STOP = 2  # in the column `counted`, beside 0 and 1
LONGEST_ANSWERS = 50
MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


class Written(NamedTuple):
    """A record as one text."""

    text: str
    answers: list[Span] | None  # `None` for a document, of which every token counts
    begins: bool = True  # with the tokenizer's BOS; a chat template writes its own
    ends: bool = True  # with EOS
    rewritten: Sequence[int] = ()  # the characters at which the label is the answer's stop token


def kind_of(record: Record, as_chat: bool) -> str:
    if record.target is None:
        return "text"
    return "chat" if as_chat or (record.extra or {}).get("chat") else "pair"


def texts_in(records: Sequence[Record]) -> Iterator[str]:
    """What a tokenizer is trained on."""
    for record in records:
        if (record.extra or {}).get("chat"):
            messages = json.loads(record.target)["messages"]
            yield from (f"{message['role']}:\n{message['content']}" for message in messages)
        else:
            yield from (str(text) for text in record[:2] if text is not None)


def has_calls(records: Sequence[Record]) -> bool:
    return any((r.extra or {}).get("chat") and '"tool_calls"' in r.target for r in records)


def longest_answers(records: Sequence[Record]) -> list[str]:
    """By their characters, each with its reasoning and calls."""

    def answers(record: Record) -> list[str]:
        if not (record.extra or {}).get("chat"):
            return [] if record.target is None else [str(record.target)]
        turns = (m for m in json.loads(record.target)["messages"] if m["role"] == "assistant")
        return [" ".join(map(str, turn.values())) for turn in turns]

    return heapq.nlargest(LONGEST_ANSWERS, chain.from_iterable(map(answers, records)), key=len)


def refuse_unread_chats(records: Sequence[Record]) -> None:
    """A table's lone column is text, unless its header is seen to name conversations."""
    chats = [r for r in records if r.target is None and MESSAGE_LIST.match(str(r.input))]
    if 2 * len(chats) > len(records):
        raise InputError(
            f"{chats[0].where} is a conversation, and would be learnt as plain text. Put these in "
            f"a column called messages (in a CSV file, set {Setting('header', True)}), or set "
            f"{Setting('text_column')} if it is meant so"
        )


def usual_separator(records: Sequence[Record]) -> str:
    """A line end, unless most pairs bring white space of their own."""
    seams = [r.input[-1:] + str(r.target)[:1] for r in records if kind_of(r, False) == "pair"]
    spaced = Counter(any(map(str.isspace, seam)) for seam in seams)
    return "" if spaced[True] > spaced[False] else "\n"


class RecordEncoder:
    """A document is split to fit `document_length`, and any other sample cut at `max_length`."""

    def __init__(self, schema: Schema, document_length: int, max_length: int, adapts: bool) -> None:
        self.schema, self.document_length, self.max_length = schema, document_length, max_length
        self.tokenizer, self.adapts = build_tokenizer(schema["tokenizer"]), adapts
        self.template = template_of(self.tokenizer, adapts)
        self.chat = ChatWriter(self.template)
        probe = self.tokenizer.backend_tokenizer.encode("a")
        self.first_ids = probe.ids[: probe.special_tokens_mask.index(0)]  # BOS, where it adds one

    def columns(self, records: list[Record], notes: Notes) -> dict[str, Any]:
        written = [self._written(record, notes) for record in records]
        # A text is tokenised whole: the model's own tokens may span the prompt's end.
        encodings = self.tokenizer.backend_tokenizer.encode_batch(
            [each.text for each in written], add_special_tokens=False
        )
        ids, counted = zip(*map(self._tokens, written, encodings), strict=True)
        spelt = sum(bool(self.template.special_token.search(t)) for t in texts_in(records))
        notes.count("{} text(s) spell a special token, which is read as that token", spelt)
        return {
            "ids": list(ids),
            "counted": list(counted),
            "pieces": [
                self._pieces(*each, notes) for each in zip(records, written, counted, strict=True)
            ],
            "prompt_length": list(map(self._prompt_length, written, counted)),
            "input.text": [record.input.strip()[:SHOWN_CHARACTERS] for record in records],
        }

    def _written(self, record: Record, notes: Notes) -> Written:
        if not isinstance(record.input, str):
            raise InputError(f"{record.where} is a {type(record.input).__name__}, not a text")
        extra, kinds = record.extra or {}, self.schema["kinds"]
        is_prompt = extra.get("prompt") or (record.target is None and "text" not in kinds)
        if is_prompt and not record.input.strip():
            return Written("", [])
        if extra.get("chat"):
            return self._chat(json.loads(record.target), record.where, is_prompt, notes)
        kind = kinds[0] if is_prompt else kind_of(record, self.schema["as_chat"])
        if kind == "text":
            ends = not (is_prompt or extra.get("unfinished"))
            begins = not extra.get("continued")
            is_ended = (
                ends and self.adapts and record.input.rstrip().endswith(self.tokenizer.eos_token)
            )
            text = record.input.rstrip() if is_ended else record.input
            return Written(text, [] if is_prompt else None, begins, ends)
        answer = "" if is_prompt else str(record.target)
        if kind == "chat":
            turns = {"system": extra.get("system"), "user": record.input, "assistant": answer}
            messages = [{"role": role, "content": text} for role, text in turns.items() if text]
            return self._chat({"messages": messages, "tools": None}, record.where, is_prompt, notes)
        prompt = PART_SEPARATOR.join(filter(None, [extra.get("system"), record.input]))
        prompt += self.schema["separator"]
        start = len(prompt.rstrip(" "))  # a space is part of the token that follows it
        if is_prompt:
            return Written(prompt[:start], [], ends=False)
        if self.adapts and answer.rstrip().endswith(self.tokenizer.eos_token):
            answer = answer.rstrip()
        return Written(prompt + answer, [(start, len(prompt + answer))])

    def _chat(self, chat: dict[str, Any], where: str, is_prompt: bool, notes: Notes) -> Written:
        if is_prompt:
            return Written(self.chat.prompt(**chat, where=where), [], False, False)
        text, answers, rewritten = self.chat.written(**chat, where=where, notes=notes)
        return Written(text, answers, False, False, rewritten)

    def _tokens(self, written: Written, encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        ids, eos = encoding.ids, self.tokenizer.eos_token_id
        counted = np.full(len(ids), written.answers is None, np.uint8)
        if written.answers:
            starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), int).reshape(-1, 2).T
            for start, end in written.answers:
                counted[ends.searchsorted(start, "right") : starts.searchsorted(end)] = 1
            counted[ends.searchsorted(written.rewritten, "right")] = COUNTS_AS_STOP
        has_first = not written.begins or ids[: len(self.first_ids)] == self.first_ids
        first = [] if has_first else self.first_ids
        last = [eos] * (written.ends and ids[-1:] != [eos])
        counts_last = [written.answers != []] * len(last)
        counted = np.concatenate([np.zeros(len(first)), counted, counts_last]).astype(np.uint8)
        counted[:1] = 0  # nothing comes before it to predict it from
        return np.array(first + ids + last, np.int32), counted

    def _pieces(
        self, record: Record, written: Written, flags: np.ndarray, notes: Notes
    ) -> np.ndarray:
        """Rows of start, stop and counted tokens.

        Neighbours share one token, which the first predicts and the second starts from.
        """
        length, is_document, counted = len(flags), written.answers is None, flags > 0
        limit = self.document_length if is_document else self.max_length
        spans = [(start, min(start + limit, length)) for start in range(0, length - 1, limit - 1)]
        if is_document:
            notes.count(f"split {{}} document(s) of over {limit} tokens", len(spans) > 1)
        elif len(spans) > 1 and written.answers and self.adapts:
            spans = spans[:1]  # The rest would be learnt without its prompt.
            if counted[:limit].any():
                notes.count(f"cut {{}} sample(s) at max_length={limit}", 1)
                notes.count("left out {} answer token(s) beyond that", counted[limit:].sum())
            else:
                notes.drop(Dropped.NO_ROOM, record.where)
        elif len(spans) > 1:  # from the end, so that the last answer has as much context as fits
            spans = [(length - stop, length - start) for start, stop in reversed(spans)]
            notes.count(
                f"split {{}} sample(s) with answers of over {limit} tokens", bool(written.answers)
            )
        pieces = np.array([(a, b, counted[a + 1 : b].sum()) for a, b in spans], np.int64)
        pieces = pieces.reshape(-1, 3)
        return pieces[pieces[:, 2] > 0]

    def _prompt_length(self, written: Written, counted: np.ndarray) -> int:
        if written.answers is None:
            return len(counted) - written.ends
        return last_answer_start(counted > 0) if counted.any() else len(counted)


def last_answer_start(counted: np.ndarray) -> int:
    return int(np.flatnonzero(counted[1:] > counted[:-1])[-1]) + 1
