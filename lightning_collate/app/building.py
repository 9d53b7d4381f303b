"""From a resolved config to a DataModule, a model and a Trainer."""

import inspect
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_collate.app.callbacks import Progress
from lightning_collate.app.cluster import LAUNCHED, require_one_job
from lightning_collate.app.config import Config, require_flag
from lightning_collate.app.loggers import log_config, logger_configs, with_run
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.datamodules.base import CollateDataModule, take_options
from lightning_collate.datamodules.options import defaults_of
from lightning_collate.datamodules.subclassing import options_not_taken, our_class, users_classes
from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.training.checkpoint import ExactCheckpoint
from lightning_collate.training.checkpoint_files import SHARDING_STRATEGIES
from lightning_collate.training.lightning_internals import keep_weights_in_memory
from lightning_collate.training.monitor import mode_of, unknown_mode

HYDRA_KEYS = ("_target_", "_convert_", "_recursive_")
REFUSALS = (TypeError, ValueError, ImportError, InstantiationException, MisconfigurationException)


def typed_in(config: Config, group: str = "datamodule") -> list[str]:
    """The options of `group` that were typed on the command line."""
    keys = (f"{key}.".split(".") for key in config["overridden"])
    return [name for first, name, *_ in keys if first == group and name in config[group]]


def build_datamodule(options: Config, typed: Collection[str] = ()) -> Any:
    """Our configs list every option. One that is left at its default yields to a subclass's."""
    kind, unset = _target_of("datamodule", options), set()
    if isinstance(kind, type) and issubclass(kind, CollateDataModule) and users_classes(kind):
        defaults = _configured_defaults(our_class(kind))
        stated = {name for each in users_classes(kind) for name in vars(each)} - set(typed)
        unset = {name for name in stated & defaults.keys() if options.get(name) == defaults[name]}
    given = {name: value for name, value in options.items() if name not in unset}
    return _build("datamodule", given, CollateDataModule, {})


def follow_defaults(datamodule: Any, defaults: Config) -> None:
    """Before it reads any data, give a DataModule the `Identity.defaults` of a stored run."""
    take_options(datamodule, {key.partition(".")[2]: value for key, value in defaults.items()})


def build_model(options: Config | None, data_info: dict[str, Any]) -> Any:
    """The model gets those entries of `data_info` that its constructor names."""
    if not options:
        raise InputError("this datamodule has no model of its own: choose one with model=")
    return _build("model", options, LightningModule, data_info)


def follow_configured_model(config: Config, datamodule: Any) -> None:
    """For a mode with no Trainer, so that it sees the batches that training would get."""
    if hasattr(datamodule, "follow_model") and config.get("model"):
        try:
            datamodule.follow_model(build_model(config["model"], datamodule.data_info))
        except InputError as error:
            warnings.warn(f"the batches do not follow the model here: {error}", stacklevel=2)


def takes_option(options: Config, name: str) -> bool:
    """Whether the constructor that `options` name has this keyword."""
    try:
        return name in _parameters(get_object(str(options.get("_target_"))))[0]
    except ImportError:  # building it says why
        return False


def build_trainer(
    config: Config, callbacks: list[Callback], *, logs: bool = False, runs: Config | None = None
) -> Trainer:
    """`callbacks` are the app's own. Without `logs`, only a logger that was typed is used.

    The loggers continue their `runs`, which `runs_of` gave when a checkpoint was written.
    """
    logs = logs or any(key.startswith("logger") for key in config.get("overridden", ()))
    with _blaming("logger"):
        chosen = logger_configs(config["logger"]) if logs and config.get("logger") else []
        loggers = _built([with_run(each, runs or {}, config) for each in chosen])
    _require_all("logger", loggers, Logger)
    with _blaming("callbacks"):
        chosen = [_built(_monitoring(c, callbacks)) for c in _as_list(config.get("callbacks"))]
    with _blaming("trainer"):
        options = {name: _built(value) for name, value in config["trainer"].items()}
        _refuse_unknown("trainer", options, Trainer)
        chosen += _as_list(options.get("callbacks"))
        _require_all("callbacks", chosen, Callback)
        if not any(isinstance(callback, ProgressBar) for callback in chosen):
            chosen += [Progress()] if options.get("enable_progress_bar", True) else []
            options["enable_progress_bar"] = False
        if LAUNCHED in os.environ:
            options["plugins"] = [LightningEnvironment(), *_as_list(options.get("plugins"))]
        if isinstance(strategy := options.get("strategy"), str):  # the ranks are already running
            options["strategy"] = strategy.replace("_spawn", "").replace("_fork", "")
        if isinstance(options.get("logger"), dict):
            options["logger"] = _as_list(options["logger"])
        options["callbacks"] = [*callbacks, *chosen]
        defaults: Config = {
            "logger": loggers or False,
            "default_root_dir": config.get("output_dir"),
            "enable_checkpointing": any(isinstance(c, Checkpoint) for c in options["callbacks"]),
        }
        trainer = Trainer(**defaults | options)
    require_one_job(trainer.world_size)
    uploads = logs and any(each.get("log_model") for each in logger_configs(config.get("logger")))
    if uploads and not any(isinstance(callback, ModelCheckpoint) for callback in chosen):
        raise InputError("log_model uploads a ModelCheckpoint's files: add one under callbacks")
    if isinstance(trainer.strategy, SHARDING_STRATEGIES):
        raise InputError(
            f"trainer.strategy: the command line cannot test or predict with a model that "
            f"{type(trainer.strategy).__name__} has sharded: use a Trainer with ExactCheckpoint"
        )
    if config.get("mode") != "train":
        keep_weights_in_memory(trainer)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        # MLflow refuses another value for a parameter, such as a raised limit.
        if not (isinstance(logger, MLFlowLogger) and runs and logger.run_id in runs.values()):
            log_config(logger, config)
    return trainer


def local_rank_count(config: Config) -> int:
    options = {key: config["trainer"].get(key, "auto") for key in ("accelerator", "devices")}
    with _blaming("trainer"):
        return Trainer(**options, plugins=[LightningEnvironment()], barebones=True).num_devices


def _configured_defaults(kind: type) -> Config:
    configs = (yaml.safe_load(file.read_text()) for file in CONFIG_FOLDER.glob("datamodule/*.yaml"))
    own = (each for each in configs if each["_target_"] == f"lightning_collate.{kind.__name__}")
    return defaults_of(kind) | next(own, {})


def _target_of(group: str, options: Config) -> Any:
    try:
        return get_object(target := str(options.get("_target_")))
    except ImportError as error:
        reason = error.__cause__ or error
        raise InputError(f"{group}._target_: cannot import {target}: {reason}") from error


def _build(group: str, options: Config, base: type, offered: dict[str, Any]) -> Any:
    factory = _target_of(group, options)
    with _blaming(group):
        arguments = {k: _built(v) for k, v in options.items() if k not in HYDRA_KEYS}
        _refuse_unknown(group, arguments, factory)
        named, _ = _parameters(factory)
        arguments |= {k: v for k, v in offered.items() if k in named and arguments.get(k) is None}
        built = factory(**arguments)
    if not isinstance(built, base):
        raise InputError(f"{group}._target_: {options['_target_']} is not a {base.__name__}")
    return built


def _monitoring(options: Any, own: list[Callback]) -> Any:
    """Fills in the score and the direction of an early stopping whose config leaves them out."""
    if not (isinstance(options, dict) and str(options.get("_target_")).endswith("EarlyStopping")):
        return options
    saver = next((c for c in own if isinstance(c, ExactCheckpoint)), None)
    if saver is None:  # Nothing is trained.
        return options | {"monitor": options.get("monitor") or "val/loss", "mode": "min"}
    monitor = options.get("monitor") or saver.monitor or ""
    mode = options.get("mode") or (saver.mode if monitor == saver.monitor else mode_of(monitor))
    if mode is None and monitor == saver.monitor:
        raise unknown_mode(monitor)
    if mode is None:
        raise InputError(f"to stop early by {monitor}, set that callback's mode to min or max")
    return options | {"monitor": monitor, "mode": mode}


def _require_all(group: str, built: list[Any], base: type) -> None:
    for each in built:
        if not isinstance(each, base):
            raise InputError(f"{group}: each needs a _target_ that is a {base.__name__}: {each}")


def _built(value: Any) -> Any:
    # Hydra gets only the parts with a `_target_`: it would resolve `${x}` in a text a second time.
    if isinstance(value, list):
        return [_built(item) for item in value]
    if isinstance(value, dict) and "_target_" in value:
        return instantiate(value, _convert_="all")
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    return value


def _parameters(factory: Any) -> tuple[dict[str, Any], bool]:
    """The types of the keywords that `factory` or its bases name, and whether it takes others."""
    classes = factory.__mro__[:-1] if isinstance(factory, type) else []
    names: dict[str, Any] = {}
    for function in [vars(c)["__init__"] for c in classes if "__init__" in vars(c)] or [factory]:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = {p.name: p.annotation for p in named} | names
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return names, False
    return names, True


def _refuse_unknown(group: str, arguments: Config, factory: Any) -> None:
    known, takes_any = _parameters(factory)
    for name in arguments:
        if not (takes_any or name in known or name in options_not_taken(factory)):
            hint = did_you_mean(f"{group}.{name}", (f"{group}.{each}" for each in known))
            raise InputError(f"there is no key {group}.{name}{hint}")
        if known.get(name) in (bool, bool | None):
            require_flag(f"{group}.{name}", arguments[name])


@contextmanager
def _blaming(group: str) -> Iterator[None]:
    """Reports a constructor's refusal as a wrong option of `group`."""
    try:
        yield
    except InputError:
        raise
    except (*REFUSALS, UserWarning) as error:
        raise InputError(f"{group}: {' '.join(str(error).split())}") from error


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [item for item in value.values() if item is not None]  # null removes an entry
    return value if isinstance(value, list) else [value] if value else []
