"""The score that chooses `best.ckpt`: which way is better, and when it has a new value."""

import re
from typing import Any

from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_collate.errors import InputError, Setting, did_you_mean
from lightning_collate.training.lightning_internals import logged_now

LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "rmse", "wer", "cer", "perplexity")
HIGHER_IS_BETTER = ("accuracy", "acc", "f1", "precision", "recall", "auroc", "bleu", "map")
MODES = dict.fromkeys(LOWER_IS_BETTER, "min") | dict.fromkeys(HIGHER_IS_BETTER, "max")
SPLIT = r"train|training|val|valid|validation|dev|eval|test"


def mode_of(monitor: str, model: Any = None) -> str | None:
    """`"min"` or `"max"`, as the model, its torchmetrics metric or an exact name says; else `None`.

    >>> [mode_of(name) for name in ("val/loss", "val_accuracy", "val/accuracy_drop")]
    ['min', 'max', None]
    """
    _, name = _split_and_name(monitor)
    is_models_own = monitor == getattr(model, "monitor", "val/loss")
    stated = getattr(model, "monitor_mode", None) if is_models_own else None
    stated = stated or getattr(model, "score_modes", {}).get(name)
    if stated not in (None, "min", "max"):
        raise InputError(f"the model's mode for {monitor} must be min or max, not {stated!r}")
    metrics = _metrics_of(model)
    for attribute in (monitor.replace("/", "_"), name):
        modes = {mode for path, mode in metrics.items() if path.rpartition(".")[2] == attribute}
        if not stated and len(modes) == 1:
            return modes.pop()
    return stated or MODES.get(name.lower())


def unknown_mode(monitor: str) -> InputError:
    lower, higher = (Setting("mode", mode, of="checkpoint") for mode in ("min", "max"))
    return InputError(
        f"nothing says whether a lower or a higher {monitor} is better: set {lower} or {higher}"
    )


class Monitor:
    """Follows the score through one `fit`. All ranks must call it together.

    A score that validation logs is judged after each validation, and one that only training logs
    at the end of each epoch.

    Attributes:
        mode: `None` until the score is logged, if only the Metric that is logged can say.
        refusal: Set once it is known that no best can be chosen.
    """

    def __init__(self, name: str, mode: str | None, model: Any) -> None:
        self.name, self.mode = name, mode or mode_of(name, model)
        if self.mode is None and not _metrics_of(model):
            raise unknown_mode(name)
        self.refusal: InputError | None = None
        self.was_logged = False
        self._split, _ = _split_and_name(name)
        self._validation_scores: set[str] | None = None

    def after_validation(self, trainer: Trainer) -> float | None:
        score, names = self._read(trainer)
        if trainer.sanity_checking and not names:  # Many models log nothing in a sanity check.
            return None
        self._validation_scores = (self._validation_scores or set()) | names
        if score is None and self._split == "val":
            self._refuse(trainer, names)
        return None if trainer.sanity_checking else score

    def after_epoch(self, trainer: Trainer) -> float | None:
        validated = self._validation_scores
        if self._split == "val" or self.name in (validated or ()):
            return None
        if self._split is None and validated is None and _validates(trainer):
            return None  # The validation that is still to come may log it.
        score, names = self._read(trainer)
        is_mistyped = self._split == "train" or did_you_mean(self.name, names)
        if score is None and (validated is not None or is_mistyped):
            self._refuse(trainer, names | (validated or set()))
        return score

    def _read(self, trainer: Trainer) -> tuple[float | None, set[str]]:
        """The score if it is new, and all that are. `callback_metrics` keeps old values too."""
        values = trainer.callback_metrics
        logged = {name: value for name, value in logged_now(trainer).items() if name in values}
        score = float(values[self.name]) if self.name in logged else None
        # The first rank decides, since one that had only a filler batch may have logged nothing.
        found = (score, set(logged), _mode_of_metric(logged.get(self.name)))
        score, names, mode = trainer.strategy.broadcast(found)
        if score is not None:
            self.was_logged, self.mode = True, self.mode or mode
            if self.mode is None:
                self.refusal, score = unknown_mode(self.name), None
        return score, names

    def _refuse(self, trainer: Trainer, names: set[str]) -> None:
        if self.was_logged or self.refusal:  # A costly score may be left out of some validations.
            return
        option = Setting("monitor", of="checkpoint")
        message = f"the model logs no {self.name} to choose best.ckpt by"
        if names:
            message += f": set {option} to one of {', '.join(sorted(names))}"
        else:
            message += ": log it with self.log, or give ExactCheckpoint monitor=None"
        if trainer.sanity_checking:
            no_check = Setting("num_sanity_val_steps", 0, of="trainer")
            message += f". If only the sanity check leaves it out, set {no_check}"
        self.refusal = InputError(message)


def _split_and_name(monitor: str) -> tuple[str | None, str]:
    """`"train"`, `"val"` for any held-out split, or `None`; and the rest of the name."""
    name = re.sub(r"(_epoch)?(/dataloader_idx_\d+)?$", "", monitor)
    for pattern in (rf"(?P<split>{SPLIT})[/_.-](?P<name>.+)", rf"(?P<name>.+)/(?P<split>{SPLIT})"):
        if found := re.fullmatch(pattern, name, re.IGNORECASE):
            return "train" if found["split"].lower().startswith("train") else "val", found["name"]
    return None, name


def _metrics_of(model: Any) -> dict[str, str]:
    """The mode of each of the model's torchmetrics metrics that states one, by its path."""
    modules = model.named_modules(remove_duplicate=False) if model is not None else ()
    return {path: mode for path, module in modules if (mode := _mode_of_metric(module))}


def _mode_of_metric(value: object) -> str | None:
    if not isinstance(value, Metric) or value.higher_is_better is None:
        return None
    return "max" if value.higher_is_better else "min"


def _validates(trainer: Trainer) -> bool:
    has_no_batches = trainer.val_dataloaders is not None and not any(trainer.num_val_batches)
    return trainer.enable_validation and not has_no_batches
