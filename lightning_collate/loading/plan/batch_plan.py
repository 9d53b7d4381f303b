"""Which samples go into which batch on which rank: a pure function of sizes, seed and epoch."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.identity import digest
from lightning_collate.loading.plan.checks import (
    as_weights,
    as_widths,
    settle_oversized,
)
from lightning_collate.loading.plan.cut import allocated_cells
from lightning_collate.loading.plan.epochs import Arranger
from lightning_collate.loading.plan.order import shuffled
from lightning_collate.loading.plan.position import Position, Shard, StepsRun
from lightning_collate.loading.plan.shards import Deal, deal_out, even_out
from lightning_collate.loading.seeding import derive_seed, keyed_random

DEFAULT_RANDOMNESS = 0.5


class Step(NamedTuple):
    """One rank's batch. `seed` keys what is drawn for the batch, `sample_seed` for its samples."""

    indices: np.ndarray
    epoch: int
    seed: int
    sample_seed: int
    is_filler: bool = False


# Lightning and Fabric leave a loader alone when its sampler is a DistributedSampler.
class BatchPlan(DistributedSampler[Any]):
    """A batch sampler that groups by size and shards itself over ranks.

    `sizes` is `(N,)` or `(N, sides)` padded widths, or the sample count if sizes do not matter.
    With `training=False` each sample comes exactly once, in the same batches on any number of
    ranks. `rank` and `world_size` default to those of `torch.distributed`, once it has started.

    >>> plan = BatchPlan([5, 90, 6, 80], batch_size=2, randomness=0)
    >>> sorted(sorted(batch) for batch in plan)
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        sizes: ArrayLike,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        training: bool = True,
        group: bool = True,
        randomness: float = DEFAULT_RANDOMNESS,
        oversized: Literal["alone", "drop", "error"] = "alone",
        weights: ArrayLike | None = None,
        steps_per_epoch: int | None = None,
        largest_first: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_count(batch_size=batch_size, max_tokens=max_tokens, steps_per_epoch=steps_per_epoch)
        if batch_size is None and max_tokens is None:
            raise InputError("set batch_size or max_tokens")
        if max_tokens is not None and np.ndim(sizes) == 0:
            raise InputError("max_tokens needs sizes: pass length_fn, or override sample_sizes")
        if not isinstance(randomness, float | Real) or not 0 <= randomness < math.inf:
            raise InputError(f"randomness must be 0 or more, not {randomness!r}")
        if steps_per_epoch is not None and weights is None:
            raise InputError("steps_per_epoch is for weighted or class-balanced sampling only")
        if weights is not None and not training:
            raise InputError("weights are for training: evaluation counts each sample once")

        widths = as_widths(sizes)
        self.sample_count = widths.shape[1]
        # DistributedSampler's own constructor would fix the rank before a process group exists.
        self._rank, self._world_size = rank, world_size
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank {self.rank} is not one of {self.num_replicas} rank(s)")
        self.seed, self.epoch, self.training = seed, 0, training
        kept = settle_oversized(widths, max_tokens, oversized, training)
        self._arranger = Arranger(
            widths,
            kept,
            None if weights is None else as_weights(weights, self.sample_count, kept),
            max_rows=int(batch_size or max_tokens or 1),
            max_tokens=max_tokens and int(max_tokens),
            group=bool(group and np.ndim(sizes) > 0),
            randomness=float(randomness),
        )
        self.widths, self.kept = widths, kept
        self._batch_size = batch_size and int(batch_size)
        self._steps_per_epoch = steps_per_epoch and int(steps_per_epoch)
        self._largest_first = bool(largest_first)
        self._weighted = weights is not None
        self.asked_epoch: int | None = None  # until a loader has acted on it
        self._reported_for = 1
        self._report_uneven_ranks()

    @property
    def shard(self) -> Shard:
        """The share that this plan yields: as given, else that of the process."""
        own = Shard.of_process()
        return Shard(own.index if self._rank is None else self._rank, self._world_size or own.count)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.shard.index

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.shard.count

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    def __len__(self) -> int:
        if self.training:
            return self._step_count(self.num_replicas)
        return max(1, len(range(self.rank, self._evaluation_batches, self.num_replicas)))

    def __iter__(self) -> Iterator[list[int]]:
        return (step.indices.tolist() for step in self.steps(Position(self.epoch)))

    def padding(self, epoch: int = 0) -> float:
        """The share of padded cells in an epoch, over all ranks."""
        deal = self._deal(epoch, self.num_replicas) if self.training else self._arranger.evaluation
        running = np.append(0, np.cumsum(deal.widths.sum(axis=0)))
        real = (running[deal.spans[:, 1]] - running[deal.spans[:, 0]]).sum()
        allocated = allocated_cells(deal.spans, deal.widths).sum()
        return float(1 - real / allocated) if allocated else 0.0

    def steps(self, position: Position) -> list[Step]:
        """This shard's batches from `position` to the end of its epoch."""
        epoch, done = position.epoch, position.done
        self._report_uneven_ranks()
        deal = self._rest_of(epoch, done) if self.training else self._arranger.evaluation
        drawn_for = epoch if self.training else "evaluation"
        sample_seed = derive_seed(self.seed, drawn_for, "samples")
        steps = []
        for start, end in deal.spans[self.rank :: self.num_replicas].tolist():
            seed = derive_seed(self.seed, drawn_for, "batch", start)
            # A sample that comes twice in an epoch must not be augmented twice alike.
            may_recur = self._weighted or start >= deal.first_repeat
            steps.append(
                Step(deal.order[start:end], epoch, seed, seed if may_recur else sample_seed)
            )
        if not steps and not self.training:
            # Lightning raises on a rank with no batch.
            steps.append(Step(deal.order[:1], epoch, sample_seed, sample_seed, is_filler=True))
        return steps

    def _rest_of(self, epoch: int, done: Sequence[StepsRun]) -> Deal:
        runs = [*done, StepsRun(self.num_replicas, 0)]
        world_size = runs[0].world_size
        deal = self._deal(epoch, world_size)
        for run in runs:
            if run.world_size != world_size:
                world_size = run.world_size
                deal = self._deal_again(deal, epoch, world_size)
            deal = deal._replace(spans=deal.spans[run.steps * world_size :])
        return deal

    def _deal(self, epoch: int, world_size: int) -> Deal:
        batches = self._step_count(world_size) * world_size
        random = keyed_random(self.seed, epoch, "plan")
        deal = self._arranger.training(batches, random)
        spares = self._spares(epoch, batches - len(deal.order))
        deal = even_out(deal, batches, spares, self._arranger.widths)
        return deal_out(deal, world_size, self._largest_first, random)

    def _deal_again(self, rest: Deal, epoch: int, world_size: int) -> Deal:
        end = rest.first_repeat
        # Only `steps_per_epoch` can leave more than an epoch holds, and those are mere draws.
        spans = rest.spans[rest.spans[:, 0] < end][: self._step_count(world_size) * world_size]
        deal = Deal(rest.order[:end], rest.widths[:, :end], spans)
        if not len(deal.spans):
            return deal
        batches = math.ceil(len(deal.spans) / world_size) * world_size
        deal = even_out(deal, batches, deal.order[deal.spans[:, 0]], self._arranger.widths)
        _warn_of_repeats(deal.repeats, "to finish this epoch")
        random = keyed_random(self.seed, epoch, "deal again")
        return deal_out(deal, world_size, self._largest_first, random)

    def _spares(self, epoch: int, count: int) -> np.ndarray:
        """Samples to repeat: each takes its turn before any takes a second."""
        kept = self._arranger.kept
        if count <= 0:
            return kept[:0]
        rota = kept[shuffled(len(kept), keyed_random(self.seed, "rota"))]
        return rota.take(np.arange(epoch * count, (epoch + 1) * count), mode="wrap")

    def _step_count(self, world_size: int) -> int:
        return self._steps_per_epoch or math.ceil(self._arranger.batch_count / world_size)

    @property
    def _evaluation_batches(self) -> int:
        return len(self._arranger.evaluation.spans)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the batches, but for the world size."""
        arranger = self._arranger
        return {
            "the number of samples": self.sample_count,
            "the sizes of the samples": digest(arranger.widths),
            "the sample weights": digest(arranger.cumulative_weights),
            "the number of oversized samples left out": self.sample_count - len(arranger.kept),
            "seed": int(self.seed),
            "batch_size": self._batch_size,
            "max_tokens": arranger.max_tokens,
            "group": arranger.group,
            "randomness": arranger.randomness,
            "steps_per_epoch": self._steps_per_epoch,
            "largest_first": self._largest_first,
        }

    def _report_uneven_ranks(self) -> None:
        if self._reported_for == self.num_replicas:
            return
        self._reported_for = self.num_replicas
        if self.training and not self._weighted:
            _warn_of_repeats(len(self) * self.num_replicas - len(self._arranger.kept), "each epoch")
        elif not self.training and (batches := self._evaluation_batches) < self.num_replicas:
            warnings.warn(
                f"{batches} evaluation batch(es) for {self.num_replicas} ranks: the other ranks "
                "get a filler batch. Leave it out of your own metrics when "
                "`batch_info.is_filler` is set, or use smaller batches.",
                stacklevel=3,
            )


def _warn_of_repeats(count: int, when: str) -> None:
    if count > 0:
        warnings.warn(
            f"{count} training sample(s) are repeated {when}, to give every rank as many steps",
            stacklevel=4,
        )
