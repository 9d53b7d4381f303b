"""`mode=predict`, and the same from Python."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_collate.app.building import Config, build_trainer
from lightning_collate.app.quiet import quiet_frameworks
from lightning_collate.app.stored_run import KEY, changes_in, read_checkpoint, rebuild
from lightning_collate.errors import InputError
from lightning_collate.training.predictions import GatherPredictions
from lightning_collate.training.stopping import ExitOnSigterm

log = logging.getLogger(__name__)

# They describe the training files, and say nothing of the new ones.
FILE_OPTIONS = ("format", "encoding", "delimiter", "header", "checksum", "skip_corrupt")


def predict(
    ckpt_path: str | Path,
    inputs: str | Path | Iterable[Any],
    *,
    accelerator: str = "auto",
    trust_checkpoint: bool = False,
    **datamodule_options: Any,
) -> list[Any]:
    """Labels, sentences or boxes for `inputs`, in order, from a checkpoint of the command line.

    Args:
        ckpt_path: A checkpoint that `lightning-collate` or `train.py` wrote.
        inputs: A path; or a list of texts, `(T, C)` series, images or image paths.
        accelerator: As for Lightning's Trainer.
        trust_checkpoint: Let the stored config import and call anything.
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
    }
    if config["input"] == []:
        return []
    with quiet_frameworks():
        _, lines = _predict(config, {"datamodule": datamodule_options})
    return [line["prediction"] for line in lines]


def write_predictions(config: Config) -> None:
    trainer, lines = _predict(config, changes_in(config))
    if trainer.is_global_zero:
        path = Path(config["output_dir"]) / "predictions.jsonl"
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        log.info("Wrote %d prediction(s) to %s", len(lines), path)


def _predict(config: Config, changes: dict[str, Config]) -> tuple[Trainer, list[dict[str, Any]]]:
    checkpoint = read_checkpoint(config["ckpt_path"])
    stored = checkpoint[KEY]
    is_task, inputs = stored["schema"] is not None, config["input"]
    if is_task == (inputs is None):
        raise InputError(
            "set input= to a text file, a table, an image or a folder"
            if is_task
            else "this DataModule reads no input=: it predicts on its own `predict` split"
        )
    for option in FILE_OPTIONS if is_task else ():
        stored["config"]["datamodule"].pop(option, None)
    datamodule, model = rebuild(checkpoint, changes, config)
    gather = GatherPredictions()
    trainer = build_trainer(config, [gather, ExitOnSigterm()])
    warnings.filterwarnings("ignore", ".*get a filler batch")
    # Inputs are read once, so they stay out of the lasting cache.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if is_task:
            datamodule.cache_dir, datamodule.oversized = Path(scratch), "alone"
            given = inputs if isinstance(inputs, list) else str(inputs)
            datamodule.use_schema(stored["schema"], inputs=given)
        trainer.predict(model, datamodule=datamodule, return_predictions=False)
        return trainer, _lines(datamodule, gather.predictions)


def _lines(datamodule: Any, predictions: list[Any]) -> list[dict[str, Any]]:
    if datamodule.data_schema is None:
        return [{"index": n, "prediction": _plain(found)} for n, found in enumerate(predictions)]
    indices = range(len(predictions))
    places = datamodule.texts_of("where", "predict", indices)
    texts = datamodule.texts_of("input.text", "predict", indices) or [None] * len(indices)
    answers = datamodule.decode_predictions(predictions)
    return [
        {"index": n, "input": places[n], "prediction": None if texts[n] == "" else _plain(answer)}
        for n, answer in enumerate(answers)
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
