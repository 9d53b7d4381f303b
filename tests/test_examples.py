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
