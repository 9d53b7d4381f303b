"""Reads one shard in runs of records: seeded by position, and opened again if it breaks off."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import derive_seed, globals_restored, seed_globals
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit
from lightning_collate.loading.torch_internals import posing_as_worker

log = logging.getLogger(__name__)

SECONDS_BEFORE_RETRIES: tuple[float, ...] = (0, 0.5, 1, 2, 4, 8)
NETWORK_PACKAGES = ("aiohttp", "botocore", "http", "obstore", "requests", "urllib")
LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)

Digest = Callable[[list[Any]], str | None]


class Run(NamedTuple):
    """The records from `position` on, and the stream's own state before them, if it is used."""

    position: int
    state: Any
    records: list[Any]


@dataclass
class ShardReading:
    """A shard in runs of `size`. The global generators are seeded for each, whoever reads it.

    With a `digest` of records, a state is checked before a broken reading goes on from it.
    """

    stream: Stream
    visit: Visit
    size: int
    uses_state: bool = False
    digest: Digest | None = None

    def runs(self, position: int = 0, state: Any = None) -> Iterator[Run]:
        """From a run's `position` and `state`. Without a state, the runs before it are skipped."""
        opened, last, failures = None, None, 0
        while True:
            try:
                with globals_restored(), posing_as_worker(self.stream.worker_info(self.visit)):
                    opened = opened or self._opened_after(last)
                    opened, records = self._read(opened, position, state)
                    is_last = len(records) < self.size
                    after = opened.state() if self.uses_state and not is_last else None
            except InputError:
                raise
            except Exception as error:
                self._pause_or_raise(error, failures)
                opened, failures = None, failures + 1
                continue
            if records:
                yield (last := Run(position, state, records))
            if is_last:
                return
            position, state, failures = position + self.size, after, 0

    def _opened_after(self, run: Run | None) -> OpenShard | None:
        """Reads `run` again: from its state if that gives the same records, else from the start."""
        if run is None or self.digest is None or not self.uses_state:
            return None
        opened, records = self._read(None, run.position, run.state)
        is_right = self.digest(records) == self.digest(run.records)
        return opened if is_right else self._read(None, run.position, None)[0]

    def _read(
        self, opened: OpenShard | None, position: int, state: Any
    ) -> tuple[OpenShard, list[Any]]:
        first = 0 if opened is None and state is None else position
        for start in range(first, position + 1, self.size):
            seed_globals(derive_seed(str(self.visit.seed), self.visit.shard, start))
            opened = opened or self.stream.open(self.visit, state)
            records = list(islice(opened.records, self.size))
            if start < position and len(records) < self.size:
                raise EOFError(f"it had {position} records or more, and now ends before that")
        assert opened is not None
        return opened, records

    def _pause_or_raise(self, error: Exception, failures: int) -> None:
        name, cause = self.stream.shard_name(self.visit), f"{type(error).__name__}: {error}"
        if failures == len(SECONDS_BEFORE_RETRIES) or not _may_pass(error, "://" in name):
            tries = f" in {failures + 1} tries" if failures else ""
            raise InputError(f"{name} could not be read{tries}: {cause:.500}") from error
        log.warning("Reading %s again after %.200s", name, cause)
        time.sleep(SECONDS_BEFORE_RETRIES[failures])


def _may_pass(error: BaseException, is_remote: bool) -> bool:
    """Whether another try may work. Libraries wrap their errors, so the innermost decides."""
    cause = error.__cause__ or error.__context__
    if cause is not None and _may_pass(cause, is_remote):
        return True
    if (status := _http_status(error)) is not None and status >= 400:
        return status >= 500 or status in (408, 429)
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if type(error).__module__.startswith(NETWORK_PACKAGES):
        return True
    # A connection that is dropped looks like a file that ends early.
    is_input_output = isinstance(error, OSError | EOFError)
    return is_remote and is_input_output and not isinstance(error, LASTING_ERRORS)


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None
