"""How SIGTERM and Ctrl-C end a command. While a job trains, its `ExactCheckpoint` has them.

An exception that a handler raises is lost if it lands in a finaliser. So SIGTERM only sets a flag,
which is read between jobs and between batches. Nothing reads it during a long wait, such as a
download, so a timer then ends the process.
"""

import inspect
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

TERMINATED = 128 + signal.SIGTERM
SECONDS_TO_NOTICE = 3
SECONDS_TO_SAVE = 600


@dataclass
class _Termination:
    """What this process knows of SIGTERM."""

    is_asked: bool = False
    timer: threading.Timer | None = None
    on_stop: list[Callable[[], None]] = field(default_factory=list)  # of each open `stoppable`
    pid: int = 0  # of the process that listens
    is_worker: bool = False  # of joblib


_termination = _Termination()


def is_stop(error: BaseException) -> bool:
    """Whether a signal has ended the job, and not a fault of its own."""
    if isinstance(error, SystemExit):  # submitit has exit codes of its own for a requeue.
        return error.code == TERMINATED or "SUBMITIT_EXECUTOR" in os.environ
    return isinstance(error, KeyboardInterrupt)


def exit_if_terminated() -> None:
    if _termination.is_asked:
        if timer := _termination.timer:
            timer.cancel()
            timer.join()  # If it has fired, it ends the process itself.
        raise SystemExit(TERMINATED) from None


@contextmanager
def stoppable(on_stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """After SIGTERM the block ends with exit code 143. `on_stop` is called if a signal ends it."""
    handlers: dict[int, Any] = {signal.SIGTERM: _note_sigterm}
    if isinstance(signal.getsignal(signal.SIGINT), _StopWorkers):  # joblib has no workers.
        handlers[signal.SIGINT] = signal.default_int_handler
    if "SUBMITIT_EXECUTOR" in os.environ:  # Its own handlers requeue the job.
        handlers = {}
    _termination.pid = os.getpid()
    _termination.on_stop.append(on_stop)
    with _handling(handlers):
        try:
            try:
                exit_if_terminated()
                yield
            finally:
                exit_if_terminated()  # It also replaces an error that the signal has caused.
        except BaseException as error:
            if is_stop(error):
                on_stop()
            raise
        finally:
            _termination.on_stop.pop()
            if not (_termination.on_stop or _termination.is_worker):
                _termination.is_asked, _termination.timer = False, None


def listen_for_sigterm() -> None:
    """Takes the signal back from Lightning, which restores the earlier handler when it ends."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and _termination.on_stop and "SUBMITIT_EXECUTOR" not in os.environ:
        signal.signal(signal.SIGTERM, _note_sigterm)


def _note_sigterm(*_: Any) -> None:
    if os.getpid() != _termination.pid:  # A forked child has inherited the handler.
        os._exit(TERMINATED)
    was_asked, _termination.is_asked = _termination.is_asked, True
    # If one of joblib's workers exited, joblib would kill those that are still saving.
    if not (was_asked or _termination.is_worker):
        _termination.timer = threading.Timer(SECONDS_TO_NOTICE, _exit_now)
        _termination.timer.daemon = True
        _termination.timer.start()


def _exit_now() -> None:
    try:
        for on_stop in _termination.on_stop[::-1]:
            on_stop()
    finally:
        os._exit(TERMINATED)


def stopping_workers(is_running: Callable[[], bool]) -> AbstractContextManager[None]:
    """A signal is passed to the launcher's worker processes, which get time to save."""
    handlers: dict[int, Any] = {signal.SIGTERM: _StopWorkers(is_running)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        handlers[signal.SIGINT] = handlers[signal.SIGTERM]
    return _handling(handlers)


def prepare_workers(launcher: Any) -> None:
    """Has joblib's workers outlive a signal, and end with the sweep."""
    if isinstance(options := getattr(launcher, "joblib", None), dict):
        from joblib import Parallel

        if "backend_kwargs" in inspect.signature(Parallel).parameters:  # from joblib 1.5 on
            options.update(initializer=_start_worker, initargs=(os.getpid(),))


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:  # After `kill -9` of the sweep, it would train on unseen.
        while os.name == "nt" or os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    _termination.pid, _termination.is_worker, _termination.on_stop = os.getpid(), True, []
    signal.signal(signal.SIGTERM, _note_sigterm)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


class _StopWorkers:
    """It waits inside the handler: joblib would kill the other workers once one has stopped."""

    def __init__(self, is_running: Callable[[], bool]) -> None:
        self._is_running, self._signals = is_running, 0

    def __call__(self, number: int, _: Any) -> None:
        self._signals += 1
        deadline = time.monotonic() + SECONDS_TO_SAVE
        workers = multiprocessing.active_children()
        while workers and self._signals == 1 and time.monotonic() < deadline:  # A second ends it.
            for worker in workers:
                worker.terminate()
            time.sleep(0.2)
            workers = multiprocessing.active_children() if self._is_running() else []
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        _note_sigterm()


@contextmanager
def _handling(handlers: dict[int, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one may set them.
        handlers = {}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
