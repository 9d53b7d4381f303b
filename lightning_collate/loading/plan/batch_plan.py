"""Which samples go into which batch on which rank: a pure function of sizes, seed and epoch."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from lightning_collate.core.measure import Allocation
from lightning_collate.core.rows import RowLength, for_each_side
from lightning_collate.errors import FillerBatchWarning, InputError, Setting, require_count
from lightning_collate.loading.callers import is_read_by_lightning, is_sharded_by_accelerate
from lightning_collate.loading.identity import LOSS_COUNTS, digest
from lightning_collate.loading.mixture import Mixture, Quotas
from lightning_collate.loading.plan.balancing import (
    even_evaluation,
    in_steps,
    lend_to_lone,
    split_to_count,
    with_repeats,
)
from lightning_collate.loading.plan.cost import Batches, Cost, RowCost, SummedCost, sample_counts
from lightning_collate.loading.plan.epochs import EpochBatcher
from lightning_collate.loading.plan.global_batches import GlobalBatcher
from lightning_collate.loading.plan.outliers import minding_outliers
from lightning_collate.loading.plan.row_packing import RowBatcher
from lightning_collate.loading.seeding import derive_seed, keyed_random, shuffled
from lightning_collate.loading.steps import PLAN_VERSION, Position, Shard, Step, StepsRun
from lightning_collate.loading.torch_internals import first_ranks_value

DEFAULT_RANDOMNESS = 0.5
WEIGHS_STEPS = "the weighing of steps"  # in a plan's identity

# The seeds that this process's plans have taken from `seed_everything` on several ranks, in turn.
_inherited_seeds: list[int] = []


# Lightning and Fabric leave a loader alone when its sampler is a DistributedSampler.
class BatchPlan(DistributedSampler[Any]):
    """A batch sampler that groups by size and shards itself over ranks.

    Iterating gives this rank's batches of the current epoch, as lists of dataset indices; call
    `set_epoch` for the next one. `len()` is the same in every epoch and on every rank, and each
    sample comes once an epoch unless `weights` are given. A training batch holds a single sample
    only where the limits or too few samples force that, or if it is a far outlier: one of over
    2,048 cells, and over 16 times those of nearly all others.

    Args:
        sizes: Each sample's padded width, `(N,)`, or one for each padded field, `(N, sides)`.
            The sample count will do if sizes do not matter.
        real_sizes: The samples' own sizes, where the collator rounds them up to `sizes`. They
            change no batch, and only make `padding` count the rounding too.
        allocation: A DataModule's way to tell what its collator's recipes make of `real_sizes`.
            It is called under `max_tokens`, and by `padding`.
        batch_size: The most samples in a batch; with `row_length`, the most rows.
        global_batch_size: The samples of one optimiser step, over all ranks. They are a random
            draw that depends on the seed and epoch alone, and are cut by size into a micro-batch
            for each rank and accumulation. `batch_size` is then their mean size at most, and
            decides `accumulate_grad_batches`. It does not go with `max_tokens`.
        max_tokens: The most cells that a batch allocates, over all sides. Set this, `batch_size`
            or both.
        cost: How cells are counted. "padded" is the samples times the sum of the widest on each
            side. "summed", for chained and packed fields, is the sum of the sizes.
        row_length: Let samples share rows of this length: one number, or one for each side. Rows
            are packed anew each epoch, and a batch lists its samples row after row. Give the
            collator the same `row_length`. The cells are then the rows times their length.
        training: False gives the same batches in every epoch, with each sample exactly once.
        group: Put samples of similar size together. False gives random batches in training,
            and the input order in evaluation. With `row_length`, True packs the rows full, and
            False fills them in that order. With `global_batch_size`, False cuts a step without
            regard to size. The default is True, unless a Trainer's model has BatchNorm.
        randomness: How far a sample may stray from its place in the size order, in batches.
        oversized: What happens to a sample that exceeds `max_tokens` alone, or `row_length`: a
            batch of its own, being left out of training, or an error. The first two warn.
        weights: `(N,)`. Draw training samples with replacement, in proportion to these. Or the
            `Mixture` that is the dataset: each source then gets exactly its share.
        loss_counts: `(N,)`, the units that each sample adds to a mean loss, such as its label
            tokens; 1 by default. `batch_info.loss_scale` is worked out from them.
        steps_per_epoch: The length of an epoch, with `weights`, in batches or global batches.
        drop_last: In training, give full batches alone, and as many on each rank. The samples that
            are left over differ in each epoch. It needs `batch_size`, and no `max_tokens`.
        largest_first: Start each epoch with its costliest step, to run out of memory at once.
        seed: Decides the batches of every epoch. It must be the same on all ranks. By default
            it is `seed_everything`'s, else 0.
        rank: Which share to yield. By default the rank in `torch.distributed`, or 0.
        world_size: The number of shares. By default that of `torch.distributed`, or 1.

    Attributes:
        sample_count: The number of samples in the dataset.
        widths: The sizes, int32 `(sides, N)`.
        real_widths: The real sizes in that shape, or `None` if the plan has only a sample count.
        cost: The cost rule.
        loss_counts: As given, or `None`.
        kept: The indices of the samples that are batched: all but those that were dropped.
        asked_epoch: The epoch given to `set_epoch`, until a loader has started it.

    Raises:
        InputError: If a size, a weight or an option is not valid.

    Examples:
        >>> plan = BatchPlan([5, 90, 6, 80], batch_size=2, randomness=0)
        >>> sorted(sorted(batch) for batch in plan)
        [[0, 2], [1, 3]]
        >>> plan = BatchPlan([5, 90, 10, 95], batch_size=1, row_length=100)
        >>> sorted(sorted(batch) for batch in plan), plan.padding()
        ([[0, 3], [1, 2]], 0.0)
    """

    def __init__(
        self,
        sizes: ArrayLike,
        *,
        real_sizes: ArrayLike | None = None,
        allocation: Callable[[], Allocation] | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        max_tokens: int | None = None,
        cost: Literal["padded", "summed"] = "padded",
        row_length: RowLength | None = None,
        training: bool = True,
        group: bool | None = None,
        randomness: float = DEFAULT_RANDOMNESS,
        oversized: Literal["alone", "drop", "error"] = "alone",
        weights: ArrayLike | Mixture | Quotas | None = None,
        loss_counts: ArrayLike | None = None,
        steps_per_epoch: int | None = None,
        drop_last: bool = False,
        largest_first: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_count(batch_size=batch_size, max_tokens=max_tokens, steps_per_epoch=steps_per_epoch)
        require_global_batch(global_batch_size, max_tokens)
        if batch_size is None and max_tokens is None:
            batch_size = None if training else global_batch_size
        if not (batch_size or max_tokens or global_batch_size):
            raise InputError(f"set {Setting('batch_size')} or {Setting('max_tokens')}")
        sized = {"max_tokens": max_tokens, "row_length": row_length, "cost": cost != "padded"}
        if (option := next(filter(sized.get, sized), None)) and np.isscalar(sizes):
            raise InputError(f"{option} needs sizes: pass sizes=, or override sample_sizes")
        require_options(randomness, oversized)
        if row_length is not None and randomness != DEFAULT_RANDOMNESS:
            warnings.warn("randomness has no effect with row_length: rows are random", stacklevel=2)
        if steps_per_epoch is not None and weights is None:
            raise InputError("steps_per_epoch is for weighted or class-balanced sampling only")
        if weights is not None and not training:
            raise InputError("weights are for training: evaluation counts each sample once")

        self.widths = widths = as_widths(sizes)
        self.real_widths = widths if np.ndim(sizes) else None
        if real_sizes is not None:
            self.real_widths = as_real_widths(real_sizes, widths)
        self.sample_count = widths.shape[1]
        # DistributedSampler's own constructor would fix the rank before a process group exists.
        self._rank, self._world_size = rank, world_size
        self._followed: Shard | None = None
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank {self.rank} is not one of {self.num_replicas} rank(s)")
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.epoch, self.training = 0, training
        self._has_own_seed, self._allocation = seed is not None, allocation
        axes = allocation().axes if allocation and (max_tokens or global_batch_size) else ()
        self.cost = as_cost(
            cost, row_length, batch_size or global_batch_size, max_tokens, len(widths), axes
        )
        self.global_batch_size = int(global_batch_size) if global_batch_size and training else None
        if self.global_batch_size and oversized == "alone" and self.cost.oversized(widths).any():
            raise InputError(
                f"a sample of {widths.max()} is longer than a row, and a global batch cannot give "
                f"it a batch of its own: raise {Setting('row_length')}, or set "
                f"{Setting('oversized', 'drop')}"
            )
        self.kept = kept = kept_samples(widths, self.cost, oversized, training)
        if isinstance(weights, Mixture):
            tokens = widths.sum(axis=0) if np.ndim(sizes) else None
            weights = Quotas(weights, weights.source_numbers(), tokens)
        self.quotas = weights if isinstance(weights, Quotas) else None
        if isinstance(weights, Quotas):
            weights = weights.restrict_to(kept, self.sample_count)
        self._cumulative_weights = None
        if weights is not None:
            self._cumulative_weights = as_weights(weights, self.sample_count, kept)
        self._asked_group, self._has_sizes = group, bool(np.ndim(sizes))
        self._least_samples = 2 if group else 1  # Whoever insists may have BatchNorm.
        self._randomness, self._weighs_steps = float(randomness), True
        self.loss_counts = None
        if loss_counts is not None:
            self.loss_counts = as_loss_counts(loss_counts, self.sample_count)
        self._max_tokens = max_tokens and int(max_tokens)
        self._batch_size = batch_size and int(batch_size)
        self._steps_per_epoch = steps_per_epoch and int(steps_per_epoch)
        self._largest_first = bool(largest_first)
        self._weighted = weights is not None
        self.asked_epoch: int | None = None
        self._evaluations: dict[int, Batches] = {}
        self._reported_for = 1
        self.drop_last = bool(drop_last and training)
        if self.drop_last:
            require_full_batches(max_tokens, bool(self.cost.oversized(widths[:, kept]).any()))
        self._use_grouping(group is None or bool(group))
        self._report_uneven_ranks()

    @property
    def shard(self) -> Shard:
        """The share that this plan yields: as given, else that of the process."""
        own = self._followed or Shard.of_process()
        return Shard(own.index if self._rank is None else self._rank, self._world_size or own.count)

    def follow(self, shard: Shard) -> bool:
        """Take a Trainer's shard for the process's. Returns False if the plan was given its own."""
        self._followed = shard
        return self._rank is None and self._world_size is None

    @property
    def sampler(self) -> "BatchPlan":
        """Lightning and accelerate call `set_epoch` on a batch sampler's `sampler`."""
        return self

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.shard.index

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.shard.count

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass yields."""
        self.epoch = self.asked_epoch = epoch

    @property
    def accumulate_grad_batches(self) -> int | None:
        """The micro-batches of a global batch on each rank; `None` without `global_batch_size`."""
        return self._global.accumulation(self.num_replicas) if self._global else None

    def avoid_grouping(self) -> bool:
        """For a model with BatchNorm: stop grouping, unless that was asked for. Says if it did."""
        is_open = self._asked_group is None and not isinstance(self.cost, RowCost)
        if stops := is_open and self.training and self._batcher.group:
            self._use_grouping(False)
        return stops

    def continue_from(self, identity: dict[str, Any]) -> None:
        """Go on as a stored run began, in all that this plan was not told."""
        if not self._has_own_seed and identity.get("seed") == 0:
            self.seed, self._has_own_seed = 0, True
        if self._asked_group is None and "group" in identity:
            self._asked_group = identity["group"]
            self._use_grouping(identity["group"])
        self._weighs_steps = WEIGHS_STEPS in identity

    def __len__(self) -> int:
        if self.training:
            return self._step_count(self.num_replicas)
        return math.ceil(len(self._evaluation().spans) / self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        if self.num_replicas > 1 and is_sharded_by_accelerate():
            raise InputError(
                "accelerator.prepare() would share out batches that the plan has shared out "
                "already, and lose samples. Leave the loader out of prepare(), and move each batch "
                "with accelerate.utils.send_to_device: see docs/other-trainers.md"
            )
        if self._global and is_read_by_lightning():
            raise InputError(
                "a DataLoader cannot weigh the micro-batches of global_batch_size: use "
                "PlannedLoader(dataset, plan) in its place"
            )
        # A generator: Lightning calls `iter` before `set_epoch`.
        yield from (step.indices.tolist() for step in self.steps(Position(self.epoch)))

    def padding(self, epoch: int = 0) -> float | None:
        """The share of padded cells in an epoch, over all ranks; `None` if there are no sizes."""
        if self.real_widths is None:
            return None
        kept, widths, cost, stated = self.real_widths, self.widths, self.cost, None
        if self._allocation is not None:
            recipes = self._allocation()
            kept, widths = recipes.kept(kept), recipes.widths(kept)
            cost, stated = replace(cost, axes=recipes.axes), recipes.real_cells
        batches, cells = self._rest_of(Position(epoch)), cost.row_cells(kept)
        real = batches.sums((np.minimum(cells, stated()) if stated else cells)[batches.order]).sum()
        allocated = cost.cells(batches.spans, widths[:, batches.order]).sum()
        return float(1 - real / allocated) if allocated else 0.0

    def samples_of(self, epoch: int) -> np.ndarray:
        """The dataset indices of an epoch's batches, over all ranks."""
        order, _, spans, _ = self._rest_of(Position(epoch))
        return np.concatenate([order[start:end] for start, end in spans.tolist()])

    def shape_of(self, indices: ArrayLike) -> tuple[int, list[int]]:
        """The rows that the cost rule counts for a batch, and their width on each side."""
        widths = self.widths[:, np.asarray(indices)]
        rows, sides = self.cost.shapes(np.array([[0, widths.shape[1]]]), widths)
        return int(rows[0]), sides[:, 0].tolist()

    def steps(self, position: Position) -> list[Step]:
        """This shard's batches from `position` to the end of its epoch."""
        epoch = position.epoch
        self._report_uneven_ranks()
        self._require_one_seed()
        batches, draws = (
            self._global_rest(position) if self._global else (self._rest_of(position), None)
        )
        drawn_for = epoch if self.training else "evaluation"
        sample_seed = derive_seed(self.seed, drawn_for, "samples")
        rank, ranks = self.shard
        units = self._units(batches)
        own, of_all = units[:, rank].tolist(), units.sum(axis=1).tolist()
        steps: list[Step] = []
        mean = self._mean_units(position, units)
        for number, (start, end) in enumerate(batches.spans[rank::ranks].tolist()):
            seed = derive_seed(self.seed, drawn_for, "batch", start)
            # A sample that comes twice in an epoch must not be augmented twice alike.
            may_recur = self._weighted or start >= batches.first_repeat
            indices, seeds = batches.order[start:end], (seed, seed if may_recur else sample_seed)
            counts = own[number], of_all[number], mean
            if draws is None:
                steps.append(Step(indices, epoch, seeds[0], seeds[1], False, *counts))
            else:
                is_filler = start >= batches.first_repeat
                steps.append(
                    Step(indices, epoch, seed, sample_seed, is_filler, *counts, draws[start:end])
                )
        if len(steps) < len(units):
            # An evaluation step may sync, and Lightning raises on a rank with no batch.
            seeds = sample_seed, sample_seed
            steps.append(Step(batches.order[:1], epoch, *seeds, True, 0, of_all[-1]))
        return steps

    def _units(self, batches: Batches) -> np.ndarray:
        """The counted units of each batch, `(steps, ranks)`; 0 where a rank gets a filler."""
        units = sample_counts(batches.spans)
        if self.loss_counts is not None:
            units = batches.sums(self.loss_counts[batches.order])
        if self._global:
            units = units * (batches.spans[:, 0] < batches.first_repeat)
        return np.pad(units, (0, -len(units) % self.num_replicas)).reshape(-1, self.num_replicas)

    def _mean_units(self, position: Position, units: np.ndarray) -> float:
        """Of the whole epoch's batches, where steps are to weigh as much as they have units."""
        if WEIGHS_STEPS not in self.identity:
            return 0
        if position.done:
            units = self._units(self._rest_of(replace(position, done=())))
        return float(units.mean())

    def _use_grouping(self, group: bool) -> None:
        kind = RowBatcher if isinstance(self.cost, RowCost) else EpochBatcher
        group = group and self._has_sizes
        self._batcher = self._batcher_before_version_3 = kind(
            self.widths, self.kept, self._cumulative_weights, self.cost, group, self._randomness
        )
        minding = (
            self.cost if self.drop_last else minding_outliers(self.cost, self.widths, self.kept)
        )
        if minding is not self.cost:
            self._batcher = replace(self._batcher, cost=minding)
        self._global = None
        if self.global_batch_size:
            mean_size: float | None = self._batch_size
            if mean_size and isinstance(self.cost, RowCost):  # It counts rows.
                mean_size /= (self.widths[:, self.kept].mean(axis=1) / self.cost.row_length).max()
            size, least = self.global_batch_size, self._least_samples
            self._global = GlobalBatcher(self.widths, self.cost, size, mean_size, group, least)

    def _global_rest(self, position: Position) -> tuple[Batches, np.ndarray]:
        """The micro-batches from `position` on, and each sample's place in the epoch's draw."""
        assert self._global is not None
        size, ranks = self._global.size, self.num_replicas
        random = keyed_random(self.seed, position.epoch, "global batches")
        count = self._steps_per_epoch * size if self._steps_per_epoch else len(self.kept)
        if self.quotas:
            drawn = self.quotas.draw(self.seed, position.epoch, count)
        else:
            drawn = self._batcher.draw(count, random) if self._weighted else self.kept
        drawn = drawn[shuffled(count, random)]
        if self.drop_last:
            drawn = drawn[: count - count % size]
        if self._largest_first and (whole := count // size):
            step = self.cost.row_cells(self.widths[:, drawn[: whole * size]]).argmax() // size
            steps = drawn[: whole * size].reshape(whole, size)
            steps[[0, step]] = steps[[step, 0]]
        batches, draws = self._global.batches(drawn, ranks)
        # A step that other ranks had only begun comes again: its gradients are in no checkpoint.
        taken, before = 0, ranks
        for run in (*position.done, StepsRun(ranks, 0)):
            if run.world_size != before:
                done = taken // self._global.accumulation(before)
                taken, before = done * self._global.accumulation(run.world_size), run.world_size
            taken += run.steps
        return batches._replace(spans=batches.spans[taken * ranks :]), draws

    def _rest_of(self, position: Position) -> Batches:
        """The batches of all ranks from `position` to the end of its epoch."""
        if not self.training:
            return self._evaluation()
        if self._global:
            return self._global_rest(position)[0]
        runs = [*position.done, StepsRun(self.num_replicas, 0)]
        world_size = runs[0].world_size
        batches = self._whole_epoch(position, world_size)
        for run in runs:
            if run.world_size != world_size:
                world_size = run.world_size
                batches = self._reshard(batches, position, world_size)
            batches = batches._replace(spans=batches.spans[run.steps * world_size :])
        return batches

    def _evaluation(self) -> Batches:
        ranks = self.num_replicas
        if ranks not in self._evaluations:
            batches = even_evaluation(self._batcher.evaluation, ranks, self._batcher.cost)
            if not self._batcher.group:
                in_order = np.argsort(batches.order[batches.spans[:, 0]])
                batches = batches._replace(spans=batches.spans[in_order])
            self._evaluations[ranks] = batches
        return self._evaluations[ranks]

    def _whole_epoch(self, position: Position, world_size: int) -> Batches:
        count = self._step_count(world_size, position.version) * world_size
        random = keyed_random(self.seed, position.epoch, "plan")
        draw = partial(self.quotas.draw, self.seed, position.epoch) if self.quotas else None
        if self.drop_last:
            batches = self._batcher.full_batches(count, random, draw)
            return in_steps(batches, world_size, self.cost, self._largest_first, random)
        batches = self._batcher_of(position.version).training(count, random, position.version, draw)
        spares = self._samples_to_repeat(position.epoch, count - len(batches.order))
        batches = self._cut_to_count(batches, count, spares, position.version)
        return in_steps(batches, world_size, self.cost, self._largest_first, random)

    def _reshard(self, rest: Batches, position: Position, world_size: int) -> Batches:
        """Share the rest of an epoch among another number of ranks."""
        end = rest.first_repeat
        # With `steps_per_epoch`, fewer ranks need fewer draws: the surplus is left out.
        most = self._step_count(world_size, position.version) * world_size
        spans = rest.spans[rest.spans[:, 0] < end][:most]
        if self.drop_last:
            return rest._replace(spans=spans[: len(spans) - len(spans) % world_size])
        batches = Batches(rest.order[:end], rest.widths[:, :end], spans)
        if not len(spans):
            return batches
        count = math.ceil(len(spans) / world_size) * world_size
        batches = self._cut_to_count(batches, count, batches.order[spans[:, 0]], position.version)
        _warn_of_repeats(batches.repeats, "to finish this epoch")
        random = keyed_random(self.seed, position.epoch, "deal again")
        return in_steps(batches, world_size, self.cost, self._largest_first, random)

    def _cut_to_count(
        self, batches: Batches, count: int, spares: np.ndarray, version: int
    ) -> Batches:
        """Exactly `count` batches. With fewer samples than that, some of `spares` are repeated."""
        cost = self._batcher_of(version).cost
        if version > 1:
            batches = split_to_count(batches, count, cost, least=4)
        batches = split_to_count(batches, count, cost)
        if missing := count - len(batches.spans):
            return with_repeats(batches, np.resize(spares, missing), self.widths)
        return lend_to_lone(batches, cost) if version > 1 else batches

    def _samples_to_repeat(self, epoch: int, count: int) -> np.ndarray:
        """Over the epochs, every sample is repeated once before any is repeated twice."""
        if count <= 0:
            return self.kept[:0]
        queue = self.kept[shuffled(len(self.kept), keyed_random(self.seed, "rota"))]
        return queue.take(np.arange(epoch * count, (epoch + 1) * count), mode="wrap")

    def _step_count(self, world_size: int, version: int = PLAN_VERSION) -> int:
        if self.drop_last and not self._steps_per_epoch:
            if self._global:
                steps = len(self.kept) // self._global.size * self._global.accumulation(world_size)
            else:
                steps = self._batcher.full_batch_count // world_size
            if not steps:
                raise InputError(
                    f"{len(self.kept)} samples fill no step on {world_size} rank(s): lower "
                    f"{Setting('batch_size')}, or set {Setting('drop_last', False)}"
                )
            return steps
        if self._global:
            steps = self._steps_per_epoch or math.ceil(len(self.kept) / self._global.size)
            return steps * self._global.accumulation(world_size)
        if self._steps_per_epoch:
            return self._steps_per_epoch
        return math.ceil(self._batcher_of(version).batch_count(version) / world_size)

    def _batcher_of(self, version: int) -> EpochBatcher:
        return self._batcher if version >= 3 else self._batcher_before_version_3

    def _require_one_seed(self) -> None:
        """`seed_everything(seed + rank)` is common, and would make the ranks' batches overlap."""
        if self._has_own_seed or not self.training or self.num_replicas == 1:
            return
        if _inherited_seeds[-1:] != [self.seed]:
            key = f"lightning_collate/seed/{len(_inherited_seeds)}"
            if (other := first_ranks_value(key, str(self.seed))) != str(self.seed):
                raise InputError(
                    f"ranks differ in the seed of seed_everything, {self.seed} and {other}, so "
                    "their batches would overlap: give BatchPlan the same seed= on every rank"
                )
            _inherited_seeds.append(self.seed)

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that decides the batches, except the world size. A resume compares it."""
        identity = self._identity_of_batching | {
            "group": self._batcher.group,
            "seed": int(self.seed),
        }
        may_weigh = self.training and self._weighs_steps and not self._global
        if may_weigh and are_steps_by_size(self.cost, self._batcher.group):
            identity[WEIGHS_STEPS] = True
        return identity

    @cached_property
    def _identity_of_batching(self) -> dict[str, Any]:
        if_set = {
            "cost": "summed" if isinstance(self.cost, SummedCost) else None,
            "row_length": self.cost.limit[1] if isinstance(self.cost, RowCost) else None,
            "global_batch_size": self.global_batch_size,
            "drop_last": self.drop_last,
            LOSS_COUNTS: digest(self.loss_counts),
            **(self.quotas.mixture.identity() if self.quotas else {}),
        }
        return {name: value for name, value in if_set.items() if value} | {
            "the number of samples": self.sample_count,
            "the sizes of the samples": digest(self.widths),
            "the sample weights": digest(self._cumulative_weights),
            "the number of oversized samples left out": self.sample_count - len(self.kept),
            "batch_size": self._batch_size,
            "max_tokens": self._max_tokens,
            "randomness": self._randomness,
            "steps_per_epoch": self._steps_per_epoch,
            "largest_first": self._largest_first,
        }

    def _report_uneven_ranks(self) -> None:
        ranks = self.num_replicas
        if self._reported_for == ranks:
            return
        self._reported_for = ranks
        if self.training and not (self._weighted or self._global or self.drop_last):
            _warn_of_repeats(len(self) * ranks - len(self.kept), "each epoch")
        elif not self.training and (fillers := -len(self._evaluation().spans) % ranks):
            warnings.warn(
                f"{self.sample_count} evaluation sample(s) cannot be cut into as many batches for "
                f"each of {ranks} ranks, so {fillers} rank(s) get a filler batch. Leave it out of "
                "your own metrics when `batch_info.is_filler` is set.",
                FillerBatchWarning,
                stacklevel=3,
            )


def _warn_of_repeats(count: int, when: str) -> None:
    if count > 0:
        warnings.warn(
            f"{count} training sample(s) are repeated {when}, to give every rank as many steps",
            stacklevel=4,
        )


def require_full_batches(max_tokens: int | None, has_oversized: bool) -> None:
    if max_tokens:
        raise InputError(
            f"under max_tokens no batch is the full one: set {Setting('drop_last', False)}"
        )
    if has_oversized:
        raise InputError(
            f"with drop_last each sample must fit a row: raise {Setting('row_length')}, or set "
            f"{Setting('oversized', 'drop')}"
        )


def as_widths(sizes: ArrayLike) -> np.ndarray:
    """int32 `(sides, N)`, from a sample count, `(N,)` or `(N, sides)`."""
    try:
        array = np.asarray(sizes)
    except ValueError:
        raise InputError("sample sizes must all have the same number of sides") from None
    if array.ndim == 0 and array.dtype.kind in "iu":
        array = np.ones(int(array), np.int32)
    if array.size == 0:
        raise InputError("there are no samples to batch")
    if array.ndim not in (1, 2) or array.dtype.kind not in "iu":
        raise InputError(
            "sample sizes must be whole numbers shaped (N,) or (N, sides), "
            f"not {array.dtype} shaped {array.shape}"
        )
    if array.min() < 0 or array.max() >= 2**31:
        raise InputError(
            f"sample sizes must be from 0 to 2**31, not {array.min()} to {array.max()}"
        )
    return np.array(array.reshape(len(array), -1).T, dtype=np.int32, order="C")


def as_real_widths(real_sizes: ArrayLike, widths: np.ndarray) -> np.ndarray:
    """Shaped like `widths`. What is longer than its width is cut to that."""
    real = as_widths(real_sizes)
    if real.shape != widths.shape:
        raise InputError(f"real_sizes are shaped {real.T.shape}, and sizes {widths.T.shape}")
    return np.minimum(real, widths)


def as_weights(weights: ArrayLike, samples: int, kept: np.ndarray) -> np.ndarray:
    """Cumulative shares of the kept samples, ending at 1."""
    array = np.asarray(weights, dtype=np.float64)
    if array.shape != (samples,):
        raise InputError(f"expected one weight for each of {samples} samples, not {array.shape}")
    if not (np.isfinite(array).all() and array.min() >= 0 and array[kept].sum() > 0):
        raise InputError("sample weights must be finite, not negative, and not all zero")
    cumulative = np.cumsum(array[kept])
    return cumulative / cumulative[-1]


def as_loss_counts(loss_counts: ArrayLike, samples: int) -> np.ndarray:
    array = np.asarray(loss_counts)
    if array.shape != (samples,) or array.dtype.kind not in "iub" or array.min() < 0:
        raise InputError(
            f"loss_counts must be a whole number of 0 or more for each of {samples} samples, "
            f"not {array.dtype} shaped {array.shape}"
        )
    return array.astype(np.int64)


def as_cost(
    rule: str,
    row_length: RowLength | None,
    batch_size: int | None,
    max_tokens: int | None,
    sides: int,
    axes: tuple[int, ...] = (),
) -> Cost:
    if rule not in ("padded", "summed"):
        raise InputError(f"cost must be padded or summed, not {rule!r}")
    max_rows = int(batch_size or max_tokens or 1)
    if row_length is None:
        kind = SummedCost if rule == "summed" else Cost
        return kind(max_rows, max_tokens and int(max_tokens), axes=axes)
    if rule == "summed":
        raise InputError(
            f"set {Setting('cost', 'summed')} for fields with no padding, or "
            f"{Setting('row_length')}, not both"
        )
    lengths = for_each_side(row_length, sides)
    row_cells = int(lengths.sum())
    if max_tokens and max_tokens < row_cells:
        raise InputError(
            f"max_tokens={max_tokens} is less than one row, which has {row_cells} cells on its "
            f"{sides} side(s): raise {Setting('max_tokens')}, or lower {Setting('row_length')}"
        )
    max_rows = min(max_rows, int(max_tokens) // row_cells) if max_tokens else max_rows
    return RowCost(max_rows, max_rows * row_cells, lengths)


def are_steps_by_size(cost: Cost, group: bool) -> bool:
    """Then a step's units depend on its samples' size, and its own mean would favour some."""
    return not isinstance(cost, RowCost) and bool(group or cost.max_tokens)


def require_global_batch(global_batch_size: int | None, max_tokens: int | None) -> None:
    require_count(global_batch_size=global_batch_size)
    if global_batch_size and max_tokens:
        raise InputError(
            "a random global batch cannot keep to max_tokens in a fixed number of micro-batches: "
            f"set {Setting('max_tokens', None)}, and bound memory with {Setting('batch_size')}"
        )


def require_options(randomness: object, oversized: str) -> None:
    if not isinstance(randomness, float | Real) or not 0 <= float(randomness) < math.inf:
        raise InputError(f"randomness must be 0 or more, not {randomness!r}")
    if oversized not in ("alone", "drop", "error"):
        raise InputError(f"oversized must be alone, drop or error, not {oversized!r}")


def kept_samples(widths: np.ndarray, cost: Cost, policy: str, training: bool) -> np.ndarray:
    """The indices to batch, after applying `policy` to samples that exceed the budget alone."""
    everything = np.arange(widths.shape[1], dtype=np.int64)
    if not cost.oversized(widths.max(axis=1, keepdims=True))[0]:
        return everything
    too_large = cost.oversized(widths)
    if not too_large.any():
        return everything
    option, limit = cost.limit
    cells = cost.row_cells(widths)
    largest = (cells * too_large).argmax()
    needs = widths[:, largest].tolist() if isinstance(limit, list) else cells[largest]
    found = (
        f"{too_large.sum()} {'training' if training else 'evaluation'} sample(s) exceed "
        f"{option}={limit} (the largest, index {largest}, needs {needs})"
    )
    dropping = policy == "drop" and training
    if policy == "error" or (dropping and too_large.all()):
        raise InputError(
            f"{found}: raise {Setting(option)}, shorten them, or set "
            f"{Setting('oversized', 'alone')}"
        )
    outcome = "they are left out" if dropping else "each gets a batch of its own, over the budget"
    warnings.warn(f"{found}: {outcome}", stacklevel=4)
    return everything[~too_large] if dropping else everything
