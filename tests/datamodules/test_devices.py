"""The way to the device. Each test runs on the CPU, and on a GPU where there is one."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.utils.rnn import PackedSequence, unpack_sequence
from toys import make_trainer

import lightning_collate as lc

accelerators = pytest.mark.parametrize(
    "accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def training_batches(datamodule, model_class, **options):
    class Keep(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            batches.append(batch)

    batches = []
    trainer = make_trainer(
        callbacks=[Keep()], limit_train_batches=2, limit_val_batches=1, **options
    )
    trainer.fit(model_class(**datamodule.data_info), datamodule)
    return batches


@accelerators
def test_mixing_on_the_device_gives_the_same_batches(accelerator):
    def batches(on_device):
        datamodule = lc.MixUpDataModule(
            image_size=8, cutmix_alpha=1, off_epoch=1, num_workers=1, normalize_on_device=on_device
        )
        return training_batches(
            datamodule, lc.ImageClassifier, accelerator=accelerator, max_epochs=2
        )

    torch.testing.assert_close(batches(True), batches(False))


@accelerators
def test_a_packed_batch_survives_workers_pinning_and_the_move(accelerator):
    samples = [(torch.full((n,), label), label) for label, n in enumerate([2, 5, 3])]
    datamodule = lc.RNNDataModule(train_dataset=samples, num_workers=1)
    [(packed, labels)] = training_batches(
        datamodule, lc.RNNClassifier, accelerator=accelerator, max_epochs=1
    )
    assert isinstance(packed, PackedSequence) and packed.data.device.type == accelerator
    assert packed.batch_sizes.is_cpu
    assert [int(row[0]) for row in unpack_sequence(packed)] == labels.tolist()


def test_the_target_is_moved_once():
    batch = lc.pad_batch([([1, 2], [2])])
    (_, y), targets = lc.Seq2SeqDataModule().transfer_batch_to_device(
        batch, torch.device("meta"), 0
    )
    assert y.is_meta and targets is y


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_rebuilt_before_pinning(monkeypatch, workers):
    from lightning_collate.loading.transport import Parcel

    pinned = []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: pinned.append(t.clone()) or pinned[-1]
    )
    batch = lc.pad_batch([([1, 2], [2])])
    (x, y), targets = (Parcel(batch) if workers else batch).pin_memory()
    assert len(pinned) == 2 and x is pinned[0] and y is targets is pinned[1]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_arrive_pinned(workers):
    (x, y), targets = next(iter(lc.Seq2SeqDataModule(num_workers=workers).train_dataloader()))
    assert x.is_pinned() and y.is_pinned() and targets is y
