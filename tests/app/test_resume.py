"""Stopping and continuing through the command line."""

import json
import os
import resource
import signal

import pytest
import torch
from processes import _main, cli, on_ranks
from tasks import QUICK, SMALL


def stored(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)


def terminate_at(epoch, batch):
    return f"+trainer.callbacks=[{{_target_:toys.Terminate,epoch:{epoch},batch:{batch}}}]"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("task", SMALL)
def test_after_sigterm_the_weights_equal_an_unbroken_runs(tmp_path, task, ranks):
    run = [*SMALL[task], "logger=none", "model.dropout=0.2", "model.decay_epochs=2"]
    run += ["trainer.max_epochs=2", "trainer.limit_train_batches=5"]
    run += ["trainer.accumulate_grad_batches=2"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    cli(*run, f"output_dir={whole}", ranks=ranks).succeeded()

    run += [f"output_dir={broken}", "ckpt_path=last"]
    stopped = cli(*run, terminate_at(0, 2), "datamodule.num_workers=1", ranks=ranks)
    assert stopped.codes == [143] * ranks, stopped.output
    assert stored(broken)["global_step"] == 2
    cli(*run, ranks=ranks).succeeded()
    weights = [stored(folder)["state_dict"] for folder in (whole, broken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (whole / "metrics.json").read_text() == (broken / "metrics.json").read_text()


def test_a_run_ended_by_max_steps_goes_on_exactly_in_another_folder(tmp_path):
    run = [*SMALL["rnn"], "trainer.max_epochs=2", "trainer.limit_train_batches=6"]
    cli(*run, f"output_dir={tmp_path}/whole").succeeded()
    cli(*run, f"output_dir={tmp_path}/a", "trainer.max_steps=8").succeeded()
    last = f"ckpt_path={tmp_path}/a/checkpoints/last.ckpt"
    cli(*run, f"output_dir={tmp_path}/b", last).succeeded()
    weights = [stored(tmp_path / name)["state_dict"] for name in ("whole", "b")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    cli(*run, f"output_dir={tmp_path}/b", "ckpt_path=last").succeeded()  # nothing is left to do
    scores = [json.loads((tmp_path / n / "metrics.json").read_text()) for n in ("whole", "b")]
    assert scores[0] == scores[1]


def test_changed_data_or_seed_is_refused_in_one_line(tmp_path):
    rows = [f"word {n},{'ab'[n % 2]}\n" for n in range(40)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "b.csv").write_text("text,label\nword 0,b\n" + "".join(rows[1:]))
    run = [*SMALL["rnn"], *QUICK, f"output_dir={tmp_path}/run", "ckpt_path=last"]
    cli(*run, f"datamodule.path={tmp_path}/a.csv").succeeded()
    for changes, message in [
        ([f"datamodule.path={tmp_path}/b.csv"], "the training data changed"),
        ([f"datamodule.path={tmp_path}/a.csv", "seed=1"], "seed was 0 and is now 1"),
    ]:
        refused = cli(*run, *changes)
        assert refused.codes == [1] and message in refused.output.splitlines()[-1]


def _with_a_full_disk(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    _main(*arguments)


def _killed_while_saving(*arguments):
    def half_a_save(checkpoint, file):
        file.write(b"PK half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = half_a_save
    _main(*arguments)


def test_a_failed_save_leaves_the_last_checkpoint_whole_and_a_new_run_keeps_it(tmp_path):
    run = [*SMALL["rnn"], "logger=none", "trainer.limit_train_batches=3", f"output_dir={tmp_path}"]
    run += ["trainer.accelerator=cpu"]
    cli(*run, "trainer.max_epochs=1").succeeded()
    before = (tmp_path / "checkpoints/last.ckpt").read_bytes()
    more = [*run, "trainer.max_epochs=2", "ckpt_path=last", "checkpoint.every_n_steps=1"]
    full = on_ranks(1, _with_a_full_disk, *more)
    assert full.codes == [1] and "Error: cannot write" in full.output
    assert on_ranks(1, _killed_while_saving, *more).codes == [-signal.SIGKILL]
    assert (tmp_path / "checkpoints/last.ckpt").read_bytes() == before
    cli(*run, "trainer.max_epochs=1", "seed=5").succeeded()
    assert [file.read_bytes() for file in tmp_path.glob("earlier.*/*/last.ckpt")] == [before]


def test_sigterm_reaches_the_ranks_that_we_start(tmp_path):
    run = [*SMALL["rnn"], *QUICK, "trainer.strategy=ddp_spawn", "trainer.devices=2"]
    signal_parent = "+trainer.callbacks=[{_target_:toys.TerminateParent}]"
    stopped = cli(*run, signal_parent, f"output_dir={tmp_path}")
    assert stopped.codes == [143], stopped.output
    assert 0 < stored(tmp_path)["global_step"] < 6
