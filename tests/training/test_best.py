"""Which weights `best.ckpt` holds, and what becomes of other runs' checkpoints in its folder."""

import os
import resource
import shutil
import signal

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from processes import on_ranks
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError
from toys import make_trainer
from upath import UPath

import lightning_collate as lc
from lightning_collate import files
from lightning_collate.training.checkpoint_files import LOCK, lock_folder
from lightning_collate.training.monitor import mode_of


class Scripted(LightningModule):
    """Logs the score of each epoch, unless that is None. An epoch has one step."""

    def __init__(self, *scores, name="val/loss"):
        super().__init__()
        self.weight, self.scores, self.name = torch.nn.Parameter(torch.ones(5000)), scores, name
        self.steps = 0

    def training_step(self, batch):
        self.steps += 1
        self.log("train/loss", abs(self.current_epoch - 1.0), on_step=False, on_epoch=True)
        return self.weight.sum()

    def validation_step(self, batch):
        if (score := self.scores[self.current_epoch]) is not None:
            self.log(self.name, float(score), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class AtFirstStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_start(self, *_):
        self.action()


def loaders():
    return DataLoader([0.0]), DataLoader([0.0])


def fit(folder, model, ckpt_path=None, flags=None, callbacks=(), **saving):
    saver = lc.ExactCheckpoint(folder, **saving)
    flags = {"max_epochs": len(model.scores)} | (flags or {})
    trainer = make_trainer(callbacks=[*callbacks, saver], **flags)
    trainer.fit(model, *loaders(), ckpt_path=ckpt_path)
    return trainer


def held(folder, name="best.ckpt"):
    """The step of a checkpoint, and the best score by then."""
    with UPath(f"{folder}/{name}").open("rb") as file:
        checkpoint = torch.load(file)
    return checkpoint["global_step"], checkpoint["callbacks"]["ExactCheckpoint"]["best_score"]


def listed(folder):
    return sorted(set(os.listdir(folder)) - {LOCK})


def test_a_new_run_keeps_the_checkpoints_of_each_earlier_one(tmp_path):
    saver = lc.ExactCheckpoint(tmp_path)
    (tmp_path / ".last.ckpt.0123.draft").mkdir()
    for score in (1, 9, 5):
        make_trainer(max_epochs=1, callbacks=[saver]).fit(Scripted(score), *loaders())
    assert listed(tmp_path) == ["best.ckpt", "earlier.1", "earlier.2", "last.ckpt"]
    for name in ("best.ckpt", "last.ckpt"):
        scores = [held(tmp_path / each, name)[1] for each in ("earlier.1", "earlier.2", ".")]
        assert scores == [1, 9, 5]


def test_a_second_call_continues_with_the_same_model_and_starts_anew_with_another(tmp_path):
    fit(tmp_path / "other", Scripted(0))
    trainer = fit(run := tmp_path / "run", model := Scripted(1, 9), flags={"max_epochs": 1})
    trainer.validate(model, loaders()[1], ckpt_path=tmp_path / "other/best.ckpt", verbose=False)
    trainer.fit_loop.load_state_dict(torch.load(run / "last.ckpt")["loops"]["fit_loop"])
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, *loaders())
    assert listed(run) == ["best.ckpt", "last.ckpt"]
    assert (held(run), held(run, "last.ckpt")) == ((1, 1), (2, 1))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(Scripted(7, 7, 7), *loaders())
    assert (held(run / "earlier.1")[1], held(run)[1]) == (1, 7)


def test_a_best_that_is_later_than_the_resumed_state_stays_unless_it_is_beaten(tmp_path):
    fit(tmp_path, Scripted(5))
    early = (last := tmp_path / "last.ckpt").read_bytes()
    fit(tmp_path, Scripted(5, 1), last)
    for score, best in ((3, 1), (0, 0)):
        last.write_bytes(early)  # as if the run had been killed between the two saves
        fit(tmp_path, Scripted(5, score), last)
        assert held(tmp_path) == (2, best) and listed(tmp_path) == ["best.ckpt", "last.ckpt"]


def test_continuing_from_best_keeps_the_later_last(tmp_path):
    fit(tmp_path, Scripted(1, 5, 5, 5))
    fit(tmp_path, Scripted(1, 7, 7), tmp_path / "best.ckpt")
    assert held(tmp_path) == (1, 1) and held(tmp_path / "earlier.1", "last.ckpt") == (4, 1)


@pytest.mark.parametrize("best_is_there", [True, False])
def test_a_run_continued_into_anothers_folder_has_its_own_best(tmp_path, best_is_there):
    fit(theirs := tmp_path / "theirs", Scripted(0))
    fit(ours := tmp_path / "ours", Scripted(2))
    if not best_is_there:
        (ours / "best.ckpt").unlink()
    fit(theirs, Scripted(2, 3), ours / "last.ckpt")
    assert held(theirs / "earlier.1") == (1, 0)
    assert held(theirs) == ((1, 2) if best_is_there else (2, 3))


def test_a_live_run_keeps_its_folder_and_an_ended_one_frees_it(tmp_path):
    def intrude():
        with pytest.raises(lc.InputError, match="another run is writing to"):
            fit(tmp_path, Scripted(0))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, Scripted(1), callbacks=[AtFirstStep(intrude)])
    assert not files.is_locked(tmp_path / LOCK) and listed(tmp_path) == []


def _refused(folder):
    with pytest.raises(lc.InputError, match="another run is writing to"):
        fit(folder, Scripted(0))
    with pytest.raises(lc.InputError, match="logs no val/loss"):
        fit(folder / "free", Scripted(0, 0, name="val_loss"))


def test_every_rank_is_refused(tmp_path):
    with lock_folder(tmp_path):
        on_ranks(2, _refused, tmp_path).succeeded()


def test_a_run_stops_at_a_checkpoint_that_another_machine_has_written(tmp_path):
    fit(tmp_path, Scripted(0))
    url = f"memory://{tmp_path.name}"
    write = AtFirstStep(lambda: files.copy_whole(tmp_path / "best.ckpt", UPath(url, "best.ckpt")))
    with pytest.raises(lc.InputError, match="another run is writing to"):
        fit(url, Scripted(1), callbacks=[write])
    assert held(url) == (1, 0)


def test_a_monitor_that_the_sanity_check_lacks_is_refused_before_the_first_step(tmp_path):
    fit(tmp_path, Scripted(1))
    model, flags = Scripted(2, name="val_loss"), {"num_sanity_val_steps": 1}
    with pytest.raises(lc.InputError, match="logs no val/loss.*set monitor to one of val_loss"):
        fit(tmp_path, model, flags=flags)
    assert model.steps == 0 and held(tmp_path) == (1, 1)


@pytest.mark.parametrize("monitor", ["val/loss", "loss", "train/error"])
def test_without_a_sanity_check_it_is_refused_after_one_epoch_which_is_kept(tmp_path, monitor):
    with pytest.raises(lc.InputError, match=f"logs no {monitor}.*val_loss"):
        fit(tmp_path, Scripted(3, 1, 2, name="val_loss"), monitor=monitor)
    assert listed(tmp_path) == ["last.ckpt"] and held(tmp_path, "last.ckpt") == (1, None)
    fit(tmp_path, Scripted(3, 1, 2, name="val_loss"), tmp_path / "last.ckpt", monitor="val_loss")
    assert held(tmp_path) == (2, 1)


@pytest.mark.parametrize(
    "change, advice", [({"monitor": "val/error"}, "monitor='val/loss'"), ({"mode": "max"}, "'min'")]
)
def test_resuming_with_another_monitor_or_mode_is_refused(tmp_path, change, advice):
    fit(tmp_path, Scripted(1))
    with pytest.raises(lc.InputError, match=f"{advice} to continue"):
        fit(tmp_path, model := Scripted(1, 9), tmp_path / "last.ckpt", **change)
    assert model.steps == 0 and held(tmp_path) == (1, 1)


def test_a_validation_that_logs_no_score_does_not_count_as_equal(tmp_path):
    fit(tmp_path, Scripted(1, None, float("nan"), None), check_finite=False)
    assert held(tmp_path) == (1, 1)


@pytest.mark.parametrize("validation", [0, 1])
def test_a_training_score_is_judged_at_the_end_of_its_own_epoch(tmp_path, validation):
    fit(tmp_path, Scripted(0, 0, 0), flags={"limit_val_batches": validation}, monitor="train/loss")
    assert held(tmp_path) == (2, 0)


def test_without_validation_the_last_weights_are_best_and_without_a_monitor_none_are(tmp_path):
    fit(tmp_path / "a", Scripted(1, 2), flags={"limit_val_batches": 0})
    fit(tmp_path / "b", Scripted(None), monitor=None)
    assert held(tmp_path / "a") == (2, None) and listed(tmp_path / "b") == ["last.ckpt"]


@pytest.mark.parametrize("name", ["miss_rate", "huber", "false_match_rate", "accuracy_drop"])
def test_an_unknown_direction_is_refused_before_the_first_step(tmp_path, name):
    model = Scripted(1, 2, name=f"val/{name}")
    with pytest.raises(lc.InputError, match="set mode='min' or mode='max'"):
        fit(tmp_path, model, monitor=model.name)
    assert model.steps == 0
    fit(tmp_path, model, monitor=model.name, mode="min")
    assert held(tmp_path) == (1, 1)


def test_the_model_and_its_metrics_state_directions_before_names_do():
    model = Scripted()
    model.monitor, model.monitor_mode, model.score_modes = "val/error", "max", {"drop": "min"}
    model.val_gap = model.recall = MeanAbsoluteError()
    names = [
        "val/error",
        "val_drop",
        "val/gap",
        "val/recall",
        "Loss/val",
        "val/f1/dataloader_idx_1",
    ]
    assert [mode_of(name, model) for name in names] == ["max", *["min"] * 4, "max"]
    assert [mode_of(name, model) for name in ("val/error_gain", "val/drop/accuracy")] == [None] * 2


def test_a_logged_metric_states_its_direction_under_any_name(tmp_path):
    class Measuring(Scripted):
        def validation_step(self, batch):
            self.metric.update(batch + self.scores[self.current_epoch], batch)
            self.log("val/miss", self.metric)
            self.log("val/other", 1.0)

    (model := Measuring(2, 1, 3)).metric = MeanAbsoluteError()
    with pytest.raises(lc.InputError, match="a higher val/other"):
        fit(tmp_path, model, flags={"num_sanity_val_steps": 1}, monitor="val/other")
    assert fit(tmp_path, model, monitor="val/miss").checkpoint_callback.mode == "min"
    assert held(tmp_path) == (2, 1)


def test_a_full_disk_names_the_checkpoint_and_leaves_the_earlier_one(tmp_path):
    fit(tmp_path, Scripted(1))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = AtFirstStep(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1])))
    with pytest.raises(lc.InputError, match=f"^cannot write {tmp_path}/best.ckpt: File too large$"):
        try:
            fit(tmp_path, Scripted(1, 0), tmp_path / "last.ckpt", callbacks=[fill])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert held(tmp_path) == (1, 1) and listed(tmp_path) == ["best.ckpt", "last.ckpt"]


def test_a_signal_after_the_last_check_reaches_the_programs_handler(tmp_path):
    class Late(Scripted):
        def on_train_end(self):
            signal.raise_signal(signal.SIGTERM)

    received = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        fit(tmp_path, Late(1))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert received == [signal.SIGTERM]


def test_a_checkpoint_without_a_run_id_keeps_its_best(tmp_path):
    fit(tmp_path / "new", Scripted(1, 5))
    shutil.copytree(tmp_path / "new", old := tmp_path / "old")
    for file in old.glob("*.ckpt"):
        checkpoint = torch.load(file)
        state = checkpoint["callbacks"]["ExactCheckpoint"]
        del state["run"], state["mode"]
        torch.save(checkpoint, file)
    fit(old, Scripted(1, 5, 3), old / "last.ckpt")
    assert held(old) == (1, 1) and listed(old) == ["best.ckpt", "last.ckpt"]
