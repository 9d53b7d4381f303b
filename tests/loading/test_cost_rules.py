"""The plan's guarantees under the summed rule and with shared rows."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collate import BatchPlan, InputError
from lightning_collate.core.rows import row_layouts
from lightning_collate.loading.steps import Position

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

sizes = st.integers(1, 3).flatmap(
    lambda sides: st.lists(st.tuples(*[st.integers(0, 30)] * sides), min_size=1, max_size=50)
)
rules = st.fixed_dictionaries(
    {"max_tokens": st.integers(180, 400), "group": st.booleans(), "largest_first": st.booleans()},
    optional={"batch_size": st.integers(1, 5)},
).flatmap(
    lambda limits: st.sampled_from(
        [limits | rule for rule in ({"cost": "summed"}, {"row_length": 25}, {"row_length": 60})]
    )
)
LENGTHS = np.random.default_rng(0).lognormal(4, 0.6, 3000).clip(1, 256).astype(int)


def allocated(sizes, batch, rule):
    """The rows and the cells that the collator makes."""
    lengths = np.array(sizes).reshape(len(sizes), -1)[batch].T
    if "row_length" not in rule:
        return len(batch), lengths.sum()
    masks = [layout.mask for layout in row_layouts(lengths, rule["row_length"])]
    return len(masks[0]), sum(mask.numel() for mask in masks)


def plans_of(sizes, world_size, **options):
    return [BatchPlan(sizes, rank=r, world_size=world_size, **options) for r in range(world_size)]


@settings(max_examples=80)
@given(sizes, rules, st.integers(1, 3), st.sampled_from(["train", "weighted", "evaluate"]))
def test_invariants(sizes, rule, world_size, mode):
    counts = np.arange(len(sizes)) % 4
    weights = counts + 1 if mode == "weighted" else None
    options = {"training": mode != "evaluate", "weights": weights, "loss_counts": counts}
    plans = plans_of(sizes, world_size, **rule, **options)
    for epoch in range(2):
        ranks = [plan.steps(Position(epoch)) for plan in plans]
        assert len({*map(len, plans), *map(len, ranks)}) == 1
        for together in zip(*ranks, strict=True):
            units = [0 if step.is_filler else counts[step.indices].sum() for step in together]
            assert [(s.units, s.units_of_all) for s in together] == [(u, sum(units)) for u in units]
            assert {type(together[0].units), type(together[0].units_of_all)} == {int}
        batches = [step.indices for steps in ranks for step in steps if not step.is_filler]
        seen = np.concatenate(batches)
        if mode != "weighted":
            assert set(seen) == set(range(len(sizes)))
            assert len(seen) == max(len(sizes), len(batches))
        shapes = np.array([allocated(sizes, batch, rule) for batch in batches])
        assert shapes[:, 0].max() <= rule.get("batch_size", np.inf)
        assert shapes[:, 1].max() <= rule["max_tokens"]
        real, cells = np.array(sizes)[seen].sum(), shapes[:, 1].sum()
        assert plans[0].padding(epoch) == pytest.approx(1 - real / cells if cells else 0)


@settings(max_examples=40)
@given(sizes, rules, st.integers(1, 3), st.integers(1, 3))
def test_a_stopped_epoch_continues_on_any_world_size(sizes, rule, before, after):
    first = [plan.steps(Position(1)) for plan in plans_of(sizes, before, **rule)]
    rests = [plan.steps(Position(1).after(before, 1)) for plan in plans_of(sizes, after, **rule)]
    assert len(set(map(len, rests))) == 1
    batches = [step.indices.tolist() for rest in rests for step in rest]
    if before == after:
        assert batches == [step.indices.tolist() for steps in first for step in steps[1:]]
    assert all(allocated(sizes, batch, rule)[1] <= rule["max_tokens"] for batch in batches)
    seen = Counter(sum(batches + [steps[0].indices.tolist() for steps in first], []))
    assert set(seen) == set(range(len(sizes)))
    assert seen.total() == len(sizes) or all(len(batch) == 1 for batch in batches)


def test_the_summed_rule_fills_its_budget_and_leaves_no_sample_alone():
    plan = BatchPlan(LENGTHS, max_tokens=2000, cost="summed", group=False)
    assert LENGTHS.sum() / (len(plan) * 2000) > 0.96 and plan.padding() == 0
    assert min(map(len, BatchPlan([200, 200] + [5] * 20, max_tokens=300, cost="summed"))) > 1


def test_rows_are_full_and_batches_are_as_mixed_as_random_ones():
    plan = BatchPlan(LENGTHS, batch_size=8, row_length=256)
    assert plan.padding() < 0.005
    assert {allocated(LENGTHS, batch, {"row_length": 256})[0] for batch in plan} <= {7, 8}
    assert np.mean([LENGTHS[batch].std() for batch in plan]) > 0.9 * LENGTHS.std()
    assert BatchPlan(LENGTHS, batch_size=8, row_length=256, group=False).padding() > 0.1
    pairs = np.stack([LENGTHS, np.roll(LENGTHS, 1)], axis=1)
    assert BatchPlan(pairs, batch_size=8, row_length=512).padding() < 0.03


@pytest.mark.parametrize("lengths", [LENGTHS, np.arange(1, 101)], ids=["repeated", "all different"])
def test_row_mates_are_new_each_epoch(lengths):
    plan = BatchPlan(lengths, batch_size=1, row_length=256)
    first, second = ({frozenset(s.indices) for s in plan.steps(Position(e))} for e in (0, 1))
    assert len(first & second) < 0.1 * len(first)


def test_much_data_keeps_its_rows_of_sizes_and_still_gets_new_mates(monkeypatch):
    monkeypatch.setattr("lightning_collate.loading.plan.row_packing.MANY_SAMPLES", 100)
    lengths = np.append(LENGTHS % 20 + 5, 99)
    plan, again = (BatchPlan(lengths, batch_size=1, row_length=64) for _ in range(2))
    first, second = ([tuple(s.indices) for s in plan.steps(Position(e))] for e in (0, 1))
    assert second == [tuple(step.indices) for step in again.steps(Position(1))]
    assert sorted(sum(second, ())) == list(range(len(lengths))) and plan.padding() < 0.01
    assert len(set(first) & set(second)) < 0.01 * len(first)


def test_ungrouped_evaluation_keeps_the_input_order_in_rows():
    plan = BatchPlan([3, 3, 3, 3, 3, 9, 1], batch_size=2, row_length=6, training=False, group=False)
    assert list(plan) == [[0, 1, 2, 3], [4], [5], [6]]


def test_a_sample_longer_than_a_row_follows_oversized():
    options = {"sizes": [(5, 5), (4, 30), (6, 2)], "batch_size": 4, "row_length": (40, 20)}
    with pytest.warns(UserWarning, match=r"row_length=\[40, 20\].*index 1, needs \[4, 30\]"):
        assert sorted(map(sorted, BatchPlan(**options))) == [[0, 2], [1]]
    with pytest.warns(UserWarning, match="1 training sample.* left out"):
        assert list(map(sorted, BatchPlan(**options, oversized="drop"))) == [[0, 2]]
    with pytest.raises(InputError, match="raise row_length"):
        BatchPlan(**options, oversized="error")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": "flat"}, "padded or summed"),
        ({"cost": "summed", "row_length": 8}, "not both"),
        ({"row_length": 80}, "less than one row"),
        ({"row_length": (8, 8)}, "2 lengths for 1"),
        ({"row_length": 2.5}, "positive integer"),
        ({"loss_counts": [1]}, "each of 2 samples"),
        ({"loss_counts": [1, -1]}, "0 or more"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        BatchPlan([3, 4], max_tokens=40, **options)
