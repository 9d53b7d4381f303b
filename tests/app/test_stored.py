"""Checkpoints that earlier releases wrote, from generated data. Never write them again."""

import json

import numpy as np
import pytest
import torch
from processes import ROOT, cli

import lightning_collate as lc

FORMATS = sorted((ROOT / "tests/stored").glob("format*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


@each_format
@pytest.mark.parametrize("task", ["rnn", "seq2seq", "mixup"])
def test_it_predicts_what_it_did(folder, task):
    case = json.loads((folder / "expected.json").read_text())[task]
    inputs = case["inputs"]
    if task == "mixup":
        inputs = [np.full((8, 8, 3), colour, np.uint8) for colour in inputs]
    assert lc.predict(folder / f"{task}.ckpt", inputs, accelerator="cpu") == case["predictions"]


@each_format
def test_a_run_stopped_mid_epoch_goes_on_as_it_would_have(folder, tmp_path):
    case = json.loads((folder / "expected.json").read_text())["rnn"]
    places = [f"datamodule.path={folder}/rnn.csv", f"ckpt_path={folder}/rnn.ckpt"]
    cli(*case["command"], *places, f"output_dir={tmp_path}").succeeded()
    weights = torch.load(tmp_path / "checkpoints/last.ckpt")["state_dict"]["head.weight"]
    # Not bit for bit: the processor and torch may differ from those that wrote it.
    torch.testing.assert_close(weights, torch.tensor(case["final_head"]), rtol=0, atol=1e-4)
