"""Loggers: their configs, the runs that they continue, and the config that they are given."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from lightning.pytorch.loggers import (
    CSVLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
)

from lightning_collate.app.config import Config
from lightning_collate.files import hide_secrets

ADDED_BY_THE_APP = ("overridden", "job")


def runs_of(loggers: list[Logger], config: Config) -> Config:
    """The id of each run in MLflow or W&B, by the place where that logger keeps its runs."""
    pairs = zip(loggers, logger_configs(config.get("logger")), strict=False)
    kinds = MLFlowLogger, WandbLogger
    return {_place(options): each.version for each, options in pairs if isinstance(each, kinds)}


def with_run(options: Any, runs: Config, config: Config) -> Any:
    """A logger's config that continues its run among `runs`, unless it names another."""
    kind = get_object(options["_target_"]) if _is_logger(options) else object
    if issubclass(kind, WandbLogger) and (run := runs.get(_place(options))):
        return {"resume": "allow"} | options | {"id": options.get("id") or run}
    if not issubclass(kind, MLFlowLogger):
        return options
    # MLflow draws a name from a generator that has been seeded, so all runs would have one.
    name = f"{Path(config['output_dir']).name}-{os.urandom(2).hex()}"
    defaults = {"run_name": name, "run_id": runs.get(_place(options))}
    return options | {key: options.get(key) or value for key, value in defaults.items()}


def _place(options: Config) -> str:
    keys = ("_target_", "tracking_uri", "experiment_name", "entity", "project")
    place = ascii(hide_secrets([options.get(key) for key in keys]))
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def logger_configs(group: Any) -> list[Any]:
    """One config a logger, from a list, a mapping of names, or one logger's own keys."""
    if not isinstance(group, dict):
        return group or []
    named = [value for value in group.values() if _is_logger(value)]
    rest = {key: value for key, value in group.items() if value not in named}
    # `logger.name` is a copy of `logger.csv.name`. Once it is changed, it holds for each logger.
    changed = {k: v for k, v in rest.items() if not any((k, v) in c.items() for c in named)}
    return [config | changed for config in named] or ([rest] if rest else [])


def log_config(logger: Logger, config: dict[str, Any]) -> None:
    # These two write through OmegaConf, which would take `${x}` in a text for an interpolation.
    escapes = isinstance(logger, CSVLogger | TensorBoardLogger)
    own = {key: value for key, value in config.items() if key not in ADDED_BY_THE_APP}
    logger.log_hyperparams(_shown(hide_secrets(own), escapes))


def _is_logger(value: Any) -> bool:
    target = isinstance(value, dict) and "_target_" in value and get_object(value["_target_"])
    return isinstance(target, type) and issubclass(target, Logger)


def _shown(value: Any, escapes: bool) -> Any:
    if isinstance(value, dict):
        return {key: _shown(item, escapes) for key, item in value.items()}
    if isinstance(value, list):
        return [_shown(item, escapes) for item in value]
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if escapes else text
