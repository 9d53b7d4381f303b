"""Has a Trainer accumulate the micro-batches of a global batch, and weigh each one's loss."""

import weakref
from inspect import signature

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor

from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.loader import require_accumulation
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.link import current_batch_info
from lightning_collate.training.position import TrainingPosition


class WeighMicroBatches(Callback):
    """Scales the gradient of whatever loss a step returns, so that no model can leave that out."""

    def __init__(self, stated_accumulation: int) -> None:
        self.stated_accumulation = stated_accumulation
        self.position: weakref.ref[TrainingPosition] | None = None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        position = self.position() if self.position else None
        if position is not None and position.is_current(trainer) and loss.requires_grad:
            scale = position.loss_scale(internals.batch_progress(trainer).current.ready - 1)
            scale *= getattr(current_batch_info(trainer), "kept_share", 1)
            loss.register_hook(lambda gradient: gradient * scale)


def set_accumulation(trainer: Trainer, plan: BatchPlan) -> WeighMicroBatches:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own = next((each for each in callbacks if isinstance(each, WeighMicroBatches)), None)
    own = own or WeighMicroBatches(trainer.accumulate_grad_batches)
    require_accumulation(plan, own.stated_accumulation)
    if any(isinstance(each, GradientAccumulationScheduler) for each in callbacks):
        raise InputError("global_batch_size decides the accumulation: remove its scheduler")
    assert plan.accumulate_grad_batches is not None
    if plan.accumulate_grad_batches > 1 and not trainer.lightning_module.automatic_optimization:
        raise InputError(
            "under manual optimisation the Trainer cannot accumulate a global batch: set "
            f"{Setting('batch_size', plan.global_batch_size)}"
        )
    if own not in callbacks:
        trainer.callbacks = [own, *callbacks]  # type: ignore[attr-defined]
    trainer.accumulate_grad_batches = plan.accumulate_grad_batches
    return own


def follow_global_batches(position: TrainingPosition) -> None:
    trainer = position.trainer
    is_alone = len(internals.combined_loader(trainer).flattened) == 1
    if (
        not is_alone
        or "dataloader_iter" in signature(trainer.lightning_module.training_step).parameters
    ):
        raise InputError(
            "global_batch_size needs one training loader, and a training_step that takes one batch"
        )
    set_accumulation(trainer, position.plan).position = weakref.ref(position)
