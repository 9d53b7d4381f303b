"""A checkpoint is enough by itself."""

import json
import os
import select
import shutil
import socket
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import cli
from tasks import QUICK, SMALL, write_sample

import lightning_collate as lc

LABELS = ["${x}", "[red]", "$a^$", "007", "\x1b[31m"]
SCORES = {
    "rnn": ["loss", "accuracy"],
    "seq2seq": ["loss", "bleu", "chrf"],
    "mixup": ["loss", "accuracy"],
    "detection": ["map", "map_50"],
}


def read_json(path):
    return json.loads(path.read_text())


def predictions_in(folder):
    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    assert [line["index"] for line in lines] == list(range(len(lines)))
    return [line["prediction"] for line in lines]


def new_inputs(task, folder):
    """A path, and the same inputs as Python objects."""
    if task in ("rnn", "seq2seq"):
        texts = ["The cat sleeps, " * n + "zebra." for n in (3, 1, 4, 0, 2)]
        (folder / "new.txt").write_text("\n".join(texts))
        return folder / "new.txt", texts
    (folder / "new").mkdir()
    random = np.random.default_rng(0)
    images = [random.integers(256, size=(200 + 9 * n, 300, 3), dtype=np.uint8) for n in range(5)]
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"new/{number}.png")
    return folder / "new", images


@pytest.mark.parametrize("task", SMALL)
def test_train_then_test_and_predict_on_any_number_of_ranks(tmp_path, task):
    (tmp_path / "data").mkdir()
    data = [f"datamodule.path={write_sample(task, tmp_path / 'data')}"]
    steps = "trainer.limit_train_batches=40"
    trained = cli(*SMALL[task], *QUICK, steps, *data, f"output_dir={tmp_path}/run").succeeded()
    assert "warn" not in trained.output.lower() and "predicted" in trained.output
    metrics = read_json(tmp_path / "run/metrics.json")
    assert set(metrics) == {f"{split}/{name}" for split in ("val", "test") for name in SCORES[task]}
    assert (tmp_path / "run/curves.png").stat().st_size > 1000

    best = trained.output.split()[-1]
    for ranks in (2, 3) if task == "seq2seq" else (3,):
        cli("mode=test", f"ckpt_path={best}", f"output_dir={tmp_path}/t", ranks=ranks).succeeded()
        assert read_json(tmp_path / "t/metrics.json") == pytest.approx(metrics, rel=1e-6)

    shutil.rmtree(tmp_path / "data")
    path, objects = new_inputs(task, tmp_path)
    run = ["mode=predict", f"ckpt_path={best}", f"input={path}", f"output_dir={tmp_path}/p"]
    empty_cache = f"datamodule.cache_dir={tmp_path}/none"
    cli(*run, empty_cache, "datamodule.batch_size=2", ranks=2).succeeded()
    predictions = predictions_in(tmp_path / "p")
    assert predictions == lc.predict(best, objects, accelerator="cpu") and len(predictions) == 5
    if task == "detection":
        found = [box for image in predictions for box in image]
        assert 150 < max(box["box"][2] for box in found) <= 300  # not the model's 48 x 72 frame
        assert all({"label", "category_id", "score"} < set(box) for box in found)


@pytest.fixture(scope="module")
def odd_labels(tmp_path_factory):
    """A run on labels that look like markup, whose training file is then deleted."""
    folder = tmp_path_factory.mktemp("odd")
    rows = [{"text": f"kind{n % 5} item {n}", "label": LABELS[n % 5]} for n in range(200)]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ["datamodule=rnn", f"datamodule.path={folder}/train.jsonl"]
    output = cli(*data, "datamodule.batch_size=8", f"output_dir={folder}").succeeded().output
    output += cli(*data, "mode=inspect", f"output_dir={folder}").succeeded().output
    assert "\x1b" not in output and all(label in output for label in LABELS[:4])
    (folder / "train.jsonl").unlink()
    return folder / "checkpoints/best.ckpt"


def test_labels_come_back_as_they_were_written(odd_labels):
    assert lc.predict(odd_labels, [f"kind{n} item 3" for n in range(5)]) == LABELS
    assert lc.RNNClassifier.load_from_checkpoint(odd_labels).head.out_features == 5


def test_new_test_data_needs_no_training_data(odd_labels, tmp_path):
    run = ["mode=test", f"ckpt_path={odd_labels}", f"output_dir={tmp_path}"]
    run += [f"datamodule.test_path={tmp_path}/new.csv", "datamodule.text_column=b"]
    (tmp_path / "new.csv").write_text("a,b,label\nx,kind3 item 3,007\ny,kind1 item 1,007\n")
    cli(*run).succeeded()
    assert read_json(tmp_path / "metrics.json")["test/accuracy"] == 0.5
    (tmp_path / "new.csv").write_text("a,b,label\nx,kind3,008\n")
    assert "new.csv:2: the checkpoint was not trained on the class '008'" in cli(*run).output


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [
        ("model", "_target_", "os.mkdir"),
        ("model", "_target_", "lightning_collate.app.main.os.mkdir"),
        ("datamodule", "_target_", "this.Module"),
        ("datamodule", "path", {"_target_": "os.mkdir", "path": "called"}),
        (
            "datamodule",
            "path",
            [{"a": {"_target_": "torchvision.transforms.v2._utils.torch.load"}}],
        ),
        ("model", "lr", {"_target_": "torchvision.transforms.Pad", "padding": "${oc.env:HOME}"}),
    ],
)
def test_a_stored_config_cannot_call_other_code(
    odd_labels, tmp_path, monkeypatch, group, key, value
):
    monkeypatch.chdir(tmp_path)
    checkpoint = torch.load(odd_labels, weights_only=True)
    checkpoint["lightning_collate"]["config"][group][key] = value
    torch.save(checkpoint, "edited.ckpt")
    with pytest.raises(lc.InputError, match="trust_checkpoint=true"):
        lc.predict("edited.ckpt", ["a"])
    assert os.listdir() == ["edited.ckpt"]


def test_a_later_format_and_a_pickle_are_refused(odd_labels, tmp_path):
    checkpoint = torch.load(odd_labels, weights_only=True)
    checkpoint["lightning_collate"]["format_version"] += 1
    for content, message in ((checkpoint, "upgrade"), ({"a": Path()}, "more than tensors")):
        torch.save(content, tmp_path / "a.ckpt")
        with pytest.raises(lc.InputError, match=message):
            lc.predict(tmp_path / "a.ckpt", ["a"])


def test_series_are_predicted_with_the_training_normalisation(tmp_path):
    x = np.random.default_rng(0).normal(1000, 1, (60, 5, 2)) + np.arange(60)[:, None, None] % 2 * 9
    np.savez(tmp_path / "a.npz", x=x, y=np.array(["low", "high"] * 30))
    cli(
        "datamodule=rnn",
        f"datamodule.path={tmp_path}/a.npz",
        "datamodule.batch_size=8",
        f"output_dir={tmp_path}",
    ).succeeded()
    best = tmp_path / "checkpoints/best.ckpt"
    assert lc.predict(best, [x[1, :3], x[3]]) == ["high", "high"]
    assert lc.predict(best, tmp_path / "a.npz") == ["low", "high"] * 30


def test_a_blank_cell_keeps_its_place(odd_labels, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n1,kind3 item 3\n2,\n3,kind1 item 1\n")
    assert lc.predict(odd_labels, tmp_path / "new.csv") == ["007", None, "[red]"]


def test_a_mapping_cannot_hide_its_values_from_the_check(odd_labels, tmp_path):
    checkpoint = torch.load(odd_labels, weights_only=True)
    config = checkpoint["lightning_collate"]["config"]
    config["model"] = OrderedDict(config["model"], lr={"_target_": "math.sqrt", "_args_": [1]})
    config["model"].values = set
    torch.save(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(lc.InputError, match="trust_checkpoint=true"):
        lc.predict(tmp_path / "a.ckpt", ["a"])


def test_a_stored_url_is_not_fetched(odd_labels, tmp_path):
    checkpoint = torch.load(odd_labels, weights_only=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.csv"
        checkpoint["lightning_collate"]["config"]["datamodule"]["path"] = url
        torch.save(checkpoint, tmp_path / "a.ckpt")
        outcome = cli("mode=test", f"ckpt_path={tmp_path}/a.ckpt")
        assert "to fetch it" in outcome.output and not select.select([server], [], [], 0)[0]


def test_objects_among_a_users_hyperparameters_do_not_spoil_the_checkpoint(tmp_path):
    own = ["model._target_=toys.WithFactory", "+model.factory={_target_:math.sqrt,_partial_:true}"]
    cli(*SMALL["rnn"], *QUICK, *own, f"output_dir={tmp_path}").succeeded()
    assert "factory" not in torch.load(tmp_path / "checkpoints/best.ckpt")["hyper_parameters"]
