"""Reads a user's own IterableDataset, and an indexed Dataset that is mixed with streams."""

import copy
import random
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import (
    derive_seed,
    globals_restored,
    keyed_random,
    seed_globals,
    shuffled,
)
from lightning_collate.loading.streams.reading import ShardReading
from lightning_collate.loading.streams.stream import OWN_PART, OpenShard, Stream, Visit

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass
class _WorkerInfo:
    """Stands in for torch's, and notes whether the number of workers was asked for."""

    id: int
    count: int
    seed: int
    dataset: Any
    was_counted: bool = False

    @property
    def num_workers(self) -> int:
        self.was_counted = True
        return self.count


class PlainStream(Stream):
    """One shard; or, if it shares itself among workers, one for each reader of any rank."""

    runs_users_code = True
    more_shards = "let it share itself out by torch's get_worker_info()"

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.name = dataset, type(dataset).__name__
        self.has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self.shards_itself = getattr(dataset, "shards_itself", None)
        self.follows_workers = bool(self.shards_itself)
        self._part_counts: dict[int, int] = {}  # by the number of readers
        self._refuse_iterators(may_rewind=True)

    def _refuse_iterators(self, may_rewind: bool) -> None:
        for name, value in getattr(self.dataset, "__dict__", {}).items():
            if isinstance(value, Iterator) and not (may_rewind and hasattr(value, "seek")):
                raise InputError(
                    f"{self.name}.{name} is an iterator, which can be read only once: make it anew "
                    "in __iter__, so that a pass can be repeated and resumed"
                )

    def find_sharding(self, digest: Callable[[list[Any]], Any], is_in_order: bool) -> None:
        """Poses as two workers, and sees whether they are given other samples.

        Only as a single shard does it show the order of its samples, if that is wanted.
        """
        if self.shards_itself is not None or is_in_order:
            return
        heads = []
        for shard in (0, 0, 1):
            posing = _AsWorker(self, info := _WorkerInfo(shard, 2, 1, self.dataset))
            run = next(ShardReading(posing, Visit(0, 1), 16).runs(), None)
            heads.append(digest(run.records if run else []))
        differ = heads[0] == heads[1] != heads[2]
        self.follows_workers = differ and info.was_counted
        if differ and not info.was_counted:
            warnings.warn(
                f"{self.name} depends on get_worker_info().id, but not on its num_workers. It is "
                "read as worker 0 of 1, and must then give all of its samples.",
                stacklevel=2,
            )

    def shard_count(self, readers: int) -> int:
        if self.shards_itself:
            return readers
        if not self.follows_workers:
            return 1
        if readers not in self._part_counts:
            self._part_counts[readers] = self._most_parts(readers)
        return self._part_counts[readers]

    def _most_parts(self, readers: int) -> int:
        """A reader with an empty part would hurry on to later passes, and repeat the others."""

        def has_empty_part(parts: int) -> bool:
            ends = (ShardReading(self, Visit(shard, parts), 1) for shard in (parts - 1, 0))
            return not all(next(reading.runs(), None) for reading in ends)

        if readers == 1 or not has_empty_part(readers):
            return readers
        self.more_shards = Stream.more_shards
        return 1 + bisect_left(range(2, readers), True, key=has_empty_part)

    def shard_name(self, visit: Visit) -> str:
        return self.name + f" (part {visit.shard} of {visit.shards})" * (visit.shards > 1)

    def worker_info(self, visit: Visit) -> Any:
        # As in torch, `seed - id` is the same for all workers, which may shuffle their files by it.
        seed = derive_seed(str(visit.seed)) // 2 + visit.shard
        return _WorkerInfo(visit.shard, visit.shards, seed, self.dataset)

    def identity(self) -> dict[str, Any]:
        return {OWN_PART: True} if self.shards_itself else {}

    def require_order(self, is_shared: bool, on_ranks: bool) -> None:
        self._refuse_iterators(may_rewind=False)  # an open file, whose start is now used up
        if self.shards_itself is None and (is_shared or on_ranks):
            raise InputError(
                f"{self.name} gave other samples when its start was read twice, so readers cannot "
                "share it. Draw from the global generators of torch, NumPy or Python, which are "
                "seeded for you. Or give it the attribute shards_itself: True if each rank and "
                "worker gets its own samples from it, False if they may keep one in so many"
            )

    def open(self, visit: Visit, state: Any) -> OpenShard:
        dataset = _fresh_copy(self.dataset)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(visit.pass_number)
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        is_part = self.follows_workers and not self.shards_itself and state is None
        # Not `iter`: that may be the dataset itself, which each later `iter` would start again.
        records = _started_alike(dataset, visit) if is_part else islice(dataset, None)
        return OpenShard(records, lambda: copy.deepcopy(dataset.state_dict()))


class _AsWorker(Stream):
    def __init__(self, stream: PlainStream, info: _WorkerInfo) -> None:
        self.stream, self.info = stream, info

    def shard_name(self, visit: Visit) -> str:
        return self.stream.name

    def open(self, visit: Visit, state: Any) -> OpenShard:
        return self.stream.open(visit, state)

    def worker_info(self, visit: Visit) -> Any:
        return self.info


def _started_alike(dataset: Any, visit: Visit) -> Iterator[Any]:
    """All parts draw the same up to their first record, so that they shuffle files alike."""
    with globals_restored():
        seed_globals(derive_seed(str(visit.seed), "start"))
        first = list(islice(records := islice(dataset, None), 1))
    return chain(first, records)


def _fresh_copy(dataset: Any) -> Any:
    """Iterating may count, shuffle a list in place or draw from a generator: on the copy alone."""
    twin = copy.copy(dataset)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
        elif type(value) in (list, dict, set):
            vars(twin)[name] = value.copy()
    return twin


class IndexedStream(Stream):
    """A share of each pass's shuffled indices for each reader."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def shard_count(self, readers: int) -> int:
        return readers

    def shard_name(self, visit: Visit) -> str:
        return type(self.dataset).__name__

    def identity(self) -> dict[str, Any]:
        return {"the number of samples": len(self.dataset)}

    def open(self, visit: Visit, state: Any) -> OpenShard:
        order = np.arange(len(self.dataset))
        if visit.seed is not None:
            order = shuffled(len(order), keyed_random(visit.seed))
        own = order[visit.shard :: visit.shards][state or 0 :]
        return counted((self.dataset[int(index)] for index in own), state or 0)


def counted(records: Iterator[Any], first: int) -> OpenShard:
    """A shard whose state is the number of its next record."""
    given = first

    def counting() -> Iterator[Any]:
        nonlocal given
        for given, record in zip(count(first + 1), records):  # noqa: B007
            yield record

    return OpenShard(counting(), lambda: given)
