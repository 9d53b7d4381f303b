"""What the terminal shows: one-line errors, tables, and users' text as plain text."""

import re
from collections.abc import Sequence
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError, did_you_mean

GROUPS = [folder.name for folder in CONFIG_FOLDER.iterdir() if folder.is_dir()]
SECRET_KEY = r"(?i)(^|_)(secret|password|credentials?)|(^|(api|access|auth|hf)_?)(key|token)$"
# The Hydra configs that come with an extra, and its name.
EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}


def printable(text: Any) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    control = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]"
    return re.sub(control, lambda found: ascii(found[0])[1:-1], str(text))


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def table(rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [[f"{c:.4f}" if isinstance(c, float) else printable(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def one_line(error: BaseException, arguments: Sequence[str] = ()) -> str | None:
    """The message for an error that the user can fix; `None` for any other."""
    text = str(error).strip()
    if isinstance(error, InputError):
        return printable(text)
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}")
    if extra := EXTRAS.get(getattr(error, "missing_cfg_file", "")):
        return f"this needs the {extra} extra: in the checkout, run pip install '.[{extra}]'"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = did_you_mean(name, error.options)
        return printable(f"there is no {group}={name} (only {', '.join(error.options)}){hint}")
    if isinstance(error, MissingMandatoryValue):
        return f"set {error.full_key}="
    if not isinstance(error, HydraException | OmegaConfBaseException):
        return None
    if unknown := re.match(r"Could not override '(.*?)'", text):
        # A user's own config may lack a key that the default one has.
        keys = _known_keys(arguments)
        hint = "" if unknown[1] in keys else did_you_mean(unknown[1], keys)
        return printable(f"there is no key {unknown[1]}{hint or '; a + before it adds a new key'}")
    if isinstance(error, OverrideParseException):
        return printable(f"cannot read {error.override}: quote a value, as in key=\"'a b=c'\"")
    if isinstance(error, InstantiationException):  # the second line has the cause
        return printable(" ".join(text.splitlines()[:2]))
    return printable(text.splitlines()[0])


def reason_for(error: BaseException) -> str:
    """Any error in one line."""
    return one_line(error) or printable(
        f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    )


def contradiction(monitor: str, mode: str) -> str:
    better, other = ("lower", "max") if mode == "min" else ("higher", "min")
    return (
        f"a {better} {monitor} is better: leave hydra.sweeper.direction out, or set "
        f"hydra.sweeper.direction={mode}imize. If it is not, set checkpoint.mode={other}"
    )


def _known_keys(arguments: Sequence[str]) -> list[str]:
    choices = {f"{file.parent.name}={file.stem}" for file in CONFIG_FOLDER.glob("*/*.yaml")}
    chosen = [argument for argument in arguments if argument in choices]
    with initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):
        return [*GROUPS, *dotted_keys(OmegaConf.to_container(compose("train", chosen)))]


def dotted_keys(config: Any, prefix: str = "") -> list[str]:
    items = config.items() if isinstance(config, dict) else ()
    return [k for key, v in items for k in (f"{prefix}{key}", *dotted_keys(v, f"{prefix}{key}."))]
