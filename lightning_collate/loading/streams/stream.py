"""What a loader needs of data that is read in order: shards that can be opened one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.loading.identity import digest

# Names in `Stream.identity`, by which the ranks tell parts of a stream from shuffles of it.
SHARDS, SHARD_ORDER, SHUFFLE_SEED = "the shards", "the order of the shards", "the shuffle seed"
OWN_PART = "shards_itself"


class Visit(NamedTuple):
    """One reading of `shard`, which is one of `shards`.

    Attributes:
        pass_number: How often this reader has been through the stream before.
        seed: To shuffle by. It is the same for all readers in a pass, and `None` in evaluation.
    """

    shard: int
    shards: int
    pass_number: int = 0
    seed: int | None = None


class OpenShard(NamedTuple):
    """A shard's records, in an order that depends on the `Visit` alone.

    Attributes:
        state: Called between records. It gives plain values from which `Stream.open` goes on with
            the next record; or `None`, and then the shard is read again from its start.
    """

    records: Iterator[Any]
    state: Callable[[], Any] = lambda: None


class Stream:
    """A source of samples. It knows nothing of ranks and workers, and must be picklable.

    The loader shuffles the shards for each pass and shares them out. It opens a shard again after
    a network error, and names it in any other error.
    """

    splits_records = False  # whether `encode` can give several samples for one record
    runs_users_code = False  # then it is tried out, to see that it repeats itself and can go on
    has_state = True  # False spares that trial of its state
    more_shards = "write the data in more files, or use fewer workers"  # advice for too few

    def shard_count(self, readers: int) -> int:
        """A stream that can be cut anywhere answers `readers`."""
        return 1

    def shard_name(self, visit: Visit) -> str:
        return type(self).__name__

    def open(self, visit: Visit, state: Any) -> OpenShard:
        """From the start if `state` is `None`."""
        raise NotImplementedError

    def encode(
        self, records: list[Any], counts: Counter[str]
    ) -> tuple[list[Any], Sequence[int] | None]:
        """The samples of some records, and for each the number of its record (`None`: one each).

        A reader calls it on its own records only, so costly work belongs here. What is left out or
        changed is added to `counts`, under a phrase that follows a number: "empty rows left out".
        """
        return records, None

    def identity(self) -> dict[str, Any]:
        """Plain values by name, which must be equal on all ranks and on resuming."""
        return {}

    def worker_info(self, visit: Visit) -> Any:
        """What torch's `get_worker_info` gives meanwhile. With `None`, nothing is sharded twice."""
        return None

    def require_order(self, is_shared: bool, on_ranks: bool) -> None:
        """Called if two readings differ. Readers that share a shard need one order of records."""


def shards_identity(locations: Sequence[str]) -> dict[str, Any]:
    """By the names of the files alone, so that the data may move and URLs may be signed anew."""
    names = [location.partition("?")[0].rpartition("/")[2] for location in locations]
    return {SHARDS: digest(np.array(sorted(names))), SHARD_ORDER: digest(np.array(names))}
