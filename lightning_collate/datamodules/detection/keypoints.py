"""Keypoints on their way through transforms: some leave the image, and a mirror swaps sides."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.tv_tensors import KeyPoints

from lightning_collate.datamodules.detection.tracking import Target
from lightning_collate.datamodules.images.albumentations_adapter import LOST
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


def split_keypoints(value: Any, size: Sequence[int]) -> Target:
    """The three fields that a transform gets. torchvision's `KeyPoints` hold only x and y."""
    points = as_keypoints(value)
    return {
        "keypoints": points[..., :2].clone(),
        VISIBILITY: points[..., 2].clone(),
        AXES: _resting_axes(len(points), size),
    }


def settled(target: Target, size: Sequence[int], flips: Flips) -> Target:
    """After one transform: a mirror swaps sides, and points outside the image are not labelled."""
    points = target["keypoints"].as_subclass(Tensor).clone()
    # A flip puts x at width - 1 - x, so a point in the last column lands just below 0.
    inside = (points > -1) & (points < torch.tensor([size[1], size[0]]))
    visibility = torch.as_tensor(target[VISIBILITY]) * inside.all(dim=-1)
    for row in _mirrored_rows(target[AXES].as_subclass(Tensor)):
        if order := list(flips.get(None) or flips.get(int(target["labels"][row])) or ()):
            for values in (points, visibility):
                values[row, : len(order)] = values[row, order]
        elif points.shape[1] > 1 and visibility[row].any():
            warnings.warn(
                "a transform mirrors keypoints, and the data does not say which are left and "
                "right, so they keep their order: set keypoint_flip to each one's counterpart",
                stacklevel=1,
            )
    fields = {"keypoints": points, AXES: _resting_axes(len(points), size)}
    moved = {name: KeyPoints(v, canvas_size=(size[0], size[1])) for name, v in fields.items()}
    return target | moved | {VISIBILITY: visibility}


def joined_keypoints(target: Target) -> Target:
    """The target with `(N, K, 3)` keypoints again."""
    target = {name: value for name, value in target.items() if name != AXES}
    visibility = target.pop(VISIBILITY)[..., None]
    places = target["keypoints"].as_subclass(Tensor).clamp(min=0) * (visibility > 0)
    return target | {"keypoints": torch.cat([places, visibility], dim=-1).float()}


def _resting_axes(count: int, size: Sequence[int]) -> Tensor:
    """Wide apart and well inside: a warp bends short axes, and clamps or loses points outside."""
    shares = torch.tensor([[1.0, 1], [3, 1], [1, 3]]) / 4
    # Off the pixel grid, so that no crop puts a point on `LOST`.
    return (shares * torch.tensor([size[1], size[0]]) + 0.1).repeat(count, 1, 1)


def _mirrored_rows(axes: Tensor) -> list[int]:
    is_lost = (axes == LOST).all(dim=-1).any(dim=-1)
    is_turned_over = torch.linalg.det((axes[:, 1:] - axes[:, :1]).float()) < 0
    return (is_turned_over & ~is_lost).nonzero()[:, 0].tolist()
