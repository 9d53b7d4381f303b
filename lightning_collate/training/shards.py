"""Which share of the data a Trainer's process reads."""

import warnings

from lightning.pytorch import Trainer

from lightning_collate.errors import InputError
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.steps import Shard


def shard_of(trainer: Trainer) -> Shard:
    """The data-parallel rank. Tensor-parallel peers share one, as they need the same batches."""
    given = trainer.distributed_sampler_kwargs
    return Shard(given["rank"], given["num_replicas"]) if given else Shard()


def check_stated_shard(plan: BatchPlan, trainer: Trainer) -> None:
    """For a plan that was given its `rank` and `world_size`."""
    wanted = shard_of(trainer)
    if plan.shard == wanted:
        return
    found = f"the plan has rank {plan.rank} of {plan.num_replicas}, and the Trainer {wanted}"
    if plan.num_replicas > 1:
        raise InputError(f"{found}: leave rank and world_size out of BatchPlan")
    warnings.warn(f"{found}: each rank reads all of its Dataset", stacklevel=2)


def require_same_plan_on_all_ranks(plan: BatchPlan, trainer: Trainer) -> None:
    own = plan.identity
    first = trainer.strategy.broadcast(own)
    differences = [name for name in own | first if own.get(name) != first.get(name)]
    if trainer.strategy.reduce_boolean_decision(bool(differences), all=False):
        raise InputError(
            f"ranks differ in {', '.join(differences) or 'their plan'}, so their batches would "
            "overlap: give every rank the same seed and the whole data set"
        )
