import pytest
import torch
from lightning.pytorch import Callback
from toys import make_trainer

import lightning_collate as lc
from lightning_collate.core.sequences import pairs_in_rows

PAIRS = [([1, *[3 + n % 7] * (n % 5), 2], [*range(3, 3 + n % 6), 2]) for n in range(24)]


def translator(**options):
    torch.manual_seed(0)
    return lc.Translator(vocab_size=10, hidden_size=16, dropout=0.0, **options).double()


@pytest.mark.parametrize("start", [[], [1]], ids=["bare", "starting with SOS"])
def test_rows_give_the_loss_and_gradients_of_each_pair_alone(start):
    model = translator()
    alone = [model.token_loss(lc.pad_batch([pair])) for pair in PAIRS]
    expected = sum(loss * count for loss, count in alone) / sum(count for _, count in alone)
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    pairs = [(x, start + y) for x, y in PAIRS]
    for batch in (pairs_in_rows(pairs, (16, 20)), lc.pad_batch(pairs)):
        loss, count = model.token_loss(batch)
        assert count == sum(len(y) for _, y in PAIRS)
        torch.testing.assert_close(loss, expected)
        found = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close(found, gradients, rtol=1e-5, atol=1e-6)


def test_training_shares_rows_and_evaluation_is_padded_to_as_many_cells():
    datamodule = lc.Seq2SeqDataModule(
        train_dataset=PAIRS, val_dataset=PAIRS, row_length=(16, 14), batch_size=2, num_workers=1
    )
    loader = datamodule.train_dataloader()
    for rows in loader:
        assert rows.source.shape[1] == 16 and rows.target.shape in [(2, 14), (1, 14)]
        assert loader.batch_info.step.units == (rows.target != 0).sum()
    cells = [x.numel() + y.numel() for (x, y), _ in datamodule.val_dataloader()]
    assert 50 < max(cells) <= 60


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.found = [parameter.grad.float() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("options", "is_exact"),
    [({"row_length": 16}, True), ({"token_mean": False}, False), ({}, True)],
)
def test_accumulated_batches_give_the_mean_over_tokens_unless_told_not_to(options, is_exact):
    model, gradients = translator().float(), Gradients()
    loss, _ = model.token_loss(lc.pad_batch(PAIRS))
    expected = torch.autograd.grad(loss, list(model.parameters()))
    datamodule = lc.Seq2SeqDataModule(train_dataset=PAIRS, batch_size=3, **options)
    steps = len(datamodule.train_dataloader())
    trainer = make_trainer(max_epochs=1, accumulate_grad_batches=steps, callbacks=[gradients])
    trainer.fit(model, datamodule)
    close = [
        torch.allclose(*pair, atol=1e-5) for pair in zip(gradients.found, expected, strict=True)
    ]
    assert all(close) == is_exact


def test_a_run_on_rows_resumes_bit_for_bit(tmp_path):
    def fit(steps, folder, ckpt_path=None):
        model, saver = translator().float(), lc.ExactCheckpoint(tmp_path / folder)
        datamodule = lc.Seq2SeqDataModule(train_dataset=PAIRS, batch_size=2, row_length=16)
        make_trainer(max_steps=steps, callbacks=[saver]).fit(model, datamodule, ckpt_path=ckpt_path)
        return model.embedding.weight

    fit(2, "stopped")
    assert torch.equal(fit(7, "stopped", tmp_path / "stopped/last.ckpt"), fit(7, "unbroken"))


def test_the_gru_refuses_rows():
    datamodule = lc.Seq2SeqDataModule(train_dataset=PAIRS, row_length=16)
    with pytest.raises(lc.InputError, match="GRU cannot share rows"):
        make_trainer(max_steps=1).fit(translator(architecture="gru"), datamodule)
