import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_collate import BatchPlan, InputError, PlannedLoader
from lightning_collate.loading.plan import batch_plan
from lightning_collate.loading.seeding import globals_restored, seed_globals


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


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [0, 1, 2, 311])
def test_restored_generators_go_on_as_untouched_ones(kind, normals):
    def draws():
        return np.random.standard_normal(3).tolist(), random.gauss(), torch.randn(3).tolist()

    def start():
        np.random.set_bit_generator(kind(1))
        seed_globals(1)
        np.random.standard_normal(normals), random.gauss(), torch.randn(1)

    try:
        expected = start() or draws()
        start()
        with globals_restored():
            assert draws() == expected
            seed_globals(2)
            draws()
        assert draws() == expected
    finally:
        np.random.set_bit_generator(np.random.MT19937())
