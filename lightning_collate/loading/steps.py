"""The steps of an epoch: whose share they are, how far a loader has come, and what each holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.distributed

from lightning_collate.errors import InputError

# Raised whenever the same options give other batches. Version 1 can leave a sample alone in a
# training batch where the limits do not force it, and versions 1 and 2 pad to a far outlier.
PLAN_VERSION = 3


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


class Step(NamedTuple):
    """One rank's batch.

    Attributes:
        indices: The dataset indices of its samples.
        epoch: The epoch that it belongs to.
        seed: Seeds what is drawn for the whole batch, such as MixUp.
        sample_seed: With a sample's index, seeds what is drawn for that sample.
        is_filler: The batch only keeps a rank in step, and must not count in any score.
        units: The sum of its samples' `loss_counts`; 0 for a filler.
        units_of_all: The units of all shards' batches in this step.
        mean_units: Where steps are grouped, the units of the epoch's mean batch; else 0.
        draws: In a global batch, each sample's place in the epoch, which seeds its augmentation.
    """

    indices: np.ndarray
    epoch: int
    seed: int
    sample_seed: int
    is_filler: bool = False
    units: int = 0
    units_of_all: int = 0
    mean_units: float = 0
    draws: np.ndarray | None = None


def _one() -> float:
    return 1.0


class BatchInfo:
    """`datamodule.batch_info`, or `loader.batch_info`.

    Attributes:
        indices: The dataset index of each sample.
        is_filler: The batch only keeps this rank in step, and must not count in any score.
        loss_scale: Multiply the batch's mean loss by it. Once ranks and accumulated batches are
            averaged, the gradient is that of the mean over all units of the optimiser step.
            Grouped steps also weigh as much as they have units. It is 1 where a Trainer applies
            it for you, as with `global_batch_size`.
    """

    def __init__(self, step: Step, loss_scale: Callable[[], float] = _one) -> None:
        self.step = step
        self.is_scale_read = False
        self._loss_scale = loss_scale
        self.kept_share = 1.0  # of its planned units, where a collator leaves samples out

    def of_rows(self, step: Step) -> "BatchInfo":
        """The same for the samples of `step`. Each unit that is left weighs as was planned."""
        planned = self.step
        share = step.units / planned.units if planned.units else 1.0

        def scale() -> float:
            if self._loss_scale is _one:  # Nothing is trained, or the Trainer applies it.
                return 1.0
            whole = self._loss_scale()
            # A batch that is all of its step is the mean of whatever it has.
            is_whole_step = whole == 1 and planned.units == planned.units_of_all and step.units
            return 1.0 if is_whole_step else whole * share

        info = BatchInfo(step, scale)
        info.kept_share = share
        return info

    @property
    def indices(self) -> list[int]:
        return self.step.indices.tolist()

    @property
    def is_filler(self) -> bool:
        return self.step.is_filler

    @property
    def loss_scale(self) -> float:
        self.is_scale_read = True
        return self._loss_scale()

    def __reduce__(self) -> tuple[type, tuple[Step]]:
        return BatchInfo, (self.step,)

    def __repr__(self) -> str:
        return f"BatchInfo(indices={self.indices}, is_filler={self.is_filler})"


def loss_scale(step: Step, window: Sequence[Step], shards: int, accumulated: int) -> float:
    """Undoes the division by `shards` and `accumulated`, which a short last window gets too."""
    if step.mean_units:
        return step.units / step.mean_units
    return step.units * shards * accumulated / max(1, sum(each.units_of_all for each in window))
