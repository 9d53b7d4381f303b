"""Pins the private API that we use. A failure here means that an upgrade has moved it."""

import signal
from inspect import signature

import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from toys import NoisyData, Recorder, make_trainer

from lightning_collate.loading import torch_internals
from lightning_collate.training import lightning_internals as internals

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


def test_torch_says_whether_workers_and_the_parent_live():
    iterator = iter(DataLoader([1, 2], num_workers=1, persistent_workers=True))
    assert len(torch_internals.workers_of(iterator)) == 1, TORCH
    torch_internals.stop_workers(iterator)
    assert not torch_internals.workers_of(iterator), TORCH
    assert torch_internals.ManagerWatchdog().is_alive(), TORCH


def test_lightning_requeues_on_a_signal_and_loads_the_requeue_checkpoint(tmp_path, monkeypatch):
    class Probe(Callback):
        def on_validation_start(self, trainer, model):
            signals.extend(internals.slurm_requeuer(trainer))

    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("not to be read")
    signals, trainer = [], make_trainer(callbacks=[Probe()], default_root_dir=tmp_path)
    assert hasattr(trainer._checkpoint_connector, "_user_managed"), LIGHTNING
    internals.keep_weights_in_memory(trainer)
    trainer.validate(Recorder(), NoisyData(), verbose=False)
    assert signals == [signal.SIGUSR1], LIGHTNING


def test_lightning_shows_its_loops_on_the_stack_and_keeps_its_counters_where_we_look(tmp_path):
    found = {}

    class Spy(list):
        def __iter__(self):
            caller = internals.calling_trainer()
            found[caller.trainer.state.stage.value, caller.is_loop] = caller.is_training
            return super().__iter__()

    class Probe(Recorder):
        def training_step(self, batch, batch_idx):
            counted = internals.batch_progress(self.trainer).current
            assert (counted.ready, counted.processed) == (batch_idx + 1, batch_idx), LIGHTNING
            assert internals.cycles(self.trainer) and not internals.steps_fetch(self.trainer)
            assert internals.training_iteration(self.trainer) is not None, LIGHTNING
            iter(self.trainer.train_dataloader)
            return self.weight * 1

        def validation_step(self, batch):
            pass

        def on_validation_epoch_end(self):
            pass

    class Batches:
        __len__, __iter__ = lambda self: 2, lambda self: iter(Spy([1, 2]))

    make_trainer(max_epochs=1).fit(Probe(), Batches(), Batches())
    expected = {("train", True): True, ("train", False): False, ("validate", True): False}
    assert found == expected, LIGHTNING


def test_lightning_counts_the_samples_of_a_logged_mean_where_we_look():
    class Logging(Recorder):
        def validation_step(self, batch):
            self.log("mean", 1.0, batch_size=3)

        def on_validation_epoch_end(self):
            results = self.trainer.validate_loop._results
            found.extend(logged.cumulated_batch_size.item() for logged in results.values())
            assert list(signature(type(results)._get_cache).parameters)[1] == "on_step", LIGHTNING

    found = []
    make_trainer().validate(Logging(), DataLoader([1, 2]), verbose=False)
    assert found == [6], LIGHTNING


def test_lightning_has_the_private_names_that_resuming_uses():
    trainer = make_trainer()
    loop = trainer.fit_loop
    names = ["_combined_loader", "_combined_loader_states_to_load", "_data_fetcher", "_restarting"]
    names += ["_last_train_dl_reload_epoch", "is_resuming", "restarted_mid_epoch", "reset"]
    assert [name for name in names if not hasattr(loop, name)] == [], LIGHTNING
    assert loop.setup_data.__qualname__ == "_FitLoop.setup_data", LIGHTNING
    assert trainer._checkpoint_connector._loaded_checkpoint == {}, LIGHTNING
    assert set(internals.PROGRESS_KEYS) <= loop.state_dict().keys(), LIGHTNING
