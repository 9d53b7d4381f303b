"""Runs one job, as one rank: sets the process up, and calls the mode."""

import functools
import logging
import os
import re
import sys
import warnings
from typing import Any

from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_collate.app.building import build_datamodule, typed_in
from lightning_collate.app.cluster import is_first_rank
from lightning_collate.app.config import Config
from lightning_collate.app.inspection import inspect_data
from lightning_collate.app.messages import printable, quiet_frameworks
from lightning_collate.app.predicting import write_predictions
from lightning_collate.app.stored_run import export
from lightning_collate.app.training import test, train
from lightning_collate.errors import InputError, NoEffectWarning

MODES = {
    "train": train,
    "test": test,
    "predict": write_predictions,
    "inspect": inspect_data,
    "export": export,
}
LATE_REFUSALS = "`val_check_interval`|^Early stopping conditioned"


def run(config: Config) -> float | None:
    with quiet_frameworks():
        _set_up_process(config)
        if config["mode"] in ("inspect", "export") and not is_first_rank():
            return None
        try:
            return MODES[config["mode"]](config)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            # Lightning checks some of the Trainer's options only once it has the loaders.
            if isinstance(error, MisconfigurationException) or re.search(LATE_REFUSALS, str(error)):
                raise InputError(f"trainer: {' '.join(str(error).split())}") from error
            raise
        except SystemExit as exit:
            if isinstance(exit.__context__, KeyboardInterrupt):  # Lightning's answer to Ctrl-C
                raise exit.__context__ from None
            raise
        finally:
            if "wandb" in sys.modules:  # or a sweep's next job would log into this job's run
                sys.modules["wandb"].finish(exit_code=int(sys.exc_info()[0] is not None))


def warm_cache(config: Config) -> None:
    """Reads the data before the ranks start, so that no rank times out while waiting for it."""
    if config["mode"] == "train":
        _set_up_process(config)
        logging.getLogger("lightning_collate").setLevel(logging.ERROR)  # the first rank reports
        build_datamodule(config["datamodule"], typed_in(config)).prepare_data()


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
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    warn_once = functools.cache(lambda text: logger.warning("Warning: %s", text))

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if isinstance(message, NoEffectWarning) and config["mode"] == "train":
            option = message.setting
            if f"{option.of}.{option.name}" in config["overridden"]:
                raise InputError(str(message))
        warn_once(str(message))

    warnings.showwarning = show


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())
