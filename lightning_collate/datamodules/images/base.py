"""What the two image DataModules have in common."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from lightning_collate.datamodules.images.stored import stored_image
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.errors import InputError
from lightning_collate.readers.images import to_pixels
from lightning_collate.readers.records import Notes
from lightning_collate.readers.unlabelled import read_images
from lightning_collate.storage.flat import Store

Transforms = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class ImageDataModule(TaskDataModule):
    def __init__(
        self,
        path: Any = None,
        *,
        train_transforms: Transforms = None,
        skip_corrupt: bool = False,
        normalize_on_device: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        if self.max_tokens is not None:
            raise InputError("images are batched by batch_size: leave max_tokens unset")
        self._read_options = replace(self._read_options, skip_corrupt=skip_corrupt)
        self.train_transform = composed(train_transforms, "train_transforms")
        self.normalize_on_device = normalize_on_device

    def _input_images(self, inputs: Path | list[Any], notes: Notes) -> Any:
        """(a file or uint8 `(H, W, C)`, where), of a path or a list of paths, images and arrays."""
        for index, image in enumerate([inputs] if isinstance(inputs, Path) else inputs):
            if isinstance(image, str | Path):
                yield from read_images(Path(image), self._read_options, notes)
                continue
            is_pillows = isinstance(image, Image.Image)
            array = to_pixels(image) if is_pillows else np.atleast_3d(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
                raise InputError(f"input {index} must be a path, a PIL image or uint8 (H, W, 3)")
            yield array, f"input {index}"

    def _image_name(self, split: str, index: int) -> str:
        dataset, path = self._loaded[split], ""
        if isinstance(dataset, StoredImages):
            path = dataset.store.ragged("path").text(dataset.rows[index])
        return Path(path).name or f"image {index}"


class StoredImages(Dataset[Any]):
    """One split of a store of images."""

    def __init__(self, store: Store, split: str, channels: int) -> None:
        self.store = store
        self.split = split
        self.channels = channels

    @property
    def rows(self) -> np.ndarray:
        return self.store.array(f"rows.{self.split}")

    def __len__(self) -> int:
        return len(self.rows)

    def image(self, row: int) -> Tensor:
        """uint8 `(C, H, W)`."""
        return torch.from_numpy(stored_image(self.store, row, self.channels)).permute(2, 0, 1)


def composed(transforms: Transforms, option: str) -> Callable[..., Any] | None:
    if not transforms or callable(transforms):
        return transforms or None  # type: ignore[return-value]
    if not all(map(callable, transforms)):
        raise InputError(
            f"{option} must be a list of transforms, each in a config like "
            "{_target_: torchvision.transforms.v2.RandomHorizontalFlip}"
        )
    return v2.Compose(list(transforms))


def as_image(image: Any) -> Tensor:
    """A plain `(C, H, W)` tensor, of a tensor, a PIL image or an `(H, W, C)` array."""
    tensor = image if isinstance(image, Tensor) else v2.functional.to_image(image)
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return tensor if tensor.ndim > 2 else tensor[None]
