"""One toy module, and pairs of loaders with the same batches: a stock one and ours."""

import inspect

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

import lightning_collate as lc


def samples(count):
    return [{"index": n, "x": lc.pad([n / count] * (1 + 7 * n % 5))} for n in range(count)]


def sizes(rows):
    return [len(row["x"].obj) for row in rows]


def plan(count, training=True, **options):
    return lc.BatchPlan(sizes(samples(count)), batch_size=3, training=training, **options)


def ours(count, training=True, **options):
    return lc.PlannedLoader(samples(count), plan(count, training), **options)


def stock(count, training=True):
    """torch's own loader. It is told our batches, so that all else can be compared exactly."""
    return DataLoader(samples(count), batch_sampler=plan(count, training), collate_fn=lc.collate)


def datamodule(train=14, val=7, **options):
    sets = [samples(count) for count in (train, val, val, val)]
    options = {"batch_size": 3, "length_fn": lambda row: len(row["x"].obj)} | options
    return lc.CollateDataModule.from_datasets(*sets, **options)


def batches_in(batch):
    """The batches of each loader in a combined one."""
    if isinstance(batch, dict) and "index" in batch:
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [found for part in parts if part is not None for found in batches_in(part)]


class Toy(LightningModule):
    def __init__(self, scheduler=None):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, 0.5)
        self.lr, self.scheduler, self.seen = 0.05, scheduler, []

    def loss(self, batch):
        x = torch.cat([each["x"][:, :1] for each in batches_in(batch)]).to(self.dtype)
        return (self.head(self.backbone(x)) - 3 * x).square().mean()

    def training_step(self, batch, batch_idx):
        indices = [each["index"].tolist() for each in batches_in(batch)]
        self.seen.append((self.current_epoch, batch_idx, indices))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        # It gets worse with each epoch, for the callbacks and schedulers that wait for that.
        self.log("score", self.current_epoch + 0 * self.loss(batch), batch_size=3)
        self.log("loss", self.loss(batch), batch_size=3)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["index"]

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, self.lr, momentum=0.5)
        if self.scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.scheduler(optimizer, self.trainer)}


def plateau(optimizer, trainer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    return {"scheduler": scheduler, "monitor": "score"}


def one_cycle(optimizer, trainer):
    """Asking for this number makes Lightning set up the loaders before it loads a checkpoint."""
    steps = trainer.estimated_stepping_batches
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
    return {"scheduler": scheduler, "interval": "step"}


def each_epoch(optimizer, trainer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


class Trace(Callback):
    """Notes every hook, with the Trainer's counters."""

    def __init__(self):
        self.hooks = []
        for name, _ in inspect.getmembers(Callback, inspect.isfunction):
            if name.startswith("on_"):
                setattr(self, name, self._noting(name))

    def _noting(self, name):
        def note(trainer, *_, **__):
            counters = trainer.current_epoch, trainer.global_step, trainer.is_last_batch
            self.hooks.append((name, *counters))

        return note


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]
