"""Checkpoints that a run continues from bit for bit, written safely, also when pre-empted."""

import itertools
import logging
import math
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy

from lightning_collate import files
from lightning_collate.core.ranks import largest_of_all_ranks, side_group
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.files import AnyPath, hide_secrets
from lightning_collate.loading.seeding import derive_seed, seed_globals
from lightning_collate.training import checkpoint_files
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.checkpoint_files import WholeCheckpointIO, on_first_rank
from lightning_collate.training.link import shard_of
from lightning_collate.training.monitor import Monitor, mode_of
from lightning_collate.training.stopping import StopSignals

log = logging.getLogger(__name__)

BEST, LAST = "best.ckpt", "last.ckpt"
BATCHES_BETWEEN_LOSS_CHECKS = 50  # Each check waits for the device.
# A loss scaler skips a step that overflows float16, and the run often recovers.
SKIPS_ALLOWED = 20
SECONDS_BETWEEN_ASKING, MOST_STEPS_UNASKED, STEPS_TO_LEARN_THE_PACE = 0.1, 20, 50


class SavedRun(NamedTuple):
    """What a checkpoint file says of the run that wrote it."""

    run: str | None
    step: int
    monitor: str | None
    best_score: float | None


class ExactCheckpoint(Checkpoint):
    """Writes `last.ckpt` and `best.ckpt` into `folder`, and makes the weights resume exactly.

    It seeds the generators before each epoch and training batch, and saves `last.ckpt` between
    optimiser steps only: after each epoch, when due, and when the run is told to stop. On SIGTERM
    it then exits with 143. On the requeue signal of SLURM or submitit it requeues the job, and on
    Ctrl-C it raises `KeyboardInterrupt`. `ckpt_path="last"` continues from `last.ckpt`, if there is
    one.

    It locks the folder during `fit`, and moves another run's checkpoints to `earlier.1` or the next
    free number in it. A write that fails leaves the earlier checkpoint whole.

    Args:
        folder: A local folder, or a URL that fsspec can write to, such as `s3://bucket/run`.
        monitor: The logged score that `best.ckpt` is best at. If the run ends before any
            validation, `best.ckpt` has the last weights. With `None` it is not written.
        mode: `"min"` or `"max"`. By default the model's `monitor_mode` or `score_modes`, the
            `higher_is_better` of its torchmetrics metric, or that of an exact name such as
            `val/loss` or `val_accuracy`.
        every_minutes: Also save `last.ckpt` this often. `None` turns that off.
        every_n_steps: Also save it after each so many optimiser steps.
        check_finite: End the run, and save no more, once the loss is not finite.

    Raises:
        InputError: For a wrong option. In `fit`: if the folder is in use or cannot be written; if
            `monitor` is not logged, has no known mode, or differs from the resumed run's; if the
            checkpoint to continue from is damaged; or if training has diverged.

    Examples:
        >>> callback = ExactCheckpoint("runs/a/checkpoints", monitor="val/accuracy")
        >>> callback.mode
        'max'
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        monitor: str | None = "val/loss",
        mode: str | None = None,
        every_minutes: float | None = 10,
        every_n_steps: int | None = None,
        check_finite: bool = True,
    ) -> None:
        require_count(every_n_steps=every_n_steps)
        if mode not in (None, "min", "max"):
            raise InputError(f"{Setting('mode', of='checkpoint')} must be min or max, not {mode!r}")
        self.folder = files.as_path(folder)
        self.monitor = monitor
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps
        self.check_finite = check_finite
        self.best_score: float | None = None
        # `trainer.test(ckpt_path="best")` reads this, and `ddp_spawn` sets it.
        self.best_model_path = str(self.folder / BEST) if monitor else ""
        self._given_mode = mode
        self._resumed_mode: str | None = None
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._run: str | None = None  # Drawn for each new run, and kept when it is resumed.
        self._model_id: int | None = None
        self._is_fitting = True
        self._monitor: Monitor | None = None
        self._lock: files.Lock | None = None
        self._signals: StopSignals | None = None
        self._divergence = Divergence()
        self._saved_at, self._saved_step = time.monotonic(), 0
        self._has_last = False
        self._asked, self._times_asked, self._steps_to_asking = (0.0, 0), 0, 0
        self._shard = 0

    @property
    def mode(self) -> str | None:
        """Which way is better, as far as that is known yet."""
        if self._monitor is not None:
            return self._monitor.mode
        return self._given_mode or mode_of(self.monitor or "")

    def state_dict(self) -> dict[str, Any]:
        best = {"monitor": self.monitor, "mode": self.mode, "best_score": self.best_score}
        return best | {"seed": self._seed, "run": self._run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_fitting:  # Testing a checkpoint does not make us its run.
            return
        if state_dict["best_score"] is not None:
            _require_unchanged("monitor", state_dict["monitor"], self.monitor)
            self._resumed_mode = state_dict.get("mode")
        self._seed, self._run = state_dict["seed"], state_dict.get("run")
        self.best_score = state_dict["best_score"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_signals": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._signals, self._divergence, self._has_last = None, Divergence(), False
        self._is_fitting = stage == "fit"
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeCheckpointIO()
        if _is_sharded(trainer) and not isinstance(self.folder, Path):
            name, folder = type(trainer.strategy).__name__, hide_secrets(str(self.folder))
            raise InputError(f"{name} cannot write to {folder}: give a local or shared folder")
        if internals.is_asked_for_last() and on_first_rank(trainer, (self.folder / LAST).exists):
            log.info("Loading ExactCheckpoint's last.ckpt, even if Lightning has found no last.")
            internals.load_if_none_is_given(trainer, str(self.folder / LAST))
        if not self._is_fitting:
            return
        # Another `fit` with the same Trainer and model goes on where the last one ended.
        if not trainer.global_step or self._model_id != id(pl_module):
            self._run, self.best_score = trainer.strategy.broadcast(os.urandom(8).hex()), None
            self._monitor = self._resumed_mode = None
        self._model_id = id(pl_module)
        on_first_rank(trainer, self._lock_folder)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`, which comes before the model's own, where it may make its metrics.
        if self.monitor is not None:
            self._monitor = Monitor(self.monitor, self._given_mode, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unlock_folder()
        if self._signals is not None:  # Lightning has put the earlier handlers back by now.
            self._signals.raise_again()

    def on_load_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        is_checked = isinstance(trainer.strategy.checkpoint_io, WholeCheckpointIO)
        path = files.as_path(trainer.ckpt_path)
        if _is_sharded(trainer) or not is_checked:
            on_first_rank(trainer, lambda: checkpoint_files.require_intact(path))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen(trainer)

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_monitor()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen(trainer)
        # By shard, not rank: tensor-parallel peers must make the same draws.
        self._shard, self._steps_to_asking = shard_of(trainer).index, 0
        if self._monitor is not None and self._resumed_mode:
            self._monitor.mode = self._monitor.mode or self._resumed_mode
            _require_unchanged("mode", self._resumed_mode, self._monitor.mode)
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
        self.best_score, self._has_last = on_first_rank(trainer, lambda: self._take_folder(trainer))
        if self._monitor is not None and self.best_score is not None:
            self._monitor.was_logged = True
        if internals.batches_begun(trainer):
            self._seed_next_transfer(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch:  # Until the first step, the program's own seeds hold.
            self._reseed(trainer, "epoch start")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Here the last batch's validation has run, which a save at its end would make us skip.
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._steps_to_asking -= 1
            is_due = self._is_due_by_steps(trainer)
            if is_due or self._steps_to_asking <= 0:
                self._save_or_stop(trainer, due=is_due or self._is_due_by_time(trainer))
        self._reseed(trainer, batch_idx)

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
        if self._monitor is not None:
            self._save_if_best(trainer, self._monitor.after_epoch(trainer))
        self._save_or_stop(trainer, due=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        if self._monitor is not None:
            self._save_if_best(trainer, self._monitor.after_validation(trainer))
        if not trainer.sanity_checking:
            self._seed_next_transfer(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor is not None and self.best_score is None:
            log.info("There is no %s yet, so best.ckpt holds the last weights.", self.monitor)
            self._save(trainer, BEST)
        self._stop_if(self._ask_ranks(trainer, due=False)[1])
        _remove_requeue_checkpoints(trainer)

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        self._unlock_folder()
        is_stop = isinstance(exception, KeyboardInterrupt | SystemExit)
        if is_stop and self._has_last and trainer.is_global_zero:
            last = hide_secrets(str(self.folder / LAST))
            message = "Stopped. To continue from step %d: %s"
            advice = Setting("ckpt_path", last, of="")
            log.warning(message, self._saved_step, str(advice), extra={"continues_from": last})

    # The folder

    def _lock_folder(self) -> None:
        self._unlock_folder()
        self._lock = checkpoint_files.lock_folder(self.folder)
        files.write_text(probe := self.folder / ".writable", "yes")
        files.remove(probe)

    def _unlock_folder(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None

    def _take_folder(self, trainer: Trainer) -> tuple[float | None, bool]:
        """Sets aside what this run would overwrite.

        Returns the score of `best.ckpt`, which may be later and better than the resumed state's,
        and whether the folder has a `last.ckpt` of this run.
        """
        best, last = self.folder / BEST, self.folder / LAST
        resumed = files.as_path(trainer.ckpt_path) if trainer.ckpt_path else None
        source = resumed.parent if resumed else self.folder
        step = trainer.global_step
        continues_here = step > 0 and source.resolve() == self.folder.resolve()
        # A CheckpointIO of the user's may write a format that we cannot read.
        own = SavedRun(self._run, step, self.monitor, self.best_score)
        assumed = own if continues_here else None

        # A later `last.ckpt` of this run has trained steps that we have not.
        saved, keeps_last = self._saved_run(last, assumed), False
        if saved is not None and saved.run == self._run:
            keeps_last = saved.step <= step if continues_here else saved.step == step
        is_other_branch = last.exists() and not (keeps_last or continues_here)
        keeps_best = self._is_our_best(best, assumed) and not is_other_branch
        others = [path for path, keeps in ((last, keeps_last), (best, keeps_best)) if not keeps]
        earlier = files.set_aside(others, self.folder, self.folder / "earlier")
        if earlier:
            log.info("Moved earlier checkpoints to %s", hide_secrets(str(earlier)))
        left = (file for file in files.entries(self.folder) if file.match(".*.ckpt*.draft"))
        files.remove(*left)  # A killed run has left these.

        # A run that is continued from another folder takes its best checkpoint along.
        for folder in filter(None, (source, earlier)):
            if not best.exists() and self._is_our_best(folder / BEST):
                files.copy_whole(folder / BEST, best)
        kept = self._saved_run(best, assumed)
        return kept.best_score if kept else None, keeps_last

    def _is_our_best(self, path: AnyPath, assumed: SavedRun | None = None) -> bool:
        saved = self._saved_run(path, assumed)
        return saved is not None and (saved.run, saved.monitor) == (self._run, self.monitor)

    def _saved_run(self, path: AnyPath, if_unreadable: SavedRun | None = None) -> SavedRun | None:
        if not path.exists():
            return None
        if (checkpoint := checkpoint_files.read_plain_values(path)) is None:
            return if_unreadable
        if not (state := checkpoint.get("callbacks", {}).get(self.state_key)):
            return None
        step = checkpoint["global_step"]
        return SavedRun(state.get("run"), step, state["monitor"], state["best_score"])

    def _require_no_other_run(self) -> None:
        """A lock on a URL does not reach other machines, so their runs are found by their files."""
        folder = files.as_path(self.folder)
        for saved in (self._saved_run(folder / name) for name in (LAST, BEST)):
            if saved is not None and saved.run != self._run:
                raise checkpoint_files.folder_in_use(folder)

    # The best

    def _save_if_best(self, trainer: Trainer, score: float | None) -> None:
        if score is None or math.isnan(score):
            return
        # Among equal scores the later wins, as it has trained for longer.
        better = min if self.mode == "min" else max
        if self.best_score is None or better(score, self.best_score) == score:
            self.best_score = score
            self._save(trainer, BEST)

    def _require_monitor(self) -> None:
        if self._monitor is not None and self._monitor.refusal is not None:
            raise self._monitor.refusal

    # Seeding

    def _seed_next_transfer(self, trainer: Trainer) -> None:
        """A batch is augmented in `on_after_batch_transfer` before any hook of ours sees it."""
        trained = internals.batch_progress(trainer).current.processed
        self._reseed(trainer, "transfer", trained)

    def _reseed(self, trainer: Trainer, *key: int | str) -> None:
        seed = derive_seed(self._seed, trainer.current_epoch, *key, self._shard)
        seed_globals(seed)
        if (device := trainer.lightning_module.device).type in ("cuda", "mps"):
            torch.get_device_module(device).manual_seed(seed)

    # Saving and stopping

    def _listen(self, trainer: Trainer) -> None:
        # Lightning's handlers save and broadcast in the middle of a step, which can deadlock.
        if self._signals is None:
            self._signals = StopSignals(internals.slurm_requeuer(trainer))
            self._signals.listen()
            if internals.take_sigterm(trainer):
                self._signals.received.add(signal.SIGTERM)

    def _is_due_by_steps(self, trainer: Trainer) -> bool:
        if not self.every_n_steps:
            return False
        return (
            trainer.global_step % self.every_n_steps == 0
            and trainer.global_step != self._saved_step
        )

    def _is_due_by_time(self, trainer: Trainer) -> bool:
        if not self.every_minutes or time.monotonic() - self._saved_at < 60 * self.every_minutes:
            return False
        return trainer.global_step != self._saved_step

    def _save_or_stop(self, trainer: Trainer, due: bool) -> None:
        due, stopping = self._ask_ranks(trainer, due)
        # A run that is refused for its monitor can go on from here with the right one.
        if due or stopping or self._monitor and self._monitor.refusal:
            self._save(trainer, LAST)
            self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
            self._has_last = True
        self._stop_if(stopping)
        self._require_monitor()

    def _ask_ranks(self, trainer: Trainer, due: bool) -> tuple[bool, bool]:
        """Whether to save, and whether to stop: a signal or the clock may reach one rank only."""
        assert self._signals is not None
        numbers, received = self._signals.numbers, self._signals.received
        flags: list[int] = [due, *(number in received for number in numbers)]
        if trainer.world_size > 1:
            *flags, least = _largest(trainer, [*flags, -self._steps_until_next_asking(trainer)])
            self._steps_to_asking = -least
            received.update(itertools.compress(numbers, flags[1:]))
        return bool(flags[0]), any(flags[1:])

    def _steps_until_next_asking(self, trainer: Trainer) -> int:
        """Steps too quick to pay for an exchange each share one, once their pace is known."""
        (then, before), self._asked = self._asked, (time.monotonic(), trainer.global_step)
        seconds, steps = self._asked[0] - then, trainer.global_step - before
        self._times_asked += 1
        if self._times_asked < STEPS_TO_LEARN_THE_PACE:
            return 1
        return int(min(steps * SECONDS_BETWEEN_ASKING / max(seconds, 1e-6), MOST_STEPS_UNASKED))

    def _stop_if(self, stopping: bool) -> None:
        if stopping and self._signals is not None:
            self._signals.stop()

    def _save(self, trainer: Trainer, name: str) -> None:
        if self.check_finite:
            self._require_finite(trainer, before_saving=True)
        path = self.folder / name
        if not isinstance(path, Path):
            on_first_rank(trainer, self._require_no_other_run)
            trainer.save_checkpoint(str(path), weights_only=False)
        elif _is_sharded(trainer):
            checkpoint_files.save_sharded(trainer, Path(trainer.strategy.broadcast(str(path))))
        else:
            trainer.save_checkpoint(path, weights_only=False)

    def _require_finite(self, trainer: Trainer, before_saving: bool) -> None:
        diverged = self._divergence.in_losses(trainer)
        diverged = diverged or before_saving and self._divergence.in_model(trainer)
        if any(_largest(trainer, [diverged])):
            kept = hide_secrets(f"{self.folder / LAST} is from step {self._saved_step}")
            raise InputError(
                f"the loss was not finite (NaN or inf) by step {trainer.global_step}: lower the "
                f"learning rate, clip the gradients, or check the data; "
                f"{kept if self._has_last else 'no last.ckpt was written'}"
            )


class Divergence:
    """Notices that training has diverged, without waiting for the device at each step."""

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []
        self._in_a_row = 0

    def note(self, outputs: Any) -> None:
        """`outputs` is what a training step returned."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor):
            self._losses.append(_local(loss.detach()))

    def in_losses(self, trainer: Trainer) -> bool:
        """Whether a training loss since the last call was not finite. Waits for the device."""
        # DeepSpeed keeps its scaler to itself.
        is_deepspeed = isinstance(trainer.strategy, DeepSpeedStrategy)
        has_scaler = getattr(trainer.precision_plugin, "scaler", None)
        allowed = (
            SKIPS_ALLOWED
            if has_scaler or is_deepspeed and trainer.precision.startswith("16")
            else 0
        )
        losses, self._losses = [loss.sum() if loss.ndim else loss for loss in self._losses], []
        if not losses:
            return False
        for is_finite in torch.stack(losses).isfinite().tolist():
            self._in_a_row = 0 if is_finite else self._in_a_row + 1
            if self._in_a_row > allowed:
                return True
        return False

    def in_model(self, trainer: Trainer) -> bool:
        """Whether the last step has left a NaN in the weights, or the validation loss."""
        nans = [_local(p.detach()).isnan().any() for p in trainer.lightning_module.parameters()]
        logged = trainer.callback_metrics.items() if trainer.is_global_zero else ()
        losses = [float(value) for name, value in logged if name in ("val/loss", "val_loss")]
        has_nan = bool(nans and torch.stack([nan.to(nans[0].device) for nan in nans]).any())
        return has_nan or not all(map(math.isfinite, losses))


def _largest(trainer: Trainer, numbers: list[int]) -> list[int]:
    """Of all ranks. A strategy without torch.distributed has only a gather of its own."""
    if trainer.world_size == 1:
        return numbers
    if side_group() is not None:
        return largest_of_all_ranks(numbers)
    own = torch.tensor(numbers, device=trainer.strategy.root_device, dtype=torch.int32)
    return trainer.strategy.all_gather(own).amax(dim=0).tolist()


def _local(tensor: Any) -> torch.Tensor:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _require_unchanged(option: str, before: str, now: str | None) -> None:
    if before != now:
        raise InputError(
            f"this run has chosen its best.ckpt with another {option} than {now}: set "
            f"{Setting(option, before, of='checkpoint')} to continue it, or start a new run"
        )


def _is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, checkpoint_files.SHARDING_STRATEGIES)


def _remove_requeue_checkpoints(trainer: Trainer) -> None:
    """Under SLURM, a later `trainer.test(model)` would load them over the trained weights."""
    if SLURMEnvironment.detect() and "hpc_ckpt_" in str(trainer.ckpt_path):
        stale = files.as_path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")
        on_first_rank(trainer, lambda: files.remove(*stale))
