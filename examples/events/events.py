"""A DataModule of your own, on generated irregular events, and a model that pools them.

lightning-collate --config-dir examples/events datamodule=events model=pooling
"""

import torch
from lightning import LightningModule
from torch import nn

from lightning_collate import CollateDataModule, chain, track_batch


class EventData(CollateDataModule):
    def load_datasets(self):
        random = torch.Generator().manual_seed(0)  # every rank must load the same data
        samples = []
        for index in range(600):
            count = int(torch.randint(5, 200, (), generator=random))
            events = torch.randn(count, 2, generator=random) + index % 2
            samples.append({"events": chain(events), "owner": track_batch(events), "y": index % 2})
        return {"train": samples}

    def sample_labels(self, dataset, split):
        return [sample["y"] for sample in dataset]


class Pooling(LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.score = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))

    def loss(self, batch):
        scores = self.score(batch["events"])
        owners = batch["owner"][:, None].expand_as(scores)
        logits = scores.new_zeros(len(batch["y"]), 2)
        logits = logits.scatter_reduce(0, owners, scores, "mean", include_self=False)
        return nn.functional.cross_entropy(logits, batch["y"])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        # On several devices, use a torchmetrics Metric here: it is exact on uneven shards.
        self.log("val/loss", self.loss(batch), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)
