"""`mode=train` and `mode=test`."""

import logging
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_collate.app import stored_run
from lightning_collate.app.building import Config, build_datamodule, build_model, build_trainer
from lightning_collate.app.class_report import report_classes
from lightning_collate.app.cluster import note_job
from lightning_collate.app.continuing import checkpoint_to_continue, require_same_run, set_aside
from lightning_collate.app.pictures import draw_curves
from lightning_collate.app.progress import History
from lightning_collate.app.reporting import report_examples, report_metrics
from lightning_collate.app.saved_results import check_draw
from lightning_collate.app.stored_run import KEY, StoreRun, read_checkpoint
from lightning_collate.app.sweeps import record_score
from lightning_collate.errors import InputError
from lightning_collate.models.base import ReferenceModel
from lightning_collate.training.checkpoint import ExactCheckpoint
from lightning_collate.training.checkpoint_files import Location, located, on_first_rank, remove
from lightning_collate.training.lightning_internals import keep_weights_in_memory
from lightning_collate.training.stopping import ExitOnSigterm

log = logging.getLogger(__name__)


def train(config: Config) -> float | None:
    output_dir = Path(config["output_dir"])
    folder = located(config["checkpoint"]["folder"] or output_dir / "checkpoints")
    resumed = checkpoint_to_continue(config, folder)
    datamodule = build_datamodule(config["datamodule"])
    if hasattr(type(datamodule), "data_info"):
        datamodule.prepare_data()
    model = build_model(config.get("model"), getattr(datamodule, "data_info", {}))
    _spare_filler_warning(model)
    check_draw(config["draw"], datamodule, isinstance(model, ReferenceModel))
    store = StoreRun(config, datamodule)
    if resumed:
        require_same_run(read_checkpoint(resumed), store.stored, datamodule, model)

    settings = config["checkpoint"]
    monitor = settings["monitor"] or getattr(model, "monitor", "val/loss")
    saver, history = ExactCheckpoint(**settings | {"folder": folder, "monitor": monitor}), History()
    if config["direction"] and not config["direction"].startswith(saver.mode):
        raise InputError(f"to search on {monitor}, set hydra.sweeper.direction={saver.mode}imize")
    trainer = build_trainer(config, [store, history, saver, ExitOnSigterm()], logs=True)
    if trainer.is_global_zero:
        if not (resumed and resumed.parent.resolve() == folder.resolve()):
            set_aside(folder, output_dir / "metrics.json")
        # If this run were stopped, it would describe an earlier best.ckpt.
        (output_dir / "metrics.json").unlink(missing_ok=True)
        note_job(folder, config)
    if config["score_before"] and not resumed:
        history.before = _scores(trainer, model, datamodule)
    ckpt_path = str(resumed) if resumed else None
    trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

    if trainer.is_global_zero:  # Lightning's copies of last.ckpt, from requeues
        remove(*output_dir.glob("hpc_ckpt_*.ckpt"))
    # A run that had already ended trains no further, and writes nothing.
    best = _load_best(trainer, model, [folder / "best.ckpt", *_near(resumed)])
    if trainer.is_global_zero and hasattr(model, "save_pretrained"):
        model.save_pretrained(output_dir / "pretrained")
        log.info("Saved for from_pretrained: %s", output_dir / "pretrained")
    score = _evaluate(trainer, model, datamodule, config, history.before).get(monitor)
    if trainer.is_global_zero:
        draw_curves(history.epochs, output_dir / "curves.png")
        task = type(datamodule).__name__.removesuffix("DataModule").lower()
        record_score(output_dir, task, monitor, saver.mode, score)
        log.info("Best checkpoint: %s", best)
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
    check_draw(config["draw"], datamodule, isinstance(model, ReferenceModel))
    if checkpoint[KEY]["schema"]:
        datamodule.use_schema(checkpoint[KEY]["schema"])
        identity = datamodule.data_identity()["the training data"]
        if datamodule.test_path is None and identity != checkpoint[KEY]["training_data"]:
            log.warning(
                "Warning: this is not the data that the checkpoint was trained on. A test split "
                "made from it may hold training samples; datamodule.test_path= tests a whole file."
            )
    trainer = build_trainer(config, [ExitOnSigterm()])
    if not _evaluate(trainer, model, datamodule, config, {}):
        raise InputError("there is no test data: set datamodule.test_path=")


def _scores(trainer: Trainer, model: Any, datamodule: Any) -> dict[str, float]:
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
    return metrics


def _evaluate(
    trainer: Trainer, model: Any, datamodule: Any, config: Config, before: dict[str, float]
) -> dict[str, float]:
    metrics = {f"before/{name}": score for name, score in before.items()}
    metrics |= _scores(trainer, model, datamodule)
    if trainer.is_global_zero:
        data, output_dir = datamodule.prepared_data, Path(config["output_dir"])
        report_metrics(metrics, output_dir, data.warnings if data else [])
        results = model.class_results if isinstance(model, ReferenceModel) else {}
        report_classes(results, datamodule, output_dir, config["draw"])
    if datamodule.data_schema is not None and isinstance(model, ReferenceModel):
        if "test" not in datamodule.datasets:
            log.info("There is no test split: datamodule.test_path= or test_fraction= gives one.")
        report_examples(trainer, model, datamodule)
    return metrics


def _near(resumed: Location | None) -> list[Location]:
    return [resumed.with_name("best.ckpt"), resumed] if resumed else []


def _load_best(trainer: Trainer, model: Any, candidates: list[Location]) -> Location:
    """From here on the Trainer scores these weights, as `mode=test` would."""
    best = on_first_rank(trainer, lambda: next((p for p in candidates if p.exists()), None))
    if best is None:
        raise InputError("nothing was trained: the Trainer's limits allow no step")
    model.load_state_dict(on_first_rank(trainer, lambda: read_checkpoint(best)["state_dict"]))
    keep_weights_in_memory(trainer)
    # To validate, it would swap in the average of the last step.
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [each for each in callbacks if not isinstance(each, WeightAveraging)]
    return best


def _spare_filler_warning(model: Any) -> None:
    if isinstance(model, ReferenceModel):  # it leaves fillers out by itself
        warnings.filterwarnings("ignore", ".*get a filler batch")
