"""A DataLoader that follows a `BatchPlan`, and continues exactly where it stopped."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from lightning_collate.core.arrays import is_array
from lightning_collate.core.recipes import Wrapped
from lightning_collate.core.walk import collate
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.loading.batch_maker import BatchMaker, Rearranged, Staged, finished
from lightning_collate.loading.identity import refuse_changes
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.seeding import globals_restored, seed_globals
from lightning_collate.loading.steps import BatchInfo, Position, Step, loss_scale
from lightning_collate.loading.transport import pinned
from lightning_collate.loading.workers import WorkerPool

log = logging.getLogger(__name__)

SAMPLES_TRIED = 16


class ResumableLoader(DataLoader[Any]):
    """`PlannedLoader` as it is in a loop of your own. It knows no Trainer."""

    def __init__(
        self,
        dataset: Any,
        plan: BatchPlan,
        *,
        collate_fn: Callable[[Any], Any] = collate,
        accumulate_grad_batches: int = 1,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
        **options: Any,
    ) -> None:
        require_indexable(dataset)
        require_count(accumulate_grad_batches=accumulate_grad_batches)
        if len(dataset) != plan.sample_count:
            raise InputError(f"the plan has {plan.sample_count} sizes for {len(dataset)} samples")
        if isinstance(dataset, Mixture) and plan.training and plan.quotas is None:
            raise InputError("a Mixture gets its shares from BatchPlan(..., weights=mixture)")
        require_accumulation(plan, accumulate_grad_batches)
        # Lightning passes DataLoader's defaults for these when it builds the loader again.
        planned = (name for name in ("shuffle", "sampler", "drop_last") if options.get(name))
        if name := "batch_size" if options.get("batch_size", 1) != 1 else next(planned, None):
            is_plans = name in ("batch_size", "drop_last")
            fix = f"give {name} to the BatchPlan" if is_plans else f"leave {name} out"
            raise InputError(f"the plan makes a PlannedLoader's batches: {fix}")
        if not options.get("in_order", True):
            raise InputError("in_order=False would make the stream depend on timing")
        # Lightning builds the loader again to predict, around a batch sampler of its own.
        options.setdefault("batch_sampler", _PlanBatches(plan))
        options |= {"num_workers": num_workers, "pin_memory": pin_memory, "timeout": timeout}
        options |= {"persistent_workers": persistent_workers, "prefetch_factor": prefetch_factor}
        options |= {"multiprocessing_context": multiprocessing_context}
        super().__init__(dataset, collate_fn=collate_fn, worker_init_fn=worker_init_fn, **options)
        # Lightning looks for a DistributedSampler here; DataLoader forbids setting one this late.
        self.__dict__["sampler"] = plan
        self.plan = plan
        self._accumulation = accumulate_grad_batches
        self._info: BatchInfo | None = None
        self._maker = BatchMaker(dataset, collate_fn)
        self._workers: WorkerPool | None = None
        self._position = Position()
        self._taken = 0
        self._started = False
        self._restored = False
        self._skipped = 0
        self.skipped_samples = 0  # that the collator has left out of this rank's batches
        has_budget = plan.cost.max_tokens is not None or "row_length" in plan.identity
        self._may_overrun = has_budget and self._maker.may_draw

    @property
    def batch_info(self) -> BatchInfo | None:
        return self._info

    @property
    def accumulate_grad_batches(self) -> int:
        """The batches of an optimiser step. With `global_batch_size`, the plan decides."""
        return self.plan.accumulate_grad_batches or self._accumulation

    @accumulate_grad_batches.setter
    def accumulate_grad_batches(self, count: int) -> None:
        self._accumulation = count

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.plan.set_epoch(epoch)

    def close(self) -> None:
        """End the workers. The next pass starts new ones. A Trainer's run ends with this."""
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def skip_batches(self, count: int) -> Self:
        """Begin the next pass `count` batches in, for a trainer that keeps its own position."""
        self._skipped = count
        return self

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded. It is the same on every rank."""
        position = self._position.after(self.plan.num_replicas, self._taken)
        return {"position": position.as_state(), "plan": self.plan.identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._require_same(state)
        self._position, self._taken = Position.from_state(state["position"]), 0
        if self.plan.training and not self.plan.steps(self._position):
            self._position = Position(self._position.epoch + 1)
        self._started, self._restored = False, True

    @property
    def epoch(self) -> int:
        """The epoch that is running or, before the first batch, about to run."""
        return self._position.epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._position = self._next_position().after(self.plan.num_replicas, self._skipped)
        self._taken, self._skipped, self._started, self.plan.asked_epoch = 0, 0, True, None
        steps, size = self.plan.steps(self._position), self.accumulate_grad_batches
        guard = _requiring_loss_scale(self) if self.plan.global_batch_size else nullcontext()
        self._record_indices()
        with guard:
            for step, batch in zip(steps, self._batches(steps), strict=True):
                # Windows are counted from the start of the epoch, which ends at `len`.
                first = self._taken - (len(self.plan) - len(steps) + self._taken) % size
                window = steps[max(0, first) : first + size]
                scale = partial(loss_scale, step, window, self.plan.num_replicas, size)
                self._taken += 1
                info = BatchInfo(step, scale) if self.plan.training else BatchInfo(step)
                batch, info = self._with_rows(batch, info)
                self._on_batch(batch, info)
                yield batch
        self._report_skipped()

    def _report_skipped(self) -> None:
        if self.skipped_samples:
            log.info("Data: %d sample(s) were None so far, and were left out", self.skipped_samples)

    def _with_rows(self, made: Any, info: BatchInfo) -> tuple[Any, BatchInfo]:
        """The batch, and its info once the collator has sorted it or left samples out."""
        if type(made) is not Rearranged:
            return made, info
        planned, indices = info.step, np.array(made.indices, np.int64)
        if skipped := len(planned.indices) - len(indices) * (not made.is_filler):
            if not self.skipped_samples:
                lost = np.setdiff1d(planned.indices, [] if made.is_filler else indices)
                log.warning(
                    "Data: leaving out samples that are None, such as %s", lost[:5].tolist()
                )
            self.skipped_samples += skipped
        counts = self.plan.loss_counts
        units = len(indices) if counts is None else int(counts[indices].sum())
        is_filler = planned.is_filler or made.is_filler
        step = planned._replace(indices=indices, is_filler=is_filler, units=units * (not is_filler))
        return made.batch, info.of_rows(step)

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        self._info = info

    def _identity(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What must not change, as it was saved and as it is."""
        return state["plan"], self.plan.identity

    def _require_same(self, state: dict[str, Any]) -> None:
        self.plan.continue_from(state["plan"])
        refuse_changes(*self._identity(state))

    def _record_indices(self) -> None:
        if not isinstance(self.batch_sampler, _PlanBatches):
            # Lightning's wrapper keeps the indices that pass through it for BasePredictionWriter.
            list(self.batch_sampler or ())

    def _next_position(self) -> Position:
        own = Position(self._position.epoch + 1) if self._started else self._position
        asked = self.plan.asked_epoch
        # Fabric counts epochs from 0 again after a resume; that must not rewind us.
        if asked is None or asked == own.epoch or (self._restored and asked < own.epoch):
            return own
        return Position(asked)

    def _batches(self, steps: list[Step], in_workers: bool = True) -> Iterator[Any]:
        if self._may_overrun:
            self._may_overrun = False
            warn_of_random_sizes(self.dataset, self.plan)
        if self.num_workers and in_workers:
            self._workers = self._workers or WorkerPool(self._maker, self)
            batches = self._workers.run(steps)
        else:
            batches = self._made_here(steps)
        if not isinstance(self.collate_fn, Staged):
            yield from batches
            return
        with closing(batches):  # or an epoch that is left early would keep its workers
            for step, batch in zip(steps, batches, strict=True):
                yield finished(partial(self.collate_fn.deliver, step=step), batch)

    def _made_here(self, steps: list[Step]) -> Generator[Any, None, None]:
        pinning = self.pin_memory and torch.cuda.is_available()
        if steps:
            self._maker.set_epoch(steps[0].epoch)
        for step in steps:
            batch = self._maker(step)
            if self._maker.finish:
                batch = self._maker.finish(batch)
            yield pinned(batch) if pinning else batch


class _PlanBatches:
    """The plan, with the constructor that Lightning expects of a batch sampler."""

    def __init__(self, sampler: BatchPlan, batch_size: int = 1, drop_last: bool = False) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


@contextmanager
def _requiring_loss_scale(loader: ResumableLoader) -> Iterator[None]:
    """Refuses an optimiser's step on micro-batches that were not weighed."""

    def check(*_: Any) -> None:
        if loader.batch_info is not None and not loader.batch_info.is_scale_read:
            raise InputError(
                "the micro-batches of global_batch_size differ in size: multiply each one's mean "
                "loss by loader.batch_info.loss_scale / loader.accumulate_grad_batches"
            )

    with register_optimizer_step_pre_hook(check):
        yield


def require_accumulation(plan: BatchPlan, stated: int) -> None:
    if stated not in (1, needed := plan.accumulate_grad_batches or stated):
        raise InputError(
            f"global_batch_size and batch_size give {needed} micro-batch(es) a step on each rank, "
            f"not {stated}: leave {Setting('accumulate_grad_batches', 1, of='trainer')}, as the "
            "plan sets it"
        )


def require_indexable(dataset: Any) -> None:
    if isinstance(dataset, Mixture) and not dataset.is_indexed:
        raise InputError(f"the sources of {dataset} must be Datasets: only a task reads paths")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{type(dataset).__name__} is an IterableDataset or has no length, so a BatchPlan "
            "cannot index it: give it __len__ and __getitem__, or give an IterableDataset to "
            "CollateDataModule.from_datasets, which streams it"
        )


def warn_of_random_sizes(dataset: Any, plan: BatchPlan) -> None:
    """Reads a few samples twice. A plan that was given their largest sizes is fine."""
    with globals_restored():
        for index in plan.kept[:: -(-len(plan.kept) // SAMPLES_TRIED)].tolist():
            draws = []
            for seed in (2 * index, 2 * index + 1):
                seed_globals(seed)
                draws.append(list(_extents(dataset[index])))
            drawn = [max(pair) for pair in zip(*draws, strict=False) if pair[0] != pair[1]]
            if max(drawn, default=0) > (planned := plan.widths[:, index].max()):
                warnings.warn(
                    f"batches will exceed their budget: the Dataset's __getitem__ gives sample "
                    f"{index} a random length ({max(drawn)}, where {planned} was planned). Give "
                    "each sample's largest possible length as its size, with sizes= or "
                    "sample_sizes.",
                    stacklevel=2,
                )
                return


def _extents(value: Any) -> Iterator[int]:
    """The size of each axis of each array in a sample."""
    if isinstance(value, Wrapped):
        yield from _extents(value.obj)
    elif is_array(value):
        yield from [len(value)] if isinstance(value, list) else np.shape(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _extents(part)
