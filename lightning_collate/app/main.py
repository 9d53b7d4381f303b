"""The Hydra entry point. It imports no torch, so that `--help` and a typo are answered at once."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.messages import one_line
from lightning_collate.app.sweeps import SweepTable
from lightning_collate.app.unread_keys import refuse_unread_keys
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError

REPLACEABLE = ("callbacks", "debug", "logger")  # groups in which a user's file replaces ours


def main() -> None:
    sys.argv[1:] = _loosened(sys.argv[1:])
    _name_run_after_slurm_job()
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and are not printed by Hydra
    in_one_line = nullcontext if wants_traceback else _errors_in_one_line

    def job(composed: DictConfig) -> float | None:
        # Hydra adds a line that names the failed job, which only a sweep needs.
        with in_one_line() if HydraConfig.get().mode == RunMode.RUN else nullcontext():
            return _run(composed)

    try:
        with in_one_line(), _our_configs() as folder:
            _require_local(*(a for a in sys.argv if a.lstrip("+").startswith("output_dir=")))
            hydra.main(folder, "train", version_base="1.3")(job)()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    finally:
        SweepTable.print_if_swept()


@contextmanager
def _our_configs() -> Iterator[str]:
    """Our config folder. Hydra prefers it to `--config-dir`, so a user's namesakes are left out."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", type=Path, default=os.devnull)
    theirs = parser.parse_known_args()[0].config_dir
    namesakes = [file for group in REPLACEABLE for file in theirs.glob(f"{group}/*.yaml")]
    with tempfile.TemporaryDirectory() as copy:
        if namesakes:
            shutil.copytree(CONFIG_FOLDER, copy, dirs_exist_ok=True)
        for file in namesakes:
            Path(copy, file.relative_to(theirs)).unlink(missing_ok=True)
        yield copy if namesakes else str(CONFIG_FOLDER)


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (message := one_line(error, sys.argv[1:])) is None:
            raise
        sys.exit(f"Error: {message}")


def _run(composed: DictConfig) -> float | None:
    """Returns the validation score, for a sweeper to optimise."""
    runtime = HydraConfig.get()
    if runtime.mode == RunMode.MULTIRUN and "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("start a sweep without torchrun: each of its jobs starts its own ranks")
    refuse_unread_keys(composed, runtime)
    config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    wanted = config["required_data"]
    if wanted and config["mode"] in ("train", "inspect") and not config["datamodule"].get("path"):
        raise InputError(f"set datamodule.path= to {wanted}")
    _require_local(config["output_dir"])
    config["output_dir"] = runtime.runtime.output_dir
    if runtime.mode == RunMode.MULTIRUN and config["checkpoint"]["folder"]:
        config["checkpoint"]["folder"] += f"/{runtime.sweep.subdir}"
    overrides = runtime.overrides.task
    config["overridden"] = [override.lstrip("+~").partition("=")[0] for override in overrides]
    direction = runtime.mode == RunMode.MULTIRUN and runtime.sweeper.get("direction")
    config["direction"] = getattr(direction, "name", None)
    # A user's `_target_` may lie in the working folder, or beside their configs.
    folders = [Path(s.path) for s in runtime.runtime.config_sources if s.provider == "command-line"]
    for folder in (Path.cwd(), *folders, *(folder.parent for folder in folders)):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    from lightning_collate.app.launching import launch

    return launch(config)


def _name_run_after_slurm_job() -> None:
    """The default `output_dir` must be the same on each rank, and again after a requeue."""
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if {"SLURM_NTASKS", "SLURM_JOB_ID"} <= os.environ.keys() and not is_interactive:
        command = zlib.crc32(ascii(sys.argv[1:]).encode())
        os.environ["LIGHTNING_COLLATE_RUN"] = f"slurm-{os.environ['SLURM_JOB_ID']}-{command:08x}"


def _require_local(*output_dirs: Any) -> None:
    if any("://" in str(each) for each in output_dirs):
        raise InputError("output_dir must be a local folder; checkpoint.folder= may be a URL")


def _loosened(arguments: list[str]) -> list[str]:
    """Accepts `+callbacks=x`, and with a checkpoint any key: it has a config of its own."""
    arguments = [a[1:] if a.startswith(("+callbacks=", "+debug=")) else a for a in arguments]
    if not {"mode=test", "mode=predict", "mode=export"} & set(arguments):
        return arguments
    return [f"++{a}" if a.startswith(("datamodule.", "model.")) else a for a in arguments]
