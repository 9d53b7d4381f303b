"""How SIGTERM and Ctrl-C end a sweep. While a job trains, its `ExactCheckpoint` has them."""

import inspect
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

TERMINATED = 128 + signal.SIGTERM
SECONDS_TO_SAVE = 600


def is_stop(error: BaseException) -> bool:
    """Whether a signal has ended the job, and not a fault of its own."""
    if isinstance(error, SystemExit):  # submitit has exit codes of its own for a requeue
        return error.code == TERMINATED or "SUBMITIT_EXECUTOR" in os.environ
    return isinstance(error, KeyboardInterrupt)


def stoppable() -> AbstractContextManager[None]:
    """SIGTERM raises, so that there is time to say how to continue. submitit keeps its handler."""
    handlers: dict[int, Any] = {signal.SIGTERM: _terminate}
    if isinstance(signal.getsignal(signal.SIGINT), _StopWorkers):  # joblib, with no workers
        handlers[signal.SIGINT] = signal.default_int_handler
    return _handling({} if "SUBMITIT_EXECUTOR" in os.environ else handlers)


def stopping_workers(is_running: Callable[[], bool]) -> AbstractContextManager[None]:
    """A signal is passed to the launcher's worker processes, which get time to save."""
    handlers: dict[int, Any] = {signal.SIGTERM: _StopWorkers(is_running)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        handlers[signal.SIGINT] = handlers[signal.SIGTERM]
    return _handling(handlers)


def prepare_workers(launcher: Any) -> None:
    """If a signal ended one of joblib's idle workers, joblib would kill those that are saving."""
    if isinstance(options := getattr(launcher, "joblib", None), dict):
        from joblib import Parallel

        if "backend_kwargs" in inspect.signature(Parallel).parameters:  # from joblib 1.5 on
            options.update(initializer=_start_worker, initargs=(os.getpid(),))


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:  # after `kill -9` of the sweep, it would train on unseen
        while os.name == "nt" or os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


class _StopWorkers:
    def __init__(self, is_running: Callable[[], bool]) -> None:
        self._is_running, self._has_begun = is_running, False

    def __call__(self, number: int, _: Any) -> None:
        workers = [] if self._has_begun else multiprocessing.active_children()
        self._has_begun = True  # a second signal does not wait
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while workers and time.monotonic() < deadline:
            for worker in workers:  # again and again: one that has stopped takes the next job
                worker.terminate()
            time.sleep(0.2)
            workers = multiprocessing.active_children() if self._is_running() else []
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(TERMINATED)


def _terminate(*_: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the records short
    raise SystemExit(TERMINATED)


@contextmanager
def _handling(handlers: dict[int, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may set them
        handlers = {}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
