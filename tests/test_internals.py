"""Pins the private API that we use. A failure here means that an upgrade has moved it."""

import signal

import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from toys import NoisyData, Recorder, make_trainer

from lightning_collate.loading import torch_internals
from lightning_collate.training import lightning_internals

MOVED = "an upgrade has changed what {} relies on"
TORCH, LIGHTNING = MOVED.format("torch_internals.py"), MOVED.format("lightning_internals.py")


def test_torch_allocates_shared_memory_and_pins_containers():
    assert hasattr(torch.UntypedStorage, "_new_shared"), TORCH
    buffer = torch_internals.shared_bytes(100)
    assert buffer.is_shared() and buffer.nbytes == 100, TORCH
    assert torch_internals.pin_memory({"a": [1]}) == {"a": [1]}, TORCH


def test_torch_names_the_workers_of_an_iterator():
    iterator = iter(DataLoader([1, 2], num_workers=1))
    assert hasattr(iterator, "_shutdown_workers") and hasattr(iterator, "_workers"), TORCH
    torch_internals.stop_workers(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers), TORCH


def test_torch_says_whether_persistent_workers_and_the_parent_live():
    loader = DataLoader([1, 2], num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert not torch_internals.was_stopped(loader), TORCH
    torch_internals.stop_workers(iterator)
    assert torch_internals.was_stopped(loader), TORCH
    assert torch_internals.ManagerWatchdog().is_alive(), TORCH


def test_lightning_requeues_on_a_signal_and_loads_the_requeue_checkpoint(tmp_path, monkeypatch):
    class Probe(Callback):
        def on_validation_start(self, trainer, model):
            signals.extend(lightning_internals.slurm_requeuer(trainer))

    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("not to be read")
    signals, trainer = [], make_trainer(callbacks=[Probe()], default_root_dir=tmp_path)
    assert hasattr(trainer._checkpoint_connector, "_user_managed"), LIGHTNING
    lightning_internals.keep_weights_in_memory(trainer)
    trainer.validate(Recorder(), NoisyData(), verbose=False)
    assert signals == [signal.SIGUSR1], LIGHTNING


def test_lightning_counts_batches_and_reads_its_counters_after_the_datamodule(tmp_path):
    class Probe(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            counted = lightning_internals.batch_progress(trainer).current
            assert (counted.ready, counted.processed) == (batch_idx + 1, batch_idx), LIGHTNING

    class Restating(NoisyData):
        def load_state_dict(self, state):
            assert hasattr(self.trainer._checkpoint_connector, "_loaded_checkpoint"), LIGHTNING
            assert lightning_internals.restate_counters(self.trainer, epoch=1, batch=7), LIGHTNING

    trainer = make_trainer(max_steps=2, callbacks=[Probe()])
    trainer.fit(Recorder(), Restating(batch_size=4))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    model = Recorder()
    make_trainer(max_steps=3).fit(model, Restating(batch_size=4), ckpt_path=tmp_path / "a.ckpt")
    assert [batch[:2] for batch in model.seen] == [(1, 7)], LIGHTNING
