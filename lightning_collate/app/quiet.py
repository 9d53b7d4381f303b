"""Hides what the frameworks say that a user of this app cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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


@contextmanager
def quiet_frameworks() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("", "lightning.pytorch", "lightning.fabric")]
    with warnings.catch_warnings(), ExitStack() as restore:
        for pattern in IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for name in ("callbacks", "profilers"):  # these speak only if the user has asked for them
            logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
        yield
