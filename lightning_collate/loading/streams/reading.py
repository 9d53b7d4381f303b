"""Reads a shard in seeded runs of records, and tries out how far a stream can be relied on."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from lightning_collate.errors import InputError
from lightning_collate.files import pause_or_raise
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.seeding import derive_seed, globals_restored, seed_globals
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit
from lightning_collate.loading.torch_internals import posing_as_worker

Digest = Callable[[list[Any]], str | None]

TRIAL_RUN, TRIAL_RUNS = 8, 3  # records a run, and runs
FIRST_SAMPLES = "the first samples"


class RecordRun(NamedTuple):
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

    def runs(self, position: int = 0, state: Any = None) -> Iterator[RecordRun]:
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
                pause_or_raise(error, failures, self.stream.shard_name(self.visit))
                opened, failures = None, failures + 1
                continue
            if records:
                yield (last := RecordRun(position, state, records))
            if is_last:
                return
            position, state, failures = position + self.size, after, 0

    def _opened_after(self, run: RecordRun | None) -> OpenShard | None:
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


@dataclass
class TriedStream:
    """A stream, and what trying it has shown.

    Attributes:
        is_repeatable: Two readings gave the same samples.
        uses_state: Its own state restored it correctly. Else a shard is skipped through.
        digest: Of samples, to check that the state also restores correctly when it is used.
    """

    stream: Stream
    name: str
    identity: dict[str, Any]
    is_repeatable: bool = True
    uses_state: bool = True
    digest: Digest | None = None

    def probe(self, samples: list[Any]) -> str | None:
        return self.digest(samples) if self.digest and self.uses_state else None

    @staticmethod
    def tried(
        stream: Stream, name: str, head: list[Any], digest: Digest, training: bool
    ) -> "TriedStream":
        """`head` is from `read_head`."""
        if not stream.runs_users_code:
            return TriedStream(stream, name, stream.identity())
        first = digest(head)
        is_repeatable = first == digest(read_head(stream, len(head)))
        identity = stream.identity() | (
            {FIRST_SAMPLES: f"{UNSHOWN}{first}"} if is_repeatable else {}
        )
        uses_state = training and stream.has_state and _state_restores_correctly(stream, digest)
        return TriedStream(stream, name, identity, is_repeatable, uses_state, digest)


def _state_restores_correctly(stream: Stream, digest: Digest) -> bool:
    """A state may lag by a sample, lack a buffer, or be right only the first time."""
    visit = Visit(0, stream.shard_count(1), seed=0)
    reading = ShardReading(stream, visit, TRIAL_RUN, uses_state=True)
    unbroken = runs = list(islice(reading.runs(), TRIAL_RUNS))
    for expected in unbroken[1:]:
        if len(runs) < 2 or not _loads_safely(runs[1].state):
            return False
        runs = list(islice(reading.runs(runs[1].position, runs[1].state), 2))
        if not runs or digest(runs[0].records) != digest(expected.records):
            return False
    return len(unbroken) > 1


def read_head(stream: Stream, count: int) -> list[Any]:
    """The first `count` samples, as an evaluation would read them."""

    def runs() -> Iterator[RecordRun]:
        for shard in range(shards := stream.shard_count(1)):
            yield from ShardReading(stream, Visit(shard, shards), TRIAL_RUN * TRIAL_RUNS).runs()

    samples = (sample for run in runs() for sample in stream.encode(run.records, Counter())[0])
    return list(islice(samples, count))


def _loads_safely(state: Any) -> bool:
    file = io.BytesIO()
    try:
        torch.save(state, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) is not None
    except Exception:  # pickling can fail in any way
        return False
