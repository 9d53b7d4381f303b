"""What the ranks that share a stream tell one another."""

import warnings
from typing import Any

import torch.distributed as dist

from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError
from lightning_collate.loading.plan.position import Shard
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.source import FIRST_SAMPLES
from lightning_collate.loading.streams.stream import OWN_PART, SHARD_ORDER, SHARDS, SHUFFLE_SEED


def gathered(shard: Shard, value: Any) -> dict[int, Any]:
    """Each rank's `value`. Without a process group, only this one's is known."""
    if shard.count == 1 or not (dist.is_available() and dist.is_initialized()):
        return {shard.index: value}
    return dict(from_all_ranks([(shard.index, (shard.index, value))]))


def sources_split_already(plan: StreamPlan) -> frozenset[int]:
    """The sources of which each rank was given its own part. Any other difference is refused."""
    own = plan.identity | {"num_workers": plan.readers}, [s.identity for s in plan.sources]
    ranks = list(gathered(plan.shard, own).values())
    if different := _differences([options for options, _ in ranks]):
        raise InputError(f"ranks differ in {', '.join(different)}: give every rank the same")
    split = set()
    for number, source in enumerate(plan.sources):
        identities = [sources[number] for _, sources in ranks]
        if source.identity.get(OWN_PART):
            split.add(number)
        elif different := _differences(identities):
            if not _are_parts(identities, different):
                raise InputError(
                    f"ranks differ in {', '.join(different)} of {source.name}, so their batches "
                    "would overlap: give every rank the whole stream, with the same seed"
                )
            split.add(number)
            warnings.warn(
                f"{source.name} has other samples on each rank, so it is taken to be split among "
                "the ranks already, and is not split again. If the ranks only shuffle it "
                "differently, each sample comes once a rank: give them the same seed.",
                stacklevel=2,
            )
    return frozenset(split)


def warn_of_costs(plan: StreamPlan) -> None:
    """Says before the first step what is slow or inexact about this stream."""
    for number, source in enumerate(plan.sources):
        readers = plan.reader_of(number, 0).count
        shards = source.stream.shard_count(readers)
        if shards < readers:
            warnings.warn(
                f"{source.name} has {shards} shard(s) for {readers} readers (ranks times workers). "
                f"Each sample still comes once, but is read about {readers / shards:.2g} times and "
                f"kept by one reader. To spare that, {source.stream.more_shards}.",
                stacklevel=2,
            )
        if not source.is_repeatable:
            source.stream.require_order(shards % readers > 0, plan.shard.count > 1)
        if not source.is_repeatable and plan.training:
            warnings.warn(
                f"{source.name} gave other samples when its start was read twice, so a resumed run "
                "will not get the same batches. Draw from the global generators of torch, NumPy or "
                "Python, which are seeded for you.",
                stacklevel=2,
            )


def _differences(identities: list[dict[str, Any]]) -> list[str]:
    names = {name: None for identity in identities for name in identity}
    return [name for name in names if len({repr(each.get(name)) for each in identities}) > 1]


def _are_parts(identities: list[dict[str, Any]], different: list[str]) -> bool:
    def is_distinct(name: str) -> bool:
        values = [identity[name] for identity in identities if name in identity]
        return name in different and len(set(values)) == len(values)

    if SHUFFLE_SEED in different:
        return False
    return is_distinct(SHARDS) or (SHARD_ORDER not in different and is_distinct(FIRST_SAMPLES))
