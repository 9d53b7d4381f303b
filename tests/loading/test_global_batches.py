"""`global_batch_size`: random steps, whose layout alone depends on the devices."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, LightningModule
from processes import ROOT, on_ranks
from torch.utils.data import DataLoader
from toys import make_trainer

import lightning_collate as lc
from lightning_collate.loading.steps import Position

DATA = ROOT / "tests/stored/data/texts.jsonl"
SIZES = np.random.default_rng(0).integers(1, 30, (75, 2))


def steps_of(sizes, ranks, epoch=0, **options):
    """For each optimiser step, each rank's micro-batches."""
    plans = [lc.BatchPlan(sizes, rank=n, world_size=ranks, **options) for n in range(ranks)]
    own, count = [plan.steps(Position(epoch)) for plan in plans], plans[0].accumulate_grad_batches
    assert {len(each) for each in own} == {len(plans[0])}
    return [[each[n : n + count] for each in own] for n in range(0, len(own[0]), count)]


def samples_in(step):
    return sorted(i for rank in step for each in rank if not each.is_filler for i in each.indices)


@given(
    st.integers(1, 75),
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(2, 5),
    st.sampled_from([{}, {"group": False}, {"cost": "summed"}, {"row_length": 40}]),
    st.sampled_from([{}, {"largest_first": True}, {"weights": True}]),
)
def test_steps_hold_the_same_samples_on_any_ranks(count, size, batch_size, ranks, layout, more):
    options = {"global_batch_size": size, "batch_size": batch_size} | layout | more
    options |= {"weights": np.arange(1, count + 1)} if "weights" in more else {}
    alone, shared = (steps_of(SIZES[:count], n, **options) for n in (1, ranks))
    assert list(map(samples_in, alone)) == list(map(samples_in, shared))
    assert [len(samples_in(step)) for step in shared[:-1]] == [size] * (len(shared) - 1)
    if "weights" not in more:
        assert sorted(itertools.chain(*map(samples_in, shared))) == list(range(count))


@given(st.integers(2, 60), st.integers(1, 9), st.integers(1, 4), st.integers(1, 2))
def test_no_micro_batch_is_larger_than_an_unsorted_one_could_be(size, batch_size, ranks, sides):
    sizes = SIZES[:, :sides] ** 2
    for step in steps_of(sizes, ranks, global_batch_size=size, batch_size=batch_size):
        parts, samples = list(itertools.chain(*step)), samples_in(step)
        most = -(-len(samples) // len(parts)) * sizes[samples].max(axis=0).sum()
        assert len(samples) <= batch_size * len(parts)
        for part in (each.indices for each in parts if not each.is_filler):
            assert len(part) * sizes[part].max(axis=0).sum() <= most


@pytest.mark.parametrize("seed", range(5))
def test_the_slowest_rank_has_as_little_as_any_cut_could_give_it(seed):
    sizes = np.random.default_rng(seed).integers(1, 50, 8)
    [step] = steps_of(sizes, 3, global_batch_size=8)
    found = max(len(each.indices) * sizes[each.indices].max() for [each] in step)
    ways = map(np.array, itertools.product(range(3), repeat=8))
    assert found == min(
        max((w == n).sum() * sizes[w == n].max(initial=0) for n in range(3)) for w in ways
    )


def test_a_step_does_not_depend_on_the_sizes_and_changes_with_the_epoch():
    def samples(sizes, epoch):
        return list(map(samples_in, steps_of(sizes, 2, epoch, global_batch_size=16)))

    assert samples(SIZES, 0) == samples(len(SIZES), 0) != samples(SIZES, 1)


def test_a_mixture_keeps_its_shares():
    mixture = lc.Mixture({"a": list(range(10)), "b": list(range(65))}, weights={"a": 1, "b": 1})
    steps = steps_of(SIZES, 2, global_batch_size=10, weights=mixture, steps_per_epoch=4)
    assert sum(index < 10 for step in steps for index in samples_in(step)) == 20


class Jittered:
    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        noise = torch.rand(()) + np.random.rand() + random.random()
        values = torch.linspace(0, index / 50, SIZES[index, 0]) + noise
        return {"x": lc.pad(values), "mask": lc.track_mask(values)}


class TokenMean(LightningModule):
    def __init__(self, scales=False):
        super().__init__()
        self.scales, self.weight = scales, torch.nn.Parameter(torch.zeros(2))

    def training_step(self, batch):
        x = batch["x"][batch["mask"]]
        loss = (self.weight[0] * x + self.weight[1] - x.square()).square().mean()
        return loss * self.trainer.datamodule.batch_info.loss_scale if self.scales else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.03, momentum=0.5)


def datamodule(batch_size=4, **options):
    lengths = dict.fromkeys(("sizes", "loss_counts"), lambda sample: len(sample["x"].obj))
    return lc.CollateDataModule.from_datasets(
        Jittered(), global_batch_size=18, batch_size=batch_size, **lengths, **options
    )


def fit(ranks=1, scales=False, batch_size=4, folder=None, ckpt_path=None, **limits):
    savers = [lc.ExactCheckpoint(folder, monitor=None)] if folder else []
    strategy = "ddp" if ranks > 1 else "auto"
    trainer = make_trainer(
        devices=ranks, strategy=strategy, max_epochs=2, callbacks=savers, **limits
    )
    trainer.fit(model := TokenMean(scales), datamodule(batch_size), ckpt_path=ckpt_path)
    return trainer.global_step, model.weight.tolist()


def assert_is_the_large_batch_run(found):
    steps, weights = fit(batch_size=18)
    assert found == (steps, pytest.approx(weights, rel=1e-5)) and steps == 10


@pytest.mark.parametrize("scales", [False, True])
def test_the_gradient_is_the_large_batchs_whether_or_not_the_step_scales(scales):
    assert_is_the_large_batch_run(fit(scales=scales))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_weights_agree_on_any_ranks(ranks):
    assert_is_the_large_batch_run(on_ranks(ranks, fit, ranks).succeeded().results[0])


def _stop_early(folder):
    return fit(4, folder=folder, max_steps=3)


def test_a_run_stopped_on_four_ranks_goes_on_on_two(tmp_path):
    on_ranks(4, _stop_early, tmp_path).succeeded()
    rest = on_ranks(2, fit, 2, False, 4, tmp_path, tmp_path / "last.ckpt").succeeded()
    assert_is_the_large_batch_run(rest.results[0])


def bare_plan():
    return lc.BatchPlan(SIZES[:, 0], global_batch_size=18, batch_size=4, loss_counts=SIZES[:, 0])


def test_a_bare_loader_under_a_trainer_and_in_a_loop_of_your_own():
    trainer = make_trainer(max_epochs=2)
    trainer.fit(model := TokenMean(), lc.PlannedLoader(Jittered(), bare_plan()))
    assert_is_the_large_batch_run((trainer.global_step, model.weight.tolist()))

    loader, model = lc.PlannedLoader(Jittered(), bare_plan()), TokenMean()
    optimizer, count = model.configure_optimizers(), loader.accumulate_grad_batches
    for _ in range(2):
        for number, batch in enumerate(loader, start=1):
            (model.training_step(batch) * loader.batch_info.loss_scale / count).backward()
            if number % count == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert_is_the_large_batch_run((10, model.weight.tolist()))
    with pytest.raises(lc.InputError, match="loss_scale"):
        for _ in loader:
            optimizer.step()


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(lc.InputError, match="max_tokens=None"):
        datamodule(max_tokens=99)
    with pytest.raises(lc.InputError, match="5 micro-batch"):
        fit(accumulate_grad_batches=2)
    with pytest.raises(lc.InputError, match="PlannedLoader"):
        stock = DataLoader(Jittered(), batch_sampler=bare_plan(), collate_fn=lc.collate)
        make_trainer(max_epochs=1).fit(TokenMean(), stock)
    with pytest.raises(lc.InputError, match="stream"):
        lc.RNNDataModule(streaming=True, global_batch_size=8, path=DATA).train_dataloader()


class Padding(Callback):
    def on_train_start(self, trainer, model):
        self.share = trainer.train_dataloader.plan.padding()


@pytest.mark.parametrize(
    ("options", "has_norm", "is_grouped"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"group": True}, True, True),
        ({"global_batch_size": 32}, False, True),
        ({"global_batch_size": 32}, True, False),
    ],
)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_model_with_batch_norm_gets_random_batches(
    options, has_norm, is_grouped, is_bare, caplog
):
    model, options = TokenMean(), options | {"batch_size": 8}
    model.norm = torch.nn.BatchNorm1d(1) if has_norm else None
    data = lc.CollateDataModule.from_datasets(
        Jittered(), sizes=lambda s: len(s["x"].obj), **options
    )
    if is_bare:
        data = lc.PlannedLoader(Jittered(), lc.BatchPlan(SIZES[:, 0], **options))
    make_trainer(max_steps=1, callbacks=[padding := Padding()]).fit(model, data)
    assert (padding.share < 0.3) == is_grouped
    assert caplog.text.count("the model has BatchNorm") == (has_norm and not is_grouped)


@pytest.mark.parametrize(("options", "groups"), [({}, False), ({"max_tokens": 99}, True)])
def test_a_task_trains_on_random_batches_unless_asked(options, groups):
    task = lc.RNNDataModule(DATA, **options)
    assert [task.make_plan(split).identity["group"] for split in ("train", "val")] == [groups, True]


@pytest.mark.parametrize("is_stream", [False, True])
def test_grouped_steps_weigh_every_sample_alike(is_stream):
    loader = lc.RNNDataModule(DATA, max_tokens=99, streaming=is_stream).train_dataloader()
    weights = [loader.batch_info.loss_scale / len(batch.labels) for batch in loader]
    assert weights[:4] == pytest.approx([weights[0]] * 4)
    assert len({len(batch.labels) for batch in loader}) > 1
