"""All use of Lightning's private and undocumented API. tests/test_internals.py pins each."""

import signal
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment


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


def slurm_requeuer(trainer: Trainer) -> dict[int, Any]:
    """The signal on which this Trainer saves `hpc_ckpt_N.ckpt` and requeues, and its handler."""
    cluster = trainer._accelerator_connector.cluster_environment
    if not (
        isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal
    ):
        return {}
    handler = signal.getsignal(cluster.requeue_signal)
    # Lightning leaves the signal alone if the program has a handler of its own.
    is_lightnings = type(handler).__name__ == "_HandlersCompose"
    return {cluster.requeue_signal: handler} if is_lightnings else {}


def keep_weights_in_memory(trainer: Trainer) -> None:
    """Under SLURM, a call with no `ckpt_path` would load an `hpc_ckpt_N.ckpt` if there is one."""
    trainer._checkpoint_connector._ckpt_path = None
    trainer._checkpoint_connector._user_managed = True


def _set_counters(progress: dict[str, Any], total: int, current: int) -> None:
    progress["total"] = dict.fromkeys(progress["total"], total)
    progress["current"] = dict.fromkeys(progress["current"], current)
    progress["is_last_batch"] = False
