"""`mode=train` and `mode=test`."""

import itertools
import logging
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_collate.app import stored_run
from lightning_collate.app.building import Config, build_datamodule, build_model, build_trainer
from lightning_collate.app.pictures import draw_curves
from lightning_collate.app.progress import History
from lightning_collate.app.reporting import report_examples, report_metrics
from lightning_collate.app.stored_run import KEY, StoreRun, read_checkpoint
from lightning_collate.app.sweeps import record_score
from lightning_collate.errors import InputError
from lightning_collate.models.base import ReferenceModel
from lightning_collate.training.checkpoint import ExactCheckpoint, ExitOnSigterm

log = logging.getLogger(__name__)

KEPT_BY_THE_OPTIMISER = ("lr", "weight_decay")
FREE_TO_CHANGE = ("num_workers", "pin_memory", "multiprocessing_context", "cache_dir", "path")


def train(config: Config) -> float | None:
    output_dir = Path(config["output_dir"])
    folder = output_dir / "checkpoints"
    resumed = _checkpoint_to_continue(config, folder)
    datamodule = build_datamodule(config["datamodule"])
    if hasattr(type(datamodule), "data_info"):
        datamodule.prepare_data()
    model = build_model(config.get("model"), getattr(datamodule, "data_info", {}))
    _spare_filler_warning(model)
    store = StoreRun(config, datamodule)
    if resumed:
        _require_same_run(read_checkpoint(resumed), store.stored, datamodule, model)

    settings = config["checkpoint"]
    monitor = settings["monitor"] or getattr(model, "monitor", "val/loss")
    saver, history = ExactCheckpoint(folder, **settings | {"monitor": monitor}), History()
    if config["direction"] and not config["direction"].startswith(saver.mode):
        raise InputError(f"to search on {monitor}, set hydra.sweeper.direction={saver.mode}imize")
    trainer = build_trainer(config, [store, history, saver, ExitOnSigterm()], logs=True)
    if trainer.is_global_zero and not (resumed and resumed.parent.resolve() == folder.resolve()):
        _set_aside(folder)
    trainer.fit(model, datamodule=datamodule, ckpt_path=resumed, weights_only=True)

    # A run that had already ended trains no further, and writes nothing.
    written = [path for path in (folder / "best.ckpt", *_near(resumed)) if path.exists()]
    if not trainer.strategy.broadcast(bool(written)):
        raise InputError("nothing was trained: the Trainer's limits allow no step")
    best = read_checkpoint(written[0])["state_dict"] if trainer.is_global_zero else None
    model.load_state_dict(trainer.strategy.broadcast(best))
    score = _evaluate(trainer, model, datamodule, output_dir).get(monitor)
    if trainer.is_global_zero:
        draw_curves(history.epochs, output_dir / "curves.png")
        task = type(datamodule).__name__.removesuffix("DataModule").lower()
        record_score(output_dir, task, monitor, saver.mode, score)
        log.info("Best checkpoint: %s", written[0])
    return score


def test(config: Config) -> None:
    checkpoint = read_checkpoint(config["ckpt_path"])
    changes = stored_run.changes_in(config)
    if {"path", "torchvision_dataset"} & set(changes["datamodule"]):
        changes["datamodule"] = {"val_path": None, "test_path": None} | changes["datamodule"]
    if not config["trust_checkpoint"]:
        stored_run.forbid_stored_downloads(
            checkpoint[KEY]["config"]["datamodule"], changes["datamodule"]
        )
    datamodule, model = stored_run.rebuild(checkpoint, changes, config)
    _spare_filler_warning(model)
    if checkpoint[KEY]["schema"]:
        datamodule.use_schema(checkpoint[KEY]["schema"])
        identity = datamodule.data_identity()["the training data"]
        if datamodule.test_path is None and identity != checkpoint[KEY]["training_data"]:
            log.warning(
                "Warning: this is not the data that the checkpoint was trained on. A test split "
                "made from it may hold training samples; datamodule.test_path= tests a whole file."
            )
    trainer = build_trainer(config, [ExitOnSigterm()])
    if not _evaluate(trainer, model, datamodule, Path(config["output_dir"])):
        raise InputError("there is no test data: set datamodule.test_path=")


def _evaluate(trainer: Trainer, model: Any, datamodule: Any, output_dir: Path) -> dict[str, float]:
    if trainer.datamodule is None:  # type: ignore[attr-defined]
        datamodule.prepare_data()
    metrics: dict[str, float] = {}
    for split, evaluate, step in (
        ("val", trainer.validate, "validation_step"),
        ("test", trainer.test, "test_step"),
    ):
        if datamodule.dataset_of(split) is None:  # a subclass may set it for this stage only
            datamodule.setup(evaluate.__name__)
        if datamodule.dataset_of(split) is not None and is_overridden(step, model):
            for scores in evaluate(model, datamodule=datamodule, verbose=False):
                metrics |= scores
    if trainer.is_global_zero:
        report_metrics(metrics, output_dir)
    if datamodule.data_schema is not None and isinstance(model, ReferenceModel):
        if "test" not in datamodule.datasets:
            log.info("There is no test split: datamodule.test_path= or test_fraction= gives one.")
        report_examples(trainer, model, datamodule)
    return metrics


def _checkpoint_to_continue(config: Config, folder: Path) -> Path | None:
    if config["ckpt_path"] == "last":
        return folder / "last.ckpt" if (folder / "last.ckpt").exists() else None
    return config["ckpt_path"] and Path(str(config["ckpt_path"])).expanduser()


def _near(resumed: Path | None) -> list[Path]:
    return [resumed.with_name("best.ckpt"), resumed] if resumed else []


def _require_same_run(checkpoint: Config, now: Config, datamodule: Any, model: Any) -> None:
    then = checkpoint[KEY]["config"]
    if type(datamodule).__qualname__ not in checkpoint:
        raise InputError(
            f"the checkpoint was trained with {then['datamodule']['_target_']}: to continue, "
            "repeat the first command and add ckpt_path="
        )
    # Before the weights, which other data would not fit either: this says what changed.
    datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    stored_run.load_weights(model, checkpoint)
    for group in ("datamodule", "model"):
        for key, value in now["config"][group].items():
            if value != then[group].get(key, value) and key not in FREE_TO_CHANGE:
                if group == "model" and key in KEPT_BY_THE_OPTIMISER:
                    raise InputError(
                        f"model.{key} must stay {then[group][key]} to continue this run"
                    )
                log.warning("Warning: %s.%s was %r until now", group, key, then[group][key])


def _set_aside(folder: Path) -> None:
    """A new run never overwrites the checkpoints of an earlier one."""
    if any(folder.glob("*.ckpt")):
        names = (folder.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
        free = next(name for name in names if not name.exists())
        folder.rename(free)
        log.info("Moved an earlier run's checkpoints to %s; ckpt_path=last continues a run", free)


def _spare_filler_warning(model: Any) -> None:
    if isinstance(model, ReferenceModel):  # it leaves fillers out by itself
        warnings.filterwarnings("ignore", ".*get a filler batch")
