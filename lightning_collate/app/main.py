"""The Hydra entry point. It imports no torch, so that `--help` and a typo are answered at once."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.messages import one_line
from lightning_collate.app.sweeps import SweepTable
from lightning_collate.config_folder import CONFIG_FOLDER
from lightning_collate.errors import InputError


def main() -> None:
    sys.argv[1:] = _loosened(sys.argv[1:])
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and are not printed by Hydra
    try:
        hydra.main(str(CONFIG_FOLDER), "train", version_base="1.3")(_job)()
    except Exception as error:
        message = one_line(error, sys.argv[1:])
        if message is None or wants_traceback:
            raise
        sys.exit(f"Error: {message}")
    finally:
        SweepTable.print_if_swept()


def _job(composed: DictConfig) -> float | None:
    """Returns the validation score, for a sweeper to optimise."""
    runtime = HydraConfig.get()
    if runtime.mode == RunMode.MULTIRUN and "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("start a sweep without torchrun: each of its jobs starts its own ranks")
    config = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    assert isinstance(config, dict)
    config["output_dir"] = runtime.runtime.output_dir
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


def _loosened(arguments: list[str]) -> list[str]:
    """To test or predict, the checkpoint says which datamodule and model keys there are."""
    if not {"mode=test", "mode=predict"} & set(arguments):
        return arguments
    return [f"++{a}" if a.startswith(("datamodule.", "model.")) else a for a in arguments]
