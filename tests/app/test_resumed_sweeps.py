"""`resume=true`, for a grid and for a single run."""

import re
import shlex
import signal

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from parabola import cli, command_after, csv_rows, write_configs

from lightning_collate.app.identity import Use, changes, identity_of
from lightning_collate.app.overrides import override
from lightning_collate.app.sweeps.jobs import Job, write_job


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Returns the `<job> <step>` lines of the steps trained since it was last called."""
    monkeypatch.setenv("STEPS", str(file := tmp_path / "steps"))

    def taken():
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return lines

    return taken


def test_a_grid_that_is_terminated_and_killed_ends_as_an_unbroken_one(tmp_path, steps, monkeypatch):
    grid = ["-m", *write_configs(tmp_path), "model.lr=0.1,0.2,0.3", "seed=1,2"]
    whole, broken = tmp_path / "whole", tmp_path / "it's broken"
    cli(*grid, f"output_dir={whole}").succeeded()
    every_step = steps()

    monkeypatch.setenv("SIGNAL", "SIGTERM 9")
    stopped = cli(*grid, f'output_dir="{broken}"')
    assert stopped.codes == [143] and "ckpt_path=" not in stopped.output
    assert steps() == every_step[:9]
    again = command_after("To continue it:", stopped.output)
    monkeypatch.setenv("SIGNAL", "SIGKILL 13")
    assert cli(*again).codes == [-signal.SIGKILL] and steps() == every_step[9:22]
    monkeypatch.delenv("SIGNAL")
    cli(*again).succeeded()
    assert steps() == every_step[20:]  # from the end of the killed job's first epoch

    cli(*again, "checkpoint.every_minutes=3", "hydra/launcher=submitit_local").succeeded()
    assert steps() == [] and not (broken / ".submitit").exists()
    for name in ("sweep.txt", "sweep.csv", "jobs.csv"):
        assert (broken / name).read_text() == (whole / name).read_text()


def test_a_job_is_known_by_its_config_and_its_data(tmp_path, steps):
    (data := tmp_path / "data").write_text("1")
    run = ["-m", *write_configs(tmp_path), f"datamodule.path={data}", "trainer.max_epochs=1"]
    run += [f"output_dir={tmp_path}/run"]
    cli(*run, "model.lr=0.1,0.2", "resume=true").succeeded()
    steps()
    write_job(tmp_path / "run/2", Job(2, [], status="running"))  # stopped in its first moment
    cli(*run, "model.lr=0.05,2e-1,0.1", "resume=true").succeeded()
    assert steps() == ["2 0", "2 1"]
    rows = csv_rows(tmp_path / "run/sweep.csv")
    assert [(r["job"], r["model.lr"]) for r in rows] == [("1", "0.2"), ("0", "0.1"), ("2", "0.05")]

    data.write_text("2")
    refused = cli(*run, "model.lr=0.4,0.2", "resume=true")
    assert (
        refused.codes == [1]
        and "cannot resume job 1: the file at datamodule.path changed" in refused.output
    )
    assert steps() == []


def test_a_sweep_that_started_over_takes_nothing_of_the_one_before(tmp_path, steps, monkeypatch):
    run = ["-m", *write_configs(tmp_path), "seed=1,2", "trainer.max_epochs=1"]
    run += [f"output_dir={tmp_path}/run"]
    cli(*run).succeeded()
    steps()
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT_ONCE", "1")
        again = command_after("To continue it:", cli(*run).output)
    cli(*again).succeeded()
    assert steps() == ["0 0", "0 1", "1 0", "1 1"]
    kept = {"sweep.csv", "multirun.yaml", "0/metrics.json", "1/checkpoints/best.ckpt"}
    assert all((tmp_path / "run/earlier.1" / name).exists() for name in kept)

    monkeypatch.setenv("STOP_AT_ONCE", "1")  # while the finished jobs' data is checked
    stopped = cli(*again)
    assert stopped.codes == [143] and command_after("To continue it:", stopped.output) == again


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_changed_code_or_model_files_are_refused_with_a_way_on(tmp_path, steps, sweep):
    run = [*sweep, *write_configs(tmp_path), "trainer.max_epochs=1", f"output_dir={tmp_path}/run"]
    run += ["model._target_=edited.Child", f"model.fault={tmp_path}/table", "resume=true"]
    files = {
        "edited.py": "from edited_base import Base\nclass Child(Base): ...\n",
        "edited_base.py": "from parabola import Parabola\nclass Base(Parabola): ...\n",
        "table": "1",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cli(*run).succeeded()
    assert steps()
    cli(*run).succeeded()

    for name in ("edited_base.py", "table"):
        (tmp_path / name).write_text(files[name] + "# more")
    refused = cli(*run)
    assert refused.codes == [1]
    assert "the code of edited_base changed; the file at model.fault changed" in refused.output
    [allowing] = shlex.split(re.findall("`(.*)`", refused.output)[-1])
    cli(*run, allowing).succeeded()
    assert steps() == []


def test_one_batch_is_not_all_batches_and_null_is_not_unset(monkeypatch):
    hydra = OmegaConf.create({"runtime": {"output_dir": "/runs/a"}})
    monkeypatch.setattr(HydraConfig, "get", lambda: hydra)
    then = {"ckpt_path": None, "limit": 1, "model": {"dropout": 0}}
    now = {"ckpt_path": "last", "limit": 1.0, "model": {"dropout": 0.0, "norm": None}}
    defaults = {"output_dir": "", "ckpt_path": None}
    both = (identity_of(OmegaConf.create(defaults | each)) for each in (then, now))
    assert [change.text for change in changes(*both, Use.SAME_JOB)] == [
        "limit was 1 and is now 1.0",
        "model.norm was unset and is now null",
    ]


def test_a_single_run_continues_ends_and_goes_on_for_longer(tmp_path, steps, monkeypatch):
    (data := tmp_path / "data").write_text("1")
    run = [*write_configs(tmp_path), f"datamodule.path={data}", f"output_dir={tmp_path}/run"]
    monkeypatch.setenv("SIGNAL", "SIGTERM 3")
    stopped = cli(*run)
    monkeypatch.delenv("SIGNAL")
    assert command_after("To continue:", stopped.output)[-2:] == [run[-1], "resume=true"]
    run += ["resume=true"]
    assert "model.lr was 0.1 and is now 0.2" in cli(*run, "model.lr=0.2").output
    data.write_text("2")
    assert "datamodule.path changed" in cli(*run).output
    data.write_text("1")
    cli(*run).succeeded()
    assert "nothing is trained" in cli(*run).succeeded().output
    cli(*run, "trainer.max_epochs=4").succeeded()
    assert steps() == [f"run {step}" for step in range(8)]


@pytest.mark.parametrize(
    "text", ["runs/a", "3", "null", "a b,c", 'it\'s "x"', "${x}", "é\\", "a=b"]
)
def test_a_printed_folder_is_read_back_as_it_is(text):
    value = OverridesParser.create().parse_override(override("key", text)).value()
    assert OmegaConf.create({"key": getattr(value, "text", value)}).key == text
