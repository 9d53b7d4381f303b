"""Keypoints on their way through transforms: some leave the image, and a mirror swaps sides."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_collate.datamodules.detection.tracking import Target
from lightning_collate.errors import InputError

VISIBILITY = "keypoint_visibility"
# Three points an object, which transforms move like any others. They show if it was mirrored.
AXES = "keypoint_axes"
Flips = Mapping[int | None, Sequence[int]]  # by label, or `None` for all: each point's counterpart


def as_keypoints(value: Any) -> Tensor:
    """float32 `(N, K, 3)` of x, y and visibility, from that, `(N, K, 2)` or COCO's `(N, 3 * K)`."""
    points = torch.as_tensor(value).as_subclass(Tensor).float()
    if points.ndim == 1 and not len(points):
        return points.reshape(0, 0, 3)
    if points.ndim == 2 and points.shape[1] % 3 == 0:
        return points.unflatten(1, (points.shape[1] // 3, 3))
    if points.ndim != 3 or points.shape[2] not in (2, 3):
        raise InputError(f"'keypoints' must be (N, K, 3) or (N, K, 2), not {tuple(points.shape)}")
    return torch.nn.functional.pad(points, (0, 3 - points.shape[2]), value=2)


def split_keypoints(value: Any) -> Target:
    """The three fields that a transform gets. torchvision's `KeyPoints` hold only x and y."""
    points = as_keypoints(value)
    return {
        "keypoints": points[..., :2].clone(),
        VISIBILITY: points[..., 2].clone(),
        AXES: resting_axes(len(points)),
    }


def resting_axes(count: int) -> Tensor:
    return torch.tensor([[0.0, 0], [16, 0], [0, 16]]).repeat(count, 1, 1)


def still_visible(target: Target, size: Sequence[int]) -> Tensor:
    """The visibility, with 0 for points outside the image."""
    points = target["keypoints"].as_subclass(Tensor)
    # A flip puts x at width - 1 - x, so a point in the last column lands just below 0.
    inside = (points > -1) & (points < torch.tensor([size[1], size[0]]))
    return torch.as_tensor(target[VISIBILITY]) * inside.all(dim=-1)


def joined_keypoints(target: Target, flips: Flips) -> Target:
    """The target with `(N, K, 3)` keypoints again, and left and right swapped where mirrored."""
    target = dict(target)
    visibility, axes = target.pop(VISIBILITY)[..., None], target.pop(AXES).as_subclass(Tensor)
    places = target["keypoints"].as_subclass(Tensor).clamp(min=0) * (visibility > 0)
    points = torch.cat([places, visibility], dim=-1).float()
    is_mirrored = torch.linalg.det((axes[:, 1:] - axes[:, :1]).float()) < 0
    for row in is_mirrored.nonzero()[:, 0].tolist():
        order = flips.get(None) or flips.get(int(target["labels"][row]))
        if order:
            points[row, : len(order)] = points[row, list(order)]
        elif points.shape[1] > 1 and visibility[row].any():
            warnings.warn(
                "a transform mirrors keypoints, and the data does not say which are left and "
                "right, so they keep their order: set keypoint_flip to each one's counterpart",
                stacklevel=1,
            )
    return target | {"keypoints": points}
