"""With `normalize_on_device`, whoever reads a loader gets the batches that it would get without."""

import pytest
import torch
from lightning import LightningModule
from toys import make_trainer

import lightning_collate as lc

PIXELS = torch.randint(256, (6, 3, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
OBJECTS = {"boxes": torch.tensor([[1.0, 1, 4, 4]]), "labels": torch.tensor([1])}
TASKS = {
    "mixup": (lc.MixUpDataModule, [n % 2 for n in range(6)], {"cutmix_alpha": 1, "off_epoch": 1}),
    "detection": (lc.DetectionDataModule, [OBJECTS] * 6, {}),
    "padded": (lc.DetectionDataModule, [OBJECTS] * 6, {"padded": True}),
}
each_task = pytest.mark.parametrize("task", TASKS)


def datamodule_of(task, on_device, val_dataloader=None, **options):
    kind, targets, own = TASKS[task]
    if val_dataloader:
        kind = type("Own", (kind,), {"val_dataloader": val_dataloader})
    rows = list(zip(PIXELS, targets, strict=True))
    options |= {f"{split}_dataset": rows for split in ("train", "val", "test")}
    return kind(**options, **own, batch_size=3, normalize_on_device=on_device)


class Keeping(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.moved = torch.nn.Parameter(torch.ones(())), [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.moved.append(batch)
        return batch

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(batch)

    test_step = predict_step = validation_step


class Peeking(Keeping):
    def on_train_epoch_end(self):
        self.seen += [*self.trainer.val_dataloaders, *self.trainer.datamodule.train_dataloader()]


def bare_loaders(datamodule, trainer):
    """The Trainer has had the DataModule, and the first loaders are those that it asked for."""
    model, kept = Keeping(), (trainer.train_dataloader, trainer.val_dataloaders)
    model.seen += [*datamodule.train_dataloader(), *kept[1]]
    for each in (trainer, make_trainer()):
        each.validate(model, kept[1], verbose=False)
        each.test(model, datamodule.test_dataloader(), verbose=False)
        each.predict(model, datamodule.predict_dataloader())
    make_trainer(max_epochs=2).fit(model, *kept)
    model.test_dataloader = datamodule.test_dataloader
    trainer.test(model, verbose=False)
    return model.seen


@each_task
def test_a_loader_without_its_datamodules_hooks_converts_its_batches(task):
    def seen(on_device):
        datamodule, trainer = datamodule_of(task, on_device), make_trainer(max_epochs=2)
        before = list(datamodule.test_dataloader())
        trainer.fit(model := Peeking(), datamodule)
        return before + model.seen + bare_loaders(datamodule, trainer)

    torch.testing.assert_close(seen(True), seen(False), rtol=0, atol=0)


@each_task
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_with_the_hooks_the_images_are_moved_as_bytes(task, stage):
    getattr(make_trainer(max_epochs=1), stage)(model := Keeping(), datamodule_of(task, True))
    assert {batch[0][0].dtype for batch in model.moved} == {torch.uint8}


def test_wrapped_and_foreign_loaders_are_converted_once():
    def val_dataloader(self):
        ours = lc.MixUpDataModule.val_dataloader(self)
        halved = ((x / 2, y) for x, y in lc.MixUpDataModule.val_dataloader(self))
        return [ours, halved, torch.utils.data.DataLoader([(PIXELS[0], 0)])]

    def seen(on_device):
        datamodule = datamodule_of("mixup", on_device, val_dataloader, num_workers=1)
        make_trainer().validate(model := Keeping(), datamodule, verbose=False)
        return model.seen

    torch.testing.assert_close(seen(True), seen(False), rtol=0, atol=0)
