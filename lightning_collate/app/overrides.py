"""Hydra's overrides: writing a value so that Hydra reads it back, and naming an option."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning_collate.errors import Setting, settings_spelt_by

# These say where and how a command runs, and are no part of a job's setting.
COMMAND_KEYS = ("output_dir", "resume", "allow_changes", "sweep", "hydra")


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def setting_in(overrides: Iterable[str]) -> list[str]:
    """The overrides that say what a job trains."""

    def is_setting(override: str) -> bool:
        return key_of(override).replace("/", ".").partition(".")[0] not in COMMAND_KEYS

    return list(filter(is_setting, overrides))


def override(key: str, value: Any) -> str:
    """An override that Hydra reads as this value, whatever it holds.

    >>> print(override("datamodule.path", ["a.csv", "my ${data}.csv", None]))
    datamodule.path=[a.csv,"my \\${data}.csv",null]
    """
    return f"{key}={hydra_value(value)}"


def hydra_spelling(keys: Collection[str] | None = None) -> AbstractContextManager[None]:
    """Messages name options as overrides that can be pasted into a POSIX shell.

    `keys` are the dotted keys of the job's config. Any other key needs a `+`.
    """

    def spell(setting: Setting) -> str:
        key = f"{setting.of}.{setting.name}" if setting.of else setting.name
        if setting.value is ...:
            return key
        is_new = keys is not None and key not in keys
        return shlex.quote(override(f"+{key}" if is_new else key, setting.value))

    return settings_spelt_by(spell)


def hydra_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_value, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{hydra_value(item)}" for key, item in value.items()) + "}"
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    text = str(value)
    is_word = re.fullmatch(r"[A-Za-z_/][\w/.:+-]*", text, re.ASCII)
    if is_word and text.lower() not in ("null", "true", "false", "nan", "inf"):
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # or it would be an interpolation
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + (m[2] and '\\"'), text) + '"'
