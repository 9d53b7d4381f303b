"""The Lightning callbacks of the command line."""

import math
import re
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import early_stopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason
from tqdm import tqdm

from lightning_collate.app.config import Config
from lightning_collate.app.messages import say
from lightning_collate.app.signals import exit_if_terminated, listen_for_sigterm
from lightning_collate.training.checkpoint_files import on_first_rank

SECONDS_BETWEEN_LINES = 30


class OnSetup(Callback):
    """Calls `action(trainer, stage)` on the first rank. Its error ends every rank."""

    def __init__(self, action: Callable[[Trainer, str], Any]) -> None:
        self._action = action

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        on_first_rank(trainer, lambda: self._action(trainer, stage))


class StopOnSigterm(Callback):
    """Ends a run that has nothing to save. While it trains, `ExactCheckpoint` has the signal."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            listen_for_sigterm()  # Lightning's handler would go on, or hang on several ranks.

    def _stop_if_asked(self, *_: Any, **__: Any) -> None:
        exit_if_terminated()

    on_test_start = on_predict_start = on_validation_start
    setup = on_train_start = on_train_batch_start = _stop_if_asked
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _stop_if_asked


class EarlyStopping(early_stopping.EarlyStopping):
    """Lightning's, except that a resumed run stays stopped unless it is given more patience."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        has_more_patience = self.patience > state_dict["patience"]
        if self.stopping_reason is Reason.PATIENCE_EXHAUSTED and has_more_patience:
            self.stopping_reason = Reason.NOT_STOPPED

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.stopping_reason is not Reason.NOT_STOPPED

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.stopping_reason is not Reason.NOT_STOPPED:
            say(f"Stopped early. {self.stopping_reason_message}")


def epoch_scores(trainer: Trainer) -> dict[str, float]:
    logged = sorted(trainer.callback_metrics.items())
    return {name: float(value) for name, value in logged if not re.search("step|^lr-", name)}


class Progress(Callback):
    """Shows a bar on a terminal, and lines that suit a log file elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._started = self._said = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = self._said = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        shown = "".join(f"  {name} {value:.4g}" for name, value in epoch_scores(trainer).items())
        self._say(trainer, f"Epoch {trainer.current_epoch + 1}{shown}")

    def _advance(self, trainer: Trainer, *arguments: Any) -> None:
        (label, total), batch = _stage(trainer), arguments[3]  # after module, outputs and batch
        if self._bar is None or self._bar.desc != label:
            self._close()
            hidden = None if trainer.is_global_zero else True  # None: hidden unless a terminal
            self._bar = tqdm(desc=label, total=total, initial=batch, leave=False, disable=hidden)
            self._bar.desc = label
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._said > SECONDS_BETWEEN_LINES:
            of_total = f" of {total}" if total else ""
            self._say(trainer, f"{label}  batch {batch + 1}{of_total}")

    def _say(self, trainer: Trainer, line: str) -> None:
        self._said = time.monotonic()
        if trainer.is_global_zero:
            say(f"{line}  ({self._said - self._started:.0f} s)")

    def _close(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_train_batch_end = on_validation_batch_end = _advance  # type: ignore[assignment]
    on_test_batch_end = on_predict_batch_end = _advance  # type: ignore[assignment]
    teardown = on_exception = _close


def _stage(trainer: Trainer) -> tuple[str, float | None]:
    """What the Trainer is doing, and how many batches that takes."""
    if trainer.training:
        return f"Epoch {trainer.current_epoch + 1}", trainer.num_training_batches
    if trainer.predicting:
        return "Predicting", sum(trainer.num_predict_batches)
    return ("Testing", sum(trainer.num_test_batches)) if trainer.testing else ("Validating", None)


class History(Callback):
    """Each epoch's scores, for the curves. A resumed run keeps those from before."""

    def __init__(self) -> None:
        self.epochs: list[dict[str, float]] = []
        self.before: dict[str, float] = {}  # of the untrained model, with `score_before`

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epochs.append(epoch_scores(trainer) | {"step": trainer.global_step})

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs, self.before = state_dict["epochs"], state_dict.get("before", {})


class Pruning(Callback):
    """Reports each validation's score to the study, and asks Optuna's median rule."""

    def __init__(self, config: Config, monitor: str) -> None:
        self._job, self._settings = config["job"], config["sweep"]
        self._monitor = monitor
        self._validations, self.has_pruned = 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"validations": self._validations, "has_pruned": self.has_pruned}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validations, self.has_pruned = state_dict["validations"], state_dict["has_pruned"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.has_pruned

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._validations += 1
        score = float(trainer.callback_metrics.get(self._monitor, "nan"))
        is_poor = on_first_rank(trainer, lambda: not math.isnan(score) and self._is_poor(score))
        if is_poor and not _is_at_its_end(trainer) and not self.has_pruned:
            trainer.should_stop = self.has_pruned = True
            if trainer.is_global_zero:
                say(f"Pruned: {self._monitor} is worse than the median of the earlier trials.")

    def _is_poor(self, score: float) -> bool:
        from lightning_collate.app.sweeps.study import should_prune  # It needs the optuna extra.

        return should_prune(self._job, self._settings, score, self._validations)


def _is_at_its_end(trainer: Trainer) -> bool:
    """Pruning would then save nothing, and lose the trial's score."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return is_last_epoch and trainer.is_last_batch or trainer.global_step == trainer.max_steps
