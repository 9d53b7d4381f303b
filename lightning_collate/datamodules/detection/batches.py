"""From a stored image and its boxes to what Faster R-CNN takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from lightning_collate.core.arrays import empty
from lightning_collate.core.batches import DetectionBatch
from lightning_collate.core.detection import with_borrowed_images
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.errors import InputError

DROPPED = "dropped_boxes"  # rides in the target from a worker, until the DataModule counts it
IMAGE_FIELDS = ("image_id",)


class StoredAnnotatedImages(StoredImages):
    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        row = self.rows[index]
        span = slice(*self.store.array("boxes.offsets")[row : row + 2])
        crowd, difficult = torch.from_numpy(self.store.array("flags")[span].T.astype(np.int64))
        return self.image(row), {
            "boxes": torch.tensor(self.store.array("boxes")[span]),
            "labels": torch.from_numpy(self.store.array("labels")[span] + 1),
            "iscrowd": crowd,
            "difficult": difficult,
            "image_id": torch.tensor(index),
        }


@dataclass
class TransformedAnnotations(Dataset[Any]):
    """Moves the boxes with the image, and drops those that lose their area, with their fields."""

    dataset: Any
    transform: Callable[..., Any] | None
    training: bool

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Any]]:
        image, target = self.dataset[index]
        image = as_image(image)
        boxes, labels = _boxes_and_labels(target, index)
        wanted = torch.arange(len(boxes))
        if self.training and "iscrowd" in target:  # a crowd is a region to ignore, not an object
            wanted = wanted[torch.as_tensor(target["iscrowd"]) == 0]
        kept, moved = wanted, boxes[wanted]
        if self.transform is not None:
            if unmoved := {"masks", "keypoints"} & set(target):
                raise InputError(
                    f"train_transforms move boxes only, and sample {index} has {min(unmoved)}: "
                    "transform in your Dataset instead"
                )
            image, moved, kept = _transformed(self.transform, image, moved, wanted)
        height, width = image.shape[1:]
        moved = moved.clamp(min=0).minimum(torch.tensor([width, height, width, height]))
        has_area = (moved[:, 2:] > moved[:, :2]).all(dim=1)
        kept, moved = kept[has_area], moved[has_area]

        fields = {name: _rows_of(name, value, kept, len(boxes)) for name, value in target.items()}
        return image, fields | {
            "boxes": moved,
            "labels": labels[kept],
            "area": (moved[:, 2:] - moved[:, :2]).prod(dim=1),
            DROPPED: len(wanted) - len(kept),
        }


def collate_for_to_float(samples: Any) -> DetectionBatch:
    """`detection_collate`, without copying the images that `to_float` will replace."""
    images, targets = with_borrowed_images(samples)
    return DetectionBatch([x if x.dtype == torch.uint8 else x.clone() for x in images], targets)


def to_float(batch: DetectionBatch) -> DetectionBatch:
    images = list(batch.images)
    rows = [row for row, image in enumerate(images) if image.dtype == torch.uint8]
    if rows:
        # One allocation is large enough for huge pages. With one an image, page faults dominate.
        sizes = [images[row].numel() for row in rows]
        block = empty([sum(sizes)], like=images[rows[0]].new_empty(0, dtype=torch.float32))
        for row, part in zip(rows, block.split_with_sizes(sizes), strict=True):
            images[row] = part.view(images[row].shape).copy_(images[row]).div_(255)
    return DetectionBatch(images, batch.targets)


def _boxes_and_labels(target: Any, index: int) -> tuple[Tensor, Tensor]:
    if "boxes" not in target or "labels" not in target:
        raise InputError(f"sample {index}: the target needs 'boxes' and 'labels'")
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format="XYXY").as_subclass(Tensor)
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    labels = torch.as_tensor(target["labels"], dtype=torch.int64)
    if labels.shape != (len(boxes),) or (labels < 1).any():
        raise InputError(
            f"sample {index}: {len(boxes)} boxes need as many labels, each 1 or more since 0 is "
            f"the background, not {labels.tolist()}"
        )
    return boxes, labels


def _transformed(
    transform: Callable[..., Any], image: Tensor, boxes: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    typed = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])
    # Row numbers stand in for the labels: if the transform filters boxes, they say which are left.
    image, target = transform(tv_tensors.Image(image), {"boxes": typed, "labels": rows})
    return as_image(image), target["boxes"].as_subclass(Tensor), target["labels"]


def _rows_of(name: str, value: Any, kept: Tensor, count: int) -> Any:
    if name in IMAGE_FIELDS or len(kept) == count:
        return value
    if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (count,):
        return value[kept.numpy()]
    if isinstance(value, list | tuple) and len(value) == count:
        return [value[row] for row in kept.tolist()]
    return value
