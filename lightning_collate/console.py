"""Shows our log, which says what was chosen or dropped, to a program that sets up no logging."""

import logging
import os
import re

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]")
RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def escaped(text: str) -> str:
    """Control characters, which a terminal would obey, are spelt out."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class Console(logging.StreamHandler):
    """It is silent once the program has a handler of its own, which then gets the records."""

    def filter(self, record: logging.LogRecord) -> bool:
        is_first_rank = all(os.environ.get(name, "0") == "0" for name in RANKS)
        return not logging.root.handlers and (is_first_rank or record.levelno > logging.INFO)

    def format(self, record: logging.LogRecord) -> str:
        return escaped(record.getMessage())


def show_log() -> None:
    log = logging.getLogger("lightning_collate")
    log.setLevel(log.level or logging.INFO)
    log.addHandler(Console())
