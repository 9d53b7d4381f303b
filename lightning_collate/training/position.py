"""Keeps a Trainer's counters and the plan's position in step.

Lightning skips no batches on a resume, and reads its own counters differently for each hook that
can save a checkpoint: some replay an epoch, some skip one. So we record the position ourselves
and restate the counters in one of two plain forms. All use of Lightning's internals is here.
"""

from typing import Any

from lightning.pytorch import Trainer

from lightning_collate.loading.loader import Position


class TrainingProgress:
    """Where the training loader began, and the Trainer's batch number at that place."""

    def __init__(self, start: Position | None = None, first_batch: int = 0) -> None:
        self.start = start or Position()
        self.first_batch = first_batch
        self._just_restored = False

    def begin_epoch(self, trainer: Trainer) -> Position:
        epoch, batch = trainer.current_epoch, _batches(trainer).current.ready
        # On more ranks than before, the rest of an epoch can begin at batch 0.
        may_continue, self._just_restored = batch > 0 or self._just_restored, False
        if not may_continue or (epoch, batch) != (self.start.epoch, self.first_batch):
            self.start, self.first_batch = Position(epoch).after(trainer.world_size, batch), batch
        return self.start

    def now(self, trainer: Trainer) -> Position:
        """The position of the first batch that has not been trained on."""
        batches = _batches(trainer)
        processed = batches.current.processed
        at_end = batches.is_last_batch or processed >= trainer.num_training_batches
        if at_end and processed == batches.current.ready > 0:
            return Position(self.start.epoch + 1)
        # Gradients that are still accumulating are in no checkpoint, so their batches come again.
        processed -= processed % trainer.accumulate_grad_batches
        return self.start.after(trainer.world_size, max(0, processed - self.first_batch))

    def impose_on(self, trainer: Trainer) -> None:
        """Edit the checkpoint being loaded; Lightning reads its loops after the DataModule."""
        loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
        if not loops:
            return
        self._just_restored = True
        fit, epoch = loops["fit_loop"], self.start.epoch
        begun = epoch + bool(self.first_batch)
        epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        fit["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
        batches = fit["epoch_loop.batch_progress"]
        _set_counters(batches, total=batches["total"]["processed"], current=self.first_batch)
        _set_counters(fit["epoch_loop.val_loop.batch_progress"], total=0, current=0)


def _batches(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _set_counters(progress: dict[str, Any], total: int, current: int) -> None:
    progress["total"] = dict.fromkeys(progress["total"], total)
    progress["current"] = dict.fromkeys(progress["current"], current)
    progress["is_last_batch"] = False
