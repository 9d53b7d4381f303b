"""`mode=train` and `mode=test`."""

import logging
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_collate.app import stored_run
from lightning_collate.app.building import Config, build_datamodule, build_trainer
from lightning_collate.app.class_report import report_classes
from lightning_collate.app.cluster import is_first_rank, note_job
from lightning_collate.app.continuing import checkpoint_to_continue, require_same_run, set_aside
from lightning_collate.app.data_digests import digests_without_trainer, require_same_data
from lightning_collate.app.messages import say, table
from lightning_collate.app.monitoring import monitored_score
from lightning_collate.app.pictures import draw_curves
from lightning_collate.app.progress import History
from lightning_collate.app.reporting import report_examples, report_metrics
from lightning_collate.app.run_notes import Note, WriteNote, note_to_resume, tell_sweep
from lightning_collate.app.saved_results import check_draw
from lightning_collate.app.stored_run import KEY, StoreRun, read_checkpoint
from lightning_collate.app.sweeps.records import FINISHED, PRUNED
from lightning_collate.errors import InputError
from lightning_collate.models.base import ReferenceModel
from lightning_collate.training.checkpoint import ExactCheckpoint
from lightning_collate.training.checkpoint_files import Location, located, on_first_rank, remove
from lightning_collate.training.lightning_internals import keep_weights_in_memory
from lightning_collate.training.stopping import ExitOnSigterm

log = logging.getLogger(__name__)

# By split, since a model may log a validation and a test score under one name.
Scores = dict[str, dict[str, float]]


def train(config: Config) -> float | None:
    output_dir = Path(config["output_dir"])
    folder = located(config["checkpoint"]["folder"] or output_dir / "checkpoints")
    note = note_to_resume(config, folder)
    datamodule = build_datamodule(config["datamodule"])
    if note and note.get("result") and (output_dir / "metrics.json").exists():
        return _repeat_result(config, note, datamodule)
    resumed = checkpoint_to_continue(config, folder, note)
    if hasattr(type(datamodule), "data_info"):
        datamodule.prepare_data()
    checkpoint = read_checkpoint(resumed) if resumed else None
    model = stored_run.model_to_train(config, datamodule, checkpoint)
    _spare_filler_warning(model)
    check_draw(config["draw"], datamodule, isinstance(model, ReferenceModel))
    store = StoreRun(config, datamodule)
    if checkpoint:
        require_same_run(checkpoint, store.stored, datamodule, model)
    del checkpoint  # as large as the model and its optimiser, and the Trainer reads its own

    monitor, mode = monitored_score(config, model)
    settings = config["checkpoint"] | {"folder": folder, "monitor": monitor, "mode": mode}
    _hide_own_advice(config["job"]["in_sweep"])
    history, noting = History(), WriteNote(config, folder, note)
    pruning = _pruning(config, monitor)
    own = [store, history, noting, *pruning, ExactCheckpoint(**settings), ExitOnSigterm()]
    trainer = build_trainer(config, own, logs=True)
    if trainer.is_global_zero:
        if not (resumed and resumed.parent.resolve() == folder.resolve()):
            set_aside(folder, output_dir / "metrics.json")
        # If this run were stopped, it would describe an earlier best.ckpt.
        (output_dir / "metrics.json").unlink(missing_ok=True)
        note_job(folder, config)
    if config["score_before"] and not resumed:
        history.before = _joined(_scores(trainer, model, datamodule))
    ckpt_path = str(resumed) if resumed else None
    trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

    if trainer.is_global_zero:  # Lightning's copies of last.ckpt, from requeues
        remove(*output_dir.glob("hpc_ckpt_*.ckpt"))
    # A run that had already ended trains no further, and writes nothing.
    best = _load_best(trainer, model, [folder / "best.ckpt", *_near(resumed)])
    if trainer.is_global_zero and hasattr(model, "save_pretrained"):
        model.save_pretrained(output_dir / "pretrained")
        log.info("Saved for from_pretrained: %s", output_dir / "pretrained")
    scores = _evaluate(trainer, model, datamodule, config, history.before)
    score = scores["val"].get(monitor)
    if trainer.is_global_zero:
        draw_curves(history.epochs, output_dir / "curves.png")
        noting.finish(
            status=PRUNED if any(each.has_pruned for each in pruning) else FINISHED,
            task=type(datamodule).__name__.removesuffix("DataModule").lower(),
            monitor=monitor,
            mode=mode,
            score=score,
            metrics=scores["test"] | scores["val"],
        )
        log.info("Best checkpoint: %s", best)
    return score


def _repeat_result(config: Config, note: Note, datamodule: Any) -> float | None:
    now = digests_without_trainer(datamodule, config["datamodule"])
    require_same_data(note["data"], now, "this run")
    if is_first_rank():
        tell_sweep(config, data=note["data"], code=note.get("code"), **note["result"])
        say(f"The run in {config['output_dir']} has finished, so nothing is trained.", "")
        say(*table(list(note["result"]["metrics"].items())))
    return note["result"]["score"]


def _hide_own_advice(in_sweep: bool) -> None:
    """`ExactCheckpoint` says how to continue one job, where a sweep gives one command for all."""
    logger = logging.getLogger(ExactCheckpoint.__module__)
    logger.filters = [lambda record: "ckpt_path=" not in record.msg] if in_sweep else []


def _pruning(config: Config, monitor: str) -> list[Any]:
    if not config["sweep"]["prune"]:
        return []
    from lightning_collate.app.sweeps.pruning import Pruning  # it needs the optuna extra

    return [Pruning(config, monitor)]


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
    if not _joined(_evaluate(trainer, model, datamodule, config, {})):
        raise InputError("there is no test data: set datamodule.test_path=")


def _scores(trainer: Trainer, model: Any, datamodule: Any) -> Scores:
    if trainer.datamodule is None:  # type: ignore[attr-defined]
        datamodule.prepare_data()
    metrics: Scores = {"val": {}, "test": {}}
    for split, evaluate, step in (
        ("val", trainer.validate, "validation_step"),
        ("test", trainer.test, "test_step"),
    ):
        if datamodule.dataset_of(split) is None:  # a subclass may set it for this stage only
            datamodule.setup(evaluate.__name__)
        if datamodule.dataset_of(split) is not None and is_overridden(step, model):
            for scores in evaluate(model, datamodule=datamodule, verbose=False):
                metrics[split] |= scores
    return metrics


def _joined(scores: Scores) -> dict[str, float]:
    return scores["val"] | scores["test"]


def _evaluate(
    trainer: Trainer, model: Any, datamodule: Any, config: Config, before: dict[str, float]
) -> Scores:
    metrics = {f"before/{name}": score for name, score in before.items()}
    metrics |= _joined(scores := _scores(trainer, model, datamodule))
    if trainer.is_global_zero:
        data, output_dir = datamodule.prepared_data, Path(config["output_dir"])
        report_metrics(metrics, output_dir, data.warnings if data else [])
        results = model.class_results if isinstance(model, ReferenceModel) else {}
        report_classes(results, datamodule, output_dir, config["draw"])
    if datamodule.data_schema is not None and isinstance(model, ReferenceModel):
        if "test" not in datamodule.datasets:
            log.info("There is no test split: datamodule.test_path= or test_fraction= gives one.")
        report_examples(trainer, model, datamodule)
    return scores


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
