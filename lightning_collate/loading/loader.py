"""A DataLoader that follows a `BatchPlan`, and continues exactly where it stopped."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_collate.core.walk import collate
from lightning_collate.errors import InputError
from lightning_collate.loading.batch_maker import BatchMaker
from lightning_collate.loading.identity import refuse_changes
from lightning_collate.loading.plan.batch_plan import BatchPlan, Step
from lightning_collate.loading.plan.position import Position
from lightning_collate.loading.transport import pinned
from lightning_collate.loading.workers import WorkerPool


class BatchInfo:
    """The current batch's dataset `indices`, and whether it `is_filler` and counts for nothing."""

    def __init__(self, step: Step) -> None:
        self.step = step

    @property
    def indices(self) -> list[int]:
        return self.step.indices.tolist()

    @property
    def is_filler(self) -> bool:
        return self.step.is_filler

    def __repr__(self) -> str:
        return f"BatchInfo(indices={self.indices}, is_filler={self.is_filler})"


class PlannedLoader(DataLoader[Any]):
    """Yields the batches of `plan`: the same stream for any `num_workers`, augmentation included.

    Each pass is the next epoch, unless `set_epoch` says otherwise.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        plan: Has a size for each of its samples.
        collate_fn: A list of samples -> a batch.
        num_workers: This and all further options are DataLoader's own.

    Raises:
        InputError: For an IterableDataset, a plan of another length, or `in_order=False`.

    >>> from lightning_collate import BatchPlan, pad
    >>> rows = [pad([1, 2, 3]), pad([4]), pad([5, 6, 7]), pad([8])]
    >>> loader = PlannedLoader(rows, BatchPlan([3, 1, 3, 1], batch_size=2, randomness=0))
    >>> sorted(tuple(batch.shape) for batch in loader)
    [(2, 1), (2, 3)]
    """

    def __init__(
        self,
        dataset: Any,
        plan: BatchPlan,
        *,
        collate_fn: Callable[[Any], Any] = collate,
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
        if len(dataset) != plan.sample_count:
            raise InputError(f"the plan has {plan.sample_count} sizes for {len(dataset)} samples")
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
        self.batch_info: BatchInfo | None = None
        self._maker = BatchMaker(dataset, collate_fn)
        self._workers: WorkerPool | None = None
        self._position = Position()
        self._taken = 0
        self._started = False
        self._restored = False

    def set_epoch(self, epoch: int) -> None:
        self.plan.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded. It is the same on every rank."""
        position = self._position.after(self.plan.num_replicas, self._taken)
        return {"position": position.as_state(), "plan": self.plan.identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        refuse_changes(state["plan"], self.plan.identity)
        self._position, self._taken = Position.from_state(state["position"]), 0
        if self.plan.training and not self.plan.steps(self._position):
            self._position = Position(self._position.epoch + 1)
        self._started, self._restored = False, True

    @property
    def epoch(self) -> int:
        """The epoch that is running or, before the first batch, about to run."""
        return self._position.epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator: Lightning calls `iter` before it has settled the epoch.
        steps = self._begin_epoch()
        if not isinstance(self.batch_sampler, _PlanBatches):
            list(self.batch_sampler or ())  # it records the indices, for BasePredictionWriter
        for step, batch in zip(steps, self._batches(steps), strict=True):
            self._taken += 1
            self.batch_info = BatchInfo(step)
            yield batch

    def _begin_epoch(self) -> list[Step]:
        self._position = self._next_position()
        self._taken, self._started, self.plan.asked_epoch = 0, True, None
        return self.plan.steps(self._position)

    def _next_position(self) -> Position:
        own = Position(self._position.epoch + 1) if self._started else self._position
        asked = self.plan.asked_epoch
        # Fabric counts epochs from 0 again after a resume; that must not rewind us.
        if asked is None or asked == own.epoch or (self._restored and asked < own.epoch):
            return own
        return Position(asked)

    def _batches(self, steps: list[Step]) -> Iterator[Any]:
        if self.num_workers:
            self._workers = self._workers or WorkerPool(self._maker, self)
            yield from self._workers.run(steps)
            return
        pinning = self.pin_memory and torch.cuda.is_available()
        self._maker.set_epoch(self._position.epoch)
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


def require_indexable(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{type(dataset).__name__} is an IterableDataset or has no length, so it cannot be "
            "planned, sharded or resumed exactly: give it __len__ and __getitem__ instead"
        )
