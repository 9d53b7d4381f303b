"""Records -> token ids, which of them count for the loss, and where long ones are split."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.datamodules.lm.chat import ChatWriter, Span
from lightning_collate.datamodules.lm.tokenizer import build_tokenizer
from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.records import Notes, Record
from lightning_collate.readers.tables.rows import PART_SEPARATOR
from lightning_collate.storage.prepared import Schema

SHOWN_CHARACTERS = 200
MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


class Written(NamedTuple):
    """A record as one text."""

    text: str
    answers: list[Span] | None  # `None` for a document, of which every token counts
    begins: bool = True  # with the tokenizer's BOS; a chat template writes its own
    ends: bool = True  # with EOS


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
    """A document is split to fit `document_length`, and any sample to fit `max_length`."""

    def __init__(self, schema: Schema, document_length: int, max_length: int) -> None:
        self.schema, self.document_length, self.max_length = schema, document_length, max_length
        self.tokenizer = build_tokenizer(schema["tokenizer"])
        self.chat = ChatWriter(self.tokenizer)
        probe = self.tokenizer.backend_tokenizer.encode("a")
        self.first_ids = probe.ids[: probe.special_tokens_mask.index(0)]  # BOS, where it adds one

    def columns(self, records: list[Record], notes: Notes) -> dict[str, Any]:
        written = [self._written(record, notes) for record in records]
        # A text is tokenised whole: the model's own tokens may span the prompt's end.
        encodings = self.tokenizer.backend_tokenizer.encode_batch(
            [each.text for each in written], add_special_tokens=False
        )
        ids, counted = zip(*map(self._tokens, written, encodings), strict=True)
        spelt = sum(bool(self.chat.special_token.search(t)) for t in texts_in(records))
        notes.count("{} text(s) spell a special token, which is read as that token", spelt)
        return {
            "ids": list(ids),
            "counted": list(counted),
            "pieces": [self._pieces(*pair, notes) for pair in zip(written, counted, strict=True)],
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
            chat = json.loads(record.target) | {"where": record.where}
            for name in () if is_prompt else self.chat.left_out(**chat):
                notes.count(f"the chat template leaves out the {name} of {{}} conversation(s)", 1)
            return self._chat(**chat, is_prompt=is_prompt)
        kind = kinds[0] if is_prompt else kind_of(record, self.schema["as_chat"])
        if kind == "text":
            ends = not (is_prompt or extra.get("unfinished"))
            begins = not extra.get("continued")
            return Written(record.input, [] if is_prompt else None, begins, ends)
        answer = "" if is_prompt else str(record.target)
        if kind == "chat":
            turns = {"system": extra.get("system"), "user": record.input, "assistant": answer}
            messages = [{"role": role, "content": text} for role, text in turns.items() if text]
            return self._chat(messages, None, record.where, is_prompt)
        prompt = PART_SEPARATOR.join(filter(None, [extra.get("system"), record.input]))
        prompt += self.schema["separator"]
        start = len(prompt.rstrip(" "))  # a space is part of the token that follows it
        if is_prompt:
            return Written(prompt[:start], [], ends=False)
        return Written(prompt + answer, [(start, len(prompt + answer))])

    def _chat(self, messages: list[Any], tools: Any, where: str, is_prompt: bool) -> Written:
        if is_prompt:
            return Written(self.chat.render(messages, tools, where, prompt=True), [], False, False)
        return Written(*self.chat.with_answers(messages, tools, where), False, False)

    def _tokens(self, written: Written, encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        ids, eos = encoding.ids, self.tokenizer.eos_token_id
        counted = np.full(len(ids), written.answers is None)
        if written.answers:
            starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), int).reshape(-1, 2).T
            for start, end in written.answers:
                counted |= (ends > start) & (starts < end)
        has_first = not written.begins or ids[: len(self.first_ids)] == self.first_ids
        first = [] if has_first else self.first_ids
        last = [eos] * (written.ends and ids[-1:] != [eos])
        counts_last = [written.answers != []] * len(last)
        counted = np.concatenate([np.zeros(len(first)), counted, counts_last]).astype(np.uint8)
        counted[:1] = 0  # nothing comes before it to predict it from
        return np.array(first + ids + last, np.int32), counted

    def _pieces(self, written: Written, counted: np.ndarray, notes: Notes) -> np.ndarray:
        """Rows of start, stop and counted tokens.

        Neighbours share one token, which the first predicts and the second starts from.
        """
        length, is_document = len(counted), written.answers is None
        limit = self.document_length if is_document else self.max_length
        spans = [(start, min(start + limit, length)) for start in range(0, length - 1, limit - 1)]
        if not is_document:  # from the end, so that the last answer has as much context as fits
            spans = [(length - stop, length - start) for start, stop in reversed(spans)]
        pieces = np.array([(a, b, counted[a + 1 : b].sum()) for a, b in spans], np.int64)
        pieces = pieces.reshape(-1, 3)
        if written.answers != []:
            what = "document(s)" if is_document else "sample(s) with answers"
            notes.count(f"split {{}} {what} of over {limit} tokens", len(pieces) > 1)
            unused = sum(b - a - 1 for a, b, count in pieces.tolist() if not count)
            notes.count("left out {} prompt token(s), in pieces that hold no answer", unused)
        return pieces[pieces[:, 2] > 0]

    def _prompt_length(self, written: Written, counted: np.ndarray) -> int:
        if written.answers is None:
            return len(counted) - written.ends
        return last_answer_start(counted) if counted.any() else len(counted)


def last_answer_start(counted: np.ndarray) -> int:
    return int(np.flatnonzero(counted[1:] > counted[:-1])[-1]) + 1
