"""Where a loader is: which share of the data it reads, and how far it has come."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch.distributed

from lightning_collate.errors import InputError

# Raised whenever the same options give other batches. Version 1 can leave a sample alone in a
# training batch where the limits do not force it.
PLAN_VERSION = 2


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
    """The epoch, and how many steps of it ran on each world size, in order.

    `version` is that of the plan which began the epoch, and so of the plan that finishes it.
    """

    epoch: int = 0
    done: tuple[StepsRun, ...] = ()
    version: int = PLAN_VERSION

    def as_state(self) -> dict[str, Any]:
        done = [list(run) for run in self.done]
        return {"epoch": self.epoch, "done": done, "version": self.version}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Position":
        done = tuple(StepsRun(*run) for run in state["done"])
        version = state.get("version", 1) if done else PLAN_VERSION
        if version > PLAN_VERSION:
            raise InputError(
                f"this epoch was begun by version {version} of the batch plan, and this release "
                f"knows up to {PLAN_VERSION}: upgrade lightning_collate"
            )
        return Position(state["epoch"], done, version)

    def after(self, world_size: int, steps: int) -> "Position":
        return replace(self, done=(*self.done, StepsRun(world_size, steps))) if steps else self
