"""Checkpoints that earlier releases wrote, from generated data. Never write them again."""

import json

import numpy as np
import pytest
import torch
from processes import ROOT, cli

import lightning_collate as lc

FORMATS = sorted((ROOT / "tests/stored").glob("format*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
PREDICTING = [(FORMATS[0], task) for task in ("rnn", "seq2seq", "mixup")]
PREDICTING += [(FORMATS[1], task) for task in ("rnn", "lm")]


@pytest.mark.parametrize(("folder", "task"), PREDICTING)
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


def test_a_detector_finds_what_it_did_and_goes_on(tmp_path):
    folder = FORMATS[0]
    case = json.loads((folder / "expected.json").read_text())["detection"]
    images = [folder / name for name in case["inputs"]]
    found = lc.predict(folder / "detection.ckpt", images, accelerator="cpu")
    for (best, *_), expected in zip(found, case["best_boxes"], strict=True):
        assert (best["label"], best["category_id"]) == (expected["label"], expected["category_id"])
        assert best["box"] == pytest.approx(expected["box"], abs=0.05)
    places = [f"datamodule.path={folder}/boxes", f"ckpt_path={folder}/detection.ckpt"]
    cli(*case["command"], *places, f"output_dir={tmp_path}").succeeded()
    weights = torch.load(tmp_path / "checkpoints/last.ckpt")["state_dict"]
    bias = weights["network.roi_heads.box_predictor.cls_score.bias"]
    torch.testing.assert_close(bias, torch.tensor(case["final_bias"]), rtol=0, atol=2e-4)
