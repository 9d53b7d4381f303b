"""What the reference models share: the optimiser, and scores that are the same on any devices."""

import inspect
import logging
import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_collate.core.mixup import mixup_loss
from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError, NoEffectWarning, Setting, did_you_mean
from lightning_collate.loading.steps import BatchInfo
from lightning_collate.migrations import weighs_samples
from lightning_collate.models.class_results import ClassResults, classified
from lightning_collate.training.fsdp import keep_in_root_unit
from lightning_collate.training.lightning_internals import batch_progress
from lightning_collate.training.link import current_batch_info

log = logging.getLogger(__name__)

LR, WEIGHT_DECAY, WARMUP_STEPS = 1e-3, 0.01, 50  # every model's defaults in Python
LOWEST_LEARNING_RATE = 0.01  # as a share of the highest


class WeightedMean(MeanMetric):
    """A MeanMetric that sums in at least float32, and has no check for NaN.

    That check waits for the device at each update, and MeanMetric's own `nan_strategy="disable"`
    would also ignore the weights.
    """

    def update(self, value: Any, weight: Any = 1) -> None:
        """Adds a value, or several, each with this weight."""
        # Not in place: a state that was reset during `validate()` is an inference tensor.
        self.mean_value = self.mean_value + value.to(self.mean_value.dtype).sum() * weight
        self.weight = self.weight + value.numel() * weight

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> nn.Module:
        # `bf16-true` and `16-true` cast the whole module, and in bfloat16 256 + 1 is 256.
        def unless_halved(state: Tensor) -> Tensor:
            moved = fn(state)
            return moved if moved.dtype.itemsize >= 4 else state.to(moved.device, torch.float32)

        return super()._apply(unless_halved, exclude_state)


class ReferenceModel(LightningModule):
    """Trains with AdamW: a linear warm-up and then, if `decay_epochs` is set, a linear decay.

    The schedule ignores the Trainer's limits, so a run that is stopped and continued is unchanged.
    """

    monitor = "val/accuracy"
    score_modes = dict.fromkeys(
        ("micro_f1", "macro_f1", "chrf", "map_50", "mask_map", "keypoint_map"), "max"
    )

    if not TYPE_CHECKING:  # Type checkers would take this signature for the constructor's.

        def __new__(cls, *args: Any, **options: Any) -> Any:
            known = inspect.signature(cls.__init__).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
            for name in () if takes_any else options.keys() - known.keys():
                raise TypeError(f"{cls.__name__} has no option {name}{did_you_mean(name, known)}")
            return super().__new__(cls)

    def __init__(
        self, lr: float, weight_decay: float, warmup_steps: int, decay_epochs: float | None
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if not isinstance(lr, int | float) or not lr > 0:
            raise InputError(f"{Setting('lr', of='model')} must be a number above 0, not {lr!r}")
        require_number(weight_decay=weight_decay, warmup_steps=warmup_steps)
        require_number(decay_epochs=decay_epochs or 0)
        self.lr, self.weight_decay = lr, weight_decay
        self.warmup_steps, self.decay_epochs = warmup_steps, decay_epochs
        self.train_loss = WeightedMean()
        self._unknown_samples, self._weighs_samples = 0, True
        self.class_results: dict[str, ClassResults] = {}  # of each split's last scoring

    def configure_callbacks(self) -> Any:
        # The first hook of a run: FSDP is yet to flatten the parameters.
        for parameter in self.parameters():
            vars(parameter).setdefault("is_matrix", parameter.ndim > 1)
        if self._trainer is not None:
            keep_in_root_unit(self.trainer, self, self._used_outside_forward())
        return super().configure_callbacks()

    def _used_outside_forward(self) -> list[nn.Module]:
        """Parts whose weights are used without a call of the part itself."""
        return []

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimiser's. Biases and norms have no weight decay."""
        groups: list[dict[str, Any]] = [
            {"params": [], "weight_decay": d} for d in (self.weight_decay, 0.0)
        ]
        for parameter in self.parameters():
            if parameter.requires_grad:
                is_matrix = parameter.ndim > 1 or getattr(parameter, "is_matrix", False)
                groups[0 if is_matrix else 1]["params"].append(parameter)
        return groups

    def configure_optimizers(self) -> Any:
        groups = self.parameter_groups()
        # Lightning cannot clip gradients for a fused optimiser under loss scaling.
        fused = "mixed" not in str(self.trainer.precision)
        # In float16 the squared gradients underflow to 0, and dividing by 1e-8 would overflow.
        eps = 1e-4 if self.trainer.precision == "16-true" else 1e-8
        optimizer = torch.optim.AdamW(groups, self.lr, betas=(0.9, 0.98), eps=eps, fused=fused)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._lr_share(step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _lr_share(self, step: int) -> float:
        share = min(1.0, (step + 1) / max(1, self.warmup_steps))
        if not self.decay_epochs or step == 0:
            return share
        batches = batch_progress(self.trainer).current.ready
        epochs = self.current_epoch + batches / self.trainer.num_training_batches
        return share * max(LOWEST_LEARNING_RATE, 1 - epochs / self.decay_epochs)

    def on_train_end(self) -> None:
        if 0 < self.global_step < self.warmup_steps and self.trainer.is_global_zero:
            log.warning(
                "Training ended after %d step(s), within its warm-up of %d, so the learning rate "
                "never reached its height: lower %s, or train for longer",
                self.global_step,
                self.warmup_steps,
                str(Setting("warmup_steps", of="model")),
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["weighs_samples"] = self._weighs_samples

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._weighs_samples = weighs_samples(checkpoint)

    @torch.compiler.disable
    def scaled(self, loss: Tensor) -> Tensor:
        """A batch's mean loss, weighed so that every sample or token of the run counts alike."""
        info = self._batch_info
        return loss if info is None or (scale := info.loss_scale) == 1 else loss * scale

    @property
    def _batch_info(self) -> BatchInfo | None:
        return current_batch_info(self.trainer) if self._trainer is not None else None

    @torch.compiler.disable
    def log_training_loss(self, loss: Tensor, weight: int | Tensor) -> None:
        """`weight` is the samples or tokens that `loss` is the mean of."""
        if (info := self._batch_info) is not None and info.is_filler:
            weight = 0
        self.train_loss.update(loss.detach(), weight)
        each_epoch: Any = {"on_step": False, "on_epoch": True, "prog_bar": True}
        self.log("train/loss", self.train_loss, batch_size=1, **each_epoch)
        self.log("train/step_loss", loss, batch_size=1)  # A bar would wait for it at each step.

    def validation_step(self, batch: Any) -> None:
        if (info := current_batch_info(self.trainer)) is None:
            # Another loader does not say which samples these are: number them apart, below 0.
            first = self._unknown_samples
            self._unknown_samples += len(batch[1])
            ranks, rank = self.trainer.world_size, self.global_rank
            self.evaluate(batch, [~(n * ranks + rank) for n in range(first, self._unknown_samples)])
        elif not info.is_filler:
            self.evaluate(batch, info.indices)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self.log_scores("val", self.scores("val"))

    def on_test_epoch_end(self) -> None:
        self.log_scores("test", self.scores("test"))

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        """Add a batch, whose samples have these dataset indices, to the scores."""
        raise NotImplementedError

    def scores(self, split: str) -> dict[str, Any]:
        """Name to a torchmetrics Metric, or to a value that is the same on all ranks."""
        raise NotImplementedError

    def log_scores(self, split: str, scores: dict[str, Any]) -> None:
        for name, score in scores.items():
            value = score.compute() if hasattr(score, "compute") else score
            # All ranks hold the same value. Averaging could round it; the maximum cannot.
            self.log(f"{split}/{name}", value, prog_bar=True, sync_dist=True, reduce_fx="max")
            if hasattr(score, "reset"):
                score.reset()


class Classifier(ReferenceModel):
    """Trains with cross-entropy, and scores loss and accuracy. `forward` must give logits.

    With `multi_label` each class is a yes or no of its own, and F1 is scored too.
    """

    predicts_probabilities = False  # then `predict_step` gives (classes, probabilities)

    def __init__(self, label_smoothing: float, multi_label: bool, *optimizer: Any) -> None:
        super().__init__(*optimizer)
        require_number(at_most=1, label_smoothing=label_smoothing)
        self.label_smoothing, self.multi_label = label_smoothing, multi_label
        self.monitor = "val/micro_f1" if multi_label else self.monitor
        self.loss = WeightedMean()
        self.accuracy = WeightedMean()
        self._answers: list[tuple[Tensor, ...]] = []

    def training_step(self, batch: Any) -> Tensor:
        inputs, targets = batch
        logits = self(inputs)
        options: Any = {"label_smoothing": self.label_smoothing, "multi_label": self.multi_label}
        loss = mixup_loss(logits, targets, **options)
        self.log_training_loss(loss, len(logits))
        return self.scaled(loss) if self._weighs_samples else loss

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        inputs, labels = batch
        logits = self(inputs).float()
        losses = mixup_loss(logits, labels, multi_label=self.multi_label, reduction="none")
        expected, predicted = (
            labels > 0.5 if self.multi_label else labels.long(),
            self._decided(logits),
        )
        self.loss.update(losses)
        self.accuracy.update((expected == predicted).reshape(len(losses), -1).all(dim=1))
        self._answers.append((torch.tensor(indices), expected, predicted, losses))

    def scores(self, split: str) -> dict[str, Any]:
        scores: dict[str, Any] = {"loss": self.loss, "accuracy": self.accuracy}
        own = [torch.cat(column).cpu().numpy() for column in zip(*self._answers, strict=True)]
        self._answers = []
        if shares := from_all_ranks([(self.global_rank, own)] if own else []):
            results = classified(*map(np.concatenate, zip(*shares, strict=True)))
            self.class_results[split] = results
            if self.multi_label:
                scores |= {name: results.averages()[name] for name in ("micro_f1", "macro_f1")}
        return scores

    def predict_step(self, batch: Any) -> Any:
        logits = self(batch[0]).float()
        if not self.predicts_probabilities:
            return self._decided(logits)
        return self._decided(logits), logits.sigmoid() if self.multi_label else logits.softmax(1)

    def _decided(self, logits: Tensor) -> Tensor:
        return logits > 0 if self.multi_label else logits.argmax(dim=1)


def widened(values: Tensor) -> Tensor:
    """Half precision as float32; float32 and float64 as they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def choice(option: str, name: str, choices: dict[str, Any]) -> Any:
    if str(name).lower() not in choices:
        setting = Setting(option, of="model")
        raise InputError(f"{setting} must be one of {', '.join(choices)}, not {name!r}")
    return choices[name.lower()]


def require_number(at_most: float = math.inf, **options: Any) -> None:
    for name, value in options.items():
        if not (isinstance(value, Real) and 0 <= float(value) <= at_most):
            setting = Setting(name, of="model")
            raise InputError(f"{setting} must be a number from 0 to {at_most}, not {value!r}")


def warn_if_set(option: str, value: Any, default: Any, reason: str) -> None:
    """Not an error, as stored checkpoints may hold it. The command line refuses a typed one."""
    if value != default:
        warnings.warn(NoEffectWarning(Setting(option, value, "model"), reason), stacklevel=3)
