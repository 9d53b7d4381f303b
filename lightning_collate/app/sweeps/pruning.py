"""Ends a trial whose scores lie below those of the earlier ones."""

import math
import warnings
from pathlib import Path
from typing import Any

import optuna
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_collate.app.building import Config
from lightning_collate.app.messages import say
from lightning_collate.app.sweeps.study import open_storage, trial_in
from lightning_collate.training.checkpoint_files import on_first_rank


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
        place = self._job["trial"]
        storage = open_storage(self._job["storage"], Path(place["folder"]))
        pruner = optuna.pruners.MedianPruner(
            n_startup_trials=self._settings["prune_after_trials"],
            n_warmup_steps=self._settings["prune_after_validations"],
        )
        study = optuna.load_study(study_name=place["study"], storage=storage, pruner=pruner)
        trial = trial_in(storage, study, place["number"])
        with warnings.catch_warnings():  # a resumed trial may repeat a validation
            warnings.filterwarnings("ignore", "The reported value is ignored")
            trial.report(score, self._validations)
        return trial.should_prune()


def _is_at_its_end(trainer: Trainer) -> bool:
    """Pruning would then save nothing, and lose the trial's score."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return is_last_epoch and trainer.is_last_batch or trainer.global_step == trainer.max_steps
