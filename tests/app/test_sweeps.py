import itertools
import json
import multiprocessing
import os
import sys
from dataclasses import replace
from statistics import fmean, stdev
from types import SimpleNamespace

import processes
import pytest
import torch
import yaml
from joblib.externals.loky.backend.context import set_start_method
from matplotlib.figure import Figure
from parabola import cli, csv_rows, undrawn, write_configs
from processes import on_ranks
from tasks import QUICK, SMALL

from lightning_collate.app import launching
from lightning_collate.app.identity import Identity
from lightning_collate.app.sweeps.jobs import FAILED, FINISHED, Job
from lightning_collate.app.sweeps.report import _draw_option, ranked_settings, report_sweep

SWEEP = ["-m", *SMALL["rnn"], *QUICK, "trainer.accelerator=cpu"]
TWO_RANKS = [
    "trainer=ddp",
    "trainer.devices=2",
    "+trainer.callbacks=[{_target_:toys.WriteSettings}]",
]


def rows_of(folder):
    return [line.split() for line in (folder / "sweep.txt").read_text().splitlines()[1:]]


def report(jobs, folder):
    report_sweep(jobs, folder, is_search=False, command_for=str)


def test_a_grid_ends_with_a_table_sorted_within_each_task_and_shares_the_cache(tmp_path):
    run = ["-m", *QUICK, "datamodule=rnn,mixup", "model.lr=1e-9,0.01", f"output_dir={tmp_path}"]
    run += ["datamodule.batch_size=16", f"datamodule.cache_dir={tmp_path}/cache"]
    output = processes.cli(*run).succeeded().output
    assert (tmp_path / "sweep.png").exists()
    rows = rows_of(tmp_path)
    assert [row[1] for row in rows] == ["mixup", "mixup", "rnn", "rnn"]
    assert float(rows[0][3]) >= float(rows[1][3]) and rows[2][-1] == "model.lr=0.01"
    for job, _, metric, score, *_ in rows:
        metrics = json.loads((tmp_path / job / "metrics.json").read_text())
        assert metrics[metric] == pytest.approx(float(score), abs=1e-4)
    assert (tmp_path / "sweep.txt").read_text() in output and output.count("Best: job") == 2
    assert len(list(tmp_path.glob("cache/data/*/manifest.json"))) == 2


def test_a_sweep_over_folds_ends_with_their_mean_and_spread(tmp_path):
    for name, numbers in {"a": range(40), "test": range(40, 48)}.items():
        rows = "".join(f"word {n},{'ab'[n % 2]}\n" for n in numbers)
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{rows}")
    run = [*SWEEP, f"datamodule.path=[{tmp_path}/a.csv]", f"output_dir={tmp_path}/run"]
    run += [
        f"datamodule.test_path={tmp_path}/test.csv",
        "datamodule.folds=2",
        "datamodule.fold=0,1",
    ]
    output = cli(*run).succeeded().output
    scores = [json.loads((tmp_path / f"run/{job}/metrics.json").read_text()) for job in range(2)]
    [row] = csv_rows(tmp_path / "run/sweep.csv")
    for name in ("val/loss", "test/loss"):
        values = [each[name] for each in scores]
        assert (float(row[name]), float(row[f"{name} std"])) == (fmean(values), stdev(values))
        assert f"{fmean(values):.4f}" in output.split("std")[-2]
    (tmp_path / "test.csv").write_text(f"text,label\n{rows.replace('word 40', 'other')}")
    refused = cli(*run, "resume=true")
    assert refused.codes == [1] and "the validation or test data changed" in refused.output


def test_a_setting_is_ranked_by_its_mean_validation_score_and_only_if_no_run_is_missing(tmp_path):
    scores = {"=a": [0.9, 0.1], "b": [0.6, 0.5], "$c^$": [0.99, None]}
    jobs = []
    for name, seed in itertools.product(scores, (0, 1)):
        score = scores[name][seed]
        job = Job(len(jobs), [f"model.name={name}", f"seed={seed}"], status=FAILED)
        metrics = {"test/f1": 1 - (score or 0)}
        ended = replace(
            job, status=FINISHED, monitor="val/f1", mode="max", score=score, metrics=metrics
        )
        jobs.append(ended if score else job)
    report(jobs, tmp_path)
    rows = [(r["model.name"], r["score"], r["runs"]) for r in csv_rows(tmp_path / "sweep.csv")]
    assert rows == [("b", "0.55", "2"), ("'=a", "0.5", "2"), ("$c^$", "0.99", "1")]
    assert len(csv_rows(tmp_path / "jobs.csv")) == 6 and (tmp_path / "sweep.png").exists()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_failed_job_is_drawn_at_the_worse_edge(mode):
    jobs = [Job(0, ["lr=1"], status=FINISHED, score=0.5), Job(1, ["lr=2"], status=FAILED)]
    axes = Figure().subplots()
    _draw_option(axes, "lr", ranked_settings(jobs, join_replicates=False), mode)
    [cross] = [line for line in axes.lines if line.get_label() == "failed, no score"]
    assert (cross.get_ydata()[0] > 0.5) == (mode == "min")


def test_changed_data_and_a_missing_score_are_warned_of(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lightning_collate.app.sweeps.report.draw_sweep", lambda *_: None)
    jobs = [
        Job(
            n, [], status=FINISHED, identity=Identity({"datamodule.path": path}, data={"a": digest})
        )
        for n, (path, digest) in enumerate([("a", 1), ("b", 2), ("a", 1), ("b", 3)])
    ]
    jobs[0].monitor = "val/typo"
    report(jobs, tmp_path)
    output = capsys.readouterr().out
    assert "changed between jobs 1 and 3" in output and "logged no val/typo" in output


@pytest.mark.parametrize("at_once", ["null", 1])
def test_after_a_failed_job_the_rest_run_and_the_table_is_left(tmp_path, at_once):
    run = ["-m", *write_configs(tmp_path), "model.fault=raises,null", "trainer.max_epochs=1"]
    outcome = cli(*run, f"hydra.sweeper.max_batch_size={at_once}", f"output_dir={tmp_path}")
    assert [row[1] for row in rows_of(tmp_path)] == ["numbers", "unfinished"]
    assert outcome.codes == [1] and "1 of 2 jobs failed:\n  job 0: KeyError" in outcome.output


def test_joblibs_workers_save_when_the_sweep_is_told_to_stop(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", str(steps := tmp_path / "steps"))
    run = ["-m", *write_configs(tmp_path), "seed=1,2", f"output_dir={tmp_path}/run"]
    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    stopped = on_ranks(1, _signalled_by_a_worker, *run, *joblib)
    assert stopped.codes == [143] and "hydra/launcher=joblib" in stopped.output.splitlines()[-1]
    assert any(tmp_path.glob("run/*/checkpoints/last.ckpt"))
    cli(*run, "resume=true").succeeded()
    assert sorted(steps.read_text().splitlines()) == [f"{j} {n}" for j in "01" for n in range(6)]


def _signalled_by_a_worker(*arguments):
    os.environ.update(SIGNAL="SIGTERM 1", SWEEP_PID=str(os.getpid()))
    set_start_method("fork")  # so that the workers need not import Lightning
    undrawn(*arguments)


def test_the_slurm_config_composes():
    output = (
        cli("--cfg=hydra", "--package=hydra.launcher", "hydra/launcher=slurm").succeeded().output
    )
    assert "SlurmLauncher" in output and "gpus_per_node: 1" in output


class _ForkedPython(multiprocessing.get_context("fork").Process):
    """`Popen` for `python -c`, less the imports. `test_resume.py` starts ranks the real way."""

    def __init__(self, command, env, **_):
        super().__init__()
        self.command, self.env = command, env
        self.start()

    def run(self):
        os.environ.update(self.env)
        _, flag, program, *arguments = self.command
        sys.argv = [flag, *arguments]
        exec(program, {})

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def _with_forked_ranks(*arguments):
    launching.subprocess = SimpleNamespace(Popen=_ForkedPython, DEVNULL=None)
    undrawn(*arguments)


@pytest.mark.parametrize(
    "sweep", [["model.lr=0.001,0.002"], ["search=optuna", "hydra.sweeper.n_trials=2"]]
)
def test_under_ddp_the_ranks_of_a_job_share_its_config_and_folder(tmp_path, sweep):
    on_ranks(
        1, _with_forked_ranks, *SWEEP, *sweep, *TWO_RANKS, f"output_dir={tmp_path}"
    ).succeeded()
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
