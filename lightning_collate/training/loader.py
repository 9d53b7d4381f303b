"""The loader of a DataModule: it takes its place in the plan from the Trainer, if there is one."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_collate.errors import InputError
from lightning_collate.loading.loader import PlannedLoader, Position
from lightning_collate.loading.plan.batch_plan import BatchPlan


class DataModuleLoader(PlannedLoader):
    def __init__(
        self, dataset: Any, plan: BatchPlan, datamodule: Any, progress: Any, **options: Any
    ) -> None:
        super().__init__(dataset, plan, **options)
        self.datamodule, self.progress = datamodule, progress

    @property
    def _trainer(self) -> Trainer | None:
        """The Trainer, while one of its loops is running."""
        trainer = self.datamodule.trainer
        return trainer if trainer is not None and trainer.state.status == "running" else None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Lightning does not read ahead of a loader with a length: the last yielded is current.
        for batch in super().__iter__():
            self.datamodule.batch_info = self.batch_info
            self.datamodule.on_batch_loaded(batch)
            yield batch

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._trainer is None:  # under a Trainer, the DataModule's own state decides
            super().load_state_dict(state)

    def _next_position(self) -> Position:
        trainer = self._trainer
        if trainer is None:
            return super()._next_position()
        if not self.plan.training or trainer.state.fn != "fit":
            return Position(trainer.current_epoch)
        if not self._started and trainer.world_size > 1 and self._is_used_by(trainer):
            self._require_same_plan_on_all_ranks(trainer)
        return self.progress.begin_epoch(trainer)

    def _is_used_by(self, trainer: Trainer) -> bool:
        return trainer.train_dataloader is self

    def _require_same_plan_on_all_ranks(self, trainer: Trainer) -> None:
        own = self.plan.identity
        first = trainer.strategy.broadcast(own)
        differences = [name for name in own if own[name] != first[name]]
        if trainer.strategy.reduce_boolean_decision(bool(differences), all=False):
            raise InputError(
                f"ranks differ in {', '.join(differences) or 'their plan'}, so their batches would "
                "overlap: give every rank the same seed and the whole data set"
            )
