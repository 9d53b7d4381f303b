import contextlib
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from processes import on_ranks
from toys import NoisyData, Recorder, make_trainer

import lightning_collate as lc


def _killed_while_workers_fill_the_pipe(file):
    rows = [torch.zeros(8192)] * 200  # 64 KB a batch
    batches = iter(lc.PlannedLoader(rows, lc.BatchPlan([1] * 200, batch_size=2), num_workers=2))
    for _ in range(10):
        next(batches)
    file.write_text(" ".join(str(child.pid) for child in multiprocessing.active_children()))
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_end_after_their_parent_is_killed(tmp_path):
    assert on_ranks(1, _killed_while_workers_fill_the_pipe, tmp_path / "pids").codes == [-9]
    workers = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    deadline = time.monotonic() + 10
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    survivors = [pid for pid in workers if is_running(pid)]
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    assert len(workers) == 2 and not survivors


@pytest.mark.parametrize("fails", [False, True])
def test_workers_end_with_the_trainers_run_and_start_again(fails):
    class Failing(Recorder):
        def on_train_batch_end(self, *_):
            if fails:
                raise ZeroDivisionError

    before = set(multiprocessing.active_children())
    trainer, datamodule = make_trainer(max_epochs=1), NoisyData(batch_size=8, num_workers=1)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        trainer.fit(Failing(), datamodule)
    assert set(multiprocessing.active_children()) <= before
    assert len(list(trainer.train_dataloader)) == 5


class Fatal(torch.utils.data.Dataset):
    main = os.getpid()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 30 and os.getpid() != self.main:
            os.kill(os.getpid(), signal.SIGKILL)
        return index


class FatalStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Fatal().__getitem__, range(40))


@pytest.mark.parametrize("data", [Fatal(), FatalStream()])
@pytest.mark.parametrize("step_seconds", [0, 0.1])
def test_a_killed_worker_is_named_in_one_line(data, step_seconds):
    datamodule = lc.CollateDataModule.from_datasets(data, batch_size=4, num_workers=1)
    loader = datamodule.train_dataloader()
    with pytest.raises(lc.InputError, match="^a data worker was killed, as for lack of memory"):
        for _ in loader:
            time.sleep(step_seconds)


def test_workers_end_without_help_from_lightning(monkeypatch):
    monkeypatch.setattr(
        "lightning.pytorch.utilities.combined_loader._shutdown_workers_and_reset_iterator",
        lambda *_: None,
        raising=False,
    )
    before, datamodule = set(multiprocessing.active_children()), NoisyData(num_workers=1)
    (trainer := make_trainer(max_epochs=1)).fit(Recorder(), datamodule)
    assert trainer.global_step and set(multiprocessing.active_children()) <= before
