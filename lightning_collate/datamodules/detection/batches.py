"""From samples to the two lists that torchvision's detectors take, compact until they arrive."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.detection import DetectionBatch
from lightning_collate.core.detection import with_borrowed_images
from lightning_collate.datamodules.images.buffers import recycled


class PackedMasks(NamedTuple):
    """Masks of 0 and 1 on their way from a worker: a bit a pixel, and equal bytes as one run."""

    values: Tensor
    lengths: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def unpacked(self) -> Tensor:
        packed = self.values.numpy().repeat(self.lengths.numpy())
        bits = np.unpackbits(packed, count=int(np.prod(self.shape)))
        return torch.from_numpy(bits).view(self.shape).view(self.dtype)


def collate_compactly(samples: Any) -> DetectionBatch:
    """`detection_collate`, with packed masks, and no copy of images that will be converted."""
    images, targets = with_borrowed_images(samples, _with_packed_masks)
    return DetectionBatch([x if x.dtype == torch.uint8 else x.clone() for x in images], targets)


def collate_for_device(samples: Any) -> DetectionBatch:
    """The same for images that stay uint8 until they are on the device."""
    images, targets = with_borrowed_images(samples, _with_packed_masks)
    return DetectionBatch([image.clone() for image in images], targets)


def unpack_masks(batch: DetectionBatch) -> DetectionBatch:
    for target in batch.targets:
        if isinstance(target.get("masks"), PackedMasks):
            target["masks"] = target["masks"].unpacked()
    return batch


def to_float(batch: DetectionBatch) -> DetectionBatch:
    images = list(batch.images)
    rows = [row for row, image in enumerate(images) if image.dtype == torch.uint8]
    if rows:
        # One allocation is large enough for huge pages. With one an image, page faults dominate.
        sizes = [images[row].numel() for row in rows]
        if images[rows[0]].is_cpu:
            block = recycled([sum(sizes)], np.float32)
        else:
            block = images[rows[0]].new_empty(sum(sizes), dtype=torch.float32)
        for row, part in zip(rows, block.split_with_sizes(sizes), strict=True):
            images[row] = part.view(images[row].shape).copy_(images[row]).div_(255)
    return unpack_masks(DetectionBatch(images, batch.targets))


def _with_packed_masks(target: dict[str, Any]) -> dict[str, Any]:
    masks = target.get("masks")
    if not (isinstance(masks, Tensor) and torch.utils.data.get_worker_info() and masks.numel()):
        return target
    if type(masks) is not Tensor or masks.dtype not in (torch.uint8, torch.bool):
        return target
    if (pixels := masks.numpy()).max() > 1:
        return target
    packed = np.packbits(pixels)
    starts = np.flatnonzero(np.r_[True, packed[1:] != packed[:-1]])
    runs = packed[starts], np.diff(starts, append=len(packed)).astype(np.int32)
    values, lengths = map(torch.from_numpy, runs)
    return target | {"masks": PackedMasks(values, lengths, tuple(masks.shape), masks.dtype)}
