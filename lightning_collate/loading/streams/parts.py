"""Shares a stream's shards among its readers, so that each record is read by one of them."""

from typing import NamedTuple

from lightning_collate.loading.plan.order import shuffled
from lightning_collate.loading.plan.position import Shard
from lightning_collate.loading.seeding import derive_seed, keyed_random
from lightning_collate.loading.streams.stream import Visit


class Part(NamedTuple):
    """A shard, or some of it: its records take turns among `slots`, and those in `own` are kept."""

    visit: Visit
    slots: int
    own: range

    def kept(self, position: int, count: int) -> list[int] | None:
        """Which of the `count` records from `position` on are this part's; `None` for all."""
        if len(self.own) == self.slots:
            return None
        # Staggered, or the first slot would get the odd record of every shard in every pass.
        first = position + self.visit.shard + self.visit.pass_number
        return [row for row in range(count) if (first + row) % self.slots in self.own]


def parts_of(reader: Shard, shards: int, pass_number: int, seed: int | None) -> list[Part]:
    """An equal length of the row of shards for each reader. With `seed`, the row is shuffled.

    So a reader has whole shards, and at most two that it shares with its neighbours.
    """
    order = list(range(shards))
    if seed is not None:
        seed = derive_seed(seed, "pass", pass_number)
        order = shuffled(shards, keyed_random(seed)).tolist()
    slots = reader.count
    start, end = reader.index * shards, (reader.index + 1) * shards
    return [
        Part(
            Visit(order[place], shards, pass_number, seed),
            slots,
            range(max(start - place * slots, 0), min(end - place * slots, slots)),
        )
        for place in range(start // slots, -(-end // slots))
    ]
