"""The language model task through the command line, with a tiny pretrained model of our making."""

import json
import shutil

import pytest
import torch
import transformers
from processes import cli

import lightning_collate as lc

ROWS = [
    {"question": f"{n}+{n}" + "?" * (n % 9), "answer": str(2 * n) * (1 + n % 3)} for n in range(80)
]


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def last_weights(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the data, and a run on two ranks from a pretrained model that is then removed."""
    folder = tmp_path_factory.mktemp("lm")
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    tokenizer = lc.LanguageModelDataModule(ROWS, max_vocab_size=270).text_tokenizer
    tokenizer.save_pretrained(folder / "base")
    sizes = {"vocab_size": len(tokenizer), "n_positions": 64, "n_embd": 16, "n_layer": 1}
    config = transformers.GPT2Config(**sizes, n_head=2, bos_token_id=0, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "base")

    run = ["datamodule=lm", f"datamodule.path={folder}/sums.jsonl", f"model.weights={folder}/base"]
    run += ["datamodule.row_length=32", "datamodule.batch_size=2", "model.max_new_tokens=4"]
    run += ["model.lr=0.01", "model.warmup_steps=1", "trainer.max_epochs=2", "score_before=true"]
    run += ["trainer.accumulate_grad_batches=2", "logger=none"]
    cli(*run, f"output_dir={folder}/whole", ranks=2).succeeded()
    run += [f"output_dir={folder}/broken", "ckpt_path=last"]
    terminate = "+trainer.callbacks=[{_target_:toys.Terminate,epoch:0,batch:2}]"
    assert cli(*run, terminate, "datamodule.num_workers=1", ranks=2).codes == [143, 143]
    cli(*run, ranks=2).succeeded()
    shutil.rmtree(folder / "base")
    return folder


def test_a_stopped_run_continues_exactly_and_both_report_the_loss_before(folder):
    whole, broken = folder / "whole", folder / "broken"
    torch.testing.assert_close(last_weights(whole), last_weights(broken), rtol=0, atol=0)
    assert metrics(whole) == metrics(broken)
    assert metrics(whole)["test/loss"] < metrics(whole)["before/test/loss"] - 0.5


def test_one_rank_with_padded_batches_gives_the_scores_of_two_with_shared_rows(folder):
    best = f"ckpt_path={folder}/whole/checkpoints/best.ckpt"
    cli("mode=test", best, "datamodule.row_length=null", f"output_dir={folder}/t").succeeded()
    for name in ("val/loss", "test/loss"):
        assert metrics(folder / "t")[name] == pytest.approx(metrics(folder / "whole")[name], 1e-5)


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_the_checkpoint_alone_predicts_what_from_pretrained_generates(folder):
    best, prompts = folder / "whole/checkpoints/best.ckpt", ["3+3???", "41+41"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "whole/pretrained")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder / "whole/pretrained")
    expected = []
    for prompt in prompts:
        inputs = tokenizer(prompt + "\n", return_tensors="pt")
        new = network.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True).strip())
    assert lc.predict(best, [*prompts, ""], accelerator="cpu") == [*expected, None]
    loaded = lc.LanguageModel.load_from_checkpoint(best).network
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())


def test_a_checkpoints_config_cannot_ask_for_remote_code():
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 9}
    config |= {"attn_implementation": "some/kernel", "auto_map": {"AutoModelForCausalLM": "a.B"}}
    model = lc.LanguageModel(vocab_size=9, hidden_size=8)
    model.set_extra_state(torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8))
    assert type(model.network) is transformers.GPT2LMHeadModel
    assert model.network.config._attn_implementation in ("sdpa", "lightning_collate_ragged")


def test_inspect_shows_a_row_of_the_generated_sample_with_the_tokens_that_count(tmp_path):
    shown = cli("datamodule=lm", "mode=inspect", f"output_dir={tmp_path}").succeeded().output
    row = json.loads((tmp_path / "inspect.json").read_text())["first_row"]
    assert len(row) > 5 and (tmp_path / "inspect.png").exists()
    for (prompt, prompt_counts), (answer, answer_counts) in row:
        assert prompt.endswith("?\n") and not prompt_counts and answer_counts
        assert f"«{answer}»" in shown
