"""The command line under a scheduler, on remote storage, and when it is stopped."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from processes import ROOT, TIMEOUT, _main, cli, on_ranks
from tasks import SMALL
from toys import under_slurm
from upath import UPath

import lightning_collate as lc
from lightning_collate.app import cluster, launching
from lightning_collate.training.stopping import StopSignals

RUN = [*SMALL["rnn"], "logger=none", "trainer.accelerator=cpu", "trainer.max_epochs=3"]
RUN += ["trainer.limit_train_batches=3", "callbacks=ema", "callbacks.ema.decay=0.5"]
RUN += ["datamodule.val_fraction=0.03", "datamodule.test_fraction=0.03"]
RUN += ["checkpoint.monitor=val/loss", "checkpoint.mode=max"]  # the first epoch is the best


def signalled(*names):
    names = ",".join(names)
    return f"+trainer.callbacks=[{{_target_:toys.Terminate,epoch:1,batch:1,names:[{names}]}}]"


def outcome_of(folder):
    weights = torch.load(folder / "checkpoints/last.ckpt")["state_dict"]
    return {k: v.tolist() for k, v in weights.items()}, (folder / "metrics.json").read_text()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    cli(*RUN, f"output_dir={folder}").succeeded()
    return folder


def _on_slurm(folder, variables, *arguments):
    os.chdir(folder)
    under_slurm(folder, **variables)
    _main(*arguments)


def test_with_weight_averaging_the_metrics_are_the_best_checkpoints(whole, tmp_path):
    best = whole / "checkpoints/best.ckpt"
    assert torch.load(best)["global_step"] == 3
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes(best.with_name("last.ckpt").read_bytes())
    run = ["mode=test", f"ckpt_path={best}", f"output_dir={tmp_path}", "trainer.accelerator=cpu"]
    on_ranks(1, _on_slurm, tmp_path, {}, *run).succeeded()
    assert (tmp_path / "metrics.json").read_text() == (whole / "metrics.json").read_text()


def test_a_requeued_slurm_job_finds_its_folder_and_continues_exactly(whole, tmp_path):
    run = [*RUN, signalled("SIGUSR1"), "datamodule.num_workers=1"]
    assert on_ranks(1, _on_slurm, tmp_path, {}, *run).codes == [143]
    assert (tmp_path / "scontrol.calls").read_text() == "requeue 77\n"
    on_ranks(1, _on_slurm, tmp_path, {"RESTART_COUNT": "1"}, *run).succeeded()
    [folder] = (tmp_path / "runs").iterdir()
    assert outcome_of(folder) == outcome_of(whole)


def test_a_preempted_submitit_job_is_requeued_and_continues_exactly(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    run = ["-m", *RUN, signalled("SIGTERM", "SIGUSR2"), "hydra/launcher=submitit_local"]
    subprocess.run(
        [sys.executable, ROOT / "train.py", *run], cwd=tmp_path, check=True, timeout=TIMEOUT
    )
    [sweep] = (tmp_path / "runs").iterdir()
    assert "continues from" in next(sweep.glob(".submitit/*/*.out")).read_text()
    assert (
        outcome_of(sweep / "0") == outcome_of(whole) and "rnn" in (sweep / "sweep.txt").read_text()
    )


def test_only_a_later_attempt_of_the_same_job_counts_as_requeued(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    cluster.record_scheduler_job(tmp_path)
    assert not cluster.was_requeued(tmp_path, tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert cluster.was_requeued(tmp_path, tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert not cluster.was_requeued(tmp_path, tmp_path)


def test_under_srun_one_rank_speaks_and_a_lone_trainer_is_refused(tmp_path):
    run = [*RUN, "trainer.max_epochs=1", "trainer=ddp", "trainer.devices=2"]
    output = on_ranks(2, _on_slurm, tmp_path, {}, *run).succeeded().output
    assert output.count("on a generated sample") == output.count("Best checkpoint") == 1
    second = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": "1", "LOCALID": "1"}
    assert "set trainer=ddp" in on_ranks(1, _on_slurm, tmp_path, second, *RUN).output


def test_lsf_and_mpirun_are_recognised(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMPI_COMM_WORLD_SIZE": "2"})
    monkeypatch.setattr(cluster.lightnings.MPIEnvironment, "detect", lambda: False)
    with pytest.raises(lc.InputError, match="mpi4py"):
        cluster.outer_launcher()
    (tmp_path / "hosts").write_text(f"launch\n{os.uname().nodename}\n")
    lsf = {"JSM_NAMESPACE_SIZE": "2", "JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_LOCAL_RANK": "1"}
    os.environ.update(lsf, LSB_JOBID="5", LSB_DJOB_RANKFILE=str(tmp_path / "hosts"))
    assert cluster.outer_launcher().world_size() == 2 and not cluster.is_first_rank()


def _supervising(tmp_path, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    under_slurm(tmp_path)
    launching.RANK_PROGRAM = f"""
import os, pathlib, signal, sys, time
saved = pathlib.Path(sys.argv[1], "saved")
signal.signal(signal.SIGTERM, lambda *_: (saved.touch(), sys.exit(143)))
os.kill(os.getppid(), signal.{name})
time.sleep(60)
"""
    try:
        launching._supervise(1, tmp_path, StopSignals(cluster.slurm_requeuer()))
    except (KeyboardInterrupt, SystemExit) as stop:
        return type(stop)


@pytest.mark.parametrize(("name", "stop"), [("SIGINT", KeyboardInterrupt), ("SIGUSR1", SystemExit)])
def test_our_launcher_has_its_ranks_save_before_it_stops_or_requeues(tmp_path, name, stop):
    assert on_ranks(1, _supervising, tmp_path, name).results == [stop]
    assert (tmp_path / "saved").exists()
    assert (tmp_path / "scontrol.calls").exists() == (name == "SIGUSR1")


def _on_remote_storage(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = [*RUN, f"output_dir={folder}", "checkpoint.folder=memory://bucket/run"]
    _main(*run, "trainer.max_steps=1")
    with pytest.raises(SystemExit, match="130"):
        _main(*run, signalled("SIGINT"))
    assert not (folder / "metrics.json").exists()
    _main(*run, "ckpt_path=last")
    assert UPath("memory://bucket/run/earlier.1/best.ckpt").exists()
    assert (folder / "earlier.1/metrics.json").exists()
    return lc.predict("memory://bucket/run/best.ckpt", ["some words"], accelerator="cpu")


def test_checkpoints_on_remote_storage_are_set_aside_continued_and_predicted_from(whole, tmp_path):
    outcome = on_ranks(1, _on_remote_storage, tmp_path).succeeded()
    assert "from step 5: ckpt_path=memory://bucket/run/last.ckpt" in outcome.output
    assert (tmp_path / "metrics.json").read_text() == (whole / "metrics.json").read_text()
    assert len(outcome.results[0]) == 1 and not (tmp_path / "checkpoints").exists()


def test_a_damaged_checkpoint_predicts_nothing(whole, tmp_path):
    content = (whole / "checkpoints/best.ckpt").read_bytes()
    weights = torch.load(whole / "checkpoints/best.ckpt")["state_dict"]["head.weight"]
    (tmp_path / "a.ckpt").write_bytes(content.replace(weights.numpy().tobytes()[:8], bytes(8)))
    with pytest.raises(lc.InputError, match="is damaged"):
        lc.predict(tmp_path / "a.ckpt", ["some words"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.lr=1e30", "the loss was not finite"),
        ("output_dir=memory://bucket/run", "output_dir must be a local folder"),
        (
            "++trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy}",
            "ModelParallelStrategy has sharded",
        ),
    ],
)
def test_a_run_that_cannot_work_ends_with_a_message(argument, message, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # so that no rank is started
    outcome = cli(*RUN, argument)
    assert outcome.codes == [1] and message in outcome.output.splitlines()[-1], outcome.output
