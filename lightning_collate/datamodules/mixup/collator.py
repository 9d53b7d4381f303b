"""From images of one size to a normalised, mixed batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate import MixupCollator, collate
from lightning_collate.core.mixup import MixedBatch
from lightning_collate.datamodules.images.buffers import recycled

CACHED_VALUES = 2**17  # so many floats fit in the processor's cache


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
