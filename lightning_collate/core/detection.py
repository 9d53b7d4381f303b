"""The ready collator for object detection."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_collate.core.arrays import describe
from lightning_collate.core.containers import copied, split_pairs
from lightning_collate.core.errors import Field


class DetectionBatch(NamedTuple):
    """`(list of images, list of target dicts)`, as torchvision's detectors take them."""

    images: list[Tensor]
    targets: list[dict[str, Any]]


def detection_collate(batch: Sequence[Any]) -> DetectionBatch:
    """Batch `(image, target)` pairs as the two lists that torchvision's detectors take.

    Args:
        batch: Pairs of an image `(C, H, W)` of any size and a dict, usually of `boxes` `(N, 4)`
            and `labels` `(N,)`. N may be 0.

    Returns:
        `(images, targets)`: two lists of length B. Their arrays are copies.

    Raises:
        CollateError: A sample is not a pair, its image is `None`, or its target is not a dict.

    Examples:
        >>> import torch
        >>> nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
        >>> images, targets = detection_collate([(torch.zeros(3, 4, 6), nothing)] * 2)
        >>> len(images), targets[1]["boxes"].shape
        (2, torch.Size([0, 4]))
    """
    images, targets = with_borrowed_images(batch)
    field = Field.of(batch).child(0)
    return DetectionBatch([copied(image, field, row) for row, image in enumerate(images)], targets)


def with_borrowed_images(
    batch: Sequence[Any], prepare: Callable[[dict[str, Any]], Any] = dict
) -> DetectionBatch:
    """`detection_collate` without copying the images, for a caller that converts them anyway."""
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
        [copied(prepare(dict(each)), field.child(1), row) for row, each in enumerate(targets)],
    )
