"""A few steps of a pretrained DETR on padded batches.

It trains on generated scenes, or on your data: `python finetune_detr.py my_coco/`. It needs
`pip install transformers timm`, and downloads the model (170 MB).
"""

import sys

import torch
from lightning import LightningModule, Trainer, seed_everything
from torchvision.transforms import v2
from transformers import AutoModelForObjectDetection

from lightning_collate import DetectionDataModule

NAME = "facebook/detr-resnet-50"


class Detr(LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = AutoModelForObjectDetection.from_pretrained(
            NAME, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
        ).train()

    def training_step(self, batch):
        loss = self.network(**batch).loss
        print(f"step {self.global_step}: {tuple(batch['pixel_values'].shape)}, loss {loss:.2f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-5)


if __name__ == "__main__":
    seed_everything(0)
    datamodule = DetectionDataModule(
        sys.argv[1] if len(sys.argv) > 1 else None,
        padded=True,
        boxes_relative_to="image",
        min_size=[96, 128],  # small enough for a CPU; DETR was trained on 480 to 800
        max_size=213,
        batch_size=2,
        train_transforms=[v2.RandomHorizontalFlip()],
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=3, gradient_clip_val=0.1, devices=1, limit_val_batches=0, **quiet)
    trainer.fit(Detr(datamodule.classes), datamodule)
