"""A job's config as plain values, and the refusal of keys that would have no effect."""

import re
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError, did_you_mean

Config = dict[str, Any]

MODES = ("train", "test", "predict", "inspect", "export")
GROUPS = [folder.name for folder in CONFIG_FOLDER.iterdir() if folder.is_dir()]
# Their keys go to constructors, which refuse what they do not know.
BUILT = ("datamodule", "model", "trainer", "logger", "callbacks")


def dotted_keys(config: Any, prefix: str = "") -> list[str]:
    """
    >>> dotted_keys({"model": {"lr": 0.1}, "seed": 0})
    ['model', 'model.lr', 'seed']
    """
    if isinstance(config, DictConfig):
        config = OmegaConf.to_container(config)
    if not isinstance(config, dict):
        return []
    keys = []
    for name, value in config.items():
        keys += [f"{prefix}{name}", *dotted_keys(value, f"{prefix}{name}.")]
    return keys


def refuse_unread_keys(composed: DictConfig, hydra_config: Any) -> None:
    """A key counts as read if an interpolation names it, its parent or its child."""
    known = dotted_keys(OmegaConf.load(CONFIG_FOLDER / "train.yaml"))
    unresolved = str([OmegaConf.to_container(each) for each in (composed, hydra_config)])
    names = re.findall(r"\w[\w.-]*", " ".join(re.findall(r"\$\{[^}]*", unresolved)))
    for key in dotted_keys(composed):
        is_named = any(f".{name}." in f".{key}." or name.startswith(f"{key}.") for name in names)
        if not (is_named or key in known or key.partition(".")[0] in BUILT):
            hint = did_you_mean(key, [*known, *GROUPS])
            raise InputError(f"nothing reads the key {key}{hint}")


def refuse_idle_options(config: DictConfig, is_search: bool) -> None:
    if config.mode not in MODES:
        hint = did_you_mean(str(config.mode), MODES)
        raise InputError(f"mode must be one of {', '.join(MODES)}, not {config.mode!r}{hint}")
    if not isinstance(config.resume, bool):
        raise InputError(f"resume must be true or false, not {config.resume!r}")
    for key in ("probabilities", "score_before", "trust_checkpoint", "checkpoint.check_finite"):
        require_flag(key, OmegaConf.select(config, key))
    if config.resume and config.mode != "train":
        raise InputError("resume=true has an effect only with mode=train")
    if config.probabilities and config.mode != "predict":
        raise InputError("probabilities=true has an effect only with mode=predict")
    if not OmegaConf.is_list(config.allow_changes):
        raise InputError("allow_changes must be a list, such as allow_changes=[code,model.dropout]")
    if config.sweep.prune and not is_search:
        raise InputError("sweep.prune=true has an effect only with -m search=optuna")


def require_flag(key: str, value: Any) -> None:
    """Hydra reads `no` and `off` as texts, which Python takes for true."""
    if isinstance(value, str) and value.lower() not in ("", "true", "yes", "y", "on", "1"):
        raise InputError(f"{key} must be true or false, not {value!r}")


def allow_own_modules(hydra_config: Any) -> None:
    """A user's `_target_` may lie in the working folder, or beside their configs."""
    sources = hydra_config.runtime.config_sources
    folders = [Path(source.path) for source in sources if source.provider == "command-line"]
    for folder in (Path.cwd(), *folders, *(folder.parent for folder in folders)):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
