"""Keeps each field of a target's objects in step with their boxes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.tv_tensors import TVTensor, wrap

from lightning_collate.datamodules.detection.keypoints import AXES
from lightning_collate.datamodules.images.albumentations_adapter import LOST
from lightning_collate.datamodules.detection.keypoints import VISIBILITY
from lightning_collate.datamodules.detection.tracking import Origin, Target, plain
from lightning_collate.errors import InputError

# These describe the image, even where they are as long as its list of boxes.
IMAGE_FIELDS = frozenset({"image_id", "size", "orig_size", "image_size", "original_size"})
ZERO_IF_ADDED = ("iscrowd", "difficult", "area")


def row_count(value: Any) -> int | None:
    """The length of a tensor, array, list or tuple."""
    if isinstance(value, Tensor | np.ndarray):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


def object_fields(target: Target, image_fields: Collection[str]) -> list[str]:
    """The names of the fields with a row for each box."""
    count = len(target["labels"])
    return [k for k, v in target.items() if k not in image_fields and row_count(v) == count]


def keeping(target: Target, rows: np.ndarray, image_fields: Collection[str]) -> Target:
    """The target with only these objects."""
    return target | {k: _take(target[k], rows) for k in object_fields(target, image_fields)}


def aligned(
    before: Target, after: Target, origins: Sequence[Origin | None], image_fields: Collection[str]
) -> Target:
    """What a transform returned, with the fields that it left out or left behind made to fit."""
    target = before | {name: plain(value) for name, value in after.items()}
    count = len(before["labels"])
    own = [o.row if o is not None and o.target is before else None for o in origins]
    for name in object_fields(before, image_fields):
        value = target[name]
        if name in ("boxes", "labels") or (own == list(range(count)) and value is before[name]):
            continue
        if row_count(value) == len(origins) and not _same(value, before[name]):
            continue  # the transform has seen to this field
        if row_count(value) != count:
            raise InputError(f"it gave {len(origins)} boxes, but {row_count(value)} of {name!r}")
        if None not in own:
            target[name] = _take(value, np.array(own, np.int64))
            continue
        rows = [
            _of_added(name, value, origin) if row is None else value[row]
            for row, origin in zip(own, origins, strict=True)
        ]
        target[name] = _stacked(rows, like=value)
    return target


def _of_added(name: str, value: Any, origin: Origin | None) -> Any:
    if name == AXES:
        return torch.full((3, 2), LOST)
    # A mask or keypoints of another sample are in that sample's frame, not where it was pasted.
    if origin is not None and name in origin.target and not isinstance(value, TVTensor):
        return origin.target[name][origin.row]
    if name in ZERO_IF_ADDED:
        return 0
    hint = " (0 marks a point that is not labelled)" * (name == VISIBILITY)
    raise InputError(f"it added a box but no row to {name!r}{hint}: extend that field too")


def _take(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, list | tuple):
        return [value[row] for row in rows.tolist()]
    return wrap(value[rows], like=value) if isinstance(value, TVTensor) else value[rows]


def _stacked(rows: list[Any], like: Any) -> Any:
    if isinstance(like, Tensor):
        stacked = torch.stack([torch.as_tensor(row) for row in rows])
        return stacked.to(like.dtype) if len(like) else stacked
    return np.array(rows) if isinstance(like, np.ndarray) else rows


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return np.array_equal(one, other)
