"""Where a loader is: which share of the data it reads, and how far it has come."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed


class Shard(NamedTuple):
    """Share `index` of `count`. Ranks that hold parts of one model copy read the same share."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]

    @staticmethod
    def of_process() -> "Shard":
        """This process's rank in `torch.distributed`, if that has started."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return Shard()


class StepsRun(NamedTuple):
    """How many `steps` of an epoch ran while the data was shared among `world_size` shards."""

    world_size: int
    steps: int


@dataclass(frozen=True)
class Position:
    """The epoch, and how many steps of it ran on each world size, in order."""

    epoch: int = 0
    done: tuple[StepsRun, ...] = ()

    def as_state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "done": [list(run) for run in self.done]}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Position":
        return Position(state["epoch"], tuple(StepsRun(*run) for run in state["done"]))

    def after(self, world_size: int, steps: int) -> "Position":
        return Position(self.epoch, (*self.done, StepsRun(world_size, steps))) if steps else self
