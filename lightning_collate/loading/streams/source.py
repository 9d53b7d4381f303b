"""A stream that has been tried out: its first samples, and how far it can be relied on."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.streams.records import Digest, Run, ShardReading
from lightning_collate.loading.streams.stream import Stream, Visit

TRIAL_RUN, TRIAL_RUNS = 8, 3  # records a run, and runs
FIRST_SAMPLES = "the first samples"


@dataclass
class Source:
    """A stream, and what trying it has shown.

    Attributes:
        is_repeatable: Two readings gave the same samples.
        uses_state: It went on rightly from its own state. Else a shard is skipped through.
        digest: Of samples, by which to see that the state also goes on rightly when it is used.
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
    ) -> "Source":
        """`head` is from `read_head`."""
        if not stream.runs_users_code:
            return Source(stream, name, stream.identity())
        first = digest(head)
        is_repeatable = first == digest(read_head(stream, len(head)))
        identity = stream.identity() | (
            {FIRST_SAMPLES: f"{UNSHOWN}{first}"} if is_repeatable else {}
        )
        uses_state = training and stream.has_state and _goes_on_rightly(stream, digest)
        return Source(stream, name, identity, is_repeatable, uses_state, digest)


def _goes_on_rightly(stream: Stream, digest: Digest) -> bool:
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

    def runs() -> Iterator[Run]:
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
