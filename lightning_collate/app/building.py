"""From a resolved config to a DataModule, a model and a Trainer."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_collate.app.progress import Progress
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.errors import InputError, did_you_mean

Config = dict[str, Any]
LAUNCHED = "LIGHTNING_COLLATE_LAUNCHED"  # set in the ranks that we start
HYDRA_KEYS = ("_target_", "_convert_", "_recursive_")
REFUSALS = (TypeError, ValueError, ImportError, InstantiationException, MisconfigurationException)


def build_datamodule(options: Config) -> Any:
    return _build("datamodule", options, CollateDataModule, {})


def build_model(options: Config | None, data_info: dict[str, Any]) -> Any:
    """The model gets those entries of `data_info` that its constructor names."""
    if not options:
        raise InputError("this datamodule has no model of its own: choose one with model=")
    return _build("model", options, LightningModule, data_info)


def build_trainer(config: Config, callbacks: list[Callback], *, logs: bool = False) -> Trainer:
    with _blaming("trainer"):
        options = {name: _built(value) for name, value in config["trainer"].items()}
        _refuse_unknown("trainer", options, Trainer)
        if options.pop("enable_progress_bar", True):
            callbacks = [*callbacks, Progress()]
        if LAUNCHED in os.environ:
            options["plugins"] = [LightningEnvironment(), *_as_list(options.get("plugins"))]
        if isinstance(strategy := options.get("strategy"), str):  # the ranks are already running
            options["strategy"] = strategy.replace("_spawn", "").replace("_fork", "")
        options["callbacks"] = [*callbacks, *_as_list(options.get("callbacks"))]
        defaults: Config = {
            "logger": logs and bool(config.get("logger")) and _built(config["logger"]),
            "default_root_dir": config.get("output_dir"),
            "enable_progress_bar": False,
            "enable_checkpointing": any(isinstance(c, Checkpoint) for c in options["callbacks"]),
        }
        return Trainer(**defaults | options)


def local_rank_count(config: Config) -> int:
    options = config["trainer"]
    if options.get("devices") == 1:
        return 1
    with _blaming("trainer"):
        return Trainer(
            accelerator=options.get("accelerator", "auto"),
            devices=options.get("devices", "auto"),
            plugins=[LightningEnvironment()],
            barebones=True,
        ).num_devices


def _build(group: str, options: Config, base: type, offered: dict[str, Any]) -> Any:
    target = options.get("_target_")
    try:
        factory = get_object(str(target))
    except ImportError as error:
        reason = error.__cause__ or error
        raise InputError(f"{group}._target_: cannot import {target}: {reason}") from error
    with _blaming(group):
        arguments = {k: _built(v) for k, v in options.items() if k not in HYDRA_KEYS}
        _refuse_unknown(group, arguments, factory)
        named, _ = _parameters(factory)
        arguments |= {k: v for k, v in offered.items() if k in named and arguments.get(k) is None}
        built = factory(**arguments)
    if not isinstance(built, base):
        raise InputError(f"{group}._target_: {target} is not a {base.__name__}")
    return built


def _built(value: Any) -> Any:
    # Only what has a target goes back to Hydra, which would read `${x}` in a text once more.
    if isinstance(value, list):
        return [_built(item) for item in value]
    if isinstance(value, dict) and "_target_" in value:
        return instantiate(value, _convert_="all")
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    return value


def _parameters(factory: Any) -> tuple[set[str], bool]:
    """The keyword names, following `**options` up the base classes; and whether any name goes."""
    classes = factory.__mro__[:-1] if isinstance(factory, type) else []
    names: set[str] = set()
    for function in [vars(c)["__init__"] for c in classes if "__init__" in vars(c)] or [factory]:
        parameters = inspect.signature(function).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return names, False
    return names, True


def _refuse_unknown(group: str, arguments: Config, factory: Any) -> None:
    known, takes_any = _parameters(factory)
    for name in arguments:
        if name not in known and not takes_any:
            hint = did_you_mean(f"{group}.{name}", (f"{group}.{each}" for each in known))
            raise InputError(f"there is no key {group}.{name}{hint}")


@contextmanager
def _blaming(group: str) -> Iterator[None]:
    """A constructor that refuses its arguments was given a wrong option."""
    try:
        yield
    except InputError:
        raise
    except REFUSALS as error:
        raise InputError(f"{group}: {' '.join(str(error).split())}") from error


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value] if value else []
