"""Keeps a command's secrets out of what Hydra, its launchers and the loggers write.

They copy the typed overrides to many places: `multirun.yaml`, the log, submitit's pickles, W&B's
record of the command. So a typed secret moves to an environment variable before Hydra sees it, and
an `oc.env` reference takes its place. `files.hide_secrets` decides what is a secret.
"""

import logging
import os
import re
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from lightning_collate.app.overrides import hydra_value, key_of
from lightning_collate.files import HIDDEN, hide_secrets, is_secret_key

PREFIX = "LIGHTNING_COLLATE_SECRET_"
REFERENCE = re.compile(rf'(?P<quote>"?)\$\{{oc\.env:(?P<name>{PREFIX}\w+)\}}(?P=quote)')


def moved_to_environment(override: str) -> str:
    """The override, with a reference to the environment for each text that holds a secret."""
    if "=" not in override or override.startswith(("-", "~")):
        return override
    try:
        value = OverridesParser.create().parse_override(override).value()
    except HydraException:  # Hydra will say why.
        return override
    key, _, typed = override.partition("=")
    for text, spelling in _secrets_in(value, is_secret_key(key_of(override))):
        reference = f'"${{oc.env:{_variable_for(text)}}}"'
        whole_value = rf"(?<![^:,\[(\s]){re.escape(spelling)}(?![^,\]}})\s])"
        typed = re.sub(whole_value, reference, typed)
    return f"{key}={typed}"


def _secrets_in(value: Any, is_secret: bool) -> Iterator[tuple[str, str]]:
    """Each text with a secret, and how it may be typed. `is_secret` says so of the value's key."""
    if isinstance(value, ChoiceSweep):
        value = value.list
    if isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif isinstance(value, dict):
        hidden = hide_secrets(value)
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or hidden.get(key) == HIDDEN)
    elif isinstance(value, str | QuotedString):
        text = value if isinstance(value, str) else value.text
        if text and "${" not in text and (is_secret or hide_secrets(text) != text):
            yield from ((text, QuotedString(text, quote).with_quotes()) for quote in Quote)
            yield text, re.sub(r"[()\[\]{}=,]", r"\\\g<0>", text)


def _variable_for(secret: str) -> str:
    """A newly signed URL gets the same name, so that a search's list of choices stays the same."""
    name = f"{PREFIX}{zlib.crc32(ascii(_hidden(secret)).encode()):08X}"
    while os.environ.setdefault(name, secret) != secret:
        name += "_"
    return name


def _hidden(secret: str) -> str:
    """A text in which `hide_secrets` finds nothing was a secret by its key."""
    hidden = hide_secrets(secret)
    return HIDDEN if hidden == secret else hidden


def _without_references(text: str) -> str:
    def shown(reference: re.Match[str]) -> str:
        hidden = _hidden(os.environ.get(reference["name"], ""))
        return hydra_value(hidden) if reference["quote"] else hidden

    return REFERENCE.sub(shown, text)


def hidden_in_text(text: str) -> str:
    return hide_secrets(_without_references(text))


def hidden_in_config(value: Any) -> Any:
    """For overrides and unresolved configs. What the user reads through `oc.env` stays usable."""
    if isinstance(value, list):
        return list(map(hidden_in_config, value))
    if isinstance(value, dict):
        by_key = hide_secrets(value)
        return {
            key: HIDDEN
            if by_key.get(key) == HIDDEN and not _reads_environment(item)
            else hidden_in_config(item)
            for key, item in value.items()
        }
    if not isinstance(value, str):
        return value
    return _without_references(value) if _reads_environment(value) else hidden_in_text(value)


def _reads_environment(value: Any) -> bool:
    return isinstance(value, str) and "${oc.env:" in REFERENCE.sub("", value)


def hide_in_place(config: DictConfig) -> None:
    """For the config that a sweeper saves and a launcher pickles. Jobs compose their own."""

    def hide(node: Any, plain: dict[str, Any], hidden: dict[str, Any]) -> None:
        for key, value in plain.items():
            if isinstance(value, dict) and isinstance(hidden[key], dict):
                hide(node[key], value, hidden[key])
            elif value != hidden[key]:
                node[key] = hidden[key]

    plain: Any = OmegaConf.to_container(config)
    del plain["hydra"]["overrides"]  # Jobs are composed from these, whose secrets have moved.
    with flag_override(config, "readonly", False), flag_override(config.hydra, "readonly", False):
        hide(config, plain, hidden_in_config(plain))


def names_folders_after_secrets(config: DictConfig) -> bool:
    """A folder that is named after the overrides would spell out what `oc.env` reads."""
    text = OmegaConf.to_yaml(config).replace("hydra:", "hydra.")
    overrides = OmegaConf.to_yaml(config.hydra.overrides.task)
    return "${hydra.job.override_dirname}" in text and "${oc.env:" in overrides


def hide_in_override_dirname(config: DictConfig) -> None:
    if not names_folders_after_secrets(config):
        return
    hydra: Any = OmegaConf.to_container(config.hydra)
    name = hydra["job"]["override_dirname"]
    for number, typed in enumerate(hydra["overrides"]["task"]):
        if "${oc.env:" in typed and typed in name:
            resolved = config.hydra.overrides.task[number]
            if (hidden := hide_secrets(resolved)) != resolved:
                name = name.replace(typed, hidden)
    config.hydra.job.override_dirname = name


class HideSecrets(Callback):
    """Hydra's hook before it makes a single run's folder."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        hide_in_override_dirname(config)


@contextmanager
def hidden_in_logs() -> Iterator[None]:
    """Hides secrets from every handler of every logger, such as Hydra's job log."""
    make_record = logging.getLogRecordFactory()

    def make_hidden_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # The handler reports a faulty call.
            return record
        if (hidden := hidden_in_text(message)) != message:
            record.msg, record.args = hidden, None
        if record.exc_info and record.exc_info[1]:
            lines = traceback.format_exception(record.exc_info[1])
            record.exc_text = hidden_in_text("".join(lines).rstrip())
        return record

    logging.setLogRecordFactory(make_hidden_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
