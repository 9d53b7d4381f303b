"""What must stay in float32 under every precision, and what must run on every device."""

import pytest
import torch
from lightning.pytorch import Callback
from toys import make_trainer

import lightning_collate as lc
from lightning_collate.models.networks import GridMeans
from lightning_collate.models.translation_networks import _waves

HALF = ["bf16-true", "16-true", "bf16-mixed"]


def task(name, count=4):
    torch.manual_seed(0)
    if name == "rnn":
        samples = [(torch.randn(3, 2), n % 3) for n in range(count)]
        kinds, options = (lc.RNNDataModule, lc.RNNClassifier), {"hidden_size": 4}
    elif name == "mixup":
        samples = [(torch.randint(256, (3, 8, 8), dtype=torch.uint8), n % 2) for n in range(count)]
        kinds, options = (lc.MixUpDataModule, lc.ImageClassifier), {"width": 2}
    elif name == "seq2seq":
        samples = [(f"a b {n}", f"c {n}") for n in range(count)]
        kinds, options = (lc.Seq2SeqDataModule, lc.Translator), {"hidden_size": 8, "layers": 1}
    else:
        samples = [(torch.rand(3, 300, 300), {"boxes": [[3, 5, 257, 259]], "labels": [1]})]
        kinds, options = (lc.DetectionDataModule, lc.Detector), {"min_size": 32}
    datamodule = kinds[0](train_dataset=samples, val_dataset=samples, batch_size=7)
    return kinds[1](**datamodule.data_info, **options), datamodule


@pytest.mark.parametrize("precision", HALF[:2])
def test_a_long_sum_is_not_rounded(precision):
    def scores(precision):
        return make_trainer(precision=precision).validate(*task("rnn", 700), verbose=False)[0]

    assert scores(precision) == pytest.approx(scores("32-true"), abs=0.005)


@pytest.mark.parametrize("precision", HALF)
@pytest.mark.parametrize("name", ["rnn", "mixup", "seq2seq"])
def test_a_model_validates_and_then_trains(name, precision):
    model, datamodule = task(name)
    make_trainer(precision=precision).validate(model, datamodule, verbose=False)
    trainer = make_trainer(precision=precision, max_epochs=2)
    trainer.fit(model, datamodule)
    assert all(score.isfinite() for score in trainer.callback_metrics.values())
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_boxes_stay_float32_under_true_half_precision():
    class Boxes(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            given.append(batch[1][0]["boxes"].tolist())

    given, made = [], set()
    model, datamodule = task("detection")
    rpn = model.network.rpn
    rpn.anchor_generator.register_forward_hook(lambda *call: made.add(call[2][0].dtype))
    rpn.register_forward_hook(lambda *call: made.add(call[2][0][0].dtype))
    trainer = make_trainer(precision="bf16-true", max_epochs=1, callbacks=[Boxes()])
    with pytest.warns(UserWarning, match="bf16-true runs as bf16-mixed"):
        [found] = trainer.predict(model, datamodule.val_dataloader())[0]
    trainer.validate(model, datamodule, verbose=False)
    trainer.fit(model, datamodule)
    assert given == [[[3, 5, 257, 259]]] and made | {found["boxes"].dtype} == {torch.float32}


def test_positions_and_batches_do_not_depend_on_the_default_dtype():
    def made():
        loaders = [each.val_dataloader() for each in datamodules]
        return _waves(zeros, torch.arange(600)), [list(loader) for loader in loaders]

    zeros = torch.zeros(1, 600, 8)
    datamodules = [task(name)[1] for name in ("mixup", "detection")]
    expected = made()
    torch.set_default_dtype(torch.bfloat16)
    try:
        torch.testing.assert_close(made(), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_mixup_loss_of_half_precision_logits_is_summed_in_float32():
    logits, targets = torch.zeros(100_000, 2).half(), torch.full((100_000, 2), 0.5).half()
    assert lc.mixup_loss(logits, targets, reduction="sum") == pytest.approx(69_315, rel=1e-4)


@pytest.mark.parametrize("size", [(1, 2), (3, 9), (7, 10), (32, 5)])
def test_grid_means_are_adaptive_pooling(size):
    maps = torch.randn(2, 4, *size).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(GridMeans(3)(maps), torch.nn.AdaptiveAvgPool2d(3)(maps))
