"""Under default settings the command line loses no file, stores no secret, and is not misled."""

import json
import os
import resource
import shlex
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import parabola
import pytest
import torch
from processes import _main, cli, on_ranks
from tasks import QUICK, SMALL

from lightning_collate.app.run_folder import lock_on

RNN = [*SMALL["rnn"], *QUICK]


def write_texts(path, flipped=()):
    rows = [f"word {n},{'ab'[(n + (n in flipped)) % 2]}\n" for n in range(60)]
    path.write_text("text,label\n" + "".join(rows))
    return path


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "lock" not in file.name)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def error_of(outcome):
    assert outcome.codes == [1] and "Traceback" not in outcome.output, outcome.output
    return outcome.output.splitlines()[-1]


@pytest.fixture
def served(tmp_path_factory):
    """The address of a server of ours that has `d.jsonl`."""
    folder = tmp_path_factory.mktemp("served")
    rows = (json.dumps({"text": f"word {n}", "label": "ab"[n % 2]}) for n in range(200))
    (folder / "d.jsonl").write_text("\n".join(rows))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield f"127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.mark.parametrize(
    ("way", "more"),
    [
        ("typed", ["logger=csv"]),
        ("environment", ["datamodule.streaming=true", "datamodule.head_rows=100"]),
        ("typed", ["-m", "seed=1", "hydra.sweep.subdir=${hydra.job.override_dirname}"]),
        ("environment", ["-m", "search=optuna", "hydra.sweeper.n_trials=1"]),
    ],
)
def test_no_file_or_message_has_a_secret_and_a_new_signature_continues(
    tmp_path, served, monkeypatch, way, more
):
    def run(signature, *arguments, name="d.jsonl"):
        url = f"http://me:PASSWORD@{served}/{name}?sig={signature}"
        monkeypatch.setenv("DATA_URL", url)
        path = f"'{url}'" if way == "typed" else "${oc.env:DATA_URL}"
        return cli(*RNN, *more, f"datamodule.path={path}", f"output_dir={tmp_path}/run", *arguments)

    monkeypatch.setenv("LIGHTNING_COLLATE_CACHE", str(tmp_path / "cache"))
    output = run("SIGNATURE1").succeeded().output
    output += (again := run("SIGNATURE2", "resume=true").succeeded().output)
    assert "Epoch 1" not in again and "Best checkpoint" not in again
    if "-m" not in more:
        output += run("SIGNATURE3", "resume=true", "trainer.max_epochs=2").succeeded().output
    output += run("SIGNATURE4", name="missing.jsonl").output
    for name, content in (contents(tmp_path) | {"output": output.encode()}).items():
        for secret in (b"PASSWORD", b"SIGNATURE"):
            assert secret not in name.encode() + content, name


def test_a_folder_in_use_is_refused_and_default_folders_differ(tmp_path):
    task = [*parabola.write_configs(tmp_path), "trainer.max_epochs=1"]
    with lock_on(tmp_path / "run"):
        refused = parabola.cli(*task, f"output_dir={tmp_path}/run")
    assert "another run is using" in error_of(refused) and not contents(tmp_path / "run")
    folders = on_ranks(1, _two_runs_at_once, *task).succeeded().results[0]
    assert len(folders) == 2


def _two_runs_at_once(*arguments):
    for _ in range(2):
        parabola.undrawn(*arguments)
    return os.listdir("runs")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run = [*RNN, "logger=csv", f"datamodule.path={write_texts(folder / 'train.csv')}"]
    run += [f"datamodule.val_path={folder}/val.csv", "datamodule.test_fraction=0.2"]
    (folder / "val.csv").write_text("text,label\none,a\ntwo,b\n")
    cli(*run, f"output_dir={folder}/run").succeeded()
    return folder, run, contents(folder)


@pytest.fixture
def run(trained):
    """A finished run's folder and its command. What a test changes there is put back."""
    folder, command, before = trained
    yield folder, [*command, f"output_dir={folder}/run"]
    for name in contents(folder).keys() - before.keys():
        (folder / name).unlink()
    for empty in sorted(folder.glob("run/earlier.*/**"), reverse=True):
        empty.rmdir()
    for name, content in before.items():
        (folder / name).write_bytes(content)


def test_a_second_run_keeps_all_of_the_first_together(run):
    folder, command = run
    (folder / "run/notes.txt").write_text("mine")
    before = contents(folder / "run")
    cli(*command, "seed=1").succeeded()
    assert contents(folder / "run/earlier.1") | {"notes.txt": b"mine"} == before
    assert (folder / "run/notes.txt").exists()


def test_a_test_into_a_runs_folder_keeps_its_scores_and_config(run):
    folder, _ = run
    before = contents(folder / "run")
    best = f"ckpt_path={folder}/run/checkpoints/best.ckpt"
    other = f"datamodule.test_path={folder}/val.csv"
    cli("mode=test", best, other, f"output_dir={folder}/run").succeeded()
    after = contents(folder / "run")
    assert after["earlier.1/metrics.json"] == before["metrics.json"] != after["metrics.json"]
    assert after[".hydra/config.yaml"] == before[".hydra/config.yaml"]


def _with_a_full_disk(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    _main(*arguments)


def test_a_full_disk_leaves_the_earlier_predictions_whole(run, tmp_path):
    (tmp_path / "new.txt").write_text("word 1\n" * 900)
    command = ["mode=predict", f"ckpt_path={run[0]}/run/checkpoints/best.ckpt"]
    command += [f"input={tmp_path}/new.txt", f"output_dir={tmp_path}/out"]
    cli(*command).succeeded()
    before = contents(tmp_path / "out")
    assert "cannot write" in error_of(on_ranks(1, _with_a_full_disk, *command))
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("way", ["resume=true", "ckpt_path=last"])
def test_both_ways_to_continue_refuse_the_same_and_change_no_file(run, way):
    folder, command = run
    command, before = [*command, way, "trainer.max_epochs=2"], contents(folder / "run")
    assert "model.cell was" in error_of(cli(*command, "model.cell=lstm"))
    assert "another monitor" in error_of(cli(*command, "checkpoint.monitor=val/loss"))
    (folder / "val.csv").write_text("text,label\none,b\ntwo,a\n")
    assert "the validation or test data changed" in error_of(cli(*command))
    after = contents(folder / "run")
    assert {name: after[name] for name in before} == before


def test_a_test_on_changed_data_or_splits_is_refused_with_a_way_on(run, tmp_path):
    folder, _ = run
    command = ["mode=test", f"ckpt_path={folder}/run/checkpoints/best.ckpt"]
    command += [f"output_dir={tmp_path}/out"]
    assert "split_seed was 0 and is now 1" in error_of(cli(*command, "datamodule.split_seed=1"))
    assert "model.cell was" in error_of(cli(*command, "model.cell=lstm"))
    cli(*command, "datamodule.batch_size=3").succeeded()
    write_texts(folder / "train.csv", flipped=range(9))
    message = error_of(cli(*command))
    assert "the training data changed" in message and "datamodule.test_path=" in message
    cli(*command, *shlex.split(message.split("`")[-2])).succeeded()


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_score_of_unknown_direction_is_refused_before_the_first_step(tmp_path, sweep):
    command = [*sweep, *parabola.write_configs(tmp_path), "checkpoint.monitor=val/gap"]
    command += [f"output_dir={tmp_path}/run"]
    assert "checkpoint.mode=min" in error_of(parabola.cli(*command))
    assert not any(tmp_path.rglob("*.ckpt"))
    parabola.cli(*command, "checkpoint.mode=min").succeeded()


def test_an_inspection_gives_the_real_padding_or_says_that_it_is_unknown(tmp_path):
    data = f"datamodule.path={write_texts(tmp_path / 'a.csv')}"
    cli("mode=inspect", "datamodule=rnn", data, f"output_dir={tmp_path}/a").succeeded()
    wide = ["datamodule=seq2seq", "datamodule.pad_widths=[128]", f"output_dir={tmp_path}/b"]
    cli("mode=inspect", *wide).succeeded()
    assert json.loads((tmp_path / "b/inspect.json").read_text())["padding"] > 0.8
    unsized = parabola.cli("mode=inspect", *parabola.write_configs(tmp_path)).succeeded()
    assert "Padding: unknown" in unsized.output


class _Finalised:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        sum(range(1000))  # The handler runs in here, where an exception would be lost.


def _terminated_in_a_finaliser(*arguments):
    from lightning_collate.app.sweeps import jobs

    update = jobs.update_job

    def update_then_finalise(folder, **changes):
        if not changes:  # The job has ended.
            _Finalised()
        return update(folder, **changes)

    jobs.update_job = update_then_finalise
    parabola.undrawn(*arguments)


def test_sigterm_in_a_finaliser_between_jobs_ends_the_sweep(tmp_path):
    command = ["-m", *parabola.write_configs(tmp_path), "seed=1,2", f"output_dir={tmp_path}/run"]
    outcome = on_ranks(1, _terminated_in_a_finaliser, *command)
    assert outcome.codes == [143] and "Traceback" not in outcome.output
    assert "To continue it" in outcome.output and not any(tmp_path.glob("run/1/*/*.ckpt"))


def test_a_killed_worker_is_named_in_one_line(tmp_path):
    command = [*parabola.write_configs(tmp_path), "datamodule._target_=parabola.KilledWorker"]
    assert "a data worker was killed" in error_of(parabola.cli(*command))


def test_a_class_attribute_beats_our_configs_default_but_not_a_typed_value(tmp_path):
    command = [*RNN, "datamodule._target_=toys.Characters", f"output_dir={tmp_path}"]
    for typed, has_words in (([], False), (["datamodule.tokenizer=words"], True)):
        cli(*command, *typed).succeeded()
        state = torch.load(tmp_path / "checkpoints/last.ckpt")["Characters"]
        assert ("sunscreen" in json.dumps(state["schema"])) == has_words
