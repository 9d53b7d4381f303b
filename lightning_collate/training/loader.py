"""The loaders. Under a Trainer they take their shard and their position from it."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from lightning_collate.loading.loader import ResumableLoader
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.steps import BatchInfo, Position, Step
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.link import (
    LoaderContext,
    TrainerLink,
    has_batch_norm,
    is_called_by_trainer,
    note_batch_norm,
)
from lightning_collate.training.loader_metrics import log_planned_shares, timed
from lightning_collate.training.position import TrainingPosition


class PlannedLoader(ResumableLoader):
    """Yields the batches of `plan`: the same stream for any `num_workers`, augmentation included.

    In your own loop each pass is the next epoch, unless `set_epoch` says otherwise. Under
    Lightning's Trainer, alone or among other loaders, it shards and resumes by itself, and a pass
    that you make over it in a hook gives the current epoch and moves nothing.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        plan: Has a size for each of its samples.
        collate_fn: A list of samples -> a batch.
        accumulate_grad_batches: For `batch_info.loss_scale` in a loop of your own.
        num_workers: This and all further options are DataLoader's own.

    Raises:
        InputError: For an IterableDataset, a plan of another length, or `in_order=False`.

    >>> from lightning_collate import BatchPlan, pad
    >>> rows = [pad([1, 2, 3]), pad([4]), pad([5, 6, 7]), pad([8])]
    >>> loader = PlannedLoader(rows, BatchPlan([3, 1, 3, 1], batch_size=2, randomness=0))
    >>> sorted(tuple(batch.shape) for batch in loader)
    [(2, 1), (2, 3)]
    """

    _read_ahead: Any = None

    @cached_property
    def _link(self) -> TrainerLink:
        return TrainerLink(self.plan, TrainingPosition)

    @property
    def batch_info(self) -> BatchInfo | None:
        """The current batch's `indices`, `is_filler` and `loss_scale`."""
        return self._read_ahead() if self._read_ahead else super().batch_info

    def __len__(self) -> int:
        # Lightning asks for the length first, once it has all its loaders.
        self._link.join(self, self._begin_fit)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        caller = self._link.join(self, self._begin_fit) or self._caller_of_thread()
        # A loader that a module walks for itself, such as one of extra data, keeps its own count.
        if caller is None or not self._belongs_to_trainer:
            self._read_ahead = None
            return super().__iter__()
        if caller.is_loop:
            return timed(self._trainers_pass(caller), caller.trainer, caller.is_training)
        return self._pass_in_a_hook(Position(caller.trainer.current_epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch trained on or yielded. It is the same on every rank."""
        is_own_pass = self._started and not internals.calling_trainer()
        if self._link.fit is None or is_own_pass:
            return super().state_dict()
        return super().state_dict() | self._link.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. A changed seed, batching or data is refused."""
        if not is_called_by_trainer():  # Lightning's own call comes after we have looked.
            super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_read_ahead", "_workers", "_iterator"))

    @property
    def _belongs_to_trainer(self) -> bool:
        return self._link.serves_trainer

    def _begin_fit(self, fit: TrainingPosition, state: dict[str, Any] | None) -> None:
        self._started = False
        if sum(each is self for each in internals.combined_loader(fit.trainer).flattened) > 1:
            message = "a loader that is listed twice does not resume exactly: make two"
            warnings.warn(message, stacklevel=1)
        if has_batch_norm(fit.trainer.lightning_module) and self.plan.avoid_grouping():
            note_batch_norm()
        if self.plan.global_batch_size:
            from lightning_collate.training.global_batch import follow_global_batches

            follow_global_batches(fit)
        if state:
            fit.resume(state, self._require_same)

    def _caller_of_thread(self) -> internals.Caller | None:
        """The stack of a wrapper's prefetching thread does not show whom it reads for."""
        trainer = self._link.fit.trainer if self._link.fit else None
        if trainer is not None and (trainer.state.status, trainer.state.fn) == ("running", "fit"):
            return internals.Caller(trainer, trainer.fit_loop)
        if self.plan.training and internals.is_main_thread_fitting():
            warnings.warn(
                "a thread reads this loader unseen by the Trainer, so it will not resume where "
                "it stopped: give its wrapper a __len__ that returns len(loader)",
                stacklevel=1,
            )
        return None

    def _pass_in_a_hook(self, position: Position) -> Iterator[Any]:
        # If the Trainer uses this loader, its pass may be under way, with the workers and the info.
        steps, is_free = self.plan.steps(position), not self._link.serves_trainer
        for step, batch in zip(steps, self._batches(steps, in_workers=is_free), strict=True):
            batch, info = self._with_rows(batch, BatchInfo(step))
            self._info = info if is_free else self._info
            yield batch

    def _trainers_pass(self, caller: internals.Caller) -> Iterator[Any]:
        # A generator: Lightning calls `iter` before it has settled the epoch.
        fit = self._link.position if caller.is_training else None
        if fit is not None:
            steps = fit.next_steps()
        else:
            plain: list[Step] = self.plan.steps(Position(caller.trainer.current_epoch))
            steps = [(step, BatchInfo(step)) for step in plain]
        self._record_indices()
        self._read_ahead = fit and caller.item_in_use(fit.recent)
        del caller  # the Trainer holds this generator
        for (step, info), batch in zip(steps, self._batches([s for s, _ in steps]), strict=True):
            batch, info = self._with_rows(batch, info)
            if step is steps[-1][0]:  # Lightning need not ask for the end of a loader.
                self._report_skipped()
            if fit is not None:
                fit.recent.append((fit.next_batch, info))
                fit.next_batch += 1
            self._link.note_batch(self)
            self._on_batch(batch, info)
            yield batch


class DataModuleLoader(PlannedLoader):
    """The loader that a DataModule makes for an indexed split."""

    def __init__(
        self, dataset: Any, plan: BatchPlan, context: LoaderContext, **options: Any
    ) -> None:
        super().__init__(dataset, plan, **options)
        self.context = context
        self._link.handover = context.handover

    def state_dict(self) -> dict[str, Any]:
        data = {"data": self.context.data_identity} if self.plan.training else {}
        return super().state_dict() | data

    @property
    def _belongs_to_trainer(self) -> bool:
        return True  # a DataModule makes a new loader for each call

    def _identity(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, now = super()._identity(state)
        if "data" not in state:
            return saved, now
        return state["data"] | saved, self.context.data_identity | now

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        super()._on_batch(batch, info)
        log_planned_shares(self._link.trainer, self)
        self.context.on_batch(self, batch)
