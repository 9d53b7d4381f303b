"""Runs one job, as one rank: sets the process up, and calls the mode."""

import logging
import os
import sys
import warnings
from typing import Any

from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_collate.app.building import Config, build_datamodule
from lightning_collate.app.inspection import inspect_data
from lightning_collate.app.messages import printable
from lightning_collate.app.predicting import write_predictions
from lightning_collate.app.quiet import quiet_frameworks
from lightning_collate.app.training import test, train
from lightning_collate.errors import InputError, did_you_mean

MODES = {"train": train, "test": test, "predict": write_predictions, "inspect": inspect_data}


def run(config: Config) -> float | None:
    if config["mode"] not in MODES:
        hint = did_you_mean(str(config["mode"]), MODES)
        raise InputError(f"mode must be one of {', '.join(MODES)}, not {config['mode']!r}{hint}")
    _set_up_process(config)
    with quiet_frameworks():
        try:
            return MODES[config["mode"]](config)
        except (MisconfigurationException, ValueError) as error:
            # Lightning checks some of the Trainer's options only once it has the loaders.
            if isinstance(error, MisconfigurationException) or "`val_check_interval`" in str(error):
                raise InputError(f"trainer: {' '.join(str(error).split())}") from error
            raise


def warm_cache(config: Config) -> None:
    """Before the ranks start, so that none waits on a collective while the data is read."""
    if config["mode"] == "train":
        _set_up_process(config)
        logging.getLogger("lightning_collate").setLevel(logging.ERROR)  # the first rank reports
        build_datamodule(config["datamodule"]).prepare_data()


def _set_up_process(config: Config) -> None:
    if not isinstance(config["seed"], int) or not 0 <= config["seed"] < 2**32:
        raise InputError(f"seed must be a whole number from 0 to 2**32, not {config['seed']!r}")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # workers never tokenise
    seed_everything(config["seed"], verbose=False)
    logging.getLogger("hydra.utils").disabled = True  # it logs each error that it also raises
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_PlainText())
    logger = logging.getLogger("lightning_collate")
    logger.handlers, logger.propagate = [handler], False
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    said: set[str] = set()

    def show_once(message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            logger.warning("Warning: %s", message)

    warnings.showwarning = show_once


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())
