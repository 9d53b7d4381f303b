"""The loader of a stream under a Trainer, from which it takes its shard and its position."""

import math
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.loading.identity import refuse_changes
from lightning_collate.loading.steps import BatchInfo, Position
from lightning_collate.loading.streams.loader import State, StreamLoader
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.rank_feed import Feed, StreamProgress, WorkerOptions
from lightning_collate.training import lightning_internals as internals
from lightning_collate.training.link import (
    LoaderContext,
    TrainerLink,
    is_called_by_trainer,
)
from lightning_collate.training.loader_metrics import log_shares, timed
from lightning_collate.training.position import StreamPosition, TrainingPosition

NO_THREADS = (
    "a thread reads this stream ahead of the Trainer, so its ranks cannot keep in step, nor can it "
    "resume: give the Trainer the loader itself, which reads ahead with num_workers"
)


class DataModuleStreamLoader(StreamLoader):
    """A pass that you make over it in a hook starts the stream anew, and moves nothing."""

    def __init__(self, plan: StreamPlan, workers: WorkerOptions, context: LoaderContext) -> None:
        super().__init__(plan, workers)
        self.context = context
        self._link = TrainerLink(plan, StreamPosition, context.handover)
        self._places: dict[
            int, StreamProgress | None
        ] = {}  # before each of the Trainer's recent batches

    def __len__(self) -> int:
        self._join_trainer()  # Lightning asks for the length first, once it has all its loaders
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls `iter` to check us, and before it has settled the epoch.
        caller, thread = self._join_trainer(), threading.get_ident()
        if (
            caller is None
            and internals.is_main_thread_fitting()
            and threading.current_thread() is not threading.main_thread()
        ):
            raise InputError(NO_THREADS)
        batches, is_trainers = self._batches_for(caller), caller is not None
        del caller  # the Trainer holds this generator
        with closing(batches):  # type: ignore[type-var]
            for batch in batches:
                yield batch
                if is_trainers and threading.get_ident() != thread:
                    raise InputError(NO_THREADS)

    def state_dict(self) -> State:
        """The place after the last batch trained on or yielded. It is the same on every rank."""
        fit, data = self._link.fit, {"data": self.context.data_identity}
        if fit is None or self._started:
            return super().state_dict() | data if self.plan.training else {}
        state = self._link.state_dict()
        done = sum(steps for _, steps in state["position"]["done"])
        is_ended = state["position"]["epoch"] > fit.epoch
        place = self._place if is_ended else self._places.get(done, self._place)
        return state | self._state_at(place) | data

    def load_state_dict(self, state: State) -> None:
        if not is_called_by_trainer():  # Lightning's own call comes after we have looked.
            super().load_state_dict(state)

    def _batches_for(self, caller: internals.Caller | None) -> Iterator[Any]:
        if caller is None:
            return super().__iter__()
        if not caller.is_loop:
            return self._pass_in_a_hook()
        batches = self._trainers_epoch() if caller.is_training else super().__iter__()
        return timed(batches, caller.trainer, caller.is_training)

    def _join_trainer(self) -> internals.Caller | None:
        caller = self._link.join(self, self._begin_fit)
        if caller is not None and caller.is_loop and self.plan.steps_per_epoch is None:
            internals.stop_reading_ahead()  # or `batch_info` would be of the batch after this one
        return caller

    def _begin_fit(self, fit: TrainingPosition, state: State | None) -> None:
        if not self.plan.training:
            raise InputError("an evaluation stream cannot be trained on: give it as train_dataset")
        is_alone = len(internals.combined_loader(fit.trainer).flattened) == 1
        if self.plan.steps_per_epoch is None and not is_alone:
            raise InputError("a stream beside other training loaders needs steps_per_epoch")
        self._started, self._places, before = False, {}, self.context.handover.loader
        if state:
            if state["position"] != Position().as_state():
                self._restore(state)
            fit.resume(state, lambda _: None)
        elif isinstance(before, DataModuleStreamLoader):
            self._take_over(before, fit)

    def _take_over(self, other: "DataModuleStreamLoader", fit: TrainingPosition) -> None:
        """For loaders that were made anew, or a `fit` that is called again.

        Other options batch the rest anew, but other data starts at its own start.
        """
        place = other.hand_over(fit.trainer)
        mine, theirs = self.plan, other.plan
        if (mine.data_identity, mine.readers) != (theirs.data_identity, theirs.readers):
            return
        if mine.identity == theirs.identity:
            self._move_to(place)
        elif place is not None and fit.epoch:
            warnings.warn("the batching has changed, so the stream starts again", stacklevel=2)

    def hand_over(self, trainer: Any) -> StreamProgress | None:
        """Ends the workers, and gives the place if it is of this Trainer's run."""
        self.close()
        return self._place if self._link.trainer is trainer else None

    def _restore(self, state: State) -> None:
        if self.plan.training:
            refuse_changes(state["plan"], self.plan.identity)
            refuse_changes(state["data"], self.context.data_identity)
        super()._restore(state)

    def _trainers_epoch(self) -> Iterator[Any]:
        fit = self._link.position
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
        place = StreamProgress.at_start(self.plan).ranks[self.plan.shard.index]
        feed, left = Feed(self.plan, place, WorkerOptions()), self.plan.steps_per_epoch or math.inf
        while (left := left - 1) >= 0 and feed.peek(1):
            batch, step = feed.pop()
            self.batch_info = self.batch_info if self._link.serves_trainer else BatchInfo(step)
            yield batch

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        super()._on_batch(batch, info)
        self._link.note_batch(self)
        if self.plan.mixture is not None and self._is_last and self._place is not None:
            log_shares(self._link.trainer, self.plan.mixture, *self._place.by_source)
        self.context.on_batch(self, batch)
