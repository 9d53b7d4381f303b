"""What a language model's batches hold, and that a model sees each sample as if alone."""

import json
import sys
from collections import Counter

import peft
import pytest
import torch
import transformers
from language import BYTES, CHAT, PAIRS, QUIET, Theirs, datamodule_of, fit, tiny, written
from lightning import Trainer

import lightning_collate as lc
from lightning_collate.datamodules.lm.tokenizer import build_tokenizer, fit_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:some models let the samples")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "a b"}, {}, "<s>[a b</s>]"),
        ({"text": "<s>a b</s>"}, {}, "<s>[a b</s>]"),
        ({"prompt": "a", "completion": "b"}, {}, "<s>a\n[b</s>]"),
        ({"prompt": "a", "completion": " b"}, {}, "<s>a[ b</s>]"),
        ({"prompt": "a", "completion": "b"}, {"separator": " = "}, "<s>a =[ b</s>]"),
        ({"system": "s", "prompt": "a", "completion": "b"}, {}, "<s>s\n\na\n[b</s>]"),
        (
            {"system": "s", "prompt": "a", "completion": "b"},
            {"as_chat": True},
            "<s>system:\ns</s>\nuser:\na</s>\nassistant:\n[b</s>]\n",
        ),
    ],
)
def test_only_answers_count_and_the_prompt_to_generate_from_is_what_came_before(
    row, options, expected
):
    datamodule = datamodule_of([row], row_length=64, **options)
    assert written(datamodule, datamodule.datasets["train"][0]) == expected
    datamodule.use_schema(datamodule.data_schema, inputs=[row])
    [batch] = datamodule.predict_dataloader()
    prompt = datamodule.text_tokenizer.decode(batch["input_ids"][0])
    assert prompt == (
        "<s>" + row["text"].removeprefix("<s>") if "text" in row else expected.partition("[")[0]
    )


APPENDS = "{% for m in messages %}({{ m.role[0] }}){{ m.content | trim }}</s>{% endfor %}"
REWRITES = APPENDS.replace(
    "m.content | trim", "m.content.split('</think>')[-1] if not loop.last else m.content"
)
PROMPT = "{% if add_generation_prompt %}(a){% endif %}"


@pytest.mark.parametrize(
    ("template", "first", "last"),
    [
        (APPENDS + PROMPT, "[<think>hm</think>Yes</s>]", "[Quite</s>]"),
        (
            APPENDS + PROMPT + "{% if not add_generation_prompt %}<s>{% endif %}",
            "[<think>hm</think>Yes</s>]",
            "[Quite</s>]<s>",
        ),
        (REWRITES + PROMPT, "[Yes</s>]", "[ Quite </s>]"),
    ],
)
def test_each_answer_is_found_whatever_the_template_does_to_it(template, first, last):
    datamodule = datamodule_of([{"messages": CHAT}], chat_template=template, row_length=128)
    sample = datamodule.datasets["train"][0]
    expected = f"(s)Be brief</s>(u)Yes</s>(a){first}(u)Sure?</s>(a)No</s>(u)So?</s>(a){last}"
    assert written(datamodule, sample) == expected
    own = datamodule.text_tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert sample["input_ids"].tolist() == own
    assert datamodule.describe_sample("train", 0) == ("Yes\nSure?\nSo?", "Quite")


def test_what_a_template_cannot_write_is_refused():
    tokenizer = build_tokenizer(fit_tokenizer(None, [], BYTES, None) | {"chat_template": None})
    with pytest.raises(lc.InputError, match=r"data\[0\]: it is a conversation.*chat_template="):
        datamodule_of([{"messages": CHAT}], tokenizer=tokenizer).setup()
    calls = [CHAT[1], {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    with pytest.raises(lc.InputError, match="the chat template leaves out its tool calls"):
        datamodule_of([{"messages": calls}]).setup()
    with pytest.raises(lc.InputError, match="leaves out message 2"):
        datamodule_of([{"messages": CHAT}], chat_template="{{ messages[0].content }}").setup()


@pytest.mark.parametrize("row_length", [16, None])
def test_each_token_of_a_long_document_is_predicted_once(tmp_path, row_length):
    text = "\n".join(f"line {n}" for n in range(90))
    (tmp_path / "a.txt").write_text(text)
    datamodule = datamodule_of(tmp_path / "a.txt", row_length=row_length, max_length=16)
    predicted = Counter()
    for batch in datamodule.train_dataloader():
        counts = batch["labels"] != -100
        assert batch["labels"].shape[1] <= 16 and not counts[:, 0].any()
        assert torch.equal(batch["labels"][counts], batch["input_ids"][counts])
        assert not row_length or not counts[batch["position_ids"] == 0].any()
        predicted.update(batch["labels"][counts].tolist())
    assert predicted == Counter(datamodule.text_tokenizer(text + "</s>")["input_ids"][1:])
    assert any(
        "document(s) of over 16" in told for told in datamodule.prepared_data.notes["choices"]
    )


def test_an_answer_is_never_learnt_without_its_prompt():
    rows = [
        {"prompt": "p" * 20, "completion": "abc"},
        {"prompt": "q" * 90, "completion": "abc"},
        {"prompt": "r", "completion": "d" * 90},
    ]
    datamodule = datamodule_of(rows, row_length=16, max_length=32)
    texts = [written(datamodule, sample) for sample in datamodule.datasets["train"]]
    assert texts == [f"<s>{'p' * 20}\n[abc</s>]", f"<s>r\n[{'d' * 29}]"]
    told = " ".join(datamodule.prepared_data.notes["choices"])
    assert "cut 1 " in told and sum(datamodule.prepared_data.notes["dropped"].values()) == 1


@pytest.mark.parametrize("row_length", [32, None])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("gpt_neox", {}),
        ("qwen2", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 4}),
    ],
)
def test_logits_and_gradients_equal_those_of_each_sample_alone(family, options, row_length):
    datamodule, model = datamodule_of(row_length=row_length), tiny(family, **options)
    datamodule.check_model(model)
    loader = datamodule.train_dataloader()
    batch = next(iter(loader))
    output = model(**batch)
    logits, total, count = [], 0, 0
    for index in loader.batch_info.indices:
        sample = {k: torch.from_numpy(v)[None] for k, v in loader.dataset[index].items()}
        alone, counted = model(**sample), (sample["labels"] != -100).sum()
        logits.append(alone.logits[0][sample["labels"][0] != -100])
        total, count = total + alone.loss * counted, count + counted
    assert (len(logits) > len(batch["labels"])) == bool(row_length)
    torch.testing.assert_close(output.logits[batch["labels"] != -100], torch.cat(logits))
    gradients = [
        torch.autograd.grad(loss, list(model.parameters())) for loss in (output.loss, total / count)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_leaks_gets_padded_rows_and_one_line(family, caplog):
    batches = []
    model = Theirs(tiny(family).train(), lambda batch: batches.append(batch) or batch)
    with caplog.at_level("INFO", "lightning_collate"):
        assert fit(model).global_step == 1
    assert caplog.text.count("each sample has a padded row") == 1
    assert "attention_mask" in batches[0] and all(each.training for each in model.modules())
    with pytest.raises(lc.InputError, match="(see each other|unexpected arg).*row_length=None"):
        datamodule_of().check_model(model)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["PrefixTuningConfig", "PromptTuningConfig", "LoraConfig"])
def test_a_peft_model_shares_rows_only_if_it_keeps_samples_apart(kind):
    shares, batches = kind == "LoraConfig", []
    options = {} if shares else {"num_virtual_tokens": 3}
    network = peft.get_peft_model(
        tiny("llama"), getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    )
    fit(Theirs(network, lambda batch: batches.append(batch) or batch))
    assert ("attention_mask" not in batches[0]) == shares


@pytest.mark.parametrize(("family", "shares"), [("llama", True), ("bloom", False)])
def test_the_check_holds_under_mixed_precision(family, shares):
    batches = []
    model = Theirs(tiny(family), lambda batch: batches.append(batch) or batch)
    Trainer(max_steps=1, precision="bf16-mixed", **QUIET).fit(model, datamodule_of())
    assert ("attention_mask" not in batches[0]) == shares


class Recurrent(Theirs):
    """Its `forward` takes the ids alone."""

    def __init__(self):
        super().__init__(torch.nn.GRU(8, BYTES, batch_first=True))
        self.embedding, self.batches = torch.nn.Embedding(BYTES, 8), []

    def forward(self, x):
        return self.network(self.embedding(x))[0]

    def training_step(self, batch):
        self.batches.append(batch)
        return self(batch["input_ids"]).mean()


def test_a_module_that_cannot_be_probed_gets_padded_rows():
    fit(model := Recurrent())
    assert (model.batches[0]["input_ids"] == 0).sum(dim=1).tolist() == [1] * 4  # one BOS a row


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"position_ids": None}, "without position_ids"),
        ({"attention_mask": torch.ones(1, 32)}, "with an attention_mask"),
        ({"use_cache": None}, "without use_cache=False"),
    ],
)
def test_a_step_that_calls_a_sound_model_in_a_leaking_way_is_refused(change, fault):
    network, batch = tiny("llama"), next(iter(datamodule_of(batch_size=1).train_dataloader()))
    assert not torch.allclose(network(**batch).logits, network(**batch | change).logits, atol=1e-3)
    with pytest.raises(lc.InputError, match=f"LlamaForCausalLM was called {fault}"):
        fit(Theirs(network, lambda batch: batch | change), batch_size=1)
    assert fit(Theirs(network), batch_size=1).global_step == 1


class Attention(torch.nn.Module):
    """No transformers model. It keeps samples apart if it is told to."""

    def __init__(self, masks):
        super().__init__()
        self.masks, self.embedding = masks, torch.nn.Embedding(BYTES, 8)

    def forward(self, input_ids, position_ids):
        x = self.embedding(input_ids)[:, None] / 3
        mask = lc.segment_mask((position_ids == 0).cumsum(1) * self.masks, causal=True)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)[:, 0]


@pytest.mark.filterwarnings("error")
def test_any_module_is_checked_through_its_forward_or_refused():
    with pytest.warns(UserWarning, match=r"call datamodule.check_model\(model\)"):
        next(iter(datamodule_of().train_dataloader()))
    datamodule = datamodule_of()
    datamodule.check_model(Attention(masks=True))
    next(iter(datamodule.train_dataloader()))
    with pytest.raises(lc.InputError, match="Attention lets the samples"):
        datamodule.check_model(Attention(masks=False))
    with pytest.raises(lc.InputError, match="Linear fails on a tiny shared row.*row_length=None"):
        datamodule.check_model(torch.nn.Linear(2, 2))


def test_a_model_with_another_tokenizer_or_too_little_room_is_refused(tmp_path):
    with pytest.raises(lc.InputError, match="the model takes 8: set max_length=8"):
        datamodule_of().check_model(tiny("gpt2", max_position_embeddings=8))
    other = datamodule_of(max_vocab_size=262)
    model = lc.LanguageModel(**other.data_info, hidden_size=8)
    model.save_pretrained(tmp_path, other.text_tokenizer)
    pretrained = lc.LanguageModel(vocab_size=262, weights=str(tmp_path))
    with pytest.raises(lc.InputError, match="has another tokenizer"):
        datamodule_of().check_model(pretrained)
    datamodule_of(tokenizer=tmp_path).check_model(pretrained)


class PlainDescent(lc.LanguageModel):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.parametrize("row_length", [32, None])
def test_accumulated_batches_take_the_step_of_the_mean_over_all_tokens(row_length):
    weights = []
    for batch_size in (24, 2):
        datamodule = datamodule_of(row_length=row_length, batch_size=batch_size)
        torch.manual_seed(0)
        model = PlainDescent(**datamodule.data_info, hidden_size=8, layers=1, heads=2)
        Trainer(max_epochs=1, accumulate_grad_batches=50, **QUIET).fit(model, datamodule)
        weights.append(list(model.parameters()))
    torch.testing.assert_close(*weights)


def test_an_answer_does_not_depend_on_its_batch_mates_even_near_the_context_limit():
    prompts, answers = ["q", "q" * 20, "q" * 60], []
    datamodule = datamodule_of(max_length=32)
    torch.manual_seed(0)
    model = lc.LanguageModel(**datamodule.data_info, hidden_size=8, heads=2, max_new_tokens=9)
    for some in (prompts, prompts[:2], prompts[:1]):
        datamodule.use_schema(datamodule.data_schema, inputs=some)
        [batch] = datamodule.predict_dataloader()
        answers.append([ids.tolist() for ids in model.eval().predict_step(batch)])
    assert answers[0][:2] == answers[1] and answers[0][:1] == answers[2]
    assert [len(ids) for ids in answers[0]] == [9, 9, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": "page"}, "documents must be one of"),
        ({"text_column": "a", "prompt_column": "b"}, "give text_column, or"),
        ({"chat_template": "plain"}, "chat_template has no effect"),
        ({"data": None, "train_dataset": [{"text": "a"}]}, "as path"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(lc.InputError, match=message):
        datamodule_of(**options).setup()


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(lc.InputError, match=r"pip install '.\[transformers\]'"):
        lc.LanguageModelDataModule()


@pytest.mark.hub
def test_a_real_chat_models_ids_are_its_own_and_only_its_answers_count():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    datamodule = datamodule_of([{"messages": CHAT[1:]}], tokenizer=name, row_length=128)
    sample, own = datamodule.datasets["train"][0], transformers.AutoTokenizer.from_pretrained(name)
    expected = own.apply_chat_template(CHAT[1:], return_dict=True)["input_ids"]
    assert sample["input_ids"].tolist() == expected
    answers = own.decode(sample["labels"][sample["labels"] != -100])
    assert answers == "<think>hm</think>Yes<|im_end|> Quite <|im_end|>"


@pytest.mark.hub
def test_gsm8k_has_the_tokens_of_gpt2s_own_tokenizer(real_data):
    name, path = "distilbert/distilgpt2", real_data / "gsm8k/test.jsonl"
    rows = list(map(json.loads, path.read_text().splitlines()[:100]))
    datamodule = datamodule_of(rows, tokenizer=name, row_length=512)
    texts = [f"{row['question']}\n{row['answer']}<|endoftext|>" for row in rows]
    own = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert [sample["input_ids"].tolist() for sample in datamodule.datasets["train"]] == own


def test_the_tools_that_a_template_leaves_out_are_counted():
    chats = [{"messages": CHAT[1:3], "tools": [{"name": "f"}]}]
    assert "out the tools of 1 " in " ".join(datamodule_of(chats).prepared_data.notes["choices"])


def test_rows_may_be_the_validation_data():
    datamodule = datamodule_of(PAIRS[:20], val_path=PAIRS[20:])
    assert {split: len(rows) for split, rows in datamodule.datasets.items()} == {
        "train": 20,
        "val": 4,
    }


def test_options_that_the_data_or_a_checkpoint_leaves_idle_are_named():
    with pytest.raises(lc.InputError, match="as_chat has no effect"):
        datamodule_of([{"text": "a b"}], as_chat=True).setup()
    with pytest.raises(lc.InputError, match="documents has no effect"):
        datamodule_of(documents="line").setup()
    with pytest.warns(UserWarning, match="separator has no effect: the checkpoint's is used"):
        datamodule_of(separator="=").use_schema(datamodule_of().data_schema)


def test_no_label_crosses_a_boundary_even_if_a_subclass_labels_every_token():
    class Everything(lc.LanguageModelDataModule):
        def wrap_dataset(self, dataset, split):
            return [sample | {"labels": sample["input_ids"]} for sample in dataset]

    batch = next(iter(Everything(PAIRS, row_length=64).train_dataloader()))
    assert (batch["labels"][batch["position_ids"] == 0] == -100).all()
    assert batch["labels"][0, 1] == batch["input_ids"][0, 1]


def test_conversations_in_a_lone_column_are_not_learnt_as_text():
    rows = [{"saved": json.dumps(CHAT)}]
    with pytest.raises(lc.InputError, match="is a conversation, and would be learnt as plain text"):
        datamodule_of(rows).setup()
    assert datamodule_of(rows, text_column="saved").data_schema["kinds"] == ["text"]


@pytest.mark.parametrize("settings", [{"eos_token_id": [5, 6, 7]}, {"temperature": 0.6}])
def test_what_is_saved_is_the_models_own_config_with_our_stop(tmp_path, settings):
    datamodule, base = datamodule_of(), tmp_path / "base"
    tiny("llama").save_pretrained(base)
    (base / "generation_config.json").write_text(json.dumps(settings))
    model = lc.LanguageModel(**datamodule.data_info, weights=str(base))
    model.export(tmp_path, datamodule)
    saved = json.loads((tmp_path / "pretrained/generation_config.json").read_text())
    stops = [*settings.get("eos_token_id", []), *datamodule.data_info["stop_ids"]]
    assert saved.items() >= (settings | {"eos_token_id": stops}).items()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    torch.testing.assert_close(loaded.state_dict(), model.network.state_dict())


def test_the_saved_tokenizer_keeps_its_class(tmp_path):
    trained = datamodule_of(max_vocab_size=270).text_tokenizer.backend_tokenizer
    trained.model.save(str(tmp_path))
    own = transformers.GPT2TokenizerFast.from_pretrained(tmp_path)
    own.save_pretrained(tmp_path / "own")
    datamodule = datamodule_of(tokenizer=str(tmp_path / "own"), max_vocab_size=8000)
    datamodule.text_tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert type(saved) is type(own) and saved("q1 xx")["input_ids"] == own("q1 xx")["input_ids"]


def test_the_longest_answer_decides_how_much_is_generated_and_a_cut_one_is_marked():
    datamodule = datamodule_of([*PAIRS, {"prompt": "q", "completion": "a" * 200}], row_length=256)
    assert 200 < datamodule.answer_length < 300
    assert datamodule.prediction_facts([50, 60]) == {"cut": True}
    assert datamodule.prediction_facts([50, *datamodule.data_info["stop_ids"]]) == {}
