"""A language model's data, as people save it."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from lightning_collate.errors import InputError
from lightning_collate.readers.lm_data import open_lm_data, read_prompts
from lightning_collate.readers.records import LmOptions, Notes

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(data, **options):
    notes = Notes()
    found = list(open_lm_data(data, LmOptions(**options)).records(notes))
    return [record for _, record in found], notes, [split for split, _ in found]


def jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a b", "id": 3}, ("a b", None)),
        ({"anything": "a b"}, ("a b", None)),
        ({"prompt": "The sky is", "completion": " blue."}, ("The sky is", " blue.")),
        ({"Answer": 72, "Question": "q"}, ("q", "72")),
        ({"instruction": "do", "input": "this", "output": "ok", "text": "x"}, ("do\n\nthis", "ok")),
        ({"instruction": "do", "input": "", "output": "ok"}, ("do", "ok")),
        ({"instruction": "do", "context": "c", "response": "ok"}, ("do\n\nc", "ok")),
        ({"input": "a", "target": "b"}, ("a", "b")),
    ],
)
def test_texts_and_pairs_are_found_by_name(tmp_path, row, expected):
    [record], _, _ = read(jsonl(tmp_path / "a.jsonl", row))
    assert record[:3] == (*expected, f"{tmp_path}/a.jsonl:1")


def test_a_spreadsheets_export_is_read_and_what_is_unused_is_told(tmp_path):
    text = 'My data\r\n\r\nPrompt;Completion;Page\r\nq;"a\r\nb";5\r\n;;\r\nq2;;1\r\n'
    (tmp_path / "a.csv").write_bytes(text.encode("utf-8-sig"))
    records, notes, _ = read(tmp_path / "a.csv")
    assert [record[:2] for record in records] == [("q", "a\nb")]
    assert notes.dropped["blank prompt or completion"] == 1
    assert any("not using 'Page'" in choice for choice in notes.choices)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "Hi"},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"turns": [{"Role": m["role"].upper(), "Content": m["content"]} for m in CHAT]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_each_form_of_a_chat_gives_the_same_messages(tmp_path, row, suffix):
    path = jsonl(tmp_path / f"a.{suffix}", row)
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    [record], _, _ = read(path)
    messages = json.loads(record.target)["messages"]
    assert [{key: m[key] for key in ("role", "content")} for m in messages] == CHAT
    assert record.input == "Hi" and "weight" not in messages[1]


def test_tool_calls_keep_their_numbers_and_a_chat_with_nothing_to_learn_is_counted(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1, "b": "2"}}]}
    rows = [
        {"messages": [CHAT[0], call], "tools": [{"name": "add", "most": 2}]},
        {"messages": [CHAT[0], CHAT[1] | {"weight": 0}]},
        {"messages": CHAT[:1]},
    ]
    [record], notes, _ = read(jsonl(tmp_path / "a.jsonl", *rows))
    [made], [tool] = (
        [{"type": "function", "function": f} for f in each]
        for each in (call["tool_calls"], rows[0]["tools"])
    )
    expected = {
        "messages": [CHAT[0], call | {"content": "", "tool_calls": [made]}],
        "tools": [tool],
    }
    assert json.loads(record.target) == expected
    assert notes.dropped == {"no answer by the assistant": 2}


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "narrator", "content": "x"}, "has the role 'narrator'"),
        ({"role": "assistant"}, "has no content"),
        ({"role": "user", "content": [{"type": "image"}]}, "holds something other than text"),
        ({"role": "assistant", "content": "x", "weight": 0.5}, "has the weight"),
    ],
)
def test_a_wrong_message_is_named(tmp_path, message, fault):
    path = jsonl(tmp_path / "a.jsonl", {"messages": CHAT}, {"messages": [CHAT[0], message]})
    with pytest.raises(InputError, match=f"a.jsonl:2: message 2 {fault}"):
        read(path)


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "p", "solution": "s", "answer": "a"},
        {"chosen": CHAT, "rejected": CHAT},
        {"en": "a", "fr": "b"},
        {"text": "a", "output": "b"},
    ],
)
def test_every_choice_that_a_refusal_offers_reads_the_file(tmp_path, row):
    path = jsonl(tmp_path / "a.jsonl", row)
    with pytest.raises(InputError, match="Set `") as refusal:
        read(path)
    names = {"prompt_column": "source", "completion_column": "target"}
    for choice in refusal.value.choices:
        pairs = choice.items()
        assert len(read(path, **{names.get(key, key): value for key, value in pairs})[0]) == 1


def test_a_text_file_is_a_document_or_its_paragraphs_or_lines(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\r\none\r\n  two\r\n\r\n\r\nthree\r\n")
    texts = {
        unit: [record.input for record in read(tmp_path / "a.txt", documents=unit)[0]]
        for unit in ("file", "paragraph", "line")
    }
    assert texts == {
        "file": ["one\n  two\n\n\nthree"],
        "paragraph": ["one\n  two", "three"],
        "line": ["one", "two", "three"],
    }


def test_the_parts_of_a_long_file_are_all_of_it(tmp_path):
    text = "\n".join(f"line {n}" + "\n" * (n % 3) for n in range(100)).rstrip()
    (tmp_path / "a.txt").write_text(text)
    first, *rest = read(tmp_path / "a.txt", part_characters=50)[0]
    assert len(rest) > 10 and first.input + "".join(r.input[1:] for r in rest) == text
    assert ["unfinished" in r.extra for r in rest] == [True] * (len(rest) - 1) + [False]


def test_a_folder_of_texts_is_read_whole_unless_its_names_state_splits(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("the test.txt", "deep/b.md", "README.md", "index.json"):
        (tmp_path / name).write_text(name)
    records, _, splits = read(tmp_path)
    assert [r.input for r in records] == ["the test.txt", "deep/b.md"] and set(splits) == {"train"}
    (tmp_path / "train.txt").write_text("x")
    assert read(tmp_path)[2] == ["train", "test"]
    assert list(open_lm_data(tmp_path, LmOptions()).unused) == [tmp_path / "deep/b.md"]


def test_prompts_need_no_answers_and_keep_their_rows(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", {"question": "a"}, {"question": ""}, {"question": "b"})
    assert [r.input for r in read_prompts(path, LmOptions(), Notes())] == ["a", "", "b"]
    text, chat = read_prompts(["a", CHAT], LmOptions(), Notes())
    assert text.input == "a" and json.loads(chat.target)["messages"] == CHAT[:1]


def test_a_lone_header_of_conversations_is_not_data(tmp_path):
    cell = json.dumps(CHAT).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'messages\n"{cell}"\n')
    [record], _, _ = read(tmp_path / "a.csv")
    assert record.where.endswith("a.csv:2")
