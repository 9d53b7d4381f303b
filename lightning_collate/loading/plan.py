"""Which samples go into which batch on which rank: a pure function of sizes, seed and epoch."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch.distributed
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from lightning_collate.errors import InputError
from lightning_collate.loading import cutting
from lightning_collate.loading.checks import (
    as_weights,
    as_widths,
    require_count,
    settle_oversized,
)
from lightning_collate.loading.dealing import Deal, deal_training
from lightning_collate.loading.grouping import blurred_order, shuffled, size_groups
from lightning_collate.loading.identity import digest
from lightning_collate.loading.seeding import derive_seed, keyed_random

DEFAULT_RANDOMNESS = 0.5
ATTEMPTS_TO_FIT = 8


class Step(NamedTuple):
    """One rank's batch. `seed` keys what is drawn for the batch, `sample_seed` for its samples."""

    indices: np.ndarray
    epoch: int
    seed: int
    sample_seed: int
    is_filler: bool = False


class Leg(NamedTuple):
    """A stretch of an epoch that has already run."""

    world_size: int
    steps: int


# Lightning and Fabric leave a loader alone when its sampler is a DistributedSampler.
class BatchPlan(DistributedSampler[Any]):
    """A batch sampler that groups by size and shards itself over ranks.

    `sizes` is `(N,)` or `(N, sides)` padded widths, or the sample count if sizes do not matter.
    With `training=False` each sample comes exactly once, in the same batches on any number of
    ranks. `rank` and `world_size` default to those of `torch.distributed`.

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
        if not 0 <= randomness < math.inf:
            raise InputError(f"randomness must be 0 or more, not {randomness!r}")
        if steps_per_epoch is not None and weights is None:
            raise InputError("steps_per_epoch is for weighted or class-balanced sampling only")
        if weights is not None and not training:
            raise InputError("weights are for training: evaluation counts each sample once")

        widths = as_widths(sizes)
        self.sample_count = widths.shape[1]
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        super().__init__(range(self.sample_count), world_size, rank, training, seed)  # type: ignore[arg-type]

        self.max_tokens = max_tokens
        self.training = training
        self._batch_size = batch_size
        self._max_rows = batch_size or max_tokens or 1
        self._group = group and np.ndim(sizes) > 0
        self._randomness = randomness
        self._steps_per_epoch = steps_per_epoch
        self._largest_first = largest_first
        self._widths = widths
        self._kept = settle_oversized(widths, max_tokens, oversized, training)
        self._cumulative_weights = None
        if weights is not None:
            self._cumulative_weights = as_weights(weights, self.sample_count, self._kept)
        self._report_uneven_ranks()

    def __len__(self) -> int:
        if self.training:
            return self._step_count(self.num_replicas)
        return max(1, len(range(self.rank, len(self._evaluation.spans), self.num_replicas)))

    def __iter__(self) -> Iterator[list[int]]:
        return (step.indices.tolist() for step in self._steps(self.epoch))

    def padding(self, epoch: int = 0) -> float:
        """The share of padded cells in an epoch, over all ranks."""
        deal = self._deal(epoch, self.num_replicas) if self.training else self._evaluation
        widths = self._widths[:, deal.order]
        running = np.append(0, np.cumsum(widths.sum(axis=0)))
        real = (running[deal.spans[:, 1]] - running[deal.spans[:, 0]]).sum()
        allocated = cutting.allocated_cells(deal.spans, widths).sum()
        return float(1 - real / allocated) if allocated else 0.0

    def _steps(self, epoch: int, done: Sequence[Leg] = ()) -> list[Step]:
        """This rank's batches in what is left of an epoch after the legs in `done`."""
        deal = self._rest_of(epoch, done) if self.training else self._evaluation
        drawn_for = epoch if self.training else "evaluation"
        sample_seed = derive_seed(self.seed, drawn_for, "samples")
        steps = []
        for start, end in deal.spans[self.rank :: self.num_replicas].tolist():
            seed = derive_seed(self.seed, drawn_for, "batch", start)
            # A sample that comes twice in an epoch must not be augmented twice alike.
            may_recur = self._cumulative_weights is not None or start >= deal.first_repeat
            steps.append(
                Step(deal.order[start:end], epoch, seed, seed if may_recur else sample_seed)
            )
        if not steps and not self.training:
            # Lightning raises on a rank with no batch.
            steps.append(Step(deal.order[:1], epoch, sample_seed, sample_seed, is_filler=True))
        return steps

    def _rest_of(self, epoch: int, done: Sequence[Leg]) -> Deal:
        legs = [*done, Leg(self.num_replicas, 0)]
        world_size = legs[0].world_size
        deal = self._deal(epoch, world_size)
        for leg in legs:
            if leg.world_size != world_size:
                world_size = leg.world_size
                deal = self._deal_again(deal, epoch, world_size)
            deal = Deal(deal.order, deal.spans[leg.steps * world_size :], deal.first_repeat)
        return deal

    def _deal_again(self, rest: Deal, epoch: int, world_size: int) -> Deal:
        spans = rest.spans[rest.spans[:, 0] < rest.first_repeat]
        order = rest.order[: rest.first_repeat]
        if not len(spans):
            return Deal(order, spans, rest.first_repeat)
        batches = math.ceil(len(spans) / world_size) * world_size
        _warn_of_repeats(batches - int(np.diff(spans).sum()), "to finish this epoch")
        return deal_training(
            order,
            spans,
            self._widths,
            batches=batches,
            world_size=world_size,
            spares=order[spans[:, 0]],
            largest_first=self._largest_first,
            random=keyed_random(self.seed, epoch, "deal again"),
        )

    def _deal(self, epoch: int, world_size: int) -> Deal:
        batches = self._step_count(world_size) * world_size
        random = keyed_random(self.seed, epoch, "plan")
        if self._cumulative_weights is None:
            order, spans = self._arrange_within(batches, random)
        else:
            draws = math.ceil(batches * self._mean_rows)
            order, spans = self._arrange(self._draw(draws, random), random)
            spans = spans[shuffled(len(spans), random)[:batches]]
        return deal_training(
            order,
            spans,
            self._widths,
            batches=batches,
            world_size=world_size,
            spares=self._spares(epoch, batches - len(order)),
            largest_first=self._largest_first,
            random=random,
        )

    def _spares(self, epoch: int, count: int) -> np.ndarray:
        """Samples to repeat: each takes its turn before any takes a second."""
        if count <= 0:
            return self._kept[:0]
        rota = self._kept[shuffled(len(self._kept), keyed_random(self.seed, "rota"))]
        return rota.take(np.arange(epoch * count, (epoch + 1) * count), mode="wrap")

    def _arrange_within(
        self, batches: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        for _ in range(ATTEMPTS_TO_FIT):
            order, spans = self._arrange(self._kept, random)
            if len(spans) <= batches:
                return order, spans
        return self._probe(0)  # it fits: the batch count was taken from it

    def _arrange(
        self, samples: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._group:
            rows = self._rows_like(samples)
            order = samples[blurred_order(self._groups[samples], rows, self._randomness, random)]
        else:
            order = samples[shuffled(len(samples), random)]
        return order, self._cut(order)

    def _cut(self, order: np.ndarray) -> np.ndarray:
        if self.max_tokens is not None:
            return cutting.cut_by_budget(self._widths[:, order], self.max_tokens, self._max_rows)
        if self._cumulative_weights is None:
            return self._fixed_spans
        return cutting.cut_by_rows(len(order), self._max_rows)

    def _rows_like(self, samples: np.ndarray) -> float | np.ndarray:
        """How many rows a batch of samples like each of these has."""
        if self.max_tokens is None:
            return self._max_rows
        cells = np.maximum(self._widths.sum(axis=0, dtype=np.float32)[samples], 1)
        return np.clip(self.max_tokens / cells, 1, self._max_rows)

    def _draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        assert self._cumulative_weights is not None
        draws = np.sort(random.random(count))  # sorted, the search runs through memory once
        return self._kept[self._cumulative_weights.searchsorted(draws, side="right")]

    def _probe(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """An arrangement that depends on no seed, to settle the batch count."""
        random = keyed_random("probe", number)
        if self._cumulative_weights is None:
            return self._arrange(self._kept, random)
        return self._arrange(self._draw(len(self._kept), random), random)

    def _step_count(self, world_size: int) -> int:
        return self._steps_per_epoch or math.ceil(self._batch_count / world_size)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that decides the batches, but for the world size."""
        return {
            "the number of samples": self.sample_count,
            "the sizes of the samples": digest(self._widths),
            "the sample weights": digest(self._cumulative_weights),
            "the number of oversized samples left out": self.sample_count - len(self._kept),
            "seed": int(self.seed),
            "batch_size": self._batch_size and int(self._batch_size),
            "max_tokens": self.max_tokens and int(self.max_tokens),
            "group": bool(self._group),
            "randomness": float(self._randomness),
            "steps_per_epoch": self._steps_per_epoch and int(self._steps_per_epoch),
            "largest_first": bool(self._largest_first),
        }

    @cached_property
    def _batch_count(self) -> int:
        """Lightning reads `len()` once, so every epoch is cut to this count."""
        if self.max_tokens is None:
            return len(self._cut(self._kept))
        probes = min(ATTEMPTS_TO_FIT, 1 + 100_000 // len(self._kept))
        most = max(len(self._probe(number)[1]) for number in range(probes))
        return min(most + most // 200, len(self._kept))

    @cached_property
    def _mean_rows(self) -> float:
        return self._max_rows if self.max_tokens is None else len(self._kept) / self._batch_count

    @cached_property
    def _groups(self) -> np.ndarray:
        return size_groups(self._widths, float(np.mean(self._rows_like(self._kept))))

    @cached_property
    def _by_size(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    @cached_property
    def _fixed_spans(self) -> np.ndarray:
        spans = cutting.cut_by_rows(self.sample_count, self._max_rows)
        if not self._group:
            return spans
        return cutting.cut_off_outliers(spans, self._widths[:, self._by_size])

    @cached_property
    def _evaluation(self) -> Deal:
        order = self._by_size if self._group else self._kept
        spans = self._cut(order)
        if self._group:  # or `limit_val_batches` would see only the shortest samples
            spans = spans[shuffled(len(spans), keyed_random("evaluation"))]
        return Deal(order, spans, len(order))

    def _report_uneven_ranks(self) -> None:
        if self.training and self._cumulative_weights is None:
            _warn_of_repeats(len(self) * self.num_replicas - len(self._kept), "each epoch")
        elif not self.training and len(self._evaluation.spans) < self.num_replicas:
            warnings.warn(
                f"{len(self._evaluation.spans)} evaluation batch(es) for {self.num_replicas} "
                "ranks: the other ranks get a filler batch. Leave it out of your own metrics when "
                "`batch_info.is_filler` is set, or use smaller batches.",
                stacklevel=3,
            )


def _warn_of_repeats(count: int, when: str) -> None:
    if count > 0:
        warnings.warn(
            f"{count} training sample(s) are repeated {when}, so that every rank has as many steps",
            stacklevel=4,
        )
