import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from processes import ROOT, TIMEOUT, cli
from tasks import QUICK, SMALL

SWEEP = ["-m", *SMALL["rnn"], *QUICK]
TWO_RANKS = [
    "trainer=ddp",
    "trainer.devices=2",
    "+trainer.callbacks=[{_target_:toys.WriteSettings}]",
]


def rows_of(folder):
    return [line.split() for line in (folder / "sweep.txt").read_text().splitlines()[1:]]


def test_a_grid_ends_with_a_table_sorted_within_each_task_and_shares_the_cache(tmp_path):
    run = ["-m", *QUICK, "datamodule=rnn,mixup", "model.lr=1e-9,0.01", f"output_dir={tmp_path}"]
    output = cli(*run, f"datamodule.cache_dir={tmp_path}/cache").succeeded().output
    rows = rows_of(tmp_path)
    assert [row[1] for row in rows] == ["mixup", "mixup", "rnn", "rnn"]
    assert float(rows[0][3]) >= float(rows[1][3]) and rows[2][-1] == "model.lr=0.01"
    for job, _, metric, score, *_ in rows:
        metrics = json.loads((tmp_path / job / "metrics.json").read_text())
        assert metrics[metric] == pytest.approx(float(score), abs=1e-4)
    assert output.endswith((tmp_path / "sweep.txt").read_text())
    assert len(list(tmp_path.glob("cache/data/*/manifest.json"))) == 2


def test_a_failed_job_still_leaves_the_table(tmp_path):
    outcome = cli(*SWEEP, "datamodule.batch_size=8,0", f"output_dir={tmp_path}")
    assert outcome.codes == [1] and [row[1] for row in rows_of(tmp_path)] == ["rnn", "unfinished"]


def test_the_joblib_launcher(tmp_path):
    # Not through `cli`: a multiprocessing child would wait for joblib's idle workers as it exits.
    run = [*SWEEP, "seed=1,2", "hydra/launcher=joblib", f"output_dir={tmp_path}"]
    subprocess.run([sys.executable, ROOT / "train.py", *run], check=True, timeout=TIMEOUT)
    assert sorted(row[-1] for row in rows_of(tmp_path) if row[1] == "rnn") == ["seed=1", "seed=2"]


def test_the_slurm_config_composes():
    output = (
        cli("--cfg=hydra", "--package=hydra.launcher", "hydra/launcher=slurm").succeeded().output
    )
    assert "SlurmLauncher" in output and "gpus_per_node: 1" in output


@pytest.mark.parametrize(
    "sweep", [["model.lr=0.001,0.002"], ["search=optuna", "hydra.sweeper.n_trials=2"]]
)
def test_under_ddp_the_ranks_of_a_job_share_its_config_and_folder(tmp_path, sweep):
    cli(*SWEEP, *sweep, *TWO_RANKS, f"output_dir={tmp_path}").succeeded()
    assert sorted(name for name in os.listdir(tmp_path) if name.isdigit()) == ["0", "1"]
    rates = set()
    for job in (tmp_path / "0", tmp_path / "1"):
        lr = torch.load(job / "checkpoints/best.ckpt")["hyper_parameters"]["lr"]
        assert [float((job / f"lr.{rank}").read_text()) for rank in range(2)] == [lr, lr]
        assert "test/accuracy" in json.loads((job / "metrics.json").read_text())
        rates.add(lr)
    assert len(rates) == 2
    if "search=optuna" in sweep:
        best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
        assert best == pytest.approx(float(rows_of(tmp_path)[0][3]), abs=1e-4)
