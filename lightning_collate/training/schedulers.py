"""What Lightning forgets of its schedulers when a run is resumed."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging


def plateau_scores(trainer: Trainer) -> dict[str, float]:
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


def monitored(trainer: Trainer) -> dict[str, float]:
    """The latest scores that plateau schedulers read, perhaps before they are logged again."""
    names = [config.monitor for config in trainer.lr_scheduler_configs if config.monitor]
    logged = trainer.callback_metrics if names else {}
    return {name: float(logged[name]) for name in names if name in logged}


def restore_monitored(trainer: Trainer, scores: dict[str, float]) -> None:
    for name, score in scores.items():
        trainer.callback_metrics.setdefault(name, torch.tensor(score))


def step_plateau_schedulers(trainer: Trainer, scores: dict[str, float]) -> None:
    for number, score in scores.items():
        scheduler = trainer.lr_scheduler_configs[int(number)].scheduler
        trainer.lightning_module.lr_scheduler_step(scheduler, score)


def restore_epoch_start(trainer: Trainer) -> None:
    """These callbacks act when an epoch starts, which a resumed epoch does not do again."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
