"""The reference models, with loaders in place of a DataModule."""

import pytest
import torch
from torch.utils.data import DataLoader
from toys import make_trainer

import lightning_collate as lc

ROWS = [(torch.tensor([1 + n] * (1 + n % 3)), n % 2) for n in range(12)]
PAIRS = [([1, 3 + n, 2], [3 + n, 2]) for n in range(6)]


def test_a_classifier_scores_alike_through_any_loader():
    datamodule = lc.RNNDataModule(train_dataset=ROWS[:4], val_dataset=ROWS[4:], batch_size=3)
    model = lc.RNNClassifier(**datamodule.data_info, hidden_size=4)
    stock = DataLoader(ROWS[4:], 3, collate_fn=lc.pad_and_pack)
    (trainer := make_trainer(max_epochs=1)).fit(model, datamodule.train_dataloader(), stock)
    expected = {
        name: trainer.callback_metrics[name].item() for name in ("val/loss", "val/accuracy")
    }
    for data in (datamodule.val_dataloader(), datamodule):
        assert make_trainer().validate(model, data, verbose=False)[0] == pytest.approx(expected)


def test_a_translator_takes_its_datamodules_loaders_and_refuses_others_before_a_step():
    datamodule = lc.Seq2SeqDataModule(train_dataset=PAIRS[:4], val_dataset=PAIRS[4:])
    model, trainer = (
        lc.Translator(**datamodule.data_info, hidden_size=8),
        make_trainer(max_epochs=1),
    )
    with pytest.raises(lc.InputError, match="scored on one loader of a Seq2SeqDataModule"):
        trainer.fit(
            model, datamodule.train_dataloader(), DataLoader(PAIRS, collate_fn=lc.pad_batch)
        )
    assert trainer.global_step == 0
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, datamodule.train_dataloader(), datamodule.val_dataloader())
    assert "val/bleu" in trainer.callback_metrics


def test_a_task_refuses_several_sets_with_advice():
    with pytest.raises(lc.InputError, match="a task takes one val Dataset"):
        lc.RNNDataModule(train_dataset=ROWS, val_dataset={"a": ROWS, "b": ROWS}).setup()


def test_a_task_that_is_reloaded_keeps_its_vocabulary():
    rows = [(f"word {n}", "ab"[n % 2]) for n in range(8)]
    datamodule = lc.RNNDataModule(train_dataset=rows, val_fraction=0, test_fraction=0)
    before = datamodule.tokenizer.to_str()

    class Growing(lc.RNNClassifier):
        def on_train_epoch_end(self):
            rows.append(("aaa new words", "a"))

    trainer = make_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1)
    trainer.fit(Growing(**datamodule.data_info, hidden_size=4), datamodule)
    assert len(trainer.train_dataloader.dataset) == 9 and datamodule.tokenizer.to_str() == before
