"""The callbacks, logger and debug groups, and keys that nothing reads."""

import json
import sqlite3

import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from lightning.pytorch.core.saving import load_hparams_from_yaml
from lightning.pytorch.strategies import SingleDeviceStrategy
from omegaconf import OmegaConf
from processes import ROOT, cli
from tasks import QUICK, SMALL

from lightning_collate.app.building import build_trainer
from lightning_collate.app.loggers import logger_configs
from lightning_collate.errors import InputError

RNN = [*SMALL["rnn"], *QUICK[:2], "datamodule.val_fraction=0.03", "datamodule.test_fraction=0.03"]
LIGHTNING = "lightning.pytorch.callbacks"


def last(folder):
    return torch.load(folder / "checkpoints/last.ckpt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+calbacks.es.patience=1"], "nothing reads the key calbacks; did you mean callbacks?"),
        (["+checkpoint.moniter=x"], "did you mean checkpoint.monitor?"),
        (["+p.a=1", "+p.b=2", "seed=${p.a}"], "nothing reads the key p.b"),
        (["datamodule.balance_classes=no"], "balance_classes must be true or false, not 'no'"),
        (["trust_checkpoint=no"], "trust_checkpoint must be true or false, not 'no'"),
        (["+callbacks.es.patience=1"], "callbacks: each needs a _target_"),
        (["logger=none", "+logger.name=x"], "logger: each needs a _target_"),
        (["callbacks=default", "callbacks.early_stopping.monitor=x"], "that callback's mode"),
        (["callbacks=default", "callbacks.early_stopping.monitor=mae"], "`mae` which is not"),
        (["datamodule=seq2seq", "model.architecture=gru", "model.heads=2"], "has no effect"),
    ],
)
def test_an_option_without_an_effect_is_refused(arguments, message):
    outcome = cli(*([] if "datamodule=seq2seq" in arguments else RNN), *arguments)
    assert outcome.codes == [1] and message in outcome.output.splitlines()[-1], outcome.output
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(
    ("arguments", "watched"),
    [
        (["+callbacks=default"], "'val/accuracy', 'mode': 'max'"),
        (
            [f"+callbacks.es._target_={LIGHTNING}.EarlyStopping", "checkpoint.monitor=val/loss"],
            "'val/loss', 'mode': 'min'",
        ),
    ],
)
def test_early_stopping_watches_the_runs_score(tmp_path, arguments, watched):
    cli(*RNN, *arguments, f"output_dir={tmp_path}").succeeded()
    assert f"EarlyStopping{{'monitor': {watched}}}" in last(tmp_path)["callbacks"]


def test_early_stopping_keeps_its_count_and_its_verdict_over_a_resume(tmp_path):
    run = [*RNN, "callbacks=early_stopping", "callbacks.early_stopping.min_delta=9"]
    run += [f"output_dir={tmp_path}", "ckpt_path=last", "trainer.limit_train_batches=1"]
    for epochs, patience, steps in [(2, 2, 2), (9, 2, 3), (9, 2, 3), (9, 4, 5)]:
        limits = [f"trainer.max_epochs={epochs}", f"callbacks.early_stopping.patience={patience}"]
        output = cli(*run, *limits).succeeded().output
        assert last(tmp_path)["global_step"] == steps
        assert ("Stopped early" in output) == (epochs == 9)


def test_several_callbacks_a_progress_bar_and_a_profiler(tmp_path):
    bar = f"+trainer.callbacks=[{{_target_:{LIGHTNING}.TQDMProgressBar}}]"
    run = [*RNN, "callbacks=[ema,lr_monitor,model_summary]", bar, "debug=profiler"]
    output = cli(*run, "trainer.log_every_n_steps=1", f"output_dir={tmp_path}").succeeded().output
    assert "it/s" in output and "Profiler Report" in output and "Trainable params" in output
    assert "averaging_state" in last(tmp_path)
    assert "lr-AdamW" in next(tmp_path.rglob("metrics.csv")).read_text()


@pytest.mark.parametrize("name", ["default", "limit", "overfit"])
def test_a_debug_config_wins_over_the_tasks_and_builds_a_trainer(name):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        options = compose("train", ["datamodule=rnn", "trainer=ddp", f"debug={name}"]).trainer
    trainer = build_trainer({"trainer": dict(options)}, [])
    assert trainer.max_epochs == {"default": 1, "limit": 3, "overfit": 20}[name]
    assert isinstance(trainer.strategy, SingleDeviceStrategy)


def test_a_fast_dev_run_takes_one_step(tmp_path):
    cli(*RNN, "debug=fdr", f"output_dir={tmp_path}").succeeded()
    assert last(tmp_path)["global_step"] == 1


def test_a_users_file_replaces_ours_of_the_same_name(tmp_path):
    (tmp_path / "logger").mkdir()
    (tmp_path / "logger/wandb.yaml").write_text("theirs: true")
    output = cli(f"--config-dir={tmp_path}", "--cfg=job", "logger=wandb").succeeded().output
    assert yaml.safe_load(output)["logger"] == {"theirs": True}


def test_a_key_directly_under_logger_holds_for_each_once_it_is_set():
    def loggers(*overrides):
        with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
            group = compose("train", ["logger.csv.save_dir=a", *overrides]).logger
        return logger_configs(OmegaConf.to_container(group, resolve=True))

    [csv] = loggers("logger.name=mine", "+logger.version=7")
    assert (csv["name"], csv["version"], csv["save_dir"]) == ("mine", 7, "a")
    both = loggers("logger=many_loggers", "logger.tensorboard.save_dir=b")
    assert [(c["name"], c["save_dir"]) for c in both] == [("logs", "a"), ("tensorboard", "b")]


def test_log_model_is_refused_where_it_would_upload_nothing():
    logger = {"_target_": "lightning.pytorch.loggers.WandbLogger", "log_model": True}
    with pytest.raises(InputError, match="ModelCheckpoint"):  # no run is started by then
        build_trainer({"logger": logger | {"mode": "disabled"}, "trainer": {}}, [], logs=True)


def test_every_logger_gets_the_scores_and_the_config_without_secrets(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    notes = "+notes={api_key:hunter2,url:'s3://me:hunter2@bucket/a?sig=hunter2',text:'\\${x'}"
    run = [*RNN, "logger=[csv,tensorboard,wandb,mlflow]", "logger.wandb.offline=true", notes]
    run += ["+size=12", "model.hidden_size=${size}", "+hydra.help.notes=${notes}"]
    cli(*run, f"output_dir={tmp_path}").succeeded()

    shown = {"api_key": "***", "url": "s3://***@bucket/a?***", "text": "${x"}
    for name in ("logs", "tensorboard"):
        logged = load_hparams_from_yaml(tmp_path / name / "version_0/hparams.yaml")
        assert logged.model.hidden_size == 12 and dict(logged.notes.items()) == shown
    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        params = dict(store.execute("select key, value from params"))
        scores = dict(store.execute("select key, value from latest_metrics"))
    assert params["model/hidden_size"] == "12" and params["notes/text"] == "${x"
    assert scores["test/loss"] == json.loads((tmp_path / "metrics.json").read_text())["test/loss"]
    [records] = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert b"hidden_size" in records and b"test/loss" in records and b"@bucket/a" in records


def test_a_resumed_run_continues_its_runs_and_another_has_another_name(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run = [
        *RNN,
        "logger=[wandb,mlflow]",
        "logger.wandb.offline=true",
        f"output_dir={tmp_path}/a/run",
    ]
    cli(*run).succeeded()
    cli(*run, "resume=true", "trainer.max_epochs=2").succeeded()
    folders = [folder.name for folder in tmp_path.glob("a/run/wandb/offline-run-*")]
    assert len(folders) == 2 and len({name.rpartition("-")[2] for name in folders}) == 1
    cli(*RNN, "logger=mlflow", f"output_dir={tmp_path}/b/run").succeeded()
    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        names = [name for (name,) in store.execute("select name from runs")]
        scored = store.execute(
            "select count(*) from metrics where key='train/loss' group by run_uuid"
        )
    assert len(names) == len(set(names)) == 2 and sorted(scored) == [(1,), (2,)]
