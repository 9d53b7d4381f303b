"""Checkpoints that a run continues from bit for bit, written safely, also when pre-empted."""

import itertools
import logging
import math
import os
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.seeding import derive_seed, seed_globals
from lightning_collate.training import checkpoint_files as files
from lightning_collate.training.direction import mode_by_name
from lightning_collate.training.divergence import Divergence
from lightning_collate.training.lightning_internals import (
    batch_progress,
    batches_begun,
    slurm_requeuer,
)
from lightning_collate.training.shards import shard_of
from lightning_collate.training.stopping import StopSignals

log = logging.getLogger(__name__)

BATCHES_BETWEEN_LOSS_CHECKS = 50  # each check waits for the device


class ExactCheckpoint(Checkpoint):
    """Writes `last.ckpt` and `best.ckpt` into `folder`, and makes the weights resume exactly.

    It seeds the generators before each epoch and training batch, and saves `last.ckpt` between
    optimiser steps only: after each epoch, when due, and when the run is told to stop. On SIGTERM
    it then exits with 143. On the requeue signal of SLURM or submitit it requeues the job, and on
    Ctrl-C it raises `KeyboardInterrupt`. A write that fails leaves the earlier checkpoint whole.

    Args:
        folder: A local folder, or a URL that fsspec can write to, such as `s3://bucket/run`.
        monitor: The logged score that `best.ckpt` is best at.
        mode: `"min"` or `"max"`. By default `"min"` if `monitor` is named like a loss or an
            error, such as `val/mae`, `val/wer` or `val/perplexity`.
        every_minutes: Also save `last.ckpt` this often. `None` turns that off.
        every_n_steps: Also save it after each so many optimiser steps.
        check_finite: End the run, and save no more, once the loss is not finite.

    Raises:
        InputError: For a wrong option. In `fit`: if the folder cannot be written, the checkpoint to
            continue from is damaged, or training has diverged.

    Examples:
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
        check_finite: bool = True,
    ) -> None:
        require_count(every_n_steps=every_n_steps)
        if mode not in (None, "min", "max"):
            raise InputError(f"the checkpoint's mode must be min or max, not {mode!r}")
        self.folder = files.located(folder)
        self.monitor = monitor
        self.mode = mode or mode_by_name(monitor) or "max"
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps
        self.check_finite = check_finite
        self.best_score: float | None = None
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._signals: StopSignals | None = None
        self._divergence = Divergence()
        self._saved_at, self._saved_step = time.monotonic(), 0
        self._has_last = False

    @property
    def best_model_path(self) -> str:
        """What `trainer.test(ckpt_path="best")` loads."""
        return str(self.folder / "best.ckpt")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best_score": self.best_score, "seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed = state_dict["seed"]
        if state_dict["monitor"] == self.monitor:
            self.best_score = state_dict["best_score"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._signals, self._divergence, self._has_last = None, Divergence(), False
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = files.WholeCheckpointIO()
        if _is_sharded(trainer) and not isinstance(self.folder, Path):
            name = type(trainer.strategy).__name__
            raise InputError(f"{name} cannot write to {self.folder}: give a local or shared folder")

    def on_load_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        is_checked = isinstance(trainer.strategy.checkpoint_io, files.WholeCheckpointIO)
        path = files.located(trainer.ckpt_path)
        if _is_sharded(trainer) or not is_checked:
            files.on_first_rank(trainer, lambda: files.require_intact(path))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen(trainer)
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
        self._has_last = files.located(trainer.ckpt_path) == self.folder / "last.ckpt"
        if not files.on_first_rank(trainer, lambda: self._prepare_folder(trainer)):
            self.best_score = None
        if batches_begun(trainer):
            self._seed_next_transfer(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch:  # until the first step, the program's own seeds hold
            self._reseed(trainer, "epoch start", shard_of(trainer).index)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Here the last batch's validation has run, which a save at its end would make us skip.
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._save_or_stop(trainer, due=self._is_due(trainer))
        # By shard, not rank: tensor-parallel peers must make the same draws.
        self._reseed(trainer, batch_idx, shard_of(trainer).index)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.check_finite:
            self._divergence.note(outputs)
            if (batch_idx + 1) % BATCHES_BETWEEN_LOSS_CHECKS == 0:
                self._require_finite(trainer, before_saving=False)
        self._seed_next_transfer(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The first read syncs the epoch's `sync_dist` logs. A progress bar has begun that on the
        # first rank alone, so the others must join it before any sync of ours.
        _ = trainer.callback_metrics
        self._save_or_stop(trainer, due=True)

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
            self._save(trainer, "best.ckpt")
        self._seed_next_transfer(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_score is None:
            log.info("No %s was logged, so best.ckpt holds the last weights.", self.monitor)
            self._save(trainer, "best.ckpt")
        self._stop_if(self._ask_ranks(trainer, due=False)[1])
        _remove_requeue_checkpoints(trainer)

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        is_stop = isinstance(exception, KeyboardInterrupt | SystemExit)
        if is_stop and self._has_last and trainer.is_global_zero:
            last = self.folder / "last.ckpt"
            log.warning("Stopped. To continue from step %d: ckpt_path=%s", self._saved_step, last)

    def _seed_next_transfer(self, trainer: Trainer) -> None:
        """A batch is augmented in `on_after_batch_transfer` before any hook of ours sees it."""
        trained = batch_progress(trainer).current.processed
        self._reseed(trainer, "transfer", trained, shard_of(trainer).index)

    def _reseed(self, trainer: Trainer, *key: int | str) -> None:
        seed = derive_seed(self._seed, trainer.current_epoch, *key)
        seed_globals(seed)
        if (device := trainer.lightning_module.device).type in ("cuda", "mps"):
            torch.get_device_module(device).manual_seed(seed)

    def _listen(self, trainer: Trainer) -> None:
        # Lightning's handlers save and broadcast in the middle of a step, which can deadlock.
        if self._signals is None:
            self._signals = StopSignals(slurm_requeuer(trainer))
            self._signals.listen()

    def _is_due(self, trainer: Trainer) -> bool:
        steps, minutes = trainer.global_step, (time.monotonic() - self._saved_at) / 60
        by_steps = self.every_n_steps and steps % self.every_n_steps == 0
        by_time = self.every_minutes and minutes >= self.every_minutes
        return steps != self._saved_step and bool(by_steps or by_time)

    def _save_or_stop(self, trainer: Trainer, due: bool) -> None:
        due, stopping = self._ask_ranks(trainer, due)
        if due or stopping:
            self._save(trainer, "last.ckpt")
            self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
            self._has_last = True
        self._stop_if(stopping)

    def _ask_ranks(self, trainer: Trainer, due: bool) -> tuple[bool, bool]:
        """Whether to save, and whether to stop: a signal or the clock may reach one rank only."""
        assert self._signals is not None
        numbers, received = self._signals.numbers, self._signals.received
        flags = [due, *(number in received for number in numbers)]
        if trainer.world_size > 1:
            own = torch.tensor(flags, device=trainer.strategy.root_device, dtype=torch.int32)
            flags = trainer.strategy.reduce(own, reduce_op="sum").tolist()
            received.update(itertools.compress(numbers, flags[1:]))
        return bool(flags[0]), any(flags[1:])

    def _stop_if(self, stopping: bool) -> None:
        if stopping and self._signals is not None:
            self._signals.stop()

    def _save(self, trainer: Trainer, name: str) -> None:
        if self.check_finite:
            self._require_finite(trainer, before_saving=True)
        if _is_sharded(trainer):
            files.save_sharded(trainer, Path(trainer.strategy.broadcast(str(self.folder / name))))
        else:
            path = self.folder / name
            trainer.save_checkpoint(
                path if isinstance(path, Path) else str(path), weights_only=False
            )

    def _require_finite(self, trainer: Trainer, before_saving: bool) -> None:
        diverged = self._divergence.in_losses(trainer)
        diverged = diverged or before_saving and self._divergence.in_model(trainer)
        if trainer.strategy.reduce_boolean_decision(diverged, all=False):
            kept = f"{self.folder / 'last.ckpt'} is from step {self._saved_step}"
            raise InputError(
                f"the loss was not finite (NaN or inf) by step {trainer.global_step}: lower the "
                f"learning rate, clip the gradients, or check the data; "
                f"{kept if self._has_last else 'no last.ckpt was written'}"
            )

    def _prepare_folder(self, trainer: Trainer) -> bool:
        """Fails now if it cannot be written. Returns whether it has a `best.ckpt`."""
        files.write_whole(probe := self.folder / ".writable", lambda file: file.write(b"yes"))
        probe.unlink(missing_ok=True)
        best = self.folder / "best.ckpt"
        # A run that is continued in another folder takes its best checkpoint along.
        if self.best_score is not None and trainer.ckpt_path and not best.exists():
            earlier = files.located(trainer.ckpt_path).with_name("best.ckpt")
            if earlier.exists():
                files.copy_whole(earlier, best)
        return best.exists()


def _is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, files.SHARDING_STRATEGIES)


def _remove_requeue_checkpoints(trainer: Trainer) -> None:
    """Under SLURM, a later `trainer.test(model)` would load them over the trained weights."""
    if SLURMEnvironment.detect() and "hpc_ckpt_" in str(trainer.ckpt_path):
        stale = files.located(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")
        files.on_first_rank(trainer, lambda: files.remove(*stale))
