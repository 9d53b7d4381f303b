"""Refuses a config key that nothing reads, which Hydra's `+` would accept in silence."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.messages import GROUPS, dotted_keys
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError, did_you_mean

# Their keys go to constructors, which refuse what they do not know.
BUILT = ("datamodule", "model", "trainer", "logger", "callbacks")


def refuse_unread_keys(composed: DictConfig, hydra_config: Any) -> None:
    """A key counts as read if an interpolation names it, its parent or its child."""
    known = dotted_keys(OmegaConf.to_container(OmegaConf.load(CONFIG_FOLDER / "train.yaml")))
    unresolved = str([OmegaConf.to_container(each) for each in (composed, hydra_config)])
    names = re.findall(r"\w[\w.-]*", " ".join(re.findall(r"\$\{[^}]*", unresolved)))
    for key in dotted_keys(OmegaConf.to_container(composed)):
        is_named = any(f".{name}." in f".{key}." or name.startswith(f"{key}.") for name in names)
        if not (is_named or key in known or key.partition(".")[0] in BUILT):
            hint = did_you_mean(key, [*known, *GROUPS])
            raise InputError(f"nothing reads the key {key}{hint}")


def refuse_idle_options(config: DictConfig, is_search: bool) -> None:
    if not isinstance(config.resume, bool):
        raise InputError(f"resume must be true or false, not {config.resume!r}")
    for key in ("probabilities", "score_before", "trust_checkpoint", "checkpoint.check_finite"):
        require_flag(key, OmegaConf.select(config, key))
    if config.resume and config.mode != "train":
        raise InputError("resume=true has an effect only with mode=train")
    if config.sweep.prune and not is_search:
        raise InputError("sweep.prune=true has an effect only with -m search=optuna")


def require_flag(key: str, value: Any) -> None:
    """Hydra reads `no` and `off` as texts, which Python takes for true."""
    if isinstance(value, str) and value.lower() not in ("", "true", "yes", "y", "on", "1"):
        raise InputError(f"{key} must be true or false, not {value!r}")
