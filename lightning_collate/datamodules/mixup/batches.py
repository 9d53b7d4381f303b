"""From a stored image to a normalised, mixed batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import Resize
from torchvision.transforms.v2.functional import resize

from lightning_collate import MixupCollator, collate
from lightning_collate.core.batches import MixedBatch
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.images.buffers import recycled
from lightning_collate.datamodules.images.first_resize import first_resize
from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.storage.flat import Store, label_flags

CACHED_VALUES = 2**17  # so many floats stay in the processor's cache from one pass to the next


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
        # Not the default dtype: `bf16-true` changes that while the pinning thread runs this.
        mean, std = (
            torch.tensor(v, dtype=torch.float32)[:, None, None] for v in (self.mean, self.std)
        )
        scale, shift = (
            factor.to(images.device, non_blocking=True) for factor in (1 / (255 * std), -mean / std)
        )
        if not images.is_cpu or images.ndim != 4:
            return images.float().mul_(scale).add_(shift)
        floats, rows = (
            recycled(images.shape, np.float32),
            max(1, CACHED_VALUES // images[0].numel()),
        )
        for part, source in zip(floats.split(rows), images.split(rows), strict=True):
            part.copy_(source).mul_(scale).add_(shift)
        return floats


@dataclass
class ImageCollator:
    """`stack` leaves the images uint8, so that `finish` may run elsewhere."""

    normalize: Normalizer
    mixer: MixupCollator | None

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.finish(self.stack(samples))

    def set_epoch(self, epoch: int) -> None:
        if self.mixer is not None:
            self.mixer.set_epoch(epoch)

    def stack(self, samples: Sequence[Any]) -> tuple[Tensor, Tensor]:
        if len({(image.shape, image.dtype) for image, _ in samples}) == 1 and _is_interleaved(
            samples[0][0]
        ):
            images = recycled((len(samples), *samples[0][0].shape), np.uint8)
            for row, (image, _) in zip(images.numpy(), samples, strict=True):
                row[...] = image.numpy()  # NumPy separates the channels twice as fast as torch
            [labels] = collate([(label,) for _, label in samples])
        else:
            images, labels = collate(samples)
        return images, labels.float() if labels[0].numel() > 1 else labels.long()

    def finish(self, batch: tuple[Tensor, Tensor]) -> Any:
        images = self.normalize(batch[0])
        mixer = self.mixer
        if mixer is None:
            return images, batch[1]
        if mixer.prob and (mixer.alpha or mixer.cutmix_alpha):
            return mixer.mix(images, batch[1])
        # With mixing off, `mix` would only copy the images. One pixel of each gives the targets.
        return MixedBatch(images, mixer.mix(images[..., :1, :1], batch[1])[1])


def _is_interleaved(image: Tensor) -> bool:
    """Whether it is uint8 with each pixel's channels side by side, as decoding leaves them."""
    return image.is_cpu and image.dtype == torch.uint8 and image.stride(0) == 1
