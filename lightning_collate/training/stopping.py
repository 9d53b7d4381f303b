"""Signals that stop a run: pre-emption, a scheduler's request to requeue, and Ctrl-C."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

PREEMPTED = 128 + signal.SIGTERM
INTERRUPTED = 128 + signal.SIGINT
SECONDS_FOR_SUBMITIT = 5  # It announces a pre-emption with SIGTERM, and its own signal follows.

Handler = Callable[..., Any]


class StopSignals:
    """Notes each signal, so that the run can save before `stop` acts on it.

    `requeuers` maps a signal to the handler that requeues the job. submitit's is found here.
    """

    def __init__(self, requeuers: dict[int, Handler]) -> None:
        submitits = _submitit_requeuer()
        self._is_under_submitit = bool(submitits)
        self._requeuers = requeuers | submitits
        self.numbers = [signal.SIGTERM, signal.SIGINT, *self._requeuers]
        self.received: set[int] = set()
        self._earlier: dict[int, Any] = {}

    def listen(self) -> None:
        for number in self.numbers:
            # A program that ignores Ctrl-C, or handles it itself, goes on doing so.
            if number != signal.SIGINT or signal.getsignal(number) is signal.default_int_handler:
                self._earlier[number] = _handle(number, self._note)

    def restore(self) -> None:
        for number, handler in self._earlier.items():
            if handler is not None:
                _handle(number, handler)

    def raise_again(self) -> None:
        """Passes a signal that came after the run's last step to the handler that is set now."""
        for number in self.received & {signal.SIGTERM, signal.SIGINT}:
            self.received.remove(number)
            signal.raise_signal(number)

    def stop(self) -> NoReturn:
        deadline = time.monotonic() + (SECONDS_FOR_SUBMITIT if self._is_under_submitit else 0)
        while self.received == {signal.SIGTERM} and time.monotonic() < deadline:
            time.sleep(0.05)
        if signal.SIGINT in self.received:
            raise KeyboardInterrupt
        for number in self.received & self._requeuers.keys():
            self._requeuers[number](number, None)
        raise SystemExit(PREEMPTED)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self.received:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.received.add(number)


def _submitit_requeuer() -> dict[int, Handler]:
    if "SUBMITIT_EXECUTOR" not in os.environ:
        return {}
    number = getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"), None)
    handler = number and signal.getsignal(number)
    return {number: handler} if number and callable(handler) else {}


def _handle(number: int, handler: Any) -> Any:
    """Returns the earlier handler. Only the main thread may set one."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.signal(number, handler) if is_main else None
