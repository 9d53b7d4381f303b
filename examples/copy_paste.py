"""Copy-paste augmentation, in a run that is stopped and then continues exactly.

It trains on generated scenes, or on a data set with outlines: `python copy_paste.py my_coco/`.
"""

import sys
import tempfile

import torch
from lightning import Trainer, seed_everything
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from lightning_collate import DetectionDataModule, Detector, ExactCheckpoint


def copy_paste(image, target, draw_sample):
    """Lays about half of another training image's objects over this one."""
    other_image, other = v2.Resize(image.shape[1:])(*draw_sample())
    chosen = torch.rand(len(other["labels"])) < 0.5
    covered = other["masks"][chosen].any(dim=0).bool()
    masks = torch.cat([target["masks"] * ~covered, other["masks"][chosen]])
    labels = torch.cat([target["labels"], other["labels"][chosen]])
    visible = masks.flatten(1).any(dim=1).bool()
    # The other fields, such as `difficult`, follow the labels.
    target = {"masks": masks[visible], "labels": labels[visible]}
    target["boxes"] = masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1])
    return torch.where(covered, other_image, image), target


def train(path, folder, steps, ckpt_path=None):
    seed_everything(0, verbose=False)
    transforms = [copy_paste, v2.RandomHorizontalFlip()]
    datamodule = DetectionDataModule(path, masks=True, train_transforms=transforms, batch_size=2)
    model = Detector(**datamodule.data_info)
    options = {"devices": 1, "logger": False, "limit_val_batches": 0, "deterministic": "warn"}
    trainer = Trainer(max_steps=steps, callbacks=[ExactCheckpoint(folder)], **options)
    trainer.fit(model, datamodule, ckpt_path=ckpt_path)
    return model.state_dict()


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else None
    with tempfile.TemporaryDirectory() as folder:
        whole = train(path, f"{folder}/whole", steps=4)
        train(path, f"{folder}/broken", steps=2)
        resumed = train(path, f"{folder}/broken", steps=4, ckpt_path=f"{folder}/broken/last.ckpt")
    print("same weights:", all(torch.equal(whole[name], resumed[name]) for name in whole))
