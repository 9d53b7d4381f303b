"""What makes two runs the same run: their resolved configs, less what cannot change a result."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_collate.app.messages import SECRET_KEY

Identity = dict[str, Any]  # dotted key -> value

WITHOUT_EFFECT = (
    "resume",
    "output_dir",
    "logger",
    "sweep",
    "draw",
    "trust_checkpoint",
    "checkpoint.every_minutes",
    "checkpoint.every_n_steps",
    "datamodule.cache_dir",
    "datamodule.multiprocessing_context",
    "datamodule.num_workers",
    "datamodule.pin_memory",
    "trainer.enable_model_summary",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.logger",
)


def identity_of(composed: DictConfig) -> Identity:
    """For the job that `HydraConfig` describes. Where its folder lies does not count."""
    config = copy.deepcopy(composed)
    with open_dict(config):
        config.pop("hydra", None)
        config.output_dir = "<output_dir>"
        if config.ckpt_path == "last":
            config.ckpt_path = None
    folder = HydraConfig.get().runtime.output_dir
    entries = _flat(OmegaConf.to_container(config, resolve=True, throw_on_missing=True), "")
    text = json.dumps(dict(entries), default=str)
    plain = json.loads(text.replace(json.dumps(folder)[1:-1], "<folder>"))
    return {key: _without_secret(key, value) for key, value in plain.items()}


def changes_between(then: Identity, now: Identity) -> dict[str, str]:
    """Each key that differs, with a phrase that says how."""
    return {
        key: f"{key} was {_shown(then, key)} and is now {_shown(now, key)}"
        for key in then | now
        if key not in then or key not in now or not _is_same(then[key], now[key])
    }


def _is_same(then: Any, now: Any) -> bool:
    # To the Trainer's limits and intervals, 1 is one batch and 1.0 is all of them.
    return then == now and (then != 1 or type(then) is type(now))


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if key in WITHOUT_EFFECT:
        return
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _without_secret(key: str, value: Any) -> Any:
    """An identity is written beside the checkpoints, so a password or a login is only hashed."""
    if re.search(SECRET_KEY, key.rpartition(".")[2]) or re.search(r"://.*[@?]", str(value)):
        return "#" + hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
    return value if value == value else "nan"  # which must equal itself


def _shown(identity: Identity, key: str) -> str:
    """An unset key takes its constructor's default, which need not be null."""
    return json.dumps(identity[key], ensure_ascii=False) if key in identity else "unset"
