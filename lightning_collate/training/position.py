"""Keeps a training loader's position and its Trainer's counters in step.

Lightning skips no batches on a resume, and reads its own counters differently for each hook that
can save a checkpoint: some replay an epoch, some skip one. So each loader saves its position, and
on a resume sets the counters to match.
"""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_collate.errors import InputError
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.steps import BatchInfo, Position, Step, loss_scale
from lightning_collate.training import lightning_internals as internals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

State = dict[str, Any]
# A short loader beside a long one starts again within an epoch, under another epoch's plan.
EPOCHS_BETWEEN_CYCLES = 2**20


class TrainingPosition:
    """Where one loader is in one Trainer's `fit`. Batches are numbered as the Trainer does."""

    def __init__(self, plan: BatchPlan, trainer: Trainer) -> None:
        self.plan = plan
        self.trainer_if_alive = weakref.ref(trainer)  # the Trainer holds the loader
        combined = internals.combined_loader(trainer)
        self._combined = weakref.ref(combined)
        self._is_alone = len(combined.flattened) == 1 and plan.training
        self._is_resumed = self._has_begun = self._is_checked = False
        self._has_stopped_mid_epoch = internals.is_resuming_mid_epoch(trainer)
        self._plateau_scores: dict[str, float] = {}
        self._monitored: dict[str, float] = {}
        self._iteration: Any = None
        self.recent: deque[tuple[int, BatchInfo]] = deque(maxlen=2)
        self._start_at(Position(internals.epoch_to_run(trainer)), 0)

    @property
    def trainer(self) -> Trainer:
        return self.trainer_if_alive()  # type: ignore[return-value]

    @property
    def epoch(self) -> int:
        return self._start.epoch

    def is_current(self, trainer: Trainer) -> bool:
        """False in another `fit`, even one that is given the same CombinedLoader."""
        combined = internals.combined_loader(trainer)
        is_torn_down = self._has_begun and internals.training_iteration(trainer) is None
        return self.trainer is trainer and self._combined() is combined and not is_torn_down

    def resume(self, state: State, require_same: Callable[[State], None]) -> None:
        """Go on from a checkpoint that the Trainer is loading."""
        position, trainer = Position.from_state(state["position"]), self.trainer
        # Data that is loaded anew for each epoch may differ from that of the last.
        may_differ = internals.reloads(trainer) and not position.done
        if position != Position() and not may_differ:
            require_same(state)
        batch = self._batch_number(position, state)
        if batch is None:
            position, batch = Position(position.epoch + 1), 0
        self._start_at(position, batch)
        self._is_resumed, self._plateau_scores = True, state.get("plateau_scores", {})
        self._monitored = state.get("monitored", {})
        is_mid_epoch, again = bool(position.done), state.get("again", 0)
        if is_mid_epoch and state.get("is_between_batches"):
            internals.begin_with_a_batch(trainer)
        if internals.restate_counters(trainer, position.epoch, batch, is_mid_epoch, again):
            state.pop("plateau_scores", None)  # a loader that is made anew reads the state again
            self._step_plateau_schedulers()

    def begin_iteration(self) -> bool:
        """Call it before an iterator's first batch. Returns False for a further cycle."""
        iteration = internals.training_iteration(self.trainer)
        if self._iteration is not None and self._iteration() is iteration:
            return False
        self._iteration = weakref.ref(iteration)
        self._begin_epoch()
        return True

    def next_steps(self) -> list[tuple[Step, BatchInfo]]:
        """What the Trainer's iterator gives: the rest of the epoch, or of one cycle in it."""
        if internals.is_fetching():
            self.begin_iteration()
        else:
            self._begin_ahead()
        first, steps = self.next_batch, self._steps_from(self.next_batch)
        if self.plan.global_batch_size:  # `WeighMicroBatches` applies the scale.
            return [(step, BatchInfo(step)) for step in steps]
        scales = (partial(self.loss_scale, first + n) for n in range(len(steps)))
        return [(step, BatchInfo(step, scale)) for step, scale in zip(steps, scales, strict=True)]

    def state_dict(self) -> State:
        """The first batch that has not been trained on, and what the schedulers wait for."""
        monitored = self._monitored | _monitored(self.trainer)
        is_between = internals.is_between_batches(self.trainer)
        return self._place() | {"monitored": monitored, "is_between_batches": is_between}

    def _place(self) -> State:
        trainer, batches = self.trainer, internals.batch_progress(self.trainer)
        done, extra = batches.current.processed, {"plateau_scores": self._plateau_scores}
        if not self._has_begun:
            return {"position": self._start.as_state(), "batch": self._first_batch} | extra
        at_end = batches.is_last_batch or done >= trainer.num_training_batches
        if at_end and done == batches.current.ready > 0:
            if internals.is_ending_epoch(trainer, self._start.epoch):
                extra = {"plateau_scores": _plateau_scores(trainer)}
            return {"position": Position(self._start.epoch + 1).as_state(), "batch": 0} | extra
        # Gradients that are still accumulating are in no checkpoint, so their batches come again.
        batch = max(done - done % trainer.accumulate_grad_batches, self._first_batch)
        taken = (self.next_batch if internals.steps_fetch(trainer) else batch) - self._first_batch
        position = self._start.after(self.plan.num_replicas, taken)
        return {"position": position.as_state(), "batch": batch, "again": max(0, done - batch)}

    def _start_at(self, position: Position, batch: int) -> None:
        self._start, self._first_batch, self.next_batch = position, batch, batch
        self._cycles: dict[int, list[Step]] = {}

    def _begin_epoch(self) -> None:
        trainer = self.trainer
        if not self._is_checked and trainer.world_size > 1 and self.plan.num_replicas > 1:
            _require_same_plan_on_all_ranks(self.plan, trainer)
        if not self._is_resumed:  # after a checkpoint with no state of ours, it is mid-epoch too
            batch = internals.batches_begun(trainer)
            if batch and self._has_stopped_mid_epoch and not self._has_begun:
                self._require_hidden_state()
            if not batch and internals.reads_ahead(trainer):
                self._warn_if_restarted("a wrapper with no length")
            epoch = Position(internals.epoch_to_run(trainer))
            self._start_at(epoch.after(self.plan.num_replicas, batch), batch)
        self._step_plateau_schedulers()
        if self._start.done:
            _restore_epoch_start(trainer)
        internals.finish_restarting(trainer)
        self._is_resumed, self._has_begun, self._is_checked = False, True, True

    def _begin_ahead(self) -> None:
        """For a wrapper that reads in its `__iter__` or in a thread, and perhaps more than once."""
        self._warn_if_restarted("a wrapper that reads ahead")
        if self.trainer.current_epoch > self.epoch:
            self._start_at(Position(self.trainer.current_epoch), 0)
        self.next_batch, self._has_begun = self._first_batch, True

    def _require_hidden_state(self) -> None:
        """Lightning saves the state of a loader that it sees, so another one began this epoch."""
        for loader in internals.combined_loader(self.trainer).flattened:
            if getattr(loader, "plan", None) is self.plan and hasattr(loader, "state_dict"):
                raise InputError(
                    "this checkpoint was saved in mid-epoch without this loader's place, so the "
                    "rest of the epoch would repeat some samples and skip others: finish that "
                    "epoch with the loader that began it, or resume from the end of an epoch"
                )

    def _warn_if_restarted(self, cause: str) -> None:
        if self._has_stopped_mid_epoch and not (self._is_resumed or self._has_begun):
            warnings.warn(
                f"{cause} hides the loader's position, so this epoch starts from its first batch "
                "again: return the wrapper from a CollateDataModule",
                stacklevel=1,
            )

    def _step_plateau_schedulers(self) -> None:
        _restore_monitored(self.trainer, self._monitored)
        scores, self._plateau_scores = self._plateau_scores, {}
        _step_plateau_schedulers(self.trainer, scores)

    def _batch_number(self, position: Position, state: State) -> int | None:
        """The Trainer's number for the batch at `position`; `None` if the epoch has no more."""
        if not position.done:
            return 0
        batch = state.get("batch", sum(run.steps for run in position.done))
        has_same_ranks = position.done[-1].world_size == self.plan.num_replicas
        if not self._is_alone:
            if not has_same_ranks:
                raise InputError(
                    f"an epoch of several loaders cannot go on with another number of ranks: "
                    f"finish it on {position.done[-1].world_size}, as it began"
                )
            return batch
        rest, limit = len(self.plan.steps(position)), internals.batch_limit(self.trainer, self.plan)
        if not rest:
            return None
        if self.plan.global_batch_size:  # The steps are the same, in other micro-batches.
            return len(self.plan) - rest if len(self.plan) - rest < limit else None
        if has_same_ranks and "batch" in state and position.version == Position().version:
            return batch if batch < limit else None
        # The rest takes more or fewer steps than it would have, and still ends at the limit.
        return limit - rest if limit == len(self.plan) else min(max(batch, limit - rest), limit - 1)

    def _steps_from(self, batch: int, count: int | None = None) -> list[Step]:
        cycle, offset = self._place_of(batch)
        return self._steps_of(cycle)[offset : count and offset + count]

    def _place_of(self, batch: int) -> tuple[int, int]:
        if self._is_alone:
            return 0, batch - self._first_batch
        return divmod(batch, len(self.plan)) if internals.cycles(self.trainer) else (0, batch)

    def _steps_of(self, cycle: int) -> list[Step]:
        if cycle not in self._cycles:
            epoch = self._start.epoch
            overfits = self.trainer.overfit_batches  # type: ignore[attr-defined]
            planned = 0 if overfits else epoch + cycle * EPOCHS_BETWEEN_CYCLES
            done = self._start.done if self._is_alone else ()
            steps = self.plan.steps(replace(self._start, epoch=planned, done=done))
            if planned != epoch:
                steps = [step._replace(epoch=epoch) for step in steps]
            self._cycles.pop(cycle - 2, None)
            self._cycles[cycle] = steps
        return self._cycles[cycle]

    def loss_scale(self, batch: int) -> float:
        size = self.trainer.accumulate_grad_batches
        first = batch - batch % size
        end = min(first + size, self.trainer.num_training_batches)
        numbers = range(max(first, self._first_batch), int(max(end, batch + 1)))
        window = [step for number in numbers for step in self._steps_from(number, count=1)]
        [step] = self._steps_from(batch, count=1)
        return loss_scale(step, window, self.plan.num_replicas, size)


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


def _require_same_plan_on_all_ranks(plan: BatchPlan, trainer: Trainer) -> None:
    own = plan.identity
    first = trainer.strategy.broadcast(own)
    differences = [name for name in own | first if own.get(name) != first.get(name)]
    if trainer.strategy.reduce_boolean_decision(bool(differences), all=False):
        raise InputError(
            f"ranks differ in {', '.join(differences) or 'their plan'}, so their batches would "
            "overlap: give every rank the same seed and the whole data set"
        )


# What Lightning forgets of its schedulers when a run is resumed.


def _plateau_scores(trainer: Trainer) -> dict[str, float]:
    """What the plateau schedulers will be told when this epoch ends, by their number.

    Lightning steps them after the hooks that save a checkpoint, and saves no scores.
    """
    return {
        str(number): float(trainer.callback_metrics[config.monitor])
        for number, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and (trainer.current_epoch + 1) % config.frequency == 0
        and config.monitor in trainer.callback_metrics
        and trainer.lightning_module.automatic_optimization
    }


def _monitored(trainer: Trainer) -> dict[str, float]:
    """The latest scores that plateau schedulers read, perhaps before they are logged again."""
    names = [config.monitor for config in trainer.lr_scheduler_configs if config.monitor]
    logged = trainer.callback_metrics if names else {}
    return {name: float(logged[name]) for name in names if name in logged}


def _restore_monitored(trainer: Trainer, scores: dict[str, float]) -> None:
    for name, score in scores.items():
        trainer.callback_metrics.setdefault(name, torch.tensor(score))


def _step_plateau_schedulers(trainer: Trainer, scores: dict[str, float]) -> None:
    for number, score in scores.items():
        scheduler = trainer.lr_scheduler_configs[int(number)].scheduler
        trainer.lightning_module.lr_scheduler_step(scheduler, score)


def _restore_epoch_start(trainer: Trainer) -> None:
    """These callbacks act when an epoch starts, which a resumed epoch does not do again."""
    from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
