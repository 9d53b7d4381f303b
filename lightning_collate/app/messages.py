"""What the terminal shows: one-line errors, tables, and commands to paste."""

import argparse
import io
import logging
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_collate.app.config import GROUPS, dotted_keys
from lightning_collate.app.overrides import key_of, override
from lightning_collate.app.secrets import hidden_in_config, hidden_in_text
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.console import escaped
from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.files import HIDDEN, NO_ROOM_ERRORS

# The Hydra configs that come with an extra, and its name.
EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}
FOLDER_KEYS = ("output_dir", "hydra.run.dir", "hydra.sweep.dir")
# torch has no error class for this.
DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited unexp)")
# Each is about a choice that this app has made for the user.
IDLE_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*was called before the ``update`` method",
    ".*Experiment logs directory .* exists",
    ".*Encountered more than .* detections",
    ".*LeafSpec.* is deprecated",
    ".*The `srun` command is available",
)


def printable(text: Any) -> str:
    """Secrets are hidden. Control characters, which a terminal would obey, are spelt out."""
    return escaped(hidden_in_text(str(text)))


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
    if fault := _fault_of_the_machine(error):
        return printable(fault)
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
    if isinstance(error, InstantiationException):  # The second line has the cause.
        return printable(" ".join(text.splitlines()[:2]))
    return printable(text.splitlines()[0])


def _fault_of_the_machine(error: BaseException | None) -> str | None:
    """A full disk or a dead worker, which libraries wrap in errors of their own."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in NO_ROOM_ERRORS:
            return f"cannot write {error.filename or _file_in_use(error)}: {error.strerror}"
        if isinstance(error, RuntimeError) and (found := DEAD_WORKER.match(str(error))):
            if found[1].endswith("Bus error"):
                cause = "ran out of shared memory: enlarge /dev/shm"
            elif found[1].endswith("Killed"):
                cause = "was killed, as for lack of memory: give the job more"
            else:
                cause = "crashed or was killed: check the memory and the Dataset"
            return f"a DataLoader worker {cause}, or lower datamodule.num_workers"
        error = error.__cause__ or error.__context__
    return None


def _file_in_use(error: OSError) -> str:
    """A failed `write` does not name its file, but the code that called it still holds that."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, io.IOBase) and "r" not in str(getattr(value, "mode", "")):
                return str(getattr(value, "name", None) or getattr(value, "path", "a file"))
    return "a file"


def traceback_of(error: BaseException) -> str:
    return hidden_in_text("".join(traceback.format_exception(error)))


def reason_for(error: BaseException) -> str:
    """Any error in one line."""
    return one_line(error) or printable(
        f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    )


def _known_keys(arguments: Sequence[str]) -> list[str]:
    choices = {f"{file.parent.name}={file.stem}" for file in CONFIG_FOLDER.glob("*/*.yaml")}
    chosen = [argument for argument in arguments if argument in choices]
    with initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):
        return [*GROUPS, *dotted_keys(compose("train", chosen))]


def typed_for_hydra() -> list[str]:
    """The typed overrides that a job's own lack, and that it needs to run by itself."""
    return [o for o in _typed()[1] if key_of(o).startswith(("hydra.searchpath", "hydra.job."))]


def continuing_command(folder_key: str, folder: str, output_dir: str) -> str:
    """The typed command, with `resume=true` and the folder that Hydra's `folder_key` came to."""
    flags, overrides = _typed()
    kept = [each for each in overrides if key_of(each) not in ("resume", *FOLDER_KEYS)]
    kept.append(override("output_dir", output_dir))
    if folder != output_dir:
        kept.append(override(folder_key, folder))
    if flags.multirun:
        kept.insert(0, "-m")
    return _command(flags, [*kept, "resume=true"])


def single_run_command(overrides: list[str]) -> str:
    return _command(_typed()[0], overrides)


def say_command(purpose: str, command: str) -> None:
    say("", purpose)
    # Its secrets are hidden already. A second pass would spoil one that `oc.env` reads.
    print(f"  {escaped(command)}", flush=True)
    if HIDDEN in command:
        say(f"Put your secrets back in place of {HIDDEN}, or read them with ${{oc.env:NAME}}.")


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
    return shlex.join([*program, *hidden_in_config(arguments)])


@contextmanager
def quiet_frameworks() -> Iterator[None]:
    """Hides what the frameworks say that a user of this app cannot act on."""
    loggers = [logging.getLogger(name) for name in ("", "lightning.pytorch", "lightning.fabric")]
    with warnings.catch_warnings(), ExitStack() as restore:
        for pattern in IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for name in ("callbacks", "profilers"):  # These speak only if the user has asked.
            logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
        yield
