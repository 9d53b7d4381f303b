"""What the training data fixed travels in the DataModule's state, under any Trainer."""

import csv

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import Subset
from toys import make_trainer

import lightning_collate as lc

WORDS = {"fruit": ["fig", "plum", "pear"], "tool": ["saw", "axe", "awl"], "bird": ["owl", "jay"]}


def write(path, classes, rows, filler):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for n in range(rows):
            label = classes[n % len(classes)]
            table.writerow([f"{filler} {n} {WORDS[label][n // 3 % len(WORDS[label])]}", label])
    return str(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    path = write(folder / "a.csv", list(WORDS), 150, "the")
    other = write(folder / "b.csv", ["tool", "fruit"], 60, "a a the")
    torch.manual_seed(0)
    datamodule = lc.RNNDataModule(path, batch_size=8, min_frequency=2)
    model = lc.RNNClassifier(**datamodule.data_info, hidden_size=8, lr=0.05, warmup_steps=0)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, datamodule)
    trainer.save_checkpoint(folder / "a.ckpt")
    return model, datamodule, folder / "a.ckpt", other


class Narrowed(lc.RNNDataModule):
    def setup(self, stage):
        self.test_dataset = Subset(self.datasets["test"], range(4))


Narrowed.__qualname__ = "RNNDataModule"  # Lightning finds a state by the name of the class


@pytest.mark.parametrize(
    "make",
    [
        lambda other: lc.RNNDataModule(other, test_fraction=0.5),
        lambda other: lc.RNNDataModule(test_path=other),
        lambda other: lc.RNNDataModule(other, test_path=other, data_checks="warn"),
        lambda other: lc.RNNDataModule(test_dataset=[("a 3 saw", "tool"), ("a 7 fig", "fruit")]),
        Narrowed,
    ],
)
def test_a_plain_trainer_tests_other_data_with_the_checkpoints_schema(run, make):
    model, trained, checkpoint, other = run
    datamodule = make(other)
    [scores] = make_trainer().test(model, datamodule, ckpt_path=checkpoint, verbose=False)
    assert scores["test/accuracy"] == 1
    assert datamodule.classes == trained.classes == ["bird", "fruit", "tool"]
    assert datamodule.tokenizer.to_str() == trained.tokenizer.to_str()


def test_a_subset_that_was_made_before_the_checkpoint_was_loaded_stays(run):
    model, _, checkpoint, other = run
    trainer = make_trainer()
    trainer.test(model, Narrowed(other), ckpt_path=checkpoint, verbose=False)
    assert len(trainer.test_dataloaders.dataset) == 4


def test_a_plain_trainer_predicts_with_it_even_if_the_data_was_loaded_before(run):
    model, _, checkpoint, other = run
    datamodule = lc.RNNDataModule(other, test_fraction=0.5)
    assert datamodule.classes == ["fruit", "tool"]
    found = torch.cat(make_trainer().predict(model, datamodule, ckpt_path=checkpoint))
    answers = [datamodule.describe_sample("test", n)[1] for n in range(len(found))]
    assert datamodule.decode_predictions(found) == answers and set(answers) == {"fruit", "tool"}


def test_an_earlier_state_without_a_schema_is_refused_on_other_data(run, tmp_path):
    model, trained, checkpoint, other = run
    stored = torch.load(checkpoint)
    stored["RNNDataModule"]["format_version"] = 2
    del stored["RNNDataModule"]["schema"]
    torch.save(stored, tmp_path / "old.ckpt")
    options = {"ckpt_path": tmp_path / "old.ckpt", "verbose": False}
    assert make_trainer().test(model, lc.RNNDataModule(trained.path, min_frequency=2), **options)
    with pytest.raises(lc.InputError, match="the vocabulary changed"):
        make_trainer().test(model, lc.RNNDataModule(other), **options)


@pytest.mark.parametrize("option", ["path", "test_path"])
def test_lightning_cli_tests_other_data_with_it(run, option, monkeypatch):
    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            for name in ("num_classes", "vocab_size"):
                parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")

    _, trained, checkpoint, other = run
    monkeypatch.setattr("sys.argv", ["main.py"])
    arguments = ["test", f"--ckpt_path={checkpoint}", f"--data.path={trained.path}"]
    arguments += [f"--data.{option}={other}", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    cli = Linked(lc.RNNClassifier, lc.RNNDataModule, args=arguments, save_config_callback=None)
    assert cli.trainer.callback_metrics["test/accuracy"] == 1
