"""Keeps a Trainer's counters and the plan's position in step.

Lightning skips no batches on a resume, and reads its own counters differently for each hook that
can save a checkpoint: some replay an epoch, some skip one. So we record the position ourselves
and restate the counters in one of two plain forms.
"""

from lightning.pytorch import Trainer

from lightning_collate.loading.plan.position import Position
from lightning_collate.training.lightning_internals import batch_progress, restate_counters


class TrainingProgress:
    """Where the training loader began, and the Trainer's batch number at that place."""

    def __init__(self) -> None:
        self.restart(Position())

    def restart(self, start: Position, first_batch: int = 0) -> None:
        self.start, self.first_batch, self._just_restored = start, first_batch, False

    def begin_epoch(self, trainer: Trainer) -> Position:
        epoch, batch = trainer.current_epoch, batch_progress(trainer).current.ready
        # On more ranks than before, the rest of an epoch can begin at batch 0.
        may_continue, self._just_restored = batch > 0 or self._just_restored, False
        if not may_continue or (epoch, batch) != (self.start.epoch, self.first_batch):
            self.start, self.first_batch = Position(epoch).after(trainer.world_size, batch), batch
        return self.start

    def now(self, trainer: Trainer) -> Position:
        """The position of the first batch that has not been trained on."""
        batches = batch_progress(trainer)
        processed = batches.current.processed
        at_end = batches.is_last_batch or processed >= trainer.num_training_batches
        if at_end and processed == batches.current.ready > 0:
            return Position(self.start.epoch + 1)
        # Gradients that are still accumulating are in no checkpoint, so their batches come again.
        processed -= processed % trainer.accumulate_grad_batches
        return self.start.after(trainer.world_size, max(0, processed - self.first_batch))

    def impose_on(self, trainer: Trainer) -> None:
        self._just_restored = restate_counters(trainer, self.start.epoch, self.first_batch)
