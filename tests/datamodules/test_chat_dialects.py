"""Each way to write a chat teaches what the chat means."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from language import BYTES, datamodule_of, written
from readers.cases import ways_out

import lightning_collate as lc

pytestmark = pytest.mark.filterwarnings("ignore:some models let the samples")

PROMPT = "{% if add_generation_prompt %}(assistant){% endif %}"
CALLS = (
    "{% for m in messages %}({{ m.role }}){{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }} ARGUMENTS{% endfor %}</s>{% endfor %}" + PROMPT
)
AS_JSON = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
AS_TEXT = CALLS.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")
CHECKS_ORDER = (
    "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}{% endfor %}" + AS_JSON
)
ARGUMENTS = {"port": "Elm", "day": None}
TEXT = json.dumps(ARGUMENTS)
LEARNT = f"(user)Tide?</s>(assistant)[tide {TEXT}</s>](tool)3 m</s>(assistant)[High</s>]"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def with_call(call, result):
    return [
        said("user", "Tide?"),
        said("assistant", None, **call),
        result,
        said("assistant", "High"),
    ]


def openai(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"messages": with_call({"tool_calls": [call]}, said("tool", "3 m", tool_call_id="a"))}


DIALECTS = {
    "an object": openai(ARGUMENTS),
    "a string": openai(TEXT),
    "function_call": {
        "messages": with_call(
            {"function_call": {"name": "tide", "arguments": TEXT}},
            said("function", "3 m", name="tide"),
        )
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {
                "from": "function_call",
                "value": json.dumps({"name": "tide", "arguments": ARGUMENTS}),
            },
            {"from": "observation", "value": "3 m"},
            {"from": "gpt", "value": "High"},
        ]
    },
}


def learnt(rows, template=AS_JSON, **options):
    datamodule = datamodule_of(rows, chat_template=template, row_length=256, **options)
    return [written(datamodule, sample) for sample in datamodule.datasets["train"]]


@pytest.mark.parametrize(
    "template", [AS_JSON, AS_TEXT, CHECKS_ORDER], ids=["json", "text", "strict"]
)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_is_learnt_once_encoded_and_with_its_nulls(dialect, template):
    assert learnt([DIALECTS[dialect]], template) == [LEARNT]


def test_parquet_gives_no_message_the_fields_of_another(tmp_path):
    pq.write_table(pa.Table.from_pylist([openai(TEXT)]), tmp_path / "chats.parquet")
    assert learnt(tmp_path / "chats.parquet") == [LEARNT]


@pytest.mark.parametrize("key", ["text", "value"])
def test_content_may_be_a_list_of_parts(key):
    chat = [said(role, [{"type": "text", key: role[0]}]) for role in ("user", "assistant")]
    assert learnt([{"messages": chat}]) == ["(user)u</s>(assistant)[a</s>]"]


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}])
def test_a_mask_is_obeyed_wherever_in_the_file_it_first_comes(tmp_path, mask):
    def chat(number, **more):
        first = [said("user", f"q{number}"), said("assistant", "bad", **more)]
        return {"messages": [*first, said("user", "?"), said("assistant", "good")]}

    rows = [*map(chat, range(1100)), chat(1100, **mask)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    *_, usual, masked = learnt(tmp_path / "chats.jsonl")
    assert "[bad" in usual and "[bad" not in masked and "[good</s>]" in masked


def test_a_weight_that_cannot_be_obeyed_is_refused():
    with pytest.raises(lc.InputError, match="weight"):
        learnt([{"messages": [said("user", "q"), said("assistant", "a", weight=0.5)]}])


def test_the_token_that_begins_the_next_turn_ends_an_answer():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}\nreply:"
        "{% else %} {{ m.content }}{% endif %}{% endfor %}"
    )
    chat = [said("user", "a"), said("assistant", "b"), said("user", "c"), said("assistant", "d")]
    assert learnt([{"messages": chat}], template) == ["<s>a\nreply:[ b<s>]c\nreply:[ d<s>]"]


def test_the_last_answers_reasoning_is_learnt_and_the_rest_counted():
    template = (
        "{% for m in messages %}({{ m.role }}){% if loop.last and m.reasoning_content %}"
        "{{ m.reasoning_content }}: {% endif %}{{ m.content }}</s>{% endfor %}" + PROMPT
    )
    turn = [said("user", "q"), said("assistant", "a", reasoning_content="hm")]
    datamodule = datamodule_of([{"messages": turn * 2}], chat_template=template, row_length=99)
    assert written(datamodule, datamodule.datasets["train"][0]).endswith("[hm: a</s>]")
    assert "reasoning" in " ".join(datamodule.prepared_data.notes["choices"])
    with pytest.raises(lc.InputError, match="reasoning"):
        learnt([{"messages": turn}])


def test_a_text_that_ends_in_eos_and_a_line_end_gets_no_second():
    datamodule = datamodule_of([{"text": "a</s>\n"}])
    assert written(datamodule, datamodule.datasets["train"][0]).count("</s>") == 1


QUESTION = [said("user", "Far?")]
PREFERENCES = {
    "texts": [{"prompt": "Far?", "chosen": "Two miles", "rejected": "Go away"}],
    "messages": [
        {
            "conversations": [{"from": "human", "value": "Far?"}],
            "chosen": {"from": "gpt", "value": "Two miles"},
            "rejected": {"from": "gpt", "value": "Go away"},
        }
    ],
    "rated": [
        {"messages": [*QUESTION, said("assistant", answer)], "label": is_good}
        for answer, is_good in (("Go away", False), ("Two miles", True))
    ],
}


@pytest.mark.parametrize("form", PREFERENCES)
def test_preference_data_is_refused_with_a_way_to_learn_the_good_answers(tmp_path, form):
    (path := tmp_path / "data.json").write_text(json.dumps(PREFERENCES[form]))
    options = {"path": path, "max_vocab_size": BYTES, "val_fraction": 0, "test_fraction": 0}
    datamodule, *_ = ways_out(lc.LanguageModelDataModule, "preference", **options)
    [text] = (written(datamodule, sample) for sample in datamodule.datasets["train"])
    assert "[Two miles</s>]" in text and "Far?" in text and "Go away" not in text


def test_the_template_is_rendered_about_as_often_for_many_turns_as_for_few(monkeypatch):
    from jinja2 import Template

    render, characters = Template.render, []

    def counted(*arguments, **options):
        characters.append(len(text := render(*arguments, **options)))
        return text

    monkeypatch.setattr(Template, "render", counted)
    costs = []
    for turns in (40, 400):
        chat = [said(role, f"{role} {n}") for n in range(turns) for role in ("user", "assistant")]
        characters.clear()
        [text] = learnt([{"messages": chat}], max_length=10**5)
        assert text.count("[") == turns
        costs.append(sum(characters))
    assert 0 < costs[1] < 15 * costs[0]


def test_ratings_on_a_scale_are_not_passed_over():
    rows = [{"prompt": "a", "completion": "b" * n, "rating": n} for n in (1, 5)]
    options = {"path": rows, "max_vocab_size": BYTES, "val_fraction": 0, "test_fraction": 0}
    [datamodule] = ways_out(lc.LanguageModelDataModule, "rating 5", **options)
    assert len(datamodule.datasets["train"]) == 2
