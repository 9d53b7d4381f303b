"""Which checkpoint a training run continues from, and whether it may."""

import itertools
import logging
from pathlib import Path
from typing import Any

from lightning_collate.app.building import Config
from lightning_collate.app.cluster import was_requeued
from lightning_collate.app.run_notes import NOTE_FILE, Note
from lightning_collate.app.stored_run import KEY, load_weights
from lightning_collate.errors import InputError
from lightning_collate.training.checkpoint_files import Location, copy_whole, located

log = logging.getLogger(__name__)

KEPT_BY_THE_OPTIMISER = ("lr", "weight_decay", "backbone_lr", "freeze_backbone")
FREE_TO_CHANGE = ("num_workers", "pin_memory", "multiprocessing_context", "cache_dir", "path")


def checkpoint_to_continue(config: Config, folder: Location, note: Note | None) -> Location | None:
    last = folder / "last.ckpt"
    if was_requeued(folder, config) and last.exists():
        log.info("This job was requeued, and continues from %s", last)
        return last
    if note:
        log.info("Continuing from %s", last)
        return last
    if config["ckpt_path"] == "last":
        if config["resume"] and config["job"]["in_sweep"]:  # without a note, it is another job's
            return None
        return last if last.exists() else None
    return located(config["ckpt_path"]) if config["ckpt_path"] else None


def require_same_run(checkpoint: Config, now: Config, datamodule: Any, model: Any) -> None:
    then = checkpoint[KEY]["config"]
    if type(datamodule).__qualname__ not in checkpoint:
        raise InputError(
            f"the checkpoint was trained with {then['datamodule']['_target_']}: to continue, "
            "repeat the first command and add ckpt_path="
        )
    # Before the weights, which other data would not fit either: this says what changed.
    datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    load_weights(model, checkpoint)
    for group in ("datamodule", "model"):
        for key, value in now["config"][group].items():
            if value != then[group].get(key, value) and key not in FREE_TO_CHANGE:
                if group == "model" and key in KEPT_BY_THE_OPTIMISER:
                    raise InputError(
                        f"model.{key} must stay {then[group][key]} to continue this run"
                    )
                log.warning("Warning: %s.%s was %r until now", group, key, then[group][key])


def set_aside(folder: Location, metrics: Path) -> None:
    """A new run never overwrites the checkpoints of an earlier one, or their scores."""
    earlier: list[Any] = list(folder.glob("*.ckpt"))
    if earlier:
        names = (folder.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
        free = next(name for name in names if not name.exists())
        free.mkdir(parents=True, exist_ok=True)
        for file in [*earlier, *folder.glob(NOTE_FILE)]:
            file.rename(free / file.name)
        if metrics.exists():
            copy_whole(metrics, free / metrics.name)
        log.info("Moved an earlier run's checkpoints to %s; resume=true continues a run", free)
