"""No ordinary sample is padded to a far outlier."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collate import BatchPlan, PlannedLoader
from lightning_collate.loading.steps import Position, StepsRun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LIMITS = [{"batch_size": n} for n in (2, 3, 32, 500)] + [{"max_tokens": n} for n in (900, 200_000)]
STORED = json.loads((Path(__file__).parent / "plan_version2.json").read_text())


def with_outliers(count, far, sides, seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(3, 20, (count, sides))
    places = random.choice(count, len(far), replace=False)
    sizes[places, random.integers(sides, size=len(far))] = far
    return sizes, set(places.tolist())


@settings(max_examples=120)
@given(
    st.integers(12, 150),
    st.sampled_from([[34_002], [34_002, 3000], [1100, 1110, 34_002]]),
    st.integers(1, 2),
    st.sampled_from(LIMITS),
    st.fixed_dictionaries({"group": st.booleans(), "training": st.booleans()}),
    st.integers(1, 3),
)
def test_it_shares_no_batch_and_nothing_is_lost(count, far, sides, limits, options, ranks):
    sizes, outliers = with_outliers(count, far, sides, seed=count)
    plans = [BatchPlan(sizes, rank=r, world_size=ranks, **limits, **options) for r in range(ranks)]
    for epoch in range(3):
        steps = [plan.steps(Position(epoch)) for plan in plans]
        assert {len(each) for each in steps} == {len(plans[0])}
        batches = [step.indices.tolist() for each in steps for step in each if not step.is_filler]
        assert sorted(sum(batches, [])) == list(range(count))
        if ranks == 1 and not any(options.values()):
            assert sum(batches, []) == list(range(count))
        for batch in batches:
            assert len(batch) <= limits.get("batch_size", count)
            cells = sizes[batch].sum(axis=1)
            is_a_cheap_pair = len(batch) == 2 and cells.max() <= 2048
            assert outliers.isdisjoint(batch) or cells.max() < 2 * cells.min() or is_a_cheap_pair


def test_nor_with_weights_or_after_a_change_of_ranks():
    sizes, outliers = with_outliers(101, [34_002], 2, seed=0)
    weighted = BatchPlan(sizes, batch_size=8, weights=np.ones(101))
    epochs = [weighted.steps(Position(epoch)) for epoch in range(10)]
    assert {len(steps) for steps in epochs} == {len(weighted)}
    for rank in range(3):
        plan = BatchPlan(sizes, batch_size=8, rank=rank, world_size=3)
        epochs += [plan.steps(Position(epoch, (StepsRun(2, 1),))) for epoch in range(3)]
    shared = [s.indices for steps in epochs for s in steps if outliers & set(s.indices.tolist())]
    assert {len(indices) for indices in shared} == {1}


def test_outliers_of_one_size_share_batches_that_are_not_huge():
    plan = BatchPlan([20] * 1000 + [500] * 10, batch_size=32)
    assert [batch for batch in plan if max(batch) >= 1000] == [list(range(1000, 1010))]


def test_a_long_tail_is_ordinary():
    sizes = np.random.default_rng(0).lognormal(4, 1, 5000).astype(int)
    plan = BatchPlan(sizes, batch_size=32, group=False)
    earlier = [step.indices.tolist() for step in plan.steps(Position(version=2))]
    assert list(plan) == earlier


@pytest.mark.parametrize("run", STORED["runs"])
def test_an_epoch_begun_by_version_2_ends_with_its_batches(run, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")  # which that version did not read
    plan = BatchPlan(STORED["sizes"], **run["options"])
    loader = PlannedLoader(list(range(40)), plan, collate_fn=list)
    loader.load_state_dict(run["state"])
    assert list(loader) == run["rest"]
    assert [13] in list(loader)
