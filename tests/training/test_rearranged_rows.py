"""Indices, weights and predictions follow a collator that sorts its samples or leaves some out."""

import logging

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from processes import on_ranks
from torch.nn.utils.rnn import pad_sequence
from toys import make_trainer

import lightning_collate as lc
from lightning_collate import CollateDataModule, Collator, GatherPredictions, InputError

ROWS = [{"x": torch.full((1 + n * 5 % 7,), float(n)), "n": n} for n in range(24)]


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        info = self.trainer.datamodule.batch_info
        assert info.indices == batch["n"].tolist()
        self.seen += [] if info.is_filler else info.indices
        return (self.weight * batch["x"][:, 0]).mean() * info.loss_scale

    def predict_step(self, batch):
        return batch["x"][:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def predicted(samples, collate_fn, **options):
    gather = GatherPredictions()
    data = CollateDataModule.from_datasets(
        samples, predict_dataset=samples, collate_fn=collate_fn, batch_size=6, **options
    )
    make_trainer(callbacks=[gather]).predict(Echo(), data, return_predictions=False)
    return [each if each is None else int(each) for each in gather.predictions]


def padded(samples):
    return {"x": pad_sequence([sample["x"] for sample in samples], batch_first=True)}


def sorts_in_place(samples):
    samples.sort(key=lambda sample: -len(sample["x"]))
    return padded(samples)


def sorts_a_copy(samples):
    return padded(sorted(samples, key=lambda sample: -len(sample["x"])))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "collate_fn", [Collator({"x": "pad"}, sort_by="x"), sorts_in_place, padded]
)
def test_predictions_are_in_input_order(collate_fn, workers):
    assert predicted(ROWS, collate_fn, num_workers=workers) == list(range(24))


def test_a_function_that_sorts_unseen_is_refused():
    with pytest.raises(InputError, match="sort_by"):
        predicted(ROWS, sorts_a_copy)


SKIPPING = Collator({"x": "pad"}, skip_none=True, sort_by="x")


def test_a_sample_that_is_left_out_keeps_its_place_among_the_predictions():
    samples = [None if 5 <= n < 13 else row for n, row in enumerate(ROWS)]
    assert predicted(samples, SKIPPING) == [row and row["n"] for row in samples]


def train_on_few(**options):
    samples = [row if row["n"] % 6 == 1 else None for row in ROWS]
    data = CollateDataModule.from_datasets(samples, collate_fn=SKIPPING, **options)
    make_trainer(max_epochs=1).fit(model := Echo(), data)
    return model.seen, model.weight.item()


def test_samples_that_are_none_are_counted(caplog):
    with caplog.at_level(logging.INFO, "lightning_collate"):
        seen, weight = train_on_few(batch_size=24)
    assert sorted(seen) == [1, 7, 13, 19] and weight == pytest.approx(1 - 0.01 * 10)
    assert "20" in caplog.text and "None" in caplog.text


def _two_ranks():
    return train_on_few(batch_size=2)


def test_a_batch_of_only_none_hangs_no_rank():
    (one, weight), (other, same) = on_ranks(2, _two_ranks).succeeded().results
    assert sorted(one + other) == [1, 7, 13, 19] and weight == same < 1


def test_none_is_an_error_that_names_the_option():
    with pytest.raises(lc.CollateError, match="skip_none"):
        Collator({"x": "pad"})([ROWS[0], None])


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_sizes_may_be_an_array(kind):
    lengths = [len(row["x"]) for row in ROWS]
    data = CollateDataModule.from_datasets(
        ROWS, sizes=kind(lengths), collate_fn=padded, max_tokens=14, val_fraction=0.25
    )
    for loader, count in ((data.train_dataloader(), 18), (data.val_dataloader(), 6)):
        batches = [batch["x"] for batch in loader]
        assert sum(map(len, batches)) == count and max(map(torch.numel, batches)) <= 14


@pytest.mark.parametrize("group", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_drop_last_gives_full_batches_and_drops_other_samples_each_epoch(group, ranks):
    lengths, epochs = [1 + n % 9 for n in range(23)], []
    plans = [
        lc.BatchPlan(lengths, batch_size=5, drop_last=True, group=group, rank=r, world_size=ranks)
        for r in range(ranks)
    ]
    loaders = [lc.PlannedLoader(list(range(23)), plan) for plan in plans]
    for _ in range(6):
        batches = [batch.tolist() for loader in loaders for batch in loader]
        epochs.append({index for batch in batches for index in batch})
        assert set(map(len, batches)) == {5} and len(epochs[-1]) == 20
    assert set().union(*epochs) == set(range(23))


def test_a_fixed_width_or_rows_give_an_epoch_of_one_shape():
    rows = [{"x": lc.pad([1] * (1 + n % 9))} for n in range(203)]
    fixed = [{"x": lc.pad([1] * (1 + n % 9), width=9)} for n in range(203)]
    for samples, options, shape in ((fixed, {}, (4, 9)), (rows, {"row_length": 16}, (4, 16))):
        data = CollateDataModule.from_datasets(samples, batch_size=4, drop_last=True, **options)
        loader = data.train_dataloader()
        assert {batch["x"].shape for _ in range(2) for batch in loader} == {shape}


def test_images_may_come_unmixed():
    data = lc.MixUpDataModule(mix=False, batch_size=4, image_size=8)
    images, labels = next(iter(data.train_dataloader()))
    assert images.shape == (4, 3, 8, 8) and labels.shape == (4,) and labels.dtype == torch.int64


def test_the_trainer_of_the_other_package_is_refused_with_advice():
    other = pytest.importorskip("pytorch_lightning")

    class Model(other.LightningModule):
        training_step, configure_optimizers = Echo.training_step, Echo.configure_optimizers

    trainer = other.Trainer(logger=False, enable_checkpointing=False, accelerator="cpu")
    with pytest.raises(InputError, match="lightning.pytorch"):
        trainer.fit(Model(), datamodule=CollateDataModule.from_datasets(ROWS))
