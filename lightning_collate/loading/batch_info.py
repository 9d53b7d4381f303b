"""What a loader says of the batch that it has just given."""

from collections.abc import Callable, Sequence

from lightning_collate.loading.plan.batch_plan import Step


class BatchInfo:
    """`datamodule.batch_info`, or `loader.batch_info`.

    Attributes:
        indices: The dataset index of each sample.
        is_filler: The batch only keeps this rank in step, and must not count in any score.
        loss_scale: Multiply the batch's mean loss by it. Once ranks and accumulated batches are
            averaged, the gradient is that of the mean over all units of the optimiser step.
    """

    def __init__(self, step: Step, loss_scale: Callable[[], float] = lambda: 1.0) -> None:
        self.step = step
        self._loss_scale = loss_scale

    @property
    def indices(self) -> list[int]:
        return self.step.indices.tolist()

    @property
    def is_filler(self) -> bool:
        return self.step.is_filler

    @property
    def loss_scale(self) -> float:
        return self._loss_scale()

    def __reduce__(self) -> tuple[type, tuple[Step]]:
        return BatchInfo, (self.step,)

    def __repr__(self) -> str:
        return f"BatchInfo(indices={self.indices}, is_filler={self.is_filler})"


def loss_scale(step: Step, window: Sequence[Step], shards: int, accumulated: int) -> float:
    """Undoes the division by `shards` and `accumulated`, which a short last window gets too."""
    return step.units * shards * accumulated / max(1, sum(each.units_of_all for each in window))
