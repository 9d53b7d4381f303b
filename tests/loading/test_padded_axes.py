"""Sizes, budgets and padding figures follow the axes that a recipe pads."""

import pytest
import torch
from datasets import Dataset
from torch.utils.data import IterableDataset

import lightning_collate as lc

LENGTHS = [500 + n * 397 % 4000 for n in range(60)]


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def check(data, budget, real, **options):
    datamodule = lc.CollateDataModule.from_datasets(data, max_tokens=budget, **options)
    batches = [batch["x"] for batch in datamodule.train_dataloader()]
    assert sum(int(batch.sum()) for batch in batches) == real
    assert 0.7 * budget < max(batch.numel() for batch in batches) <= budget


@pytest.mark.parametrize("sizes", ["x", ["x"], None])
@pytest.mark.parametrize("kind", [list, Streamed])
@pytest.mark.parametrize("axes", [-1, (0, 1), (1, 0)])
def test_the_budget_holds_for_waves(axes, kind, sizes):
    waves, options = [torch.ones(1, n) for n in LENGTHS], {"axes": axes}
    wrapped = kind([{"x": lc.pad(wave, **options)} for wave in waves])
    check(wrapped, 20_000, sum(LENGTHS), sizes=sizes)
    bare, collator = kind([{"x": wave} for wave in waves]), lc.Collator({"x": options})
    check(bare, 20_000, sum(LENGTHS), sizes=sizes, collate_fn=collator)


def test_and_for_a_table_of_nested_lists():
    table = Dataset.from_dict({"x": [[[1] * (n // 100)] for n in LENGTHS]})
    collator = lc.Collator({"x": {"axes": -1}})
    check(table, 200, sum(n // 100 for n in LENGTHS), sizes="x", collate_fn=collator)


def test_the_axes_of_one_field_multiply():
    images = [torch.ones(1, 5 + n % 23, 5 + n % 17) for n in LENGTHS]
    samples = [{"x": lc.pad(image, axes=(1, 2), multiple=4)} for image in images]
    check(samples, 3000, sum(image.numel() for image in images), sizes="x")


@pytest.mark.parametrize("limit", [{"batch_size": 8}, {"max_tokens": 9000}])
@pytest.mark.parametrize(
    "options", [{"width": 64}, {"multiple": 8, "max_length": 10}, {"axes": (0, 1), "multiple": 8}]
)
def test_the_padding_figure_is_that_of_the_batches(options, limit):
    samples = [lc.pad({"x": torch.ones(3 + n % 23, 2)}, **options) for n in LENGTHS]
    datamodule = lc.CollateDataModule.from_datasets(samples, sizes="x", **limit)
    loader = datamodule.train_dataloader()
    cells = torch.cat([batch["x"].flatten() for batch in loader])
    assert loader.plan.padding() == pytest.approx(1 - cells.mean().item())
