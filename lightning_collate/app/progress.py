"""Shows a run's progress: a bar on a terminal, and lines that suit a log file."""

import re
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from lightning_collate.app.messages import say

SECONDS_BETWEEN_LINES = 30


def epoch_scores(trainer: Trainer) -> dict[str, float]:
    logged = sorted(trainer.callback_metrics.items())
    return {name: float(value) for name, value in logged if not re.search("step|^lr-", name)}


class Progress(Callback):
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
            self._say(trainer, f"{label}  batch {batch + 1}" + f" of {total}" * bool(total))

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
