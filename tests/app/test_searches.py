"""`search=optuna`: its direction, its failed and pruned trials, and continuing it."""

import json

import optuna
import pytest
import yaml
from omegaconf import OmegaConf
from parabola import cli, command_after, csv_rows, write_configs

from lightning_collate.app.sweeps.space import Space


@pytest.fixture
def search(tmp_path):
    return ["-m", *write_configs(tmp_path), "search=plain", "trainer.max_epochs=2"]


def trials_in(folder):
    return optuna.load_study(study_name="search", storage=f"sqlite:///{folder}/study.db").trials


def test_a_stopped_search_goes_on_as_an_unbroken_one_and_names_the_lowest_error(
    search, tmp_path, monkeypatch
):
    search[1] = f"hydra.searchpath=[file://{tmp_path}/conf]"  # which the best command needs too
    search += ["model.lr=interval(0.01,0.3)", "hydra.sweeper.n_trials=3"]
    search += ["hydra.sweeper.sampler.n_startup_trials=2", "hydra.sweeper.sampler.seed=0"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = cli(*search, f"output_dir={whole}").succeeded().output
    best = yaml.safe_load((whole / "optimization_results.yaml").read_text())
    rows = csv_rows(whole / "sweep.csv")
    assert best["best_value"] == float(rows[0]["score"]) == min(t.value for t in trials_in(whole))
    assert best["best_params"] == {"model.lr": float(rows[0]["model.lr"])}
    cli(*command_after("Best: job", output), f"output_dir={tmp_path}/best").succeeded()
    assert json.loads((tmp_path / "best/metrics.json").read_text())["val/mae"] == best["best_value"]

    monkeypatch.setenv("STEPS", str(steps := tmp_path / "steps"))
    monkeypatch.setenv("SIGNAL", "SIGTERM 5")
    stopped = cli(*search, f"output_dir={broken}")
    again = command_after("To continue it:", stopped.output)
    assert "trainer.max_epochs was 2 and is now 5" in cli(*again, "trainer.max_epochs=5").output
    cli(*again).succeeded()
    assert len(steps.read_text().splitlines()) == 12
    for name in ("sweep.csv", "optimization_results.yaml"):
        assert (broken / name).read_text() == (whole / name).read_text()


def test_failed_trials_are_recorded_with_their_reasons_and_the_rest_run(search, tmp_path):
    search += ["hydra/sweeper/sampler=grid", "model.fault=null,raises,diverges,memory"]
    outcome = cli(*search, f"output_dir={tmp_path}/run")
    assert outcome.codes == [1] and outcome.output.endswith("Error: 3 of 4 trials failed\n")
    reasons = {row["model.fault"]: row["reason"] for row in csv_rows(tmp_path / "run/sweep.csv")}
    assert reasons.pop("diverges").startswith("the loss was not finite")
    assert reasons == {
        "null": "",
        "raises": "KeyError: 'no such thing'",
        "memory": "OutOfMemoryError: out of memory",
    }
    states = sorted(trial.state.name for trial in trials_in(tmp_path / "run"))
    assert states == ["COMPLETE", "FAIL", "FAIL", "FAIL"]
    assert (tmp_path / "run/optimization_results.yaml").exists()


@pytest.mark.parametrize(
    ("argument", "jobs", "message"),
    [
        ("checkpoint.monitor=test/mae", 2, "all failed: a sweep does not choose by a test score"),
        ("hydra.sweeper.direction=maximize", 1, "a lower val/mae is better"),
    ],
)
def test_a_search_that_cannot_work_stops(search, tmp_path, argument, jobs, message):
    search += ["model.lr=interval(0.01,0.3)", "sweep.stop_after_failures=2", argument]
    outcome = cli(*search, f"output_dir={tmp_path}/run")
    assert outcome.codes == [1] and message in outcome.output.splitlines()[-1]
    assert len(trials_in(tmp_path / "run")) == jobs and not any(tmp_path.rglob("*.ckpt"))


def test_a_continued_search_keeps_its_direction(search, tmp_path):
    search += ["model.lr=interval(0.01,0.3)", "checkpoint.monitor=val/gap", "resume=true"]
    search += ["hydra.sweeper.n_trials=2", "trainer.max_epochs=1", f"output_dir={tmp_path}/run"]
    cli(*search, "hydra.sweeper.direction=minimize", "hydra.sweeper.n_trials=1").succeeded()
    refused = cli(*search, "hydra.sweeper.direction=maximize")
    assert "begun to minimize" in refused.output and not (tmp_path / "run/1").exists()
    output = cli(*search).succeeded().output
    assert output.count("Best: job") == output.count("with the lowest val/gap") == 1


def test_the_grid_sampler_has_every_value_of_a_range():
    sweeper = {"params": {}, "sampler": {"_target_": "optuna.samplers.GridSampler"}}
    config = OmegaConf.create({"hydra": {"sweeper": sweeper}})
    grid = Space(config, ["a=range(1,6,2)", "b=range(1,3)", "c=range(0.1,0.4,0.1)"]).grid
    assert grid == {"a": [1, 3, 5], "b": [1, 2], "c": pytest.approx([0.1, 0.2, 0.3])}


def test_a_poor_trial_is_pruned(search, tmp_path):
    with open(tmp_path / "conf/search/plain.yaml", "a") as file:
        file.write("\nsweep: {prune: true}")
    search += ["sweep.prune_after_trials=1", f"output_dir={tmp_path}/run"]
    # The range is narrowed for the second trial, so that it is the worse one.
    cli(*search, "model.lr=interval(0.2,0.3)", "hydra.sweeper.n_trials=1").succeeded()
    more = ["model.lr=interval(0.01,0.02)", "hydra.sweeper.n_trials=2", "resume=true"]
    output = cli(*search, *more).succeeded().output
    assert command_after("Best: job", output)[-2:] == ["hydra.mode=RUN", "sweep.prune=false"]
    ends = [(t.state.name, len(t.intermediate_values)) for t in trials_in(tmp_path / "run")]
    assert ends == [("COMPLETE", 2), ("PRUNED", 1)]
    assert [row["status"] for row in csv_rows(tmp_path / "run/sweep.csv")] == ["finished", "pruned"]
