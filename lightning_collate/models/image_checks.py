"""Warns of images that are not what a classifier's weights expect."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_collate.core.image_preprocessing import differences

LOADERS = {
    "train": "train_dataloader",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
MOST_OUTLIERS = 0.1  # as a share of a batch; noise and random erasing make some


def warn_of_other_images(images: Tensor, expected: Mapping[str, Any], trainer: Trainer) -> None:
    """A DataModule of ours says what it does. Of other loaders, only the batch tells."""
    loaders: list[Any] = []
    used = getattr(trainer, LOADERS.get(trainer.state.stage or "", "val_dataloaders"))
    apply_to_collection(used, DataLoader, loaders.append)
    datamodule = getattr(next(iter(loaders), None), "datamodule", None)
    given = getattr(datamodule, "image_preprocessing", None) or {"size": list(images.shape[2:])}
    if found := differences(given, expected):
        advice = "model.image_preprocessing says what they expect"
        if hasattr(datamodule, "follow_model"):
            advice = "call datamodule.follow_model(model) before you make the loaders"
        warnings.warn(
            f"the images differ from what the weights had: {found}; {advice}", stacklevel=2
        )
    if given.get("mean") is None and "mean" in expected and _is_off_scale(images, expected):
        warnings.warn(
            f"the images range from {images.min():.2f} to {images.max():.2f}, so they seem not "
            f"to be normalised with the weights' mean {expected['mean']} and std {expected['std']}",
            stacklevel=2,
        )


def _is_off_scale(images: Tensor, expected: Mapping[str, Any]) -> bool:
    mean, std = (torch.tensor(expected[key], dtype=torch.float32) for key in ("mean", "std"))
    black, white = float((-mean / std).min()), float(((1 - mean) / std).max())
    outliers = float(((images < black - 0.1) | (images > white + 0.1)).float().mean())
    low, high = float(images.min()), float(images.max())
    # From 0 to 1, or from -1 to 1, where the weights had a wider range.
    is_narrow = high <= 1.01 and (low >= -0.01 > black or low >= -1.01 and black < -1.5)
    return outliers > MOST_OUTLIERS or is_narrow
