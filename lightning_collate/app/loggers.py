"""Which loggers a config names, and the config as they are shown it."""

import re
from typing import Any

from hydra.utils import get_object
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_collate.app.messages import SECRET_KEY

URL_SECRETS = r"(://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?"  # a login, and a query that may sign it
ADDED_BY_THE_APP = ("overridden", "job")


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
    logger.log_hyperparams(_shown(own, escapes))


def _is_logger(value: Any) -> bool:
    target = isinstance(value, dict) and "_target_" in value and get_object(value["_target_"])
    return isinstance(target, type) and issubclass(target, Logger)


def _shown(value: Any, escapes: bool) -> Any:
    if isinstance(value, dict):
        hidden = {k: "***" for k, v in value.items() if v and re.search(SECRET_KEY, str(k))}
        return {key: _shown(item, escapes) for key, item in value.items()} | hidden
    if isinstance(value, list):
        return [_shown(item, escapes) for item in value]
    if not isinstance(value, str):
        return value
    text = re.sub(URL_SECRETS, r"\1\2", value).encode(errors="backslashreplace").decode()
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if escapes else text
