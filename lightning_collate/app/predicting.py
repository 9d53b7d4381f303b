"""`mode=predict`, and the same from Python."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_collate.app.building import build_trainer
from lightning_collate.app.callbacks import StopOnSigterm
from lightning_collate.app.config import Config
from lightning_collate.app.file_formats import write_csv
from lightning_collate.app.messages import quiet_frameworks
from lightning_collate.app.reports import check_draw, save_results
from lightning_collate.app.run_folder import RunFolder
from lightning_collate.app.stored_run import changes_in, read_checkpoint, rebuild, schema_in
from lightning_collate.errors import FillerBatchWarning, InputError, Setting
from lightning_collate.files import write_whole
from lightning_collate.migrations import RUN_KEY
from lightning_collate.training.predictions import GatherPredictions

log = logging.getLogger(__name__)

# They describe the training files, and say nothing of the new ones.
FILE_OPTIONS = ("format", "encoding", "delimiter", "header", "checksum", "skip_corrupt")
OWN_KEYS = ("index", "input", "prediction", "probabilities")


def predict(
    ckpt_path: str | Path,
    inputs: str | Path | Iterable[Any],
    *,
    accelerator: str = "auto",
    trust_checkpoint: bool = False,
    probabilities: bool = False,
    **datamodule_options: Any,
) -> list[Any]:
    """Labels, sentences or boxes for `inputs`, in order, from a checkpoint of the command line.

    Args:
        ckpt_path: A checkpoint that `lightning-collate` or `train.py` wrote.
        inputs: A path or glob; or a list of texts, `(T, C)` series, images or image paths.
        accelerator: As for Lightning's Trainer.
        trust_checkpoint: Let the stored config import and call anything.
        probabilities: Give dicts of the `prediction` and each class's `probabilities`.
        **datamodule_options: Replace the stored options of the checkpoint's DataModule.

    Raises:
        InputError: For a damaged or untrusted checkpoint, or inputs that it cannot take.

    >>> predict("missing.ckpt", ["I like tea."])
    Traceback (most recent call last):
    lightning_collate.errors.InputError: ckpt_path: missing.ckpt is not a file
    """
    if hasattr(inputs, "getexif") or getattr(inputs, "ndim", 0) in (2, 3):
        raise InputError("inputs must be a path or a list: write [image], or list(array)")
    trainer = {"accelerator": accelerator, "devices": 1, "enable_progress_bar": False}
    config = {
        "ckpt_path": ckpt_path,
        "input": inputs if isinstance(inputs, str | Path) else list(inputs),
        "trainer": trainer | {"enable_model_summary": False},
        "trust_checkpoint": trust_checkpoint,
        "probabilities": probabilities,
    }
    if config["input"] == []:
        return []
    with quiet_frameworks():
        lines = _predict(config, {"datamodule": datamodule_options})
    if probabilities:
        return [{key: line[key] for key in ("prediction", "probabilities")} for line in lines]
    return [line["prediction"] for line in lines]


def write_predictions(config: Config) -> None:
    inputs = config["input"]
    if isinstance(inputs, list) and all(os.path.exists(str(item)) for item in inputs):
        config = config | {"input": [Path(str(item)) for item in inputs]}
    _predict(config, changes_in(config))


def _write(config: Config, datamodule: Any, predictions: list[Any], lines: list[Any]) -> None:
    with RunFolder(config).writing() as folder:
        with write_whole(folder / "predictions.jsonl") as file:
            for line in lines:
                text = json.dumps(line, ensure_ascii=False) + "\n"
                file.write(text.encode(errors="backslashreplace"))
        _write_table(lines, folder / "predictions.csv")
        by_index = dict(enumerate(predictions))
        save_results(datamodule, "predict", by_index, None, folder, config["draw"])
    path = Path(config["output_dir"], "predictions.jsonl")
    log.info("Wrote %d prediction(s) to %s, and as CSV", len(lines), path)


def _write_table(lines: list[dict[str, Any]], path: Path) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    keys = [k for k in dict.fromkeys(k for line in lines for k in line) if k != "probabilities"]
    classes: dict[str, float] = next(
        filter(None, (line.get("probabilities") for line in lines)), {}
    )
    rows = (
        [cell(line.get(key)) for key in keys] + [*(line.get("probabilities") or {}).values()]
        for line in lines
    )
    write_csv(path, keys + [f"p({name})" for name in classes], rows)


def _predict(config: Config, changes: dict[str, Config]) -> list[dict[str, Any]]:
    checkpoint = read_checkpoint(config["ckpt_path"])
    stored = checkpoint[RUN_KEY]
    is_task, inputs = schema_in(checkpoint) is not None, config["input"]
    if is_task == (inputs is None):
        raise InputError(
            "set input= to a text file, a table, an image or a folder"
            if is_task
            else "this DataModule reads no input=: it predicts on its own `predict` split"
        )
    for option in FILE_OPTIONS if is_task else ():
        stored["config"]["datamodule"].pop(option, None)
    datamodule, model = rebuild(checkpoint, changes, config)
    if wants_probabilities := config.get("probabilities", False):
        if not (is_task and hasattr(model, "predicts_probabilities")):
            raise InputError(f"probabilities=true needs a classifier, not a {type(model).__name__}")
        model.predicts_probabilities = True
    check_draw(config.get("draw", False), datamodule)
    gather = GatherPredictions()
    trainer = build_trainer(config, [gather, StopOnSigterm()])
    warnings.filterwarnings("ignore", category=FillerBatchWarning)
    # Inputs are read once, so they stay out of the lasting cache.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if is_task:
            datamodule.cache_dir, datamodule.oversized = Path(scratch), "alone"
            given = inputs if isinstance(inputs, list) else str(inputs)
            datamodule.use_schema(datamodule.data_schema, inputs=given)
        trainer.predict(model, datamodule=datamodule, return_predictions=False)
        lines = _lines(datamodule, gather.predictions, wants_probabilities)
        if trainer.is_global_zero and "output_dir" in config:
            _write(config, datamodule, gather.predictions, lines)
    return lines


def _lines(
    datamodule: Any, predictions: list[Any], with_probabilities: bool
) -> list[dict[str, Any]]:
    if datamodule.data_schema is None:
        return [{"index": n, "prediction": _plain(found)} for n, found in enumerate(predictions)]
    indices = range(len(predictions))
    places = datamodule.texts_of("where", "predict", indices)
    texts = datamodule.texts_of("input.text", "predict", indices) or [None] * len(indices)
    ids = datamodule.texts_of("where.id", "predict", indices) or ["null"] * len(indices)
    labels = [found[0] for found in predictions] if with_probabilities else predictions
    lines = []
    for n, answer in enumerate(datamodule.decode_predictions(labels)):
        line = {"index": n, "input": places[n]}
        if identifier := json.loads(ids[n]):
            column, value = identifier
            line["id" if column in ("", *OWN_KEYS) else column] = value
        answered = {"prediction": _plain(answer)} | datamodule.prediction_facts(labels[n])
        if with_probabilities:
            shares = (round(share, 6) for share in predictions[n][1].tolist())
            answered["probabilities"] = dict(zip(datamodule.classes, shares, strict=False))
        lines.append(line | (dict.fromkeys(answered) if texts[n] == "" else answered))
    if cut := sum("cut" in line for line in lines):
        limit = Setting("max_new_tokens", of="model")
        log.warning("%d answer(s) were cut at %s or max_length, and are marked so", cut, limit)
    return lines


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
