"""What must hold of a conversation, on every template that the installed trl ships.

Each answer and call counts, as the model would write it. A token that stops generation counts after
each. No token of a user, system or tool counts. A template on which that cannot hold is refused.
"""

import copy
import functools
import importlib.util
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lightning_collate as lc
from lightning_collate.datamodules.lm.chat import ChatWriter
from lightning_collate.datamodules.lm.template import ChatTemplate
from lightning_collate.readers.chats import as_messages, chat_record
from lightning_collate.readers.records import Notes

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
TOKEN = re.compile(
    r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]"
)
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "SCHEMA"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "SCHEMA",
            "parameters": PORT | {"required": ["port"]},
        },
    }
]


def user(text):
    return {"role": "user", "content": f"USER {text}"}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*ports):
    functions = ({"name": "tide", "arguments": json.dumps({"port": port})} for port in ports)
    calls = [
        {"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return answer(None, tool_calls=calls)


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": "RESULT 3 m"}


# A chat, and the words that each of its learnt turns must hold.
CHATS = {
    "plain": ([user("hi"), answer("Alpha")], [["Alpha"]]),
    "turns": (
        [
            user("a"),
            answer("Alpha\n"),
            user("b\n"),
            answer("SKIPPED", weight=0),
            user("c"),
            answer("a"),
        ],
        [["Alpha"], ["a"]],
    ),
    "system": ([{"role": "system", "content": "SYSTEM"}, user("hi"), answer("Alpha")], [["Alpha"]]),
    "call": ([user("tide?"), call("Elmport")], [["tide", "Elmport"]]),
    "tool": (
        [user("tide?"), call("Elmport"), result(0), answer("Alpha"), user("so?"), answer("Beta")],
        [["tide", "Elmport"], ["Alpha"], ["Beta"]],
    ),
    "two calls": (
        [user("tides?"), call("Elmport", "Ashbay"), result(0), result(1), answer("Alpha")],
        [["Elmport", "Ashbay"], ["Alpha"]],
    ),
    "reasoning": (
        [
            user("a"),
            answer("Alpha", reasoning_content="Early"),
            user("b"),
            answer("Beta", thinking="Late"),
        ],
        [["Alpha"], ["Late", "Beta"]],
    ),
    "inline": ([user("a"), answer("<think>\nLate\n</think>\n\nBeta")], [["Late", "Beta"]]),
}


def tokenizer_for(template):
    """Bytes, and what a vendor's tokenizer would have as special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)
    source = re.sub(r"""['"]\s*[+~]\s*['"]""", "", template)
    tokenizer.add_tokens([t for t in TOKEN.findall(source) if not set(t) & set("'\"{")], True)
    return tokenizer


@functools.cache
def outcomes(file):
    """For each chat: what is learnt of each turn, or why it is refused."""
    writer, found = ChatWriter(ChatTemplate(tokenizer_for(file.read_text()))), {}
    for name, (messages, _) in CHATS.items():
        tools = TOOLS if "tide" in str(messages) else []
        chat = json.loads(chat_record(as_messages(messages, "a"), tools, "a", True).target)
        try:
            written = writer.written(**chat, where="a", notes=(notes := Notes()))
        except lc.InputError as error:
            found[name] = str(error)
            continue
        turns = [written.text[start:end] for start, end in written.answers]
        stop = writer.template.stop
        turns = [
            turn.rstrip().removesuffix(stop.in_history) + stop.token
            if written.rewritten and turn.rstrip().endswith(stop.in_history)
            else turn
            for turn in turns
        ]
        found[name] = notes.faults[0] if notes.faults else turns
    return found, writer.stop_tokens(True)


@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_a_template_teaches_what_a_chat_means_or_is_refused_for_a_true_reason(file):
    found, stops = outcomes(file)
    assert isinstance(found["plain"], list) and isinstance(found["turns"], list)
    for name, (_, expected) in CHATS.items():
        if isinstance(turns := found[name], str):
            assert is_true(turns, name, file.read_text()), (name, turns)
            continue
        assert len(turns) == len(expected), (name, turns)
        for turn, words in zip(turns, expected, strict=True):
            assert all(word in turn for word in words), (name, turn)
            assert not re.search(r"USER|SYSTEM|RESULT|SCHEMA|SKIPPED|\\\"|\{'port'", turn), (
                name,
                turn,
            )
            assert turn.rstrip().endswith(tuple(stops)), (name, turn)
            before = turn[: turn.rindex(words[-1])]
            assert not any(stop in before for stop in stops), (name, turn)


def is_true(refusal, name, template):
    """Judged by what transformers renders, in either form of a call, and not by our own probes."""
    texts = []
    for parse in (json.loads, str):
        messages = copy.deepcopy(CHATS[name][0])
        for message in messages:
            message["content"] = message["content"] or ""
            for function in (each["function"] for each in message.get("tool_calls", ())):
                function["arguments"] = parse(function["arguments"])
        with suppress(Exception):
            texts.append(tokenizer_for(template).apply_chat_template(messages, tokenize=False))
    if "the chat template refuses it" in refusal:
        return not texts
    if "no token that ends" in refusal:  # DeepSeek-R1 closes a turn only after a second call.
        return name in ("call", "tool") and "ns.is_first" in template
    missing = {"first of its tool": "Ashbay", "its tool calls": "Elmport", "reasoning": "Late"}
    missing |= {"of the system": "SYSTEM", "of the tool": "RESULT"}
    word = next(word for reason, word in missing.items() if reason in refusal)
    return not any(word in text for text in texts)


if __name__ == "__main__":  # Prints the manual's table.
    for chat in CHATS:
        found = (outcomes(file)[0][chat] for file in TEMPLATES)
        print(chat, Counter("refused" if isinstance(each, str) else "pass" for each in found))
