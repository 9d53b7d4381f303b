import json
import re
import runpy
import sys

import pytest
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
