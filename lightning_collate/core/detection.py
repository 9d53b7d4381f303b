"""The ready collator for object detection."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collate.core.arrays import describe
from lightning_collate.core.batches import DetectionBatch
from lightning_collate.core.containers import copied
from lightning_collate.core.errors import Field
from lightning_collate.core.pairs import split_pairs


def detection_collate(batch: Sequence[Any]) -> DetectionBatch:
    """`(image, target dict)` pairs -> `(list of images, list of target dicts)`, both copied.

    >>> import torch
    >>> nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    >>> images, targets = detection_collate([(torch.zeros(3, 4, 6), nothing)] * 2)
    >>> len(images), targets[1]["boxes"].shape
    (2, torch.Size([0, 4]))
    """
    images, targets = with_borrowed_images(batch)
    field = Field.of(batch).child(0)
    return DetectionBatch([copied(image, field, row) for row, image in enumerate(images)], targets)


def with_borrowed_images(batch: Sequence[Any]) -> DetectionBatch:
    """The images are still the samples' own: for a caller that is about to convert them."""
    field = Field.of(batch)
    images, targets = split_pairs(batch, field)
    for row, (image, target) in enumerate(zip(images, targets, strict=True)):
        if image is None:
            raise field.child(0).error(f"{field.sample(row)} is None. Give it an image.")
        if not isinstance(target, Mapping):
            raise field.child(1).error(
                f"{field.sample(row)} is {describe(target)}, not a target dict. An image with no "
                "objects has boxes of shape (0, 4) and labels of shape (0,)."
            )
    return DetectionBatch(
        list(images),
        [copied(dict(target), field.child(1), row) for row, target in enumerate(targets)],
    )
