import inspect
import json
import re
import subprocess
import sys
import zipfile

import attrs
import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from PIL import Image
from processes import ROOT, _main, cli, on_ranks
from tasks import CLASSES, QUICK, SMALL

import lightning_collate as lc
from lightning_collate.app.building import build_datamodule

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["datamodule.path=nowhere.tsv"], "nowhere.tsv does not exist"),
        (["datamodule.max_token=9"], "did you mean datamodule.max_tokens?"),
        (["datamodule=mixup", "datamodule.alpah=1"], "did you mean datamodule.alpha?"),
        (["+model.hiden_size=9"], "did you mean model.hidden_size?"),
        (["datamodule=seq2sec"], "did you mean seq2seq?"),
        (["datamodule._target_=nope.Data"], "No module named 'nope'"),
        (["mode=predikt"], "did you mean predict?"),
        (["datamodule.batch_size=many"], "batch_size must be a whole number"),
        (["datamodule.randomness=much"], "randomness must be"),
        (["model.architecture=lstm"], "one of transformer, gru"),
        (["trainer.precision=7"], "trainer: Precision 7 is invalid"),
        (["trainer.max_epochs=0"], "nothing was trained"),
        (["trainer.val_check_interval=9999"], "trainer: `val_check_interval`"),
        (["output_dir=output/below_a_file"], "Not a directory"),
        (["experiment=bccd"], "set datamodule.path="),
        (["mode=test"], "set ckpt_path="),
        (["ckpt_path=nowhere.ckpt"], "nowhere.ckpt is not a file"),
        (["datamodule.path=a=(b"], "quote a value"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failure(arguments, message):
    outcome = cli(*arguments)
    lines = [line for line in outcome.output.splitlines() if not line.startswith("Data: ")]
    assert outcome.codes == [1] and len(lines) == 1 and message in lines[0], outcome.output


def _without_module(name, *arguments):
    sys.modules[name] = None
    _main(*arguments)


def test_a_failed_import_gives_its_reason():
    missing = "lightning_collate.datamodules.seq2seq"
    [line] = on_ranks(1, _without_module, missing, "datamodule=seq2seq").output.splitlines()
    assert f"import of {missing} halted" in line


def test_help_names_every_option():
    output = cli("--help").succeeded().output
    for group in (
        "datamodule",
        "model",
        "experiment",
        "trainer",
        "logger",
        "search",
        "callbacks",
        "debug",
    ):
        [line] = [line for line in output.splitlines() if line.startswith(f"  {group}  ")]
        assert all(file.stem in line for file in (CONFIGS / group).iterdir() if file.stem != "task")


@pytest.mark.parametrize("task", SMALL)
def test_a_config_has_the_defaults_of_its_class(task):
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        config = OmegaConf.to_container(compose("train", [f"datamodule={task}"]).datamodule)
    kind = getattr(lc, config.pop("_target_").rpartition(".")[2])
    defaults = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
    defaults = {field.alias: field.default for field in attrs.fields(kind)} | defaults
    if "tokenizer" in defaults:
        defaults |= {"tokenizer": kind.default_tokenizer, "max_vocab_size": kind.default_vocab_size}
    assert {k: v or None for k, v in config.items()} == {k: defaults[k] or None for k in config}


@pytest.mark.parametrize("name", [file.stem for file in sorted(CONFIGS.glob("experiment/*"))])
def test_each_experiment_composes_with_its_tasks_model(name):
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        config = compose("train", [f"experiment={name}", "datamodule.path=x"])
    built = build_datamodule(OmegaConf.to_container(config.datamodule))
    task = next(task for task, kind in CLASSES.items() if kind == type(built).__name__)
    assert (
        config.model._target_
        == yaml.safe_load((CONFIGS / f"model/{task}.yaml").read_text())["_target_"]
    )
    assert config.trainer.max_epochs == config.model.decay_epochs


def test_a_users_config_gets_the_model_of_the_task_that_it_extends(tmp_path):
    (tmp_path / "datamodule").mkdir()
    (tmp_path / "datamodule/mine.yaml").write_text("defaults: [rnn]\ntokenizer: chars\n")
    run = [f"--config-dir={tmp_path}", "--cfg=job", "datamodule=mine"]
    config = yaml.safe_load(cli(*run, "model.cell=lstm").succeeded().output)
    assert (config["datamodule"]["tokenizer"], config["model"]["cell"]) == ("chars", "lstm")
    assert "Translator" in cli(*run, "model=seq2seq").succeeded().output


@pytest.mark.parametrize("task", SMALL)
def test_inspect_reports_and_draws(tmp_path, task):
    cli(
        "mode=inspect", f"datamodule={task}", "datamodule.group=true", f"output_dir={tmp_path}"
    ).succeeded()
    facts = json.loads((tmp_path / "inspect.json").read_text())
    assert list(facts["samples"]) == ["train", "val", "test"] and facts["dropped"] == {}
    assert (
        facts["padding"] is None
        if task == "mixup"
        else facts["padding"] <= facts["padding_random"] / 2
    )
    assert set(facts["shared_inputs"].values()) == {0}
    assert len(set(Image.open(tmp_path / "inspect.png").convert("L").tobytes())) > 50
    assert not (tmp_path / "checkpoints").exists()


def test_inspect_counts_drops_leaks_and_unknown_tokens(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text("text,label\na b,x\n,x\nb,y\nb b b,y\n")
    (tmp_path / "data/val.csv").write_text("text,label\nb,y\nc,x\n")
    run = ["mode=inspect", "datamodule=rnn", f"datamodule.path={tmp_path}/data"]
    output = cli(*run, f"output_dir={tmp_path}").succeeded().output
    facts = json.loads((tmp_path / "inspect.json").read_text())
    assert facts["class_counts"] == {"train": {"x": 1, "y": 1}, "val": {"x": 1, "y": 1}}
    assert (
        sum(facts["dropped"].values()) == 2 and "train.csv:3" in output and "train.csv:4" in output
    )
    assert not any(facts["shared_inputs"].values()) and facts["unknown_token_rate"]["val"] == 0.5
    assert facts["largest_batch"] == {"rows": 2, "widths": [3], "cells": 6}


@pytest.mark.parametrize(
    ("logger", "pattern"), [("csv", "metrics.csv"), ("tensorboard", "events*")]
)
def test_loggers_write_into_the_output_folder(tmp_path, logger, pattern):
    run = [*SMALL["rnn"], *QUICK[:2], f"logger={logger}", f"output_dir={tmp_path}"]
    assert "warn" not in cli(*run).succeeded().output.lower()
    assert list(tmp_path.rglob(pattern))


@pytest.mark.parametrize(
    ("experiment", "member"), [("surnames", "data/names/"), ("tatoeba", "data/eng-fra.txt")]
)
def test_the_tutorial_archive_is_read_by_its_member(tmp_path, experiment, member):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/eng-fra.txt", "".join(f"Go {n}.\tVa {n} !\n" for n in range(30)))
        for name in ("Greek", "Irish"):
            archive.writestr(f"data/names/{name}.txt", "".join(f"{name}{n}\n" for n in range(15)))
    run = [f"experiment={experiment}", f"datamodule.path={tmp_path}/data.zip", "mode=inspect"]
    cli(*run, f"output_dir={tmp_path}").succeeded()
    facts = json.loads((tmp_path / "inspect.json").read_text())
    assert sum(facts["samples"].values()) == 30 and bool(facts["classes"]) == ("names" in member)


@pytest.mark.parametrize("task", CLASSES)
def test_help_describes_every_key_of_ours(task):
    keys = cli("--help", f"datamodule={task}").succeeded().output.partition("Keys (")[2]
    ours = re.sub(r"(?m)^(trainer|logger):.*\n(?: .*\n)*", "", keys).splitlines()[1:]
    bare = [line for line in ours if line.strip() and "  # " not in line]
    assert {line.split(":")[0].strip() for line in bare} == {"datamodule", "model", "_target_"}
    assert yaml.safe_load(keys.partition("\n")[2])["datamodule"]["path"] is None


@pytest.mark.parametrize(
    ("typed", "said"),
    [("mode=trian", "did you mean train"), ("datamodule.path=gone", "gone does not")],
)
def test_a_typo_is_refused_before_torch_is_imported(tmp_path, typed, said):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", typed]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and said in done.stderr and "| torch\n" not in done.stderr
