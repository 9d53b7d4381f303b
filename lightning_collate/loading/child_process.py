"""How a worker or a rank that we start lives and ends with its parent."""

import os
import signal
import threading
import time
from collections.abc import Callable

from lightning_collate.loading.torch_internals import ManagerWatchdog

SECONDS_BETWEEN_CHECKS = 0.5


def ignore_signals(*names: str) -> None:
    """Those that this platform has."""
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def exit_with_parent(is_alive: Callable[[], bool]) -> None:
    """End this process soon after its parent, even if that was killed and we are blocked.

    The system is asked whether the parent has changed. `is_alive` covers what that misses: a parent
    that died before this call, or one that started us through a fork server.
    """
    watchdog = ManagerWatchdog()

    def watch() -> None:
        while watchdog.is_alive() and is_alive():
            time.sleep(SECONDS_BETWEEN_CHECKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
