"""Which share of the data a Trainer's process reads."""

from lightning.pytorch import Trainer

from lightning_collate.loading.plan.position import Shard


def shard_of(trainer: Trainer) -> Shard:
    return Shard(trainer.global_rank, trainer.world_size)
