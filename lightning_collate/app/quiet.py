"""Hides what the frameworks say that a user of this app cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for pattern in IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
