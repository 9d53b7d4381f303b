"""`mode=train` and `mode=test`."""

from __future__ import annotations

import logging
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_collate import files
from lightning_collate.app import reports, stored_run
from lightning_collate.app.building import (
    build_datamodule,
    build_trainer,
    follow_defaults,
    typed_in,
)
from lightning_collate.app.callbacks import History, OnSetup, Pruning, StopOnSigterm
from lightning_collate.app.cluster import (
    JOB_FILE,
    is_first_rank,
    record_scheduler_job,
    was_requeued,
)
from lightning_collate.app.config import Config
from lightning_collate.app.identity import (
    Identity,
    Use,
    changes,
    code_digests,
    data_digests,
    data_digests_without_trainer,
    require_same,
)
from lightning_collate.app.messages import say, table
from lightning_collate.app.run_folder import EARLIER, SCORES, RunFolder
from lightning_collate.app.stored_run import RUN_RECORD, StoreRun, read_checkpoint, write_record
from lightning_collate.app.sweeps.jobs import FINISHED, PRUNED, contradiction, update_job
from lightning_collate.errors import FillerBatchWarning, InputError
from lightning_collate.files import AnyPath
from lightning_collate.migrations import RUN_KEY, datamodule_key
from lightning_collate.models.base import ReferenceModel
from lightning_collate.training.checkpoint import BEST, LAST, ExactCheckpoint
from lightning_collate.training.checkpoint_files import lock_folder, on_first_rank
from lightning_collate.training.lightning_internals import keep_weights_in_memory
from lightning_collate.training.monitor import mode_of

log = logging.getLogger(__name__)

# By split, since a model may log a validation and a test score under one name.
Scores = dict[str, dict[str, float]]


def train(config: Config) -> float | None:
    output = RunFolder(config)
    folder = files.as_path(config["checkpoint"]["folder"] or output.path / "checkpoints")
    now = Identity(config["job"]["identity"], code_digests(config["job"]["identity"]))
    resumed, record = _run_to_continue(config, folder, now)
    datamodule = build_datamodule(config["datamodule"], typed_in(config))
    if record:
        follow_defaults(datamodule, record["identity"].get("defaults", {}))
    if record and record["result"] and (output.path / "metrics.json").exists():
        return _repeat_result(config, record, now, datamodule)
    checkpoint = read_checkpoint(resumed) if resumed else None
    model, then = _model_for(config, datamodule, checkpoint, now)
    runs = checkpoint[RUN_KEY].get("loggers") if checkpoint else None
    del checkpoint  # The Trainer reads it again.

    monitor, mode = _monitored_score(config, model)
    if then:  # The DataModule has taken them from its own state.
        kept = {
            key: value for key, value in then.defaults.items() if now.config.get(key, 0) is None
        }
        now = replace(now, config=now.config | kept)
    now = replace(
        now,
        defaults=then.defaults if then else {},
        chosen={"checkpoint.monitor": monitor, "checkpoint.mode": mode},
    )
    settings = config["checkpoint"] | {"folder": folder, "monitor": monitor, "mode": mode}
    saver, store, history = (
        ExactCheckpoint(**settings),
        StoreRun(config, datamodule, now),
        History(),
    )
    _hide_own_advice(config["job"]["in_sweep"])

    def identify_data(_: Trainer, stage: str) -> None:
        if stage == "fit":
            store.identity = replace(now, data=data_digests(datamodule, config["datamodule"]))
            if then:
                _require_same_run(config, then, store.identity)

    recording = KeepRunRecord(
        config, folder, store, is_continued=_lies_in(resumed, folder, output.path)
    )
    if is_first_rank() and not recording.is_continued:  # before a logger writes there
        _set_earlier_run_aside(output, folder)
    pruning = [Pruning(config, monitor)] if config["sweep"]["prune"] else []
    own = [StopOnSigterm(), OnSetup(identify_data), store, recording, history, *pruning, saver]
    trainer = build_trainer(config, own, logs=True, runs=runs)
    if config["score_before"] and not resumed:
        history.before = _joined(_scores(trainer, model, datamodule))
    ckpt_path = str(resumed) if resumed else None
    trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

    beside = [resumed.with_name(BEST), resumed] if resumed else []
    best = _load_best(trainer, model, [folder / BEST, *beside])
    if trainer.is_global_zero:
        files.remove(*output.path.glob("hpc_ckpt_*.ckpt"))  # Lightning's copies, from requeues
        if hasattr(model, "save_pretrained"):
            with output.writing() as draft:
                model.save_pretrained(draft / "pretrained")
            log.info("Saved for from_pretrained: %s", output.path / "pretrained")
    scores = _evaluate(trainer, model, datamodule, config, history)
    score = scores["val"].get(monitor)
    if trainer.is_global_zero:
        recording.finish(
            status=PRUNED if any(each.has_pruned for each in pruning) else FINISHED,
            task=type(datamodule).__name__.removesuffix("DataModule").lower(),
            monitor=monitor,
            mode=saver.mode or "",
            score=score,
            metrics=scores["test"] | scores["val"],
        )
        log.info("Best checkpoint: %s", best)
    return score


def test(config: Config) -> None:
    checkpoint = read_checkpoint(config["ckpt_path"])
    stored, typed = checkpoint[RUN_KEY]["config"], stored_run.changes_in(config)
    options = typed["datamodule"]
    if {"path", "torchvision_dataset"} & set(options):
        options = typed["datamodule"] = {"val_path": None, "test_path": None} | options
    if not config["trust_checkpoint"]:
        stored_run.forbid_stored_downloads(stored["datamodule"], options)
    if "seed" not in config["overridden"]:  # A DataModule of the user's may split by it.
        seed_everything(stored["seed"], verbose=False)
    datamodule, model = stored_run.rebuild(checkpoint, typed, config)
    _prepare_reports(config, datamodule, model)
    if stored_run.schema_in(checkpoint):
        datamodule.use_schema(datamodule.data_schema)

    def require_same_data(*_: Any) -> None:
        data = data_digests(datamodule, stored["datamodule"] | options)
        stored_run.require_same_to_evaluate(checkpoint, typed, config, data)

    # A test file that the user names is theirs to choose.
    checks = [] if options.get("test_path") else [OnSetup(require_same_data)]
    trainer = build_trainer(config, [StopOnSigterm(), *checks])
    _evaluate(trainer, model, datamodule, config, None)


# Which run is continued, and whether it may be.


def _run_to_continue(
    config: Config, folder: AnyPath, now: Identity
) -> tuple[AnyPath | None, dict[str, Any] | None]:
    """The checkpoint; and the run's record, if `resume` has found this very job."""
    last, in_sweep = folder / LAST, config["job"]["in_sweep"]
    is_requeued = was_requeued(folder, Path(config["output_dir"]))
    # The record is read first: the first rank may be setting an earlier run aside right now.
    record = stored_run.read_record(folder) if config["resume"] or is_requeued else None
    then = Identity(**record["identity"]) if record else None
    if then and changes(then, now, Use.SAME_JOB, config["allow_changes"]):
        record = None
    # One scheduler job may run several commands. Edited code is refused below, and not dropped.
    is_same_command = then and not changes(replace(then, code={}), now, Use.SAME_JOB)
    if is_requeued and is_same_command and last.exists():
        log.info("This job was requeued, and continues from %s", last)
        return last, record
    # In a sweep, a checkpoint without this job's record is another job's.
    is_asked = (record or not in_sweep) if config["resume"] else config["ckpt_path"] == "last"
    if is_asked and last.exists():
        log.info("Continuing from %s", last)
        return last, record
    if config["ckpt_path"] in (None, "last"):
        return None, None
    return files.as_path(config["ckpt_path"]), None


def _model_for(
    config: Config, datamodule: Any, checkpoint: dict[str, Any] | None, now: Identity
) -> tuple[Any, Identity | None]:
    """The model, and the identity of the run that it continues."""
    then = stored_run.identity_in(checkpoint) if checkpoint else None
    if then:
        _require_same_run(config, then, now)
        follow_defaults(datamodule, then.defaults)
    if hasattr(type(datamodule), "data_info"):
        datamodule.prepare_data()
    if checkpoint:  # Before the weights, which other data would not fit: this says what changed.
        datamodule.load_state_dict(checkpoint[datamodule_key(checkpoint)])
    model = stored_run.model_to_train(config, datamodule, checkpoint)
    if checkpoint:
        stored_run.load_weights(model, checkpoint)
    _prepare_reports(config, datamodule, model)
    return model, then


def _require_same_run(config: Config, then: Identity, now: Identity) -> None:
    way_on = "start a new run, without resume=true and ckpt_path="
    require_same(then, now, Use.CONTINUE, config["allow_changes"], "continue this run", way_on)


def _repeat_result(
    config: Config, record: dict[str, Any], now: Identity, datamodule: Any
) -> float | None:
    then, result = Identity(**record["identity"]), record["result"]
    data = data_digests_without_trainer(datamodule, config["datamodule"])
    _require_same_run(config, then, replace(now, data=data))
    if is_first_rank():
        _tell_sweep(config, identity=then, **result)
        say(f"The run in {config['output_dir']} has finished, so nothing is trained.", "")
        say(*table(list(result["metrics"].items())))
    return result["score"]


# The folders.


def _lies_in(resumed: AnyPath | None, folder: AnyPath, output_dir: Path) -> bool:
    """Whether the checkpoint is of the run that has these folders now."""
    if resumed is None:
        return False
    if resumed.parent.resolve() == folder.resolve():
        return True
    within = isinstance(resumed, Path) and resumed.resolve().is_relative_to(output_dir.resolve())
    return within and not any(part.startswith(f"{EARLIER}.") for part in resumed.parts)


def _set_earlier_run_aside(output: RunFolder, folder: AnyPath) -> None:
    with lock_folder(folder):  # Two runs may name one `checkpoint.folder`.
        saved = (file for file in files.entries(folder) if file.suffix == ".ckpt")
        checkpoints: list[Any] = [*saved, folder / RUN_RECORD, folder / JOB_FILE]
        if not (isinstance(folder, Path) and folder.is_relative_to(output.path)):
            if earlier := files.set_aside(checkpoints, folder, folder / EARLIER):
                log.info("Moved earlier checkpoints to %s", earlier)
            checkpoints = []
        output.start_training(checkpoints, is_continued=False)


class KeepRunRecord(Callback):
    """Says whose the checkpoints are before the first is written, and later how the run ended."""

    def __init__(
        self, config: Config, folder: AnyPath, store: StoreRun, is_continued: bool
    ) -> None:
        self._config, self._folder, self._store = config, folder, store
        self.is_continued = is_continued

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The checkpoint has been accepted by now, so a run that is refused changes no file.
        on_first_rank(trainer, self._write_start)

    def finish(self, **result: Any) -> None:
        write_record(self._folder, self._store.identity, result)
        _tell_sweep(self._config, **result)

    def _write_start(self) -> None:
        if self.is_continued:
            RunFolder(self._config).start_training([], is_continued=True)
        write_record(self._folder, self._store.identity, None)
        record_scheduler_job(self._folder)
        _tell_sweep(self._config, identity=self._store.identity)


def _tell_sweep(config: Config, **facts: Any) -> None:
    if config["job"]["in_sweep"] and is_first_rank():
        update_job(Path(config["output_dir"]), **facts)


def _hide_own_advice(in_sweep: bool) -> None:
    """`ExactCheckpoint` says how to continue one job, where a sweep gives one command for all."""
    logger = logging.getLogger(ExactCheckpoint.__module__)
    logger.filters = [lambda record: not hasattr(record, "continues_from")] if in_sweep else []


# The scores.


def _monitored_score(config: Config, model: Any) -> tuple[str, str | None]:
    """The score that chooses `best.ckpt`, and its mode, unless only the logged Metric can say."""
    monitor = config["checkpoint"]["monitor"] or getattr(model, "monitor", "val/loss")
    if config["job"]["in_sweep"] and re.match(r"(?i)(before/)?test[/_]|.*[/_]test$", monitor):
        raise InputError(
            f"a sweep does not choose by a test score, such as {monitor}: set checkpoint.monitor= "
            "to a validation score"
        )
    searched = (config["job"]["trial"] or {}).get("mode")  # from hydra.sweeper.direction
    mode = config["checkpoint"]["mode"] or mode_of(monitor, model) or searched
    if mode:
        _tell_sweep(config, monitor=monitor, mode=mode)
    if searched not in (None, mode):
        raise InputError(contradiction(monitor, str(mode)))
    return monitor, mode


def _prepare_reports(config: Config, datamodule: Any, model: Any) -> None:
    reports.check_draw(config["draw"], datamodule, isinstance(model, ReferenceModel))
    if isinstance(model, ReferenceModel):  # It leaves fillers out by itself.
        warnings.filterwarnings("ignore", category=FillerBatchWarning)


def _load_best(trainer: Trainer, model: Any, candidates: list[AnyPath]) -> AnyPath:
    """From here on the Trainer scores these weights, as `mode=test` would."""
    best = on_first_rank(trainer, lambda: next((p for p in candidates if p.exists()), None))
    if best is None:
        raise InputError("nothing was trained: the Trainer's limits allow no step")
    weights = on_first_rank(trainer, lambda: read_checkpoint(best)["state_dict"])
    model.load_state_dict(weights, strict=model.strict_loading)
    keep_weights_in_memory(trainer)
    # To validate, it would swap in the average of the last step.
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [each for each in callbacks if not isinstance(each, WeightAveraging)]
    return best


def _scores(trainer: Trainer, model: Any, datamodule: Any) -> Scores:
    if trainer.datamodule is None:  # type: ignore[attr-defined]
        datamodule.prepare_data()
    metrics: Scores = {"val": {}, "test": {}}
    for split, evaluate, step in (
        ("val", trainer.validate, "validation_step"),
        ("test", trainer.test, "test_step"),
    ):
        if not _has_split(datamodule, split):  # A subclass may set it for this stage only.
            datamodule.setup(evaluate.__name__)
        if _has_split(datamodule, split) and is_overridden(step, model):
            for scores in evaluate(model, datamodule=datamodule, verbose=False):
                metrics[split] |= scores
    return metrics


def _has_split(datamodule: Any, kind: str) -> bool:
    return any(split.kind == kind for split in datamodule.splits.values())


def _joined(scores: Scores) -> dict[str, float]:
    return scores["val"] | scores["test"]


def _evaluate(
    trainer: Trainer, model: Any, datamodule: Any, config: Config, history: History | None
) -> Scores:
    """`history` is that of the run, if this one has trained it."""
    metrics = _joined(scores := _scores(trainer, model, datamodule))
    if history is None and not metrics:
        raise InputError("there is no test data: set datamodule.test_path=")
    if trainer.is_global_zero:
        with RunFolder(config).writing(replaces=SCORES) as folder:
            if history:
                metrics = {f"before/{name}": v for name, v in history.before.items()} | metrics
                reports.draw_curves(history.epochs, folder / "curves.png")
            data = datamodule.prepared_data
            reports.report_metrics(metrics, folder, data.warnings if data else [])
            if isinstance(model, ReferenceModel) and model.class_results:
                reports.report_classes(model.class_results, datamodule, folder, config)
    if datamodule.data_schema is not None and isinstance(model, ReferenceModel):
        if "test" not in datamodule.datasets:
            log.info("There is no test split: datamodule.test_path= or test_fraction= gives one.")
        reports.report_examples(trainer, model, datamodule)
    return scores
