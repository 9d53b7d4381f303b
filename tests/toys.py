"""A DataModule of noisy samples, a model that records what it is given, and callbacks."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from noisy import Noisy, contents
from torchmetrics import MeanMetric, SumMetric

from lightning_collate import CollateDataModule, RNNClassifier, RNNDataModule


class NoisyData(CollateDataModule):
    def __init__(self, train=40, val=5, **options):
        super().__init__(**options)
        self.counts = {"train": train, "val": val, "test": val, "predict": val}

    def load_datasets(self):
        return {split: Noisy(count) for split, count in self.counts.items() if count}

    def sample_sizes(self, dataset, split):
        return dataset.lengths


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.accuracy, self.count = MeanMetric(), SumMetric()
        self.seen, self.validations = [], 0

    def training_step(self, batch, batch_idx):
        assert self.trainer.datamodule.batch_info.indices == batch["index"].tolist()
        self.seen.append((self.current_epoch, batch_idx, *contents(batch)))
        return self.weight * batch["x"].mean()

    def validation_step(self, batch):
        if not self.trainer.datamodule.batch_info.is_filler:
            self.accuracy.update((batch["index"] != 0).float())
            self.count.update(len(batch["index"]))

    def on_validation_epoch_end(self):
        self.validations += 1
        self.log_dict({"accuracy": self.accuracy.compute(), "count": self.count.compute()})
        self.accuracy.reset()
        self.count.reset()

    def predict_step(self, batch):
        return {"double": batch["index"] * 2}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(**options):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if torch.distributed.is_initialized():  # an earlier Trainer has unset the variable
        ranks = torch.distributed.get_world_size()
    defaults = {
        "accelerator": "cpu",
        "devices": ranks,
        "logger": False,
        "enable_checkpointing": any(
            isinstance(each, Checkpoint) for each in options.get("callbacks") or ()
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def fit(datamodule, ckpt_path=None, **options):
    model = Recorder()
    make_trainer(**options).fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
    return model


class Terminate(Callback):
    """Sends signals to the last rank and its workers, in the middle of a batch."""

    def __init__(self, epoch, batch, names=("SIGTERM",)):
        self.at, self.names = (epoch, batch), names

    def on_after_backward(self, trainer, pl_module):
        here = trainer.current_epoch, trainer.fit_loop.batch_idx
        if here == self.at and trainer.global_rank == trainer.world_size - 1:
            for name in self.names:
                for worker in torch.multiprocessing.active_children():
                    os.kill(worker.pid, getattr(signal, name))
                os.kill(os.getpid(), getattr(signal, name))


class TerminateParent(Callback):
    """Signals the launcher, as a scheduler would, and waits for the signal to be passed on."""

    def on_after_backward(self, trainer, pl_module):
        if trainer.is_global_zero and trainer.global_step == 1:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)


def under_slurm(folder, **more):
    """Makes this process a task of job 77, whose `scontrol` only records its arguments."""
    tasks, rank = os.environ.pop("WORLD_SIZE", "1"), os.environ.pop("RANK", "0")
    os.environ.pop("LOCAL_RANK", None)
    script = folder / f"bin{rank}/scontrol"
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\necho "$@" >> {folder}/scontrol.calls\n')
    script.chmod(0o755)
    os.environ["PATH"] = f"{script.parent}{os.pathsep}{os.environ['PATH']}"
    counts = {"NTASKS": tasks, "NTASKS_PER_NODE": tasks, "PROCID": rank, "LOCALID": rank}
    for name, value in (counts | {"JOB_ID": "77", "NODEID": "0"} | more).items():
        os.environ[f"SLURM_{name}"] = value


class WriteSettings(Callback):
    def on_train_start(self, trainer, pl_module):
        Path(trainer.default_root_dir, f"lr.{trainer.global_rank}").write_text(str(pl_module.lr))


class WithFactory(RNNClassifier):
    def __init__(self, factory, **options):
        super().__init__(**options)


class Characters(RNNDataModule):
    tokenizer = "chars"
