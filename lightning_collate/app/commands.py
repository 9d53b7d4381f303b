"""The commands that the app prints, made from the one that was typed."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterable

from hydra.core.override_parser.types import Quote, QuotedString

from lightning_collate.app.messages import say

FOLDER_KEYS = ("output_dir", "hydra.run.dir", "hydra.sweep.dir")
# These say where and how a command runs, and are no part of a job's setting.
COMMAND_KEYS = ("output_dir", "resume", "sweep", "hydra")


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def setting_in(overrides: Iterable[str]) -> list[str]:
    def is_setting(override: str) -> bool:
        return key_of(override).replace("/", ".").partition(".")[0] not in COMMAND_KEYS

    return list(filter(is_setting, overrides))


def text_override(key: str, text: str) -> str:
    """An override that Hydra reads as this text, whatever it holds."""
    is_plain = re.fullmatch(r"(?ai)(?!(true|false|null|inf|nan)\Z)[a-z/][\w/.-]*", text)
    quoted = QuotedString(text.replace("${", r"\${"), Quote.double).with_quotes()
    return f"{key}={text if is_plain else quoted}"


def typed_for_hydra() -> list[str]:
    """The typed overrides that a job's own lack, and that it needs to run by itself."""
    return [o for o in _typed()[1] if key_of(o).startswith(("hydra.searchpath", "hydra.job."))]


def continuing_command(folder_key: str, folder: str, output_dir: str) -> str:
    """The typed command, with `resume=true` and the folder that Hydra's `folder_key` came to."""
    flags, overrides = _typed()
    kept = [each for each in overrides if key_of(each) not in ("resume", *FOLDER_KEYS)]
    kept.append(text_override("output_dir", output_dir))
    if folder != output_dir:
        kept.append(text_override(folder_key, folder))
    return _command(flags, [*["-m"] * flags.multirun, *kept, "resume=true"])


def single_run_command(overrides: list[str]) -> str:
    return _command(_typed()[0], overrides)


def say_command(purpose: str, command: str) -> None:
    say("", purpose, f"  {command}")


def _typed() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    for name in ("dir", "name", "path"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}")
    return parser.parse_known_args()


def _command(flags: argparse.Namespace, arguments: list[str]) -> str:
    program = [sys.orig_argv[0], sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
    for name in ("dir", "name", "path"):
        if (value := getattr(flags, f"config_{name}")) is not None:
            program.append(f"--config-{name}={value}")
    return shlex.join([*program, *arguments])
