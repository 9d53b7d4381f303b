import json
import re
import runpy
import sys
import wave

import numpy as np
import pytest
import torch
from processes import ROOT, cli, on_ranks

EXAMPLES = ROOT / "examples"


def _run_script(name, *arguments):
    sys.argv = [str(EXAMPLES / name), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def script(*arguments):
    return on_ranks(1, _run_script, *arguments).succeeded().output


def test_ragged_readings():
    assert "(3, 17, 4) [11, 14, 17] (3, 4)" in script("ragged_readings.py")


def test_events(tmp_path):
    run = [f"--config-dir={EXAMPLES / 'events'}", f"output_dir={tmp_path}"]
    cli(*run, "datamodule=events", "model=pooling").succeeded()
    assert json.loads((tmp_path / "metrics.json").read_text())["val/loss"] < 0.1
    test = [*run, "mode=test", f"ckpt_path={tmp_path}/checkpoints/best.ckpt"]
    assert "trust_checkpoint=true" in cli(*test).output
    cli(*test, "trust_checkpoint=true").succeeded()


def test_favour_long(tmp_path):
    run = [f"--config-dir={EXAMPLES / 'favour_long'}", "datamodule=favour_long"]
    run += ["trainer.max_steps=3", "model.hidden_size=16", "trainer.limit_val_batches=1"]
    cli(*run, "trainer.limit_test_batches=1", f"output_dir={tmp_path}").succeeded()
    assert "test/bleu" in json.loads((tmp_path / "metrics.json").read_text())


def write_tones(folder):
    """Generated stand-ins for three spoken digits."""
    folder.mkdir()
    for digit in range(3):
        for take in range(25):
            with wave.open(str(folder / f"{digit}_tone_{take}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                tone = np.sin(np.arange(800 + 40 * take) * (0.3 + 0.8 * digit))
                file.writeframes((9000 * tone).astype("<i2").tobytes())
    (folder / "README.md").write_text("Tones.")


def test_speech(tmp_path):
    write_tones(tmp_path / "tones")
    task = [f"--config-dir={EXAMPLES / 'speech'}", "datamodule=speech", "model=speech"]
    run = [*task, f"datamodule.path={tmp_path}/tones", "datamodule.batch_size=8"]
    output = cli(*run, "mode=inspect", f"output_dir={tmp_path}").succeeded().output
    facts = json.loads((tmp_path / "inspect.json").read_text())
    assert facts["samples"]["test"] == 15 and facts["classes"] == ["0", "1", "2"]
    assert "Dropped 1: not a WAV file" in output and (tmp_path / "inspect.png").exists()

    run += ["trainer.max_epochs=3", "ckpt_path=last"]
    cli(*run, f"output_dir={tmp_path}/whole").succeeded()
    cli(*run, f"output_dir={tmp_path}/broken", "trainer.max_steps=9").succeeded()
    cli(*run, f"output_dir={tmp_path}/broken").succeeded()
    weights = (
        torch.load(tmp_path / f"{name}/checkpoints/last.ckpt") for name in ("whole", "broken")
    )
    torch.testing.assert_close(*(each["state_dict"] for each in weights), rtol=0, atol=0)

    task += [f"ckpt_path={tmp_path}/whole/checkpoints/best.ckpt", f"output_dir={tmp_path}"]
    cli(*task, "mode=test").succeeded()
    assert json.loads((tmp_path / "metrics.json").read_text())["test/accuracy"] == 1
    new = (tmp_path / "tones/2_tone_0.wav").rename(tmp_path / "new.wav")
    cli(*task, "mode=predict", f"input={new}").succeeded()
    line = json.loads((tmp_path / "predictions.jsonl").read_text())
    assert line == {"index": 0, "input": str(new), "prediction": "2"}


def test_own_app():
    output = script("own_app/app.py", "-m", "datamodule.max_tokens=500,2000")
    small, large = map(int, re.findall(r"(\d+) batches", output))
    assert 3 * large < small


@pytest.mark.hub
def test_finetune_transformers():
    assert float(script("finetune_transformers.py").split("accuracy ")[-1].split()[0]) > 0.9


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-cased"])
def test_a_tokenizer_by_name(name):
    from lightning_collate import Seq2SeqDataModule

    datamodule = Seq2SeqDataModule(train_dataset=[("Go on", "Continue")], tokenizer=name)
    _, y = next(iter(datamodule.train_dataloader()))
    assert datamodule.decode(y.tolist()) == ["Continue"] and y[0, -1] == datamodule.eos_id
    assert len({datamodule.pad_id, datamodule.sos_id, datamodule.eos_id}) == 3


def test_copy_paste():
    assert "same weights: True" in script("copy_paste.py")


@pytest.mark.hub
def test_finetune_detr():
    assert len(re.findall(r"loss \d+\.\d\d", script("finetune_detr.py"))) == 3


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny BERT with random weights, whose tokenizer splits the names into subwords."""
    from transformers import BertConfig, BertModel, BertTokenizerFast

    folder = tmp_path_factory.mktemp("encoder")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "ann",
        "##a",
        "elm",
        "##port",
        "new",
        "saw",
        "in",
        "yes",
        "no",
    ]
    (folder / "vocab.txt").write_text(
        "\n".join([*words, *"0123456789", *(f"##{n}" for n in range(10))])
    )
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=40, hidden_size=16, **shape)).save_pretrained(folder)
    return folder


def encoder_task(name, encoder):
    chosen = [f"datamodule={name}", f"model={name}", f"datamodule.encoder={encoder}"]
    return [f"--config-dir={EXAMPLES / 'encoders'}", *chosen, "logger=none"]


def predictions_in(folder):
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["prediction"] for line in lines]


def test_tagging(tmp_path, encoder):
    def sentences(numbers):
        rows = "anna B-PER\nsaw O\n{} O\nin O\nnew B-LOC\nelmport I-LOC\n\n"
        return "-DOCSTART- O\n\n" + "".join(map(rows.format, numbers))

    (data := tmp_path / "conll").mkdir()
    (data / "train.txt").write_text(sentences(range(80)))
    # The model gets both entities of the first five right, and calls the last "anna" a person.
    (data / "dev.txt").write_text(sentences(range(100, 105)) + "anna B-LOC\nsaw O\n")
    task = encoder_task("tagging", encoder)
    run = [f"datamodule.path={data}", "datamodule.max_tokens=40", "model.lr=0.02"]
    cli(*task, *run, "trainer.max_epochs=3", f"output_dir={tmp_path}", ranks=2).succeeded()
    assert json.loads((tmp_path / "metrics.json").read_text())["val/f1"] == pytest.approx(10 / 11)
    (tmp_path / "new.txt").write_text("anna saw 7 in new elmport\n")
    task += [f"ckpt_path={tmp_path}/checkpoints/best.ckpt", f"output_dir={tmp_path}"]
    cli(*task, "mode=predict", f"input={tmp_path}/new.txt").succeeded()
    assert predictions_in(tmp_path) == [["B-PER", "O", "O", "O", "B-LOC", "I-LOC"]]


def test_sentence_pairs(tmp_path, encoder):
    from transformers import AutoTokenizer

    rows = [(f"anna saw {n} " * 9, ("no", "yes")[n % 2], ("b", "a")[n % 2]) for n in range(60)]
    table = tmp_path / "pairs.csv"
    table.write_text("premise,hypothesis,label\n" + "".join(",".join(row) + "\n" for row in rows))
    kind = runpy.run_path(EXAMPLES / "encoders/pairs.py")["SentencePairs"]
    options = {"path": table, "val_fraction": 0, "test_fraction": 0}
    datamodule = kind(str(encoder), "premise", "hypothesis", "label", 16, **options)
    ids, types, _ = datamodule.datasets["train"][1]
    own = AutoTokenizer.from_pretrained(encoder)(*rows[1][:2], truncation=True, max_length=16)
    assert (ids.tolist(), types.tolist()) == (own["input_ids"], own["token_type_ids"])

    task = [*encoder_task("pairs", encoder), f"output_dir={tmp_path}"]
    run = [f"datamodule.path={table}", "datamodule.batch_size=4", "datamodule.max_length=8"]
    cli(*task, *run, "model.lr=0.01", "trainer.max_epochs=8").succeeded()
    cli(
        *task, f"ckpt_path={tmp_path}/checkpoints/best.ckpt", "mode=predict", f"input={table}"
    ).succeeded()
    assert predictions_in(tmp_path) == [label for *_, label in rows]


def test_lora(tmp_path):
    from language import PAIRS, datamodule_of, tiny
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    tiny("llama").save_pretrained(base := tmp_path / "base")
    datamodule_of().text_tokenizer.save_pretrained(base)
    (data := tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    task = [f"--config-dir={EXAMPLES / 'lora'}", "datamodule=lora", "model=lora", "logger=none"]
    task += [f"model.base={base}", f"output_dir={tmp_path}/run"]
    run = [f"datamodule.path={data}", "datamodule.row_length=32", "model.lr=0.1"]
    cli(*task, *run, "trainer.max_steps=4").succeeded()
    best = tmp_path / "run/checkpoints/best.ckpt"
    assert {"lora_" in name for name in torch.load(best)["state_dict"]} == {True}
    tuned = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/pretrained")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/pretrained")
    assert any(each.any() for name, each in tuned.named_parameters() if "lora_B" in name)

    (tmp_path / "new.txt").write_text("q1\n")
    ask = ["mode=predict", f"input={tmp_path}/new.txt", "+model.max_new_tokens=5"]
    cli(*task, f"ckpt_path={best}", *ask).succeeded()
    prompt = tokenizer("q1\n", return_tensors="pt")["input_ids"]
    answer = tuned.generate(input_ids=prompt, max_new_tokens=5)[0, prompt.shape[1] :]
    assert predictions_in(tmp_path / "run") == [
        tokenizer.decode(answer, skip_special_tokens=True).strip()
    ]
