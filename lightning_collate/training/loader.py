"""The loaders. Under a Trainer they take their shard and their position from it."""

import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning_collate.loading.steps import BatchInfo
from lightning_collate.loading.loader import ResumableLoader
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.steps import Step
from lightning_collate.loading.steps import Position
from lightning_collate.training.context import LoaderContext
from lightning_collate.training.data_wait import timed
from lightning_collate.training.mixture_log import log_planned_shares

if TYPE_CHECKING:
    from lightning_collate.training.lightning_internals import Caller
    from lightning_collate.training.position import TrainingPosition

_current_loaders: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def current_batch_info(trainer: Any) -> BatchInfo | None:
    """That of the batch which this Trainer is working on, if one of our loaders gave it."""
    stage, loader = _current_loaders.get(trainer, (None, lambda: None))
    return loader().batch_info if stage == trainer.state.stage and loader() is not None else None


def note_current_loader(trainer: Any, loader: Any) -> None:
    _current_loaders[trainer] = trainer.state.stage, weakref.ref(loader)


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

    _in_fit: "TrainingPosition | None" = None
    _read_ahead: Any = None
    _serves_trainer = False

    @property
    def batch_info(self) -> BatchInfo | None:
        """The current batch's `indices`, `is_filler` and `loss_scale`."""
        return self._read_ahead() if self._read_ahead else super().batch_info

    def __len__(self) -> int:
        self._join_trainer()  # Lightning asks for the length first, once it has all its loaders
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        caller = self._join_trainer() or self._caller_of_thread()
        # A loader that a module walks for itself, such as one of extra data, keeps its own count.
        if caller is None or not self._belongs_to_trainer:
            self._read_ahead = None
            return super().__iter__()
        if caller.is_loop:
            return timed(self._trainers_pass(caller), caller.trainer, caller.is_training)
        return self._pass_in_a_hook(Position(caller.trainer.current_epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch trained on or yielded. It is the same on every rank."""
        state, fit = super().state_dict(), self._in_fit
        if fit is None or fit.trainer_if_alive() is None or (self._started and not _caller()):
            return state
        from lightning_collate.training.lightning_internals import is_tuning

        return state | fit.state_dict() | ({"is_temporary": True} if is_tuning() else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. A changed seed, batching or data is refused."""
        caller = _caller()
        if caller is None or not caller.is_loop:  # Lightning's own call comes after we have looked
            super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_in_fit", "_read_ahead", "_workers", "_iterator"))

    @property
    def _belongs_to_trainer(self) -> bool:
        return self._serves_trainer

    def _join_trainer(self) -> "Caller | None":
        caller = _caller()
        if caller is None:
            return None
        from lightning_collate.training import lightning_internals, position, shards

        if not self.plan.follow(shards.shard_of(caller.trainer)) and caller.is_loop:
            shards.check_stated_shard(self.plan, caller.trainer)
        self._serves_trainer |= caller.is_loop
        if self.plan.num_replicas > 1:
            lightning_internals.weigh_logs_exactly(caller.trainer)
        # Lightning tries `iter` before it has its loaders, and a wrapper may pass that on.
        if (combined := lightning_internals.combined_loader(caller.trainer)) is None:
            return caller
        is_new = self._in_fit is None or not self._in_fit.is_current(caller.trainer)
        if caller.is_training and is_new:
            self._in_fit = position.TrainingPosition(self.plan, caller.trainer)
            self._started = False
            if sum(each is self for each in combined.flattened) > 1:
                message = "a loader that is listed twice does not resume exactly: make two"
                warnings.warn(message, stacklevel=1)
            state = self._state_to_resume(caller.trainer)
            if state and not state.get("is_temporary"):
                self._in_fit.resume(state, self._require_same)
        return caller

    def _caller_of_thread(self) -> "Caller | None":
        """The stack of a wrapper's prefetching thread does not show whom it reads for."""
        trainer = self._in_fit.trainer_if_alive() if self._in_fit else None
        if trainer is None or (trainer.state.status, trainer.state.fn) != ("running", "fit"):
            if self.plan.training and _is_beside_fit():
                warnings.warn(
                    "a thread reads this loader unseen by the Trainer, so it will not resume where "
                    "it stopped: give its wrapper a __len__ that returns len(loader)",
                    stacklevel=1,
                )
            return None
        from lightning_collate.training.lightning_internals import Caller

        return Caller(trainer, trainer.fit_loop)

    def _state_to_resume(self, trainer: Any) -> dict[str, Any] | None:
        from lightning_collate.training.lightning_internals import saved_loader_state

        return saved_loader_state(trainer, self)

    def _pass_in_a_hook(self, position: Position) -> Iterator[Any]:
        # If the Trainer uses this loader, its pass may be under way, with the workers and the info.
        steps, is_free = self.plan.steps(position), not self._serves_trainer
        for step, batch in zip(steps, self._batches(steps, in_workers=is_free), strict=True):
            self._info = BatchInfo(step) if is_free else self._info
            yield batch

    def _trainers_pass(self, caller: "Caller") -> Iterator[Any]:
        # A generator: Lightning calls `iter` before it has settled the epoch.
        fit = self._in_fit if caller.is_training else None
        if fit is not None:
            steps = fit.next_steps()
        else:
            plain: list[Step] = self.plan.steps(Position(caller.trainer.current_epoch))
            steps = [(step, BatchInfo(step)) for step in plain]
        self._record_indices()
        self._read_ahead = fit and caller.item_in_use(fit.recent)
        trainer, stage = weakref.ref(caller.trainer), caller.trainer.state.stage
        del caller  # the Trainer holds this generator
        for (_, info), batch in zip(steps, self._batches([s for s, _ in steps]), strict=True):
            if fit is not None:
                fit.recent.append((fit.next_batch, info))
                fit.next_batch += 1
            _current_loaders[trainer()] = stage, weakref.ref(self)
            self._on_batch(batch, info)
            yield batch


class DataModuleLoader(PlannedLoader):
    """The loader that a DataModule makes for an indexed split."""

    def __init__(
        self, dataset: Any, plan: BatchPlan, context: LoaderContext, **options: Any
    ) -> None:
        super().__init__(dataset, plan, **options)
        self.context = context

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

    def _state_to_resume(self, trainer: Any) -> dict[str, Any] | None:
        from lightning_collate.training.lightning_internals import is_resuming

        own = super()._state_to_resume(trainer)
        kept = self.context.handover.take(self)
        kept = kept if is_resuming(trainer) else None
        # A wrapper hides our own state from Lightning, and older checkpoints have it only there.
        return own if own and "batch" in own else kept or own

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        super()._on_batch(batch, info)
        log_planned_shares(self._in_fit and self._in_fit.trainer_if_alive(), self)
        self.context.on_batch(self, batch)


def _caller() -> "Caller | None":
    if not _is_lightning_imported():
        return None
    from lightning_collate.training.lightning_internals import calling_trainer

    return calling_trainer()


def _is_beside_fit() -> bool:
    if not _is_lightning_imported():
        return False
    from lightning_collate.training.lightning_internals import is_main_thread_fitting

    return is_main_thread_fitting()


def _is_lightning_imported() -> bool:
    """Importing it takes seconds, and without it there is no Trainer."""
    return "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
