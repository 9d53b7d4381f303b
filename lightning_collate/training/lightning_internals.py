"""All use of Lightning's private and undocumented API. tests/test_internals.py pins each."""

from typing import Any

from lightning.pytorch import Trainer


def batch_progress(trainer: Trainer) -> Any:
    """`.current.ready` and `.current.processed` count this epoch's training batches."""
    return trainer.fit_loop.epoch_loop.batch_progress


def restate_counters(trainer: Trainer, epoch: int, batch: int) -> bool:
    """Edit the checkpoint being loaded, so that the Trainer goes on at `batch` of `epoch`.

    Lightning reads its loops after the DataModule's state. Returns whether there were any.
    """
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    if not loops:
        return False
    fit, begun = loops["fit_loop"], epoch + bool(batch)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    fit["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    batches = fit["epoch_loop.batch_progress"]
    _set_counters(batches, total=batches["total"]["processed"], current=batch)
    _set_counters(fit["epoch_loop.val_loop.batch_progress"], total=0, current=0)
    return True


def _set_counters(progress: dict[str, Any], total: int, current: int) -> None:
    progress["total"] = dict.fromkeys(progress["total"], total)
    progress["current"] = dict.fromkeys(progress["current"], current)
    progress["is_last_batch"] = False
