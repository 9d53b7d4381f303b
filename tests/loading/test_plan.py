import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collate import BatchPlan, InputError
from lightning_collate.loading.plan.cost import Cost
from lightning_collate.loading.steps import Position, StepsRun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

sizes = st.integers(1, 3).flatmap(
    lambda sides: st.lists(st.tuples(*[st.integers(0, 40)] * sides), min_size=1, max_size=90)
)
options = st.fixed_dictionaries(
    {"seed": st.integers(0, 9), "group": st.booleans(), "largest_first": st.booleans()},
    optional={"randomness": st.sampled_from([0, 3, 100])},
)
limits = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(1, 12)}),
    st.fixed_dictionaries(
        {"max_tokens": st.integers(20, 400)}, optional={"batch_size": st.integers(1, 12)}
    ),
)
LENGTHS = np.random.default_rng(0).integers(1, 201, 2000)


def batches_of(sizes, world_size, epoch=0, **options):
    """Each rank's batches."""
    ranks = []
    for rank in range(world_size):
        plan = BatchPlan(sizes, rank=rank, world_size=world_size, **options)
        plan.set_epoch(epoch)
        ranks.append(list(plan))
        assert len(ranks[-1]) == len(plan)
    return ranks


def cells(sizes, batch):
    return len(batch) * np.reshape(np.asarray(sizes)[batch], (len(batch), -1)).max(axis=0).sum()


def flat(ranks):
    return [index for batches in ranks for batch in batches for index in batch]


def assert_within(limits, sizes, batches):
    for batch in batches:
        assert 1 <= len(batch) <= limits.get("batch_size", np.inf)
        assert len(batch) == 1 or cells(sizes, batch) <= limits.get("max_tokens", np.inf)


@settings(max_examples=150)
@given(sizes, limits, options, st.integers(1, 5))
def test_training_invariants(sizes, limits, options, world_size):
    counts = set()
    for epoch in range(3):
        ranks = batches_of(sizes, world_size, epoch, **limits, **options)
        counts |= set(map(len, ranks))
        seen = Counter(flat(ranks))
        assert set(seen) == set(range(len(sizes)))
        assert seen.total() == max(len(sizes), len(ranks[0]) * world_size)
        assert_within(limits, sizes, sum(ranks, []))
    assert len(counts) == 1


@given(sizes, limits, options, st.integers(1, 5))
def test_evaluation_has_each_sample_once_and_equal_steps(sizes, limits, options, world_size):
    plans = [
        BatchPlan(sizes, training=False, rank=rank, world_size=world_size, **limits, **options)
        for rank in range(world_size)
    ]
    ranks = [plan.steps(Position(3)) for plan in plans]
    assert len({*map(len, plans), *map(len, ranks)}) == 1
    steps = [step for together in zip(*ranks, strict=True) for step in together]
    batches = [step.indices.tolist() for step in steps if not step.is_filler]
    assert sorted(flat([batches])) == list(range(len(sizes)))
    assert_within(limits, sizes, batches)
    assert len(batches) == len(steps) or len(batches) == len(sizes)
    if not options["group"] and world_size == 1:
        assert flat([batches]) == list(range(len(sizes)))


@given(sizes, limits, st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4)), max_size=3))
def test_an_epoch_finished_on_other_world_sizes_loses_nothing(sizes, limits, runs):
    done, seen, may_repeat = [], Counter(), False
    for world_size, most in [*runs, (2, None)]:
        plans = [
            BatchPlan(sizes, rank=r, world_size=world_size, **limits) for r in range(world_size)
        ]
        rests = [plan.steps(Position(0, tuple(done))) for plan in plans]
        assert len(set(map(len, rests))) == 1 and len(rests[0]) <= len(plans[0])
        may_repeat |= bool(rests[0]) and all(len(s.indices) == 1 for rest in rests for s in rest)
        seen.update(i for rest in rests for step in rest[:most] for i in step.indices.tolist())
        if steps := len(rests[0][:most]):
            done.append(StepsRun(world_size, steps))
    assert set(seen) == set(range(len(sizes)))
    assert may_repeat or seen.total() == len(sizes)


@given(sizes, st.integers(1, 300), st.integers(1, 20), st.booleans())
def test_the_budget_cut_is_as_good_as_a_naive_one(sizes, budget, max_samples, in_order):
    sizes = sorted(sizes) if in_order else sizes
    naive = [[]]
    for index in range(len(sizes)):
        grown = [*naive[-1], index]
        if len(grown) > 1 and (len(grown) > max_samples or cells(sizes, grown) > budget):
            naive.append([])
        naive[-1].append(index)
    widths = np.array(sizes).T
    spans = Cost(max_samples, budget).cut(widths)
    batches = [list(range(*span)) for span in spans]
    assert flat([batches]) == list(range(len(sizes)))
    assert len(naive) <= len(batches) <= len(naive) + 1
    assert Cost(1, 1).cells(spans, widths).tolist() == [cells(sizes, batch) for batch in batches]


@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"max_tokens": 160}])
def test_order_and_membership_change_each_epoch_and_repeat_on_a_rerun(limit):
    epochs = [batches_of(np.arange(1, 41), 1, epoch, **limit)[0] for epoch in range(3)]
    assert len({frozenset(map(frozenset, batches)) for batches in epochs}) == 3
    assert epochs[1] == batches_of(np.arange(1, 41), 1, 1, **limit)[0]
    assert epochs[1] != batches_of(np.arange(1, 41), 1, 1, seed=1, **limit)[0]


def test_grouping_cuts_padding_without_a_sawtooth():
    plan = BatchPlan(LENGTHS, batch_size=16)
    widest = [LENGTHS[batch].max() for batch in plan]
    assert abs(np.corrcoef(widest[:-1], widest[1:])[0, 1]) < 0.2
    paddings = [BatchPlan(LENGTHS, batch_size=16, randomness=r).padding() for r in (0, 5, 50)]
    assert paddings == sorted(paddings) and plan.padding() < 0.02
    assert BatchPlan(LENGTHS, batch_size=16, group=False).padding() > 0.4
    allocated = sum(cells(LENGTHS, batch) for batch in plan)
    assert plan.padding() == pytest.approx(1 - LENGTHS.sum() / allocated)


def test_unrelated_sides_are_grouped_at_once():
    sizes = np.random.default_rng(0).integers(1, 10_000, (20_000, 2))
    assert BatchPlan(sizes, batch_size=32).padding() < 0.12  # a sort on one side pads 33%


def test_a_file_sorted_by_class_gives_mixed_batches():
    for batch in BatchPlan(LENGTHS % 5 + 1, batch_size=32):
        assert len(batch) < 16 or len({index // 1000 for index in batch}) == 2


def test_ranks_get_similar_costs_and_the_largest_can_come_first():
    ranks = batches_of(LENGTHS, 4, batch_size=10, largest_first=True)
    costs = np.array([[cells(LENGTHS, batch) for batch in batches] for batches in ranks])
    assert np.ptp(costs, axis=0).max() < 0.05 * costs.max()
    assert costs[:, 0].max() == costs.max()


def test_repeats_are_reported_and_take_turns():
    with pytest.warns(UserWarning, match="1 training sample.* repeated each epoch"):
        BatchPlan(5, batch_size=1, rank=0, world_size=2)
    seen = (Counter(flat(batches_of(5, 2, epoch, batch_size=1))) for epoch in range(5))
    assert {counts.most_common(1)[0][0] for counts in seen} == set(range(5))


@pytest.mark.parametrize("limit", [{"batch_size": 20}, {"max_tokens": 2000}])
def test_weighted_draws_follow_the_weights_over_a_fixed_step_count(limit):
    weights = np.where(np.arange(2000) < 100, 18.0, 1.0) * (np.arange(2000) < 1900)
    options = {"weights": weights, "steps_per_epoch": 150, **limit}
    for epoch in range(2):
        ranks = batches_of(LENGTHS, 2, epoch, **options)
        drawn = np.array(flat(ranks))
        assert list(map(len, ranks)) == [150, 150] and drawn.max() < 1900
        assert (drawn < 100).mean() == pytest.approx(0.5, abs=0.03)
        assert all(cells(LENGTHS, b) <= limit.get("max_tokens", np.inf) for b in ranks[0])
    assert BatchPlan(LENGTHS, **options).padding() < 0.03


def test_oversized_samples_follow_the_policy_and_are_never_dropped_from_evaluation():
    options = {"sizes": [5, 300, 6], "max_tokens": 200}
    with pytest.warns(UserWarning, match="index 1, needs 300.*batch of its own"):
        batches = list(BatchPlan(**options))
    assert [1] in batches and sorted(sum(batches, [])) == [0, 1, 2]
    with pytest.warns(UserWarning, match="1 training sample.* left out"):
        assert list(map(sorted, BatchPlan(**options, oversized="drop"))) == [[0, 2]]
    assert sorted(flat([BatchPlan(**options, oversized="drop", training=False)])) == [0, 1, 2]
    with pytest.raises(InputError, match="raise max_tokens"):
        BatchPlan(**options, oversized="error")


def test_a_filler_is_announced_and_comes_only_where_no_cut_avoids_it():
    two_ranks = {"training": False, "rank": 1, "world_size": 2}
    for samples, batch_size in ((1, 4), (5, 1)):
        with pytest.warns(UserWarning, match="1 rank.* filler"):
            plan = BatchPlan(samples, batch_size=batch_size, **two_ranks)
        assert plan.steps(Position())[-1].is_filler
    with warnings.catch_warnings(action="error"):
        assert len(BatchPlan(3, batch_size=4, **two_ranks)) == 1
        merged = batches_of([2, 9, 2], 2, max_tokens=10, group=False, training=False)
        assert sorted(sorted(batch) for [batch] in merged) == [[0, 2], [1]]


@settings(max_examples=80)
@given(sizes, limits, options, st.integers(1, 4), st.booleans())
def test_a_training_sample_is_alone_only_if_forced(sizes, limits, options, world_size, weighted):
    weights = np.ones(len(sizes)) if weighted else None
    batches = sum(batches_of(sizes, world_size, weights=weights, **limits, **options), [])
    spare = [index for batch in batches if len(batch) > 2 for index in batch]
    for [lone] in (batch for batch in batches if len(batch) == 1):
        assert all(cells(sizes, [lone, i]) > limits.get("max_tokens", np.inf) for i in spare)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("group", [True, False])
@pytest.mark.parametrize(
    ("sizes", "limits"),
    [
        ([20] * 1023 + [2000], {"batch_size": 32}),
        ([20] * 1023 + [2000], {"batch_size": 2}),
        ([5] * 33, {"batch_size": 32}),
        ([5] * 13, {"batch_size": 3}),
        ([150] * 1000, {"max_tokens": 400}),
        ([10] * 200 + [300] * 200, {"max_tokens": 400}),
        (LENGTHS, {"max_tokens": 400}),
    ],
)
def test_no_sample_is_alone_that_fits_the_budget_twice(sizes, limits, group, world_size):
    batches = sum(batches_of(sizes, world_size, group=group, **limits), [])
    assert sorted(flat([batches])) == list(range(len(sizes)))
    assert_within(limits, sizes, batches)
    lone = [sizes[batch[0]] for batch in batches if len(batch) == 1]
    assert all(2 * size > limits.get("max_tokens", np.inf) for size in lone)


@pytest.mark.parametrize(
    "run", json.loads((Path(__file__).parents[1] / "stored/plan_version1.json").read_text())
)
def test_an_epoch_begun_by_version_1_ends_with_its_batches(run):
    plan = BatchPlan(run["sizes"], rank=0, **run["options"])
    plan.continue_from(run["identity"])
    assert plan.identity == run["identity"]
    position = Position.from_state(run["position"])
    assert [[step.seed, *step.indices.tolist()] for step in plan.steps(position)] == run["rest"]
    later = Position.from_state(position.after(plan.num_replicas, 1).as_state())
    assert [step.indices.tolist() for step in plan.steps(later)] == [b[1:] for b in run["rest"][1:]]
    now = plan.steps(Position(position.epoch, position.done))
    assert ([[step.seed, *step.indices.tolist()] for step in now] != run["rest"]) == run["had_lone"]


def test_a_new_epoch_takes_the_current_version_and_a_later_version_is_refused():
    assert Position.from_state({"epoch": 3, "done": []}) == Position(3)
    with pytest.raises(InputError, match="upgrade"):
        Position.from_state({"epoch": 3, "done": [[1, 1]], "version": 99})


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([1], {}, "set batch_size or max_tokens"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        ([1.5], {"batch_size": 1}, "whole numbers"),
        ([-1], {"batch_size": 1}, "from 0"),
        ([], {"batch_size": 1}, "no samples"),
        ([(1, 2), (1,)], {"batch_size": 1}, "same number of sides"),
        (4, {"max_tokens": 9}, "needs sizes"),
        (4, {"batch_size": 2, "cost": "summed"}, "cost needs sizes"),
        ([1], {"batch_size": 1, "weights": [0]}, "not all zero"),
        ([300], {"max_tokens": 9, "oversized": "drop"}, "raise max_tokens"),
    ],
)
def test_bad_options_are_named(sizes, options, message):
    with pytest.raises(InputError, match=message):
        BatchPlan(sizes, **options)


def test_padding_counts_the_rounding_and_is_unknown_without_sizes():
    plan = BatchPlan(np.full(4, 128), real_sizes=[10, 20, 30, 4], batch_size=2)
    assert plan.padding() == 1 - 64 / 512
    assert BatchPlan(4, batch_size=2).padding() is None
