"""The link between a loader of either kind and the Trainer that calls it."""

from __future__ import annotations

import logging
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.steps import BatchInfo, Shard
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.position import State, TrainingPosition

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger(__name__)

_current_loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass
class Handover:
    """What the training loaders of one DataModule pass on, as each call makes a new one.

    Attributes:
        state: A checkpoint's, which the next loader that a Trainer trains on goes on from.
        loader: The one that a Trainer last trained on.
    """

    state: dict[str, Any] | None = None
    loader: Any = None


@dataclass(frozen=True)
class LoaderContext:
    """What a DataModule gives its loaders, so that they need not know it.

    Attributes:
        data_identity: What must be unchanged for a run to resume. It is empty outside training.
        on_batch: Called with the loader and each of its batches.
        handover: Shared by all loaders of the DataModule.
        info: What a model may need to know of the split, such as its reference texts.
    """

    data_identity: dict[str, Any]
    on_batch: Callable[[Any, Any], None]
    handover: Handover
    info: Mapping[str, Any]


class TrainerLink:
    """Gives a loader's plan the Trainer's shard, follows its `fit`, and finds what to resume from.

    Attributes:
        position: Where the loader is in the `fit` that last trained on it.
        serves_trainer: One of a Trainer's loops has read the loader, and not only a user's hook.
    """

    def __init__(
        self, plan: Any, kind: type[TrainingPosition], handover: Handover | None = None
    ) -> None:
        self.plan, self.handover, self._kind = plan, handover, kind
        self.position: TrainingPosition | None = None
        self.serves_trainer = False
        self._trainer: Callable[[], Any] | None = None

    @property
    def trainer(self) -> Trainer | None:
        """The one whose loop last read the loader, if it is still alive."""
        return self._trainer() if self._trainer else None

    @property
    def fit(self) -> TrainingPosition | None:
        """`position`, if its Trainer is still alive."""
        return self.position if self.position and self.position.trainer_if_alive() else None

    def join(
        self, loader: Any, begin_fit: Callable[[TrainingPosition, State | None], None]
    ) -> internals.Caller | None:
        """Follows the Trainer that is calling, if one is.

        `begin_fit` is called once for each `fit`, with its position and the state to resume from.
        """
        if (caller := internals.calling_trainer()) is None:
            return None
        trainer = caller.trainer
        if not self.plan.follow(shard_of(trainer)) and caller.is_loop:
            _check_stated_shard(self.plan.shard, shard_of(trainer))
        if caller.is_loop:
            self.serves_trainer, self._trainer = True, weakref.ref(trainer)
            if loader.num_workers:
                from lightning_collate.training.worker_lifetime import end_with_run

                end_with_run(trainer, loader)
        if self.plan.shard.count > 1:
            internals.weigh_logs_exactly(trainer)
        # Lightning tries `iter` before it has its loaders, and a wrapper may pass that on.
        if not caller.is_training or internals.combined_loader(trainer) is None:
            return caller
        if self.position is None or not self.position.is_current(trainer):
            self.position = self._kind(self.plan, trainer)
            begin_fit(self.position, self._state_to_resume(loader, trainer))
            if self.handover:
                self.handover.state, self.handover.loader = None, loader
        return caller

    def state_dict(self) -> State:
        assert self.position is not None
        return self.position.state_dict() | (
            {"is_temporary": True} if internals.is_tuning() else {}
        )

    def note_batch(self, loader: Any) -> None:
        """Lets `current_batch_info` find the loader whose batch the Trainer now works on."""
        if trainer := self.trainer:
            _current_loaders[trainer] = trainer.state.stage, weakref.ref(loader)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"position": None, "_trainer": None}

    def _state_to_resume(self, loader: Any, trainer: Trainer) -> State | None:
        own = internals.saved_loader_state(trainer, loader)
        # A wrapper hides the loader from Lightning, so its DataModule keeps the state too.
        kept = self.handover.state if self.handover and internals.is_resuming(trainer) else None
        state = own if own and "batch" in own else kept or own
        return None if not state or state.get("is_temporary") else state


def has_batch_norm(model: Any) -> bool:
    """Its statistics, and so its scores, go wrong on batches that hold samples of one size."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    lazy = nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d
    return model is not None and any(isinstance(each, kinds + lazy) for each in model.modules())


def note_batch_norm() -> None:
    message = "Data: the model has BatchNorm, so its batches are random; %s groups them by size"
    log.info(message, Setting("group", True))


def is_called_by_trainer() -> bool:
    caller = internals.calling_trainer()
    return caller is not None and caller.is_loop


def current_batch_info(trainer: Any) -> BatchInfo | None:
    """That of the batch which this Trainer is working on, if one of our loaders gave it."""
    stage, loader = _current_loaders.get(trainer, (None, lambda: None))
    return loader().batch_info if stage == trainer.state.stage and loader() is not None else None


def shard_of(trainer: Trainer) -> Shard:
    """The data-parallel rank. Tensor-parallel peers share one, as they need the same batches."""
    given = trainer.distributed_sampler_kwargs
    return Shard(given["rank"], given["num_replicas"]) if given else Shard()


def _check_stated_shard(stated: Shard, wanted: Shard) -> None:
    """For a plan that was given its `rank` and `world_size`."""
    if stated == wanted:
        return
    found = f"the plan has rank {stated.index} of {stated.count}, and the Trainer {wanted}"
    if stated.count > 1:
        raise InputError(f"{found}: leave rank and world_size out of BatchPlan")
    warnings.warn(f"{found}: each rank reads all of its Dataset", stacklevel=2)
