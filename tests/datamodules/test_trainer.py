"""A plain Trainer, with no flag of ours."""

import copy
import sys

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from noisy import Noisy, contents
from toys import NoisyData, Recorder, fit, make_trainer

import lightning_collate as lc

HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
]


class SaveEverywhere(Callback):
    """Saves in every hook, noting how many batches had been trained on."""

    def __init__(self, folder):
        self.saved = []

        def save(trainer, model, *_):
            path = folder / f"{id(self)}-{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(model.seen)))

        for hook in HOOKS:
            setattr(self, hook, save)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 2},
        {"max_steps": 5, "val_check_interval": 2},
        {"max_epochs": 2, "limit_train_batches": 2, "limit_val_batches": 0},
    ],
)
def test_the_stream_continues_from_a_checkpoint_of_any_hook(tmp_path, limits):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(NoisyData(12, batch_size=4), callbacks=[saver], **limits).seen
    assert len(saver.saved) > 12
    for path, trained in saver.saved:
        assert fit(NoisyData(12, batch_size=4), path, **limits).seen == unbroken[trained:]


def test_a_resumed_run_can_be_resumed_again(tmp_path):
    unbroken = fit(NoisyData(12, batch_size=4), max_epochs=3).seen
    path, stream = None, []
    for steps in range(1, 10):
        stock = ModelCheckpoint(tmp_path / str(steps), every_n_train_steps=steps % 2)
        datamodule = NoisyData(12, batch_size=4, num_workers=steps % 3)
        options = {"callbacks": [stock], "enable_checkpointing": True, "max_steps": steps}
        model, trainer = Recorder(), make_trainer(**options)
        trainer.fit(model, datamodule=datamodule, ckpt_path=path)
        if not (path := stock.best_model_path):
            trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        stream += model.seen
    assert stream == unbroken


def test_each_epoch_under_a_budget_sees_all_and_validates_once():
    datamodule = NoisyData(50, max_tokens=60)
    model = fit(datamodule, max_epochs=5)
    assert model.validations == 5
    for epoch in range(5):
        batches = [indices for at, _, indices, _ in model.seen if at == epoch]
        assert len(batches) == len(datamodule.train_dataloader())
        assert sorted(index for batch in batches for index in batch) == list(range(50))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, "seed changed from 0 to 3"),
        ({"batch_size": 5}, "batch_size changed from 4 to 5"),
        ({"train": 41}, "number of samples changed from 40 to 41"),
        ({"group": False}, "group changed"),
    ],
)
def test_a_change_is_refused_by_name(tmp_path, changes, message):
    trainer = make_trainer(max_steps=3)
    trainer.fit(Recorder(), datamodule=NoisyData(batch_size=4))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    changed = NoisyData(**{"batch_size": 4} | changes)
    with pytest.raises(lc.InputError, match=message):
        fit(changed, tmp_path / "a.ckpt", max_steps=5)
    scores = make_trainer().validate(Recorder(), changed, tmp_path / "a.ckpt", verbose=False)
    assert scores[0]["count"] == 5


def test_without_a_trainer_the_state_continues_and_notices_other_data():
    samples = [Noisy(8)[index] for index in range(8)]
    first = lc.CollateDataModule.from_datasets(samples, batch_size=2)
    batches = iter(first.train_dataloader())
    next(batches)
    state = first.state_dict()
    second = lc.CollateDataModule.from_datasets(copy.deepcopy(samples), batch_size=2)
    second.load_state_dict(state)
    assert list(map(contents, second.train_dataloader())) == list(map(contents, batches))
    samples[3]["noise"] += 1
    with pytest.raises(lc.InputError, match="the training data changed"):
        lc.CollateDataModule.from_datasets(samples, batch_size=2).load_state_dict(state)


@pytest.mark.parametrize("length_fn", [None, lambda sample: sample["n"]])
@pytest.mark.parametrize("by_key", [False, True])
def test_the_budget_bounds_what_is_allocated_after_rounding(length_fn, by_key):
    wrap = (lambda row: row) if by_key else lc.pad8
    samples = [{"x": wrap([1] * n), "n": n} for n in list(range(1, 20)) * 5]
    collator = lc.Collator({"x": {"widths": [4, 24]}}) if by_key else lc.collate
    datamodule = lc.CollateDataModule.from_datasets(
        samples, collate_fn=collator, length_fn=length_fn, max_tokens=50
    )
    assert 40 < max(batch["x"].numel() for batch in datamodule.train_dataloader()) <= 50


def test_given_sizes_need_no_sample_to_be_read(monkeypatch):
    monkeypatch.delattr(Noisy, "__getitem__")
    datamodule = NoisyData(2000, batch_size=16)
    datamodule.setup("fit")
    assert len(datamodule.train_dataloader()) == 125


def test_splits_of_a_users_dataset_follow_split_seed_alone():
    def validation(**options):
        torch.manual_seed(options.get("seed", 0))
        datamodule = NoisyData(20, val=0, val_fraction=0.25, **options)
        train, val = (datamodule.datasets[split].indices for split in ("train", "val"))
        assert sorted(train + val) == list(range(20)) and len(val) == 5
        assert sorted(next(iter(datamodule.val_dataloader()))["index"].tolist()) == val
        return val

    assert validation() == validation(seed=7) != validation(split_seed=1)


def test_the_seed_follows_seed_everything_unless_given(monkeypatch):
    default = list(NoisyData().train_dataloader().plan)
    monkeypatch.setenv("PL_GLOBAL_SEED", "4")
    assert list(NoisyData(seed=0).train_dataloader().plan) == default
    assert list(NoisyData().train_dataloader().plan) != default


@pytest.mark.filterwarnings("error:.*batch (sampler|indices)")
def test_predictions_keep_the_input_order_and_writers_get_their_indices():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            self.indices = batch_indices

    writer = Writer("epoch")
    outputs = make_trainer(callbacks=[writer]).predict(Recorder(), NoisyData(val=7, batch_size=3))
    assert torch.cat([output["double"] for output in outputs]).tolist() == list(range(0, 14, 2))
    assert writer.indices == [[[0, 1, 2], [3, 4, 5], [6]]]


def test_the_tuner_changes_the_batch_size_that_the_loader_reads(tmp_path):
    model, datamodule = Recorder(), NoisyData(batch_size=2)
    trainer = make_trainer(max_epochs=1, default_root_dir=tmp_path)
    size = Tuner(trainer).scale_batch_size(model, datamodule=datamodule, max_trials=2)
    model.lr = 0.1
    Tuner(trainer).lr_find(model, datamodule=datamodule, num_training=5, update_attr=False)
    model.seen.clear()
    trainer.fit(model, datamodule=datamodule)
    assert size > 2 and datamodule.state_dict()["batch_size"] == size
    assert model.seen == fit(NoisyData(batch_size=size), max_epochs=1).seen
    with pytest.raises(lc.InputError, match="max_tokens: tune that"):
        NoisyData(max_tokens=50).batch_size = 8


def test_lightning_cli_builds_a_task_and_links_its_sizes(monkeypatch):
    class LinkedCLI(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
            parser.link_arguments("data.vocab_size", "model.vocab_size", apply_on="instantiate")

    monkeypatch.setattr(sys, "argv", ["cli"])
    arguments = ["fit", "--data.batch_size=8", "--data.tokenizer=chars", "--trainer.fast_dev_run=1"]
    cli = LinkedCLI(
        lc.RNNClassifier, lc.RNNDataModule, args=arguments, seed_everything_default=False
    )
    assert cli.trainer.global_step == 1 and len(cli.datamodule.batch_info.indices) <= 8


def test_batches_whose_gradients_were_not_applied_come_again(tmp_path):
    saver, limits = SaveEverywhere(tmp_path), {"max_epochs": 1, "accumulate_grad_batches": 3}
    unbroken = fit(NoisyData(20, batch_size=4), callbacks=[saver], **limits).seen
    path = next(path for path, trained in saver.saved if trained == 4)
    assert fit(NoisyData(20, batch_size=4), path, **limits).seen == unbroken[3:]


def test_equal_inputs_in_a_list_stay_on_one_side():
    samples = [(torch.tensor([n % 10]), n) for n in range(50)]
    datasets = lc.CollateDataModule.from_datasets(samples, val_fraction=0.2).datasets
    train, val = ({int(x) for x, _ in datasets[split]} for split in ("train", "val"))
    assert (len(train), len(val)) == (8, 2)
