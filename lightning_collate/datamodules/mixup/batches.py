"""From a stored image to a normalised, mixed batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import Resize
from torchvision.transforms.v2.functional import resize

from lightning_collate import MixupCollator, collate
from lightning_collate.core.mixup import MixedBatch
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.images.buffers import recycled
from lightning_collate.datamodules.images.first_resize import first_resize
from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.storage.flat import Store, label_flags

CACHED_VALUES = 2**17  # so many floats fit in the processor's cache


class StoredClassifiedImages(StoredImages):
    def __init__(self, store: Store, split: str, channels: int, classes: int) -> None:
        super().__init__(store, split, channels)
        self.classes = classes

    def __getitem__(self, index: int) -> tuple[Tensor, int | Tensor]:
        row = self.rows[index]
        return self.image(row), self.label(row)

    def label(self, row: Any) -> int | Tensor:
        if self.store.is_ragged("labels"):
            return torch.from_numpy(label_flags(self.store, row[None], self.classes)[0])
        return int(self.store.array("labels")[row])


@dataclass
class TransformedImages(Dataset[Any]):
    """Applies the user's transform, then resizes whatever is not yet of the batch's size."""

    dataset: Any
    transform: Callable[..., Any] | None
    size: list[int]

    def __post_init__(self) -> None:
        self._last_resize = Resize(self.size)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        stored = self.dataset
        may_reduce = type(stored) is StoredClassifiedImages and stored.may_reduce
        if may_reduce and (read := first_resize(self.transform, self._last_resize)):
            row = stored.rows[index]
            image, label = as_image(read(stored, row)), stored.label(row)
        else:
            image, label = stored[index]
            image = as_image(image)
            if self.transform is not None:
                image = as_image(self.transform(image))
        return image if list(image.shape[1:]) == self.size else resize(image, self.size), label


@dataclass
class Normalizer:
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, images: Tensor) -> Tensor:
        """Float images have been through the user's own normalisation."""
        if images.dtype != torch.uint8:
            return images
        if images.is_cpu:
            rows = max(1, CACHED_VALUES // images[0].numel())
            floats = recycled(images.shape, np.float32)
            self.fill(floats.split(rows), images.split(rows))
            return floats
        scale, shift = (factor.to(images.device, non_blocking=True) for factor in self._factors())
        return images.float().mul_(scale).add_(shift)

    def fill(self, floats: Iterable[Tensor], images: Iterable[Tensor]) -> None:
        """Part by part, so that each stays in the processor's cache for its three passes."""
        scale, shift = self._factors()
        for part, source in zip(floats, images, strict=True):
            part.copy_(source).mul_(scale).add_(shift)

    def _factors(self) -> tuple[Tensor, Tensor]:
        # Not the default dtype: `bf16-true` changes that while the pinning thread runs this.
        mean, std = (
            torch.tensor(v, dtype=torch.float32)[:, None, None] for v in (self.mean, self.std)
        )
        return 1 / (255 * std), -mean / std


@dataclass
class ImageCollator:
    """`stack` leaves the images uint8, so that `finish` may run elsewhere."""

    normalize: Normalizer
    mixer: MixupCollator | None

    def __call__(self, samples: Sequence[Any]) -> Any:
        images = [image for image, _ in samples]
        if images[0].numel() < CACHED_VALUES or not _are_alike_bytes(images):
            return self.finish(self.stack(samples))
        # Large images go straight into the batch, with no stack in between.
        floats = recycled((len(images), *images[0].shape), np.float32)
        self.normalize.fill(floats, images)
        return self.finish((floats, _as_targets(*collate([(label,) for _, label in samples]))))

    def set_epoch(self, epoch: int) -> None:
        if self.mixer is not None:
            self.mixer.set_epoch(epoch)

    def stack(self, samples: Sequence[Any]) -> tuple[Tensor, Tensor]:
        images, labels = collate(samples)
        return images, _as_targets(labels)

    def finish(self, batch: tuple[Tensor, Tensor]) -> Any:
        images, mixer = self.normalize(batch[0]), self.mixer
        if mixer is None:
            return images, batch[1]
        if mixer.prob and (mixer.alpha or mixer.cutmix_alpha):
            return mixer.mix(images, batch[1])
        # With mixing off, `mix` would only copy the images. One pixel of each gives the targets.
        return MixedBatch(images, mixer.mix(images[..., :1, :1], batch[1])[1])


def _are_alike_bytes(images: list[Tensor]) -> bool:
    kinds = {(image.shape, image.dtype, image.is_cpu) for image in images}
    return kinds == {(images[0].shape, torch.uint8, True)}


def _as_targets(labels: Tensor) -> Tensor:
    return labels.float() if labels[0].numel() > 1 else labels.long()
