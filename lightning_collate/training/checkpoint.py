"""Checkpoints that a run continues from bit for bit, written safely, also when pre-empted."""

import logging
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.seeding import derive_seed, seed_globals

log = logging.getLogger(__name__)

PREEMPTED = 128 + signal.SIGTERM


class ExactCheckpoint(Checkpoint):
    """Writes `last.ckpt` and `best.ckpt` into `folder`, and makes the weights resume exactly.

    It seeds the generators before each training batch, and saves `last.ckpt` between optimiser
    steps only: after each epoch, when due, and on SIGTERM, after which it exits with 143.

    Args:
        folder: Where the two files go.
        monitor: The logged score that `best.ckpt` is best at.
        mode: `min` or `max`; by default `min` for a loss.
        every_minutes: Save `last.ckpt` this often, too.
        every_n_steps: And every so many optimiser steps.

    Raises:
        InputError: For a wrong option, or a checkpoint that cannot be written.

    >>> callback = ExactCheckpoint("runs/a/checkpoints", monitor="val/accuracy")
    >>> callback.mode
    'max'
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        monitor: str = "val/loss",
        mode: str | None = None,
        every_minutes: float | None = 10,
        every_n_steps: int | None = None,
    ) -> None:
        require_count(every_n_steps=every_n_steps)
        if mode not in (None, "min", "max"):
            raise InputError(f"the checkpoint's mode must be min or max, not {mode!r}")
        self.folder = Path(folder)
        self.monitor = monitor
        self.mode = mode or ("min" if "loss" in monitor else "max")
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps
        self.best_score: float | None = None
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._terminating = False
        self._saved_at, self._saved_step = time.monotonic(), 0

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best_score": self.best_score, "seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed = state_dict["seed"]
        if state_dict["monitor"] == self.monitor:
            self.best_score = state_dict["best_score"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _AtomicCheckpointIO()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _on_sigterm(self._note_sigterm)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This replaces Lightning's handler, which broadcasts from inside and so can deadlock.
        _on_sigterm(self._note_sigterm)
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
        if not trainer.strategy.broadcast(trainer.is_global_zero and self._keep_best(trainer)):
            self.best_score = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Here the last batch's validation has run, which a save at its end would make us skip.
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._save_last(trainer, due=self._is_due(trainer))
        seed = derive_seed(self._seed, trainer.current_epoch, batch_idx, trainer.global_rank)
        seed_globals(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer, due=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        # The first rank decides: one that had only a filler may have logged nothing.
        score = trainer.strategy.broadcast(float(trainer.callback_metrics.get(self.monitor, "nan")))
        # Among equal scores the later wins: it has trained for longer.
        better = {"min": min, "max": max}[self.mode]
        if not math.isnan(score) and (
            self.best_score is None or better(score, self.best_score) == score
        ):
            self.best_score = score
            trainer.save_checkpoint(self.folder / "best.ckpt", weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_score is None:
            log.info("No %s was logged, so best.ckpt holds the last weights.", self.monitor)
            trainer.save_checkpoint(self.folder / "best.ckpt", weights_only=False)

    def _note_sigterm(self, *_: Any) -> None:
        self._terminating = True

    def _is_due(self, trainer: Trainer) -> bool:
        steps, minutes = trainer.global_step, (time.monotonic() - self._saved_at) / 60
        by_steps = self.every_n_steps and steps % self.every_n_steps == 0
        by_time = self.every_minutes and minutes >= self.every_minutes
        return steps != self._saved_step and bool(by_steps or by_time)

    def _save_last(self, trainer: Trainer, due: bool) -> None:
        terminating = self._terminating
        if trainer.world_size > 1:  # the signal, or the clock, may have reached one rank only
            flags = torch.tensor([due, terminating], device=trainer.strategy.root_device).int()
            due, terminating = trainer.strategy.reduce(flags, reduce_op="sum").tolist()
        if due or terminating:
            trainer.save_checkpoint(self.folder / "last.ckpt", weights_only=False)
            self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
        if terminating:
            log.warning("Stopped by SIGTERM. Continue with ckpt_path=%s", self.folder / "last.ckpt")
            raise SystemExit(PREEMPTED)

    def _keep_best(self, trainer: Trainer) -> bool:
        """A run continued in another folder takes its best checkpoint along."""
        best = self.folder / "best.ckpt"
        if self.best_score is not None and trainer.ckpt_path and not best.exists():
            earlier = Path(trainer.ckpt_path).with_name("best.ckpt")
            if earlier.exists():
                with open(earlier, "rb") as source:
                    _write_atomically(best, lambda file: shutil.copyfileobj(source, file))
        return best.exists()


class ExitOnSigterm(Callback):
    """Outside training there is nothing to save, and Lightning's handler would go on or hang."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            _on_sigterm(_exit_preempted)

    on_test_start = on_predict_start = on_validation_start


class _AtomicCheckpointIO(TorchCheckpointIO):
    """The stock one moves a file from the temp folder: a full disk destroys the old checkpoint."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            _write_atomically(Path(path), lambda file: torch.save(checkpoint, file))


def _write_atomically(path: Path, write: Callable[[Any], None]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        if draft.exists():
            draft.unlink()
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(f"cannot write {path}: {cause}; an earlier one there is whole") from error


def _exit_preempted(*_: Any) -> None:
    raise SystemExit(PREEMPTED)


def _on_sigterm(handler: Callable[..., None]) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
