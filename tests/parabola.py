"""A task that trains in milliseconds, and whose jobs log their steps and fail when told to."""

import csv
import os
import shlex
import signal
import time
from importlib import import_module
from pathlib import Path

import torch
from lightning.pytorch import LightningModule

from lightning_collate import CollateDataModule

TASK = [
    "datamodule=parabola",
    "model=parabola",
    "logger=none",
    "trainer.accelerator=cpu",
    "trainer.max_epochs=3",
    "trainer.enable_progress_bar=false",
]


def write_configs(folder):
    """Returns the arguments that choose this task."""
    files = {
        "datamodule": "{_target_: parabola.Numbers, path: null}",
        "model": "{_target_: parabola.Parabola, lr: 0.1, fault: null}",
    }
    for group, text in files.items():
        (folder / "conf" / group).mkdir(parents=True)
        (folder / "conf" / group / "parabola.yaml").write_text(text)
    (folder / "conf/search").mkdir()
    (folder / "conf/search/plain.yaml").write_text(
        "# @package _global_\ndefaults: [{override /hydra/sweeper: optuna}]\n"
        "hydra: {mode: MULTIRUN, sweeper: {direction: null, n_jobs: 1}}"
    )
    return [f"--config-dir={folder}/conf", *TASK]


def cli(*arguments):
    """`python train.py ...` without its pictures, which take longer than this task's training."""
    return import_module("processes").on_ranks(1, undrawn, *arguments)


def undrawn(*arguments):
    import_module("lightning_collate.app.reports").draw_curves = lambda *_: None
    import_module("lightning_collate.app.sweeps.report").draw_sweep = lambda *_: None
    import_module("processes")._main(*arguments)


def csv_rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def command_after(words, output):
    """The arguments of the command that is printed on the line after these words."""
    return shlex.split(output.split(words)[-1].splitlines()[1])[2:]


class Numbers(CollateDataModule):
    def __init__(self, path=None):
        super().__init__(batch_size=2, group=False)
        if "STOP_AT_ONCE" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
        self.val = float(Path(path).read_text()) if path else 1.0

    def load_datasets(self):
        train = [torch.tensor(1.0 + n / 100) for n in range(4)]
        return {
            "train": train,
            "val": [torch.tensor(self.val)] * 2,
            "test": [torch.tensor(0.0)] * 2,
        }


class KilledWorker(Numbers):
    def __init__(self, path=None):
        super().__init__(path)
        self.num_workers = 1

    def make_collator(self, split):
        return lambda samples: os.kill(os.getpid(), signal.SIGKILL)


class Parabola(LightningModule):
    """Its weight goes from 0 to 1, so the best on validation is the worst on the test split.

    `$STEPS` is a file that gets a line a step. `$SIGNAL` is `<name> <the line to send it at>`.
    """

    def __init__(self, lr, fault):
        super().__init__()
        self.monitor = "val/mae"
        self.lr, self.fault, self.weight = lr, fault, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        if "STEPS" in os.environ and self.trainer.is_global_zero:
            self._count_step(Path(os.environ["STEPS"]))
        if self.fault == "raises":
            raise KeyError("no such thing")
        if self.fault == "memory":
            raise torch.OutOfMemoryError("out of memory")
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        loss = ((self.weight - batch + torch.randn(()) / 100) ** 2).mean()
        return loss * torch.nan if self.fault == "diverges" else loss

    def _count_step(self, file):
        with file.open("a") as stream:
            print(Path(self.trainer.default_root_dir).name, self.global_step, file=stream)
        name, _, line = os.environ.get("SIGNAL", "").partition(" ")
        if str(len(file.read_text().splitlines())) == line:
            os.kill(sweep := int(os.environ.get("SWEEP_PID", os.getpid())), getattr(signal, name))
            time.sleep(sweep != os.getpid())  # until it is passed on

    def validation_step(self, batch):
        error = (self.weight - batch).abs().mean()
        self.log_dict({"val/mae": error, "val/gap": error}, batch_size=2, sync_dist=True)

    def test_step(self, batch):
        self.log("test/mae", (self.weight - batch).abs().mean(), batch_size=2, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
