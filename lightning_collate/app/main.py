"""The Hydra entry point. It imports no torch, so that `--help` and a typo are answered at once."""

import argparse
import glob
import os
import shutil
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.config import (
    allow_own_modules,
    dotted_keys,
    refuse_idle_options,
    refuse_unread_keys,
)
from lightning_collate.app.help import described_help
from lightning_collate.app.identity import identity_of
from lightning_collate.app.messages import continuing_command, one_line, say_command, traceback_of
from lightning_collate.app.overrides import hydra_spelling, key_of
from lightning_collate.app.secrets import hidden_in_config, hidden_in_logs, moved_to_environment
from lightning_collate.app.signals import stoppable
from lightning_collate.app.sweeps.jobs import Job
from lightning_collate.app.sweeps.search_config import offer_search_configs
from lightning_collate.app.sweeps.sweep import ending_sweep
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError

REPLACEABLE = ("callbacks", "debug", "logger")  # groups in which a user's file replaces ours
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def main() -> None:
    sys.argv[1:] = map(moved_to_environment, _loosened(sys.argv[1:]))
    _name_run_for_all_ranks()
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and are not printed by Hydra
    in_one_line = nullcontext if wants_traceback else _errors_in_one_line

    def job(composed: DictConfig, in_sweep: Job | None = None) -> float | None:
        # Hydra adds a line that names the failed job, which only a sweep needs.
        with (
            hydra_spelling(dotted_keys(OmegaConf.to_container(composed))),
            in_one_line() if HydraConfig.get().mode == RunMode.RUN else nullcontext(),
        ):
            return _run(composed, in_sweep)

    try:
        with (
            hydra_spelling(),
            hidden_in_logs(),
            in_one_line(),
            _our_configs() as folder,
            ending_sweep(),
            described_help() if {"-h", "--help"} & {*sys.argv} else nullcontext(),
        ):
            offer_search_configs()
            _require_local(*(a for a in sys.argv if a.lstrip("+").startswith("output_dir=")))
            hydra.main(folder, "train", version_base="1.3")(job)()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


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
            sys.exit(traceback_of(error).rstrip())
        sys.exit(f"Error: {message}")


def _run(composed: DictConfig, in_sweep: Job | None) -> float | None:
    """Returns the validation score, for a sweeper to optimise."""
    runtime = HydraConfig.get()
    if runtime.mode == RunMode.MULTIRUN and "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("start a sweep without torchrun: each of its jobs starts its own ranks")
    refuse_unread_keys(composed, runtime)
    config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    wanted = config["required_data"]
    if wanted and config["mode"] in ("train", "inspect") and not config["datamodule"].get("path"):
        raise InputError(f"set datamodule.path= to {wanted}")
    if config["mode"] in ("train", "inspect"):
        _require_files(config["datamodule"])
    trial = in_sweep.trial if in_sweep else None
    refuse_idle_options(composed, is_search=trial is not None)
    _require_local(output_dir := config["output_dir"])
    config["output_dir"] = runtime.runtime.output_dir
    if runtime.mode == RunMode.MULTIRUN and config["checkpoint"]["folder"]:
        config["checkpoint"]["folder"] += f"/{runtime.sweep.subdir}"
    config["overridden"] = list(map(key_of, runtime.overrides.task))
    sweeper: Any = OmegaConf.to_container(runtime.sweeper, resolve=True) if trial else {}
    config["job"] = {
        "identity": identity_of(composed).config,
        "hydra_files": _hydra_files(composed, runtime),
        "in_sweep": in_sweep is not None,
        "has_lock": in_sweep is not None,
        "trial": trial,
        "storage": sweeper.get("storage"),
    }
    allow_own_modules(runtime)

    def say_how_to_continue() -> None:
        is_first = all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)
        if runtime.mode == RunMode.RUN and config["mode"] == "train" and is_first:
            command = continuing_command("hydra.run.dir", str(runtime.run.dir), str(output_dir))
            say_command("To continue:", command)

    with stoppable(say_how_to_continue):
        from lightning_collate.app.launching import launch

        return launch(config)


def _hydra_files(composed: DictConfig, runtime: Any) -> list[str]:
    """The texts of `config.yaml`, `hydra.yaml` and `overrides.yaml`."""
    hydra_config: Any = OmegaConf.to_container(runtime)
    contents = OmegaConf.to_container(composed), {"hydra": hydra_config}
    return [
        OmegaConf.to_yaml(hidden_in_config(each))
        for each in (*contents, hydra_config["overrides"]["task"])
    ]


def _name_run_for_all_ranks() -> None:
    """The default `output_dir` must be the same on each rank, and again after a requeue."""
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if {"SLURM_NTASKS", "SLURM_JOB_ID"} <= os.environ.keys() and not is_interactive:
        command = zlib.crc32(ascii(sys.argv[1:]).encode())
        os.environ["LIGHTNING_COLLATE_RUN"] = f"slurm-{os.environ['SLURM_JOB_ID']}-{command:08x}"
    elif {"LOCAL_RANK", "MASTER_PORT"} <= os.environ.keys():  # Two jobs cannot share a port.
        started = time.strftime("%Y-%m-%d_%H-%M-%S")
        os.environ["LIGHTNING_COLLATE_RUN"] = f"{started}_{os.environ['MASTER_PORT']}"


def _require_files(options: dict[str, Any]) -> None:
    """Before torch is imported. A user's own class may fetch its files, or mean other things."""
    if not str(options.get("_target_")).startswith("lightning_collate."):
        return
    for name in (options.get(option) for option in ("path", "val_path", "test_path")):
        is_plain = isinstance(name, str) and ":" not in name and glob.escape(name) == name
        if is_plain and not (path := Path(str(name)).expanduser().absolute()).exists():
            raise InputError(f"{name} does not exist (looked for {path})")


def _require_local(*output_dirs: Any) -> None:
    if any("://" in str(each) for each in output_dirs):
        raise InputError("output_dir must be a local folder; checkpoint.folder= may be a URL")


def _loosened(arguments: list[str]) -> list[str]:
    """Accepts `+callbacks=x`, and with a checkpoint any key: it has a config of its own."""
    arguments = [a[1:] if a.startswith(("+callbacks=", "+debug=")) else a for a in arguments]
    if not {"mode=test", "mode=predict", "mode=export"} & set(arguments):
        return arguments
    return [f"++{a}" if a.startswith(("datamodule.", "model.")) else a for a in arguments]
