"""The ways of subclassing that Lightning teaches."""

import inspect
import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from toys import make_trainer

import lightning_collate as lc

TEXTS = [(f"word {n}", "ab"[n % 2]) for n in range(40)]
IDS = [(torch.tensor([1 + n] * (1 + n % 3)), n % 3) for n in range(40)]
KINDS = ["RNNDataModule", "Seq2SeqDataModule", "MixUpDataModule", "DetectionDataModule"]


def rows_in(loader):
    return sum(len(batch[1]) for batch in loader)


def set_in_setup(rows):
    class Own(lc.RNNDataModule):
        def setup(self, stage):
            self.train_dataset = rows

    return Own()


def set_after_the_parents_setup(rows):
    class Own(lc.RNNDataModule):
        def prepare_data(self):
            self.downloaded = rows

        def setup(self, stage=None):
            super().setup(stage)
            self.train_dataset = self.downloaded

    return Own()


def set_after_init(rows):
    class Own(lc.RNNDataModule):
        def __init__(self):
            super().__init__()
            self.train_dataset = rows

    return Own()


def set_before_init(rows):
    class Own(lc.RNNDataModule):
        def __init__(self):
            self.train_dataset = rows
            super().__init__()

    return Own()


def as_a_property(rows):
    class Own(lc.RNNDataModule):
        train_dataset = property(lambda self: rows)

    return Own()


@pytest.mark.parametrize(("rows", "classes"), [(TEXTS, 2), (IDS, 3)], ids=["texts", "ids"])
@pytest.mark.parametrize(
    "make",
    [set_in_setup, set_after_the_parents_setup, set_after_init, set_before_init, as_a_property],
)
def test_a_dataset_that_a_subclass_sets_is_the_one_trained_on(make, rows, classes, caplog):
    datamodule, trainer = make(rows), make_trainer(max_epochs=1)
    assert datamodule.data_info["num_classes"] == classes
    trainer.fit(lc.RNNClassifier(**datamodule.data_info, hidden_size=4), datamodule)
    assert len(trainer.train_dataloader.dataset) == 40 and "generated" not in caplog.text


def test_a_dataset_set_for_a_later_stage_keeps_the_vocabulary_of_training():
    class Staged(lc.RNNDataModule):
        def setup(self, stage):
            if stage == "fit":
                self.train_dataset, self.val_dataset = TEXTS[:30], TEXTS[30:]
            else:
                self.test_dataset = [("word unseen", "b")]

    datamodule = Staged()
    before = datamodule.tokenizer.to_str()
    model = lc.RNNClassifier(**datamodule.data_info, hidden_size=4)
    assert "test/accuracy" in make_trainer().test(model, datamodule, verbose=False)[0]
    assert datamodule.tokenizer.to_str() == before and datamodule.datasets["test"][0][1] == 1


def test_a_subset_of_our_dataset_keeps_the_classes_and_the_other_splits():
    class Fewer(lc.RNNDataModule):
        def setup(self, stage):
            self.train_dataset = Subset(self.datasets["train"], range(0, 20, 2))
            self.val_dataset = self.datasets["val"]

    datamodule = Fewer(train_dataset=TEXTS)
    assert datamodule.classes == ["a", "b"]
    datamodule.setup("fit")
    assert rows_in(datamodule.train_dataloader()) == 10
    assert rows_in(datamodule.val_dataloader()) == rows_in(datamodule.test_dataloader()) == 4


def test_a_setup_that_needs_the_trainer_waits_for_it():
    class Counting(lc.RNNDataModule):
        def setup(self, stage):
            self.ranks = self.trainer.world_size

    assert Counting(train_dataset=TEXTS).classes == ["a", "b"]


def test_the_plain_base_takes_datasets_from_setup_and_a_collate_fn_method():
    class Own(lc.CollateDataModule):
        batch_size = 5

        def setup(self, stage):
            self.train_dataset = list(range(10))

        def collate_fn(self, samples):
            return len(samples)

    assert list(Own().train_dataloader()) == [5, 5]


def test_a_run_on_generated_data_says_so(caplog):
    lc.RNNDataModule().setup()
    assert "RNNDataModule was given none, so it runs on a generated sample" in caplog.text


def test_a_task_takes_a_collate_fn_method_and_options_as_class_attributes():
    class Own(lc.RNNDataModule):
        tokenizer, val_fraction, test_fraction = "chars", 0, 0

        def collate_fn(self, samples):
            return [len(ids) for ids, _ in samples]

    [lengths] = Own(train_dataset=TEXTS).train_dataloader()
    assert sorted(lengths) == [6] * 10 + [7] * 30


def test_the_next_loader_follows_hparams():
    class Saving(lc.RNNDataModule):
        def __init__(self, batch_size=8, lowercase=False, own=1, passes_on=True):
            super().__init__(train_dataset=IDS, batch_size=batch_size if passes_on else None)
            self.save_hyperparameters()

    datamodule = Saving()
    assert datamodule.hparams.own == 1 and len(datamodule.train_dataloader()) == 5
    datamodule.hparams.batch_size = 4
    assert len(datamodule.train_dataloader()) == 10
    datamodule.batch_size = 20
    assert len(datamodule.train_dataloader()) == 2
    datamodule.hparams.lowercase = True
    with pytest.raises(lc.InputError, match="lowercase cannot be changed"):
        datamodule.train_dataloader()
    assert len(Saving(passes_on=False).train_dataloader()) == 5
    plain = lc.RNNDataModule(train_dataset=IDS)
    plain.hparams.batch_size = 4
    assert len(pickle.loads(pickle.dumps(plain)).train_dataloader()) == 10


@pytest.mark.parametrize(
    "make", [*(getattr(lc, kind) for kind in KINDS), lc.CollateDataModule.from_datasets]
)
def test_every_option_is_visible_and_typed_and_a_misspelt_one_gets_a_suggestion(make):
    options = inspect.signature(make).parameters.values()
    assert all(o.annotation is not o.empty and o.default is not o.empty for o in options)
    assert {"num_workers", "train_dataset", "batch_size"} <= {option.name for option in options}
    with pytest.raises(TypeError, match="did you mean num_workers"):
        make(num_worker=1)


def test_an_option_without_effect_is_refused_or_warned_of():
    with pytest.raises(lc.InputError, match="does not take pad_widths"):
        lc.DetectionDataModule(pad_widths=[8])
    with pytest.raises(lc.InputError, match="soft_labels"):
        lc.MixUpDataModule(label_smoothing=0.1)
    with pytest.warns(UserWarning, match="pad_multiple.*no effect"):
        lc.CollateDataModule.from_datasets([1, 2], pad_multiple=8).train_dataloader()
    with pytest.warns(UserWarning, match="window has no effect"):
        lc.CollateDataModule.from_datasets([1, 2], window=8).train_dataloader()


@pytest.mark.parametrize(
    ("name", "stated", "given"),
    [
        ("group", False, True),
        ("num_workers", 2, 0),
        ("batch_size", 5, 7),
        ("max_tokens", 99, None),
        ("val_fraction", 0.5, None),
    ],
)
def test_an_argument_wins_over_a_class_attribute(name, stated, given):
    own = type("Own", (lc.RNNDataModule,), {name: stated})
    assert getattr(own(), name) == stated
    assert getattr(own(**{name: given}), name) == given


def test_an_argument_decides_the_batches_where_a_class_attribute_hides_a_property():
    class Own(lc.RNNDataModule):
        batch_size, tokenizer, train_dataset = 5, "chars", TEXTS[:2]

    datamodule = Own(train_dataset=TEXTS, batch_size=20, tokenizer="words")
    assert [sequences.batch_sizes.tolist() for sequences, _ in datamodule.train_dataloader()] == [
        [20, 20]
    ] * 2
    assert len(Own(train_dataset=TEXTS, batch_size=None).train_dataloader()) == 1


@pytest.mark.parametrize("kind", ["MixUpDataModule", "DetectionDataModule"])
def test_a_task_shows_only_the_options_that_it_takes(kind):
    make = getattr(lc, kind)
    assert not {"max_tokens", "row_length", "window"} & inspect.signature(make).parameters.keys()
    assert make(max_tokens=None).max_tokens is None
    assert len([each for each in make.__mro__ if each.__module__.startswith(lc.__name__)]) <= 4


def test_training_on_two_of_our_splits_keeps_the_classes():
    class Joined(lc.RNNDataModule):
        def setup(self, stage):
            self.train_dataset = ConcatDataset([self.datasets["train"], self.datasets["val"]])

    datamodule = Joined(train_dataset=TEXTS)
    assert datamodule.classes == ["a", "b"]
    datamodule.setup("fit")
    assert rows_in(datamodule.train_dataloader()) == 36 and "test" in datamodule.datasets


def test_beside_load_datasets_what_setup_sets_narrows():
    class Both(lc.CollateDataModule):
        def load_datasets(self):
            return {"train": [(n, n) for n in range(40)]}

        def setup(self, stage):
            self.train_dataset = Subset(self.datasets["train"], range(10))

    datamodule = Both()
    datamodule.setup("fit")
    assert rows_in(datamodule.train_dataloader()) == 10


@pytest.mark.parametrize("change", [{"fold": 1}, {"lowercase": True}, {"test_path": "a.csv"}])
def test_an_option_of_the_data_cannot_be_changed_once_that_is_loaded(change):
    datamodule = lc.RNNDataModule(train_dataset=TEXTS, fold=0)
    datamodule.setup()
    datamodule.fold, datamodule.randomness = 0, 2
    [(name, value)] = change.items()
    with pytest.raises(lc.InputError, match=f"{name} cannot be changed.*make a new DataModule"):
        setattr(datamodule, name, value)
