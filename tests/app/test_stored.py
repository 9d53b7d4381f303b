"""What earlier releases stored and did, on generated data. See `stored/record.py`.

Floats are compared to a tolerance, as the processor and torch may differ from the recording's.
"""

import csv
import json

import numpy as np
import pytest
import torch
from lightning import seed_everything
from processes import ROOT, cli, on_ranks
from stored import cases

import lightning_collate as lc

STORED = ROOT / "tests/stored"
FORMATS = sorted(STORED.glob("format*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
PREDICTING = [(FORMATS[0], task) for task in ("rnn", "seq2seq", "mixup")]
PREDICTING += [(FORMATS[1], task) for task in ("rnn", "lm")]
RUNS = [*(f"80b4c39/{name}" for name in cases.INPUTS), "65ecc3f/seq2seq", "65ecc3f/mixup"]
LAST = "out/checkpoints/last.ckpt"


def recorded(case):
    return json.loads((STORED / f"{case}.json").read_text())


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Lays out the data and a stopped run in the working folder, and gives what was recorded."""
    monkeypatch.chdir(tmp_path)

    def unpack(case):
        archive = STORED / f"{case}.tar.xz"
        cases.lay_out(tmp_path, archive if archive.exists() else None)
        return recorded(case)

    return unpack


def run(folder, *arguments):
    return on_ranks(1, cases.command_line, folder, arguments).succeeded().results[0]


def assert_same_batches(found, expected):
    assert [digest for digest, _ in found] == [digest for digest, _ in expected]
    assert [value for _, value in found] == pytest.approx([v for _, v in expected], abs=0.01)


@pytest.mark.parametrize("case", RUNS)
def test_a_stopped_run_predicts_tests_and_goes_on_as_it_would_have(case, unpack, tmp_path):
    then, name = unpack(case), case.partition("/")[2]
    predictions = lc.predict(LAST, cases.INPUTS[name], accelerator="cpu")
    if name == "detection":
        for (best, *_), expected in zip(predictions, then["predictions"], strict=True):
            assert best == expected | {
                key: pytest.approx(expected[key], abs=0.05) for key in ("box", "score")
            }
    else:
        assert predictions == then["predictions"]

    run(tmp_path, "mode=test", f"ckpt_path={LAST}", "output_dir=tested")
    assert cases.scores_in("tested") == pytest.approx(then["test_scores"], rel=1e-3)

    way = "resume=true" if case in ("80b4c39/rnn", "80b4c39/mixup") else "ckpt_path=last"
    batches = run(tmp_path, *cases.COMMANDS[name].split(), "output_dir=out", way)
    assert_same_batches(batches, then["batches_left"])
    assert cases.head_of(LAST) == pytest.approx(then["final_head"], abs=2e-4)
    assert cases.scores_in("out") == pytest.approx(then["final_scores"], rel=5e-3)


@pytest.mark.parametrize("name", ["grid", "search"])
def test_a_stopped_sweep_trains_only_what_was_left(name, unpack, tmp_path):
    """Its first job had finished, its second was stopped mid-epoch, and its third had not begun."""
    then = unpack(f"80b4c39/{name}")
    batches = run(tmp_path, *cases.COMMANDS[name].split(), "output_dir=out", "resume=true")
    assert_same_batches(batches, then["batches_left"])
    with open("out/jobs.csv") as table:
        losses = sorted(float(row["val/loss"]) for row in csv.DictReader(table))
    assert losses == pytest.approx(sorted(job["val/loss"] for job in then["jobs"]), abs=1e-3)


@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_a_plain_trainer_tests_and_goes_on_as_it_would_have(name, unpack):
    then = unpack(f"80b4c39/{name}")
    if "test_scores" in then:
        assert cases.scores_of(name, LAST) == pytest.approx(then["test_scores"], rel=1e-3)
    assert_same_batches(cases.fit(name, LAST), then["batches_left"])
    assert cases.head_of(LAST) == pytest.approx(then["final_head"], abs=2e-4)


def test_a_loop_of_your_own_goes_on_from_its_loaders_state():
    then = recorded("80b4c39/own_loop")
    seed_everything(3)
    loader = cases.bare_loader()
    loader.load_state_dict(then["state"])
    assert_same_batches([cases.summary(batch) for batch in loader], then["batches_left"])


@pytest.mark.parametrize("name", cases.DATAMODULES)
def test_the_batches_are_those_of_the_release(name, unpack):
    then, now = unpack("80b4c39/batches")["one rank"][name], cases.batches_of(name)
    for part, expected in then.items():
        assert_same_batches(now[part], expected)


def test_the_batches_of_two_ranks_are_those_of_the_release(unpack, tmp_path):
    then = unpack("80b4c39/batches")["two ranks"]
    now = on_ranks(2, cases.batches_of_a_rank, tmp_path).succeeded().results
    for rank, by_name in enumerate(then):
        for name, parts in by_name.items():
            for part, expected in parts.items():
                assert_same_batches(now[rank][name][part], expected)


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
