import pytest
import torch.distributed as dist

from lightning_collate import BatchPlan, InputError, PlannedLoader
from lightning_collate.loading.plan import batch_plan


def loader(**options):
    return PlannedLoader(list(range(40)), BatchPlan(40, batch_size=4, **options), collate_fn=list)


def test_it_is_seed_everythings_else_0(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    assert list(loader()) == list(loader(seed=0))
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    assert list(loader()) == list(loader(seed=2)) != list(loader(seed=0))


def test_another_seed_is_refused_on_resuming(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    with pytest.raises(InputError, match="seed changed from 1 to 2"):
        loader().load_state_dict(loader(seed=1).state_dict())
    with pytest.raises(InputError, match="seed changed from 0 to 2"):
        loader(seed=2).load_state_dict(loader(seed=0).state_dict())


def test_ranks_that_were_seeded_differently_are_refused(monkeypatch):
    def first_batch(rank, seed):
        monkeypatch.setattr(batch_plan, "_inherited_seeds", [])  # as in a process of its own
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        return next(iter(loader(rank=rank, world_size=3)))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert set(first_batch(0, seed=5)).isdisjoint(first_batch(1, seed=5))
        with pytest.raises(
            InputError, match="ranks differ in the seed of seed_everything, 7 and 5"
        ):
            first_batch(2, seed=7)
    finally:
        dist.destroy_process_group()
