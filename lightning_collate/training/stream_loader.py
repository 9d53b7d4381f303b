"""The loader of a stream under a Trainer, from which it takes its shard and its position."""

import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_collate.errors import InputError
from lightning_collate.loading.steps import BatchInfo
from lightning_collate.loading.identity import refuse_changes
from lightning_collate.loading.steps import Position
from lightning_collate.loading.streams.rank_feed import Feed
from lightning_collate.loading.streams.rank_feed import WorkerOptions as Workers
from lightning_collate.loading.streams.loader import State, StreamLoader
from lightning_collate.loading.streams.rank_feed import StreamProgress as Place
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.context import LoaderContext
from lightning_collate.training.data_wait import timed
from lightning_collate.training.loader import note_current_loader
from lightning_collate.training.mixture_log import log_shares
from lightning_collate.training.position import TrainingPosition
from lightning_collate.training.shards import shard_of


class StreamPosition(TrainingPosition):
    """A stream's ranks never change, so its batches keep their numbers."""

    def _batch_number(self, position: Position, state: State) -> int | None:
        batch = state.get("batch", sum(run.steps for run in position.done))
        plan: Any = self.plan
        limit = self.trainer.limit_train_batches if plan.steps_per_epoch is None else None
        if not self._is_alone or isinstance(limit, float):
            return batch
        limit = limit or internals.batch_limit(self.trainer, range(plan.steps_per_epoch))
        return batch if batch < limit else None


class DataModuleStreamLoader(StreamLoader):
    """A pass that you make over it in a hook starts the stream anew, and moves nothing."""

    def __init__(self, plan: StreamPlan, workers: Workers, context: LoaderContext) -> None:
        super().__init__(plan, workers)
        self.context = context
        self._in_fit: StreamPosition | None = None
        self._places: dict[int, Place | None] = {}  # before each of the Trainer's recent batches
        self._serves_trainer = False
        self._trainer: Any = None

    def __len__(self) -> int:
        self._join_trainer()  # Lightning asks for the length first, once it has all its loaders
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls `iter` to check us, and before it has settled the epoch.
        yield from self._batches_for(self._join_trainer())

    def state_dict(self) -> State:
        """The place after the last batch trained on or yielded. It is the same on every rank."""
        fit, data = self._in_fit, {"data": self.context.data_identity}
        if fit is None or fit.trainer_if_alive() is None or self._started:
            return super().state_dict() | data if self.plan.training else {}
        state = fit.state_dict()
        done = sum(steps for _, steps in state["position"]["done"])
        is_ended = state["position"]["epoch"] > fit.epoch
        place = self._place if is_ended else self._places.get(done, self._place)
        temporary = {"is_temporary": True} if internals.is_tuning() else {}
        return state | self._state_at(place) | data | temporary

    def load_state_dict(self, state: State) -> None:
        caller = internals.calling_trainer()
        if caller is None or not caller.is_loop:  # Lightning's own call comes after we have looked
            super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_in_fit": None, "_trainer": None}

    def _batches_for(self, caller: internals.Caller | None) -> Iterator[Any]:
        if caller is None:
            return super().__iter__()
        if not caller.is_loop:
            return self._pass_in_a_hook()
        self._trainer = weakref.ref(caller.trainer)
        batches = self._trainers_epoch() if caller.is_training else super().__iter__()
        return timed(batches, caller.trainer, caller.is_training)

    def _join_trainer(self) -> internals.Caller | None:
        caller = internals.calling_trainer()
        if caller is None or not caller.is_loop:
            return caller
        trainer = caller.trainer
        self.plan.shard, self._serves_trainer = shard_of(trainer), True
        if self.plan.shard.count > 1:
            internals.weigh_logs_exactly(trainer)
        if self.plan.steps_per_epoch is None:
            internals.stop_reading_ahead()  # or `batch_info` would be of the batch after this one
        if caller.is_training and (self._in_fit is None or not self._in_fit.is_current(trainer)):
            self._join_fit(trainer)
        return caller

    def _join_fit(self, trainer: Trainer) -> None:
        if not self.plan.training:
            raise InputError("an evaluation stream cannot be trained on: give it as train_dataset")
        is_alone = len(internals.combined_loader(trainer).flattened) == 1
        if self.plan.steps_per_epoch is None and not is_alone:
            raise InputError("a stream beside other training loaders needs steps_per_epoch")
        before = self.context.handover.loader
        kept = self.context.handover.take(self)
        state = internals.saved_loader_state(trainer, self)
        state = state or (kept if internals.is_resuming(trainer) else None)
        is_same_run = isinstance(before, DataModuleStreamLoader) and before.is_in_fit_of(trainer)
        self._in_fit, self._started = StreamPosition(self.plan, trainer), False  # type: ignore[arg-type]
        self._places = {}
        if state and not state.get("is_temporary"):
            if state["position"] != Position().as_state():
                self._restore(state)
            self._in_fit.resume(state, lambda _: None)
        elif is_same_run:  # the loaders were made anew, or `fit` is called again
            self._take_over(before)

    def is_in_fit_of(self, trainer: Trainer) -> bool:
        return self._in_fit is not None and self._in_fit.trainer_if_alive() is trainer

    def _take_over(self, other: "DataModuleStreamLoader") -> None:
        """Other options batch the rest anew, but other data starts at its own start."""
        mine, theirs = self.plan, other.plan
        place = other._place  # noqa: SLF001
        other.close()
        if (mine.data_identity, mine.readers) != (theirs.data_identity, theirs.readers):
            return
        if mine.identity == theirs.identity:
            self._move_to(place)
        elif place is not None and self._in_fit and self._in_fit.epoch:
            warnings.warn("the batching has changed, so the stream starts again", stacklevel=2)

    def _restore(self, state: State) -> None:
        if self.plan.training:
            refuse_changes(state["plan"], self.plan.identity)
            refuse_changes(state["data"], self.context.data_identity)
        super()._restore(state)

    def _trainers_epoch(self) -> Iterator[Any]:
        fit = self._in_fit
        assert fit is not None
        if internals.reads_ahead(fit.trainer) and not internals.steps_fetch(fit.trainer):
            raise InputError("a stream cannot train beside a loader that has no length")
        is_new = fit.begin_iteration()
        trainer = weakref.proxy(fit.trainer)  # the Trainer holds this generator
        first, length = fit.next_batch, self.plan.steps_per_epoch
        if is_new and not first and (trainer.overfit_batches or not fit.epoch):
            self._move_to(None)  # also after the trials of Lightning's Tuner
        # Beside a longer loader, Lightning starts this one again within an epoch.
        end = math.inf if length is None else length
        if length and internals.cycles(trainer):
            end = (first // length + 1) * length
        end = min(end, trainer.num_training_batches)
        self._places = {} if is_new else self._places
        self._places[first] = self._place
        epoch = 0 if trainer.overfit_batches else fit.epoch
        for batch in self._training(epoch, first, end, lambda: trainer.accumulate_grad_batches):
            fit.next_batch += 1
            self._places[fit.next_batch] = self._place
            self._places.pop(fit.next_batch - trainer.accumulate_grad_batches - 2, None)
            if self._is_last and length is None:
                internals.mark_last_batch(trainer)
            yield batch

    def _pass_in_a_hook(self) -> Iterator[Any]:
        """Only one rank may be making it, so it asks no other."""
        place = Place.at_start(self.plan).ranks[self.plan.shard.index]
        feed, left = Feed(self.plan, place, Workers()), self.plan.steps_per_epoch or math.inf
        while (left := left - 1) >= 0 and feed.peek(1):
            batch, step = feed.pop()
            self.batch_info = self.batch_info if self._serves_trainer else BatchInfo(step)
            yield batch

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        super()._on_batch(batch, info)
        trainer = self._trainer() if self._serves_trainer and self._trainer else None
        if trainer is not None:
            note_current_loader(trainer, self)
        if self.plan.mixture is not None and self._is_last and self._place is not None:
            log_shares(trainer, self.plan.mixture, *self._place.by_source)
        self.context.on_batch(self, batch)
