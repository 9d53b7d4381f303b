"""Shows a run's progress: a bar on a terminal, and lines that suit a log file."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from lightning_collate.app.messages import say

SECONDS_BETWEEN_LINES = 30


def epoch_scores(trainer: Trainer) -> dict[str, float]:
    logged = sorted(trainer.callback_metrics.items())
    return {name: float(value) for name, value in logged if "step" not in name}


class Progress(Callback):
    def __init__(self) -> None:
        self._bar: Any = None
        self._started = self._said = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = self._said = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        label, total = f"Epoch {trainer.current_epoch + 1}", trainer.num_training_batches
        self._advance(trainer, label, batch_idx, total)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *at: Any
    ) -> None:
        self._advance(trainer, "Validating", at[0], None)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *at: Any
    ) -> None:
        self._advance(trainer, "Testing", at[0], sum(trainer.num_test_batches))

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *at: Any
    ) -> None:
        self._advance(trainer, "Predicting", at[0], sum(trainer.num_predict_batches))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        shown = "".join(f"  {name} {value:.4g}" for name, value in epoch_scores(trainer).items())
        self._say(trainer, f"Epoch {trainer.current_epoch + 1}{shown}")

    def _advance(self, trainer: Trainer, label: str, batch: int, total: float | None) -> None:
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

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class History(Callback):
    """Each epoch's scores, for the curves. A resumed run keeps those from before."""

    def __init__(self) -> None:
        self.epochs: list[dict[str, float]] = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epochs.append(epoch_scores(trainer) | {"step": trainer.global_step})

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs = state_dict["epochs"]
