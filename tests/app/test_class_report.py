"""What a run reports about each class and its data, and what predictions keep."""

import csv
import json

import pytest
from processes import cli
from readers.cases import advice, table, text
from readers.reading import write
from tasks import SMALL

import lightning_collate as lc
from lightning_collate.app.file_formats import write_csv

RNN = [*SMALL["rnn"], "logger=none", "trainer.max_epochs=1"]


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text())


def test_a_run_reports_classes_errors_and_warnings_and_predicts_the_unlabelled_split(tmp_path):
    def row(n):
        return f"{n:03},={text(n)},{('$a^$', '@b')[n % 3 == 0]}"

    files = {
        "train.csv": table(range(60), "id,text,label", row),
        "dev.csv": table(range(60, 90), "id,text,label", row),
        "test.csv": table(range(90, 93), "Id,text", lambda n: f"{n:03},{text(n) * (n != 91)}"),
    }
    data, run = write(tmp_path / "data", files), tmp_path / "run"
    cli(*RNN, f"datamodule.path={data}", f"output_dir={run}", ranks=2).succeeded()
    metrics, results = read_json(run / "metrics.json"), read_json(run / "results.json")["val"]
    assert results["micro_f1"] == pytest.approx(metrics["val/accuracy"])
    assert {n: s["support"] for n, s in results["classes"].items()} == {"$a^$": 20, "@b": 10}
    errors = read_csv(run / "errors.csv")
    assert len(errors) == round(30 * (1 - metrics["val/accuracy"])) > 0
    for error in errors:
        file, line = error["where"].rsplit(":", 1)
        assert (file, error["input"]) == (f"{data}/dev.csv", f"'={text(58 + int(line))}")
    assert (run / "confusion.png").stat().st_size

    [offered] = advice(*metrics["warnings"])
    overrides = [f"{key}={value}" for key, value in offered.items()]
    best = run / "checkpoints/best.ckpt"
    cli(*overrides, "probabilities=true", f"ckpt_path={best}", f"output_dir={run}").succeeded()
    lines = list(map(json.loads, (run / "predictions.jsonl").read_text().splitlines()))
    assert [line["Id"] for line in lines] == ["090", "091", "092"]
    shares = lines[0]["probabilities"]
    assert sum(shares.values()) == pytest.approx(1, abs=1e-5) and lines[1]["probabilities"] is None
    assert max(shares, key=shares.get) == lines[0]["prediction"]
    first = read_csv(run / "predictions.csv")[0]
    assert (first["Id"], float(first["p(@b)"])) == ("090", shares["@b"])
    [again] = lc.predict(best, [text(90)], probabilities=True, accelerator="cpu")
    assert again["probabilities"] == pytest.approx(shares, abs=1e-5)


def test_multi_label_images_from_training_to_prediction(tmp_path):
    rows = table(range(12), "image_name,tags", lambda n: f"im{n},{('a b', 'b', 'c a')[n % 3]}")
    write(tmp_path, {f"d/train/im{n}.png": (8 + n, 8) for n in range(12)} | {"d/train.csv": rows})
    data = ["datamodule=mixup", f"datamodule.path={tmp_path}/d", "datamodule.multi_label=' '"]
    run = [f"output_dir={tmp_path}", "logger=none"]
    cli(*data, *run, "model.width=4", "trainer.max_epochs=1").succeeded()
    assert {"test/micro_f1", "test/macro_f1"} <= set(read_json(tmp_path / "metrics.json"))
    best = tmp_path / "checkpoints/best.ckpt"
    answers = lc.predict(best, tmp_path / "d/train.csv", probabilities=True, accelerator="cpu")
    assert len(answers) == 12 and list(answers[0]["probabilities"]) == ["a", "b", "c"]
    for answer in answers:
        assert answer["prediction"] == [n for n, p in answer["probabilities"].items() if p > 0.5]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+1", " +a", "-2+3", "@x", "\tb", "-1", "é,\n", "a=b"]
    write_csv(tmp_path / "a.csv", ["=h", "n"], [[cell, -0.5] for cell in cells])
    found = read_csv(tmp_path / "a.csv")
    assert [row["'=h"] for row in found] == [f"'{cell}" for cell in cells[:5]] + cells[5:]
    assert found[0]["n"] == "-0.5"
