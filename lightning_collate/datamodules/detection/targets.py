"""Keeps a target consistent while transforms move, drop, reorder and add its objects.

The labels tell which object each box is, the other fields follow the boxes, and keypoints swap
sides in a mirror.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.tv_tensors import KeyPoints, TVTensor, wrap

from lightning_collate.datamodules.images.albumentations_adapter import LOST
from lightning_collate.errors import InputError, Setting

Target = dict[str, Any]
SELECTING = {
    *("__getitem__", "index_select", "masked_select", "gather", "take", "narrow", "flip", "roll"),
    *("repeat", "repeat_interleave", "reshape", "view", "flatten", "squeeze", "unsqueeze"),
}
JOINING = {"cat", "concat", "concatenate", "hstack", "stack"}
ELEMENTWISE = {
    *("clone", "__deepcopy__", "contiguous", "detach", "cpu", "to", "long", "int"),
    *("add", "sub", "mul", "clamp", "where", "masked_fill", "ones_like", "full_like"),
}
# These describe the image, even where they are as long as its list of boxes.
IMAGE_FIELDS = frozenset({"image_id", "size", "orig_size", "image_size", "original_size"})
ZERO_IF_ADDED = ("iscrowd", "difficult", "area")
VISIBILITY = "keypoint_visibility"
# Three points an object, which transforms move like any others. They show if it was mirrored.
AXES = "keypoint_axes"
Flips = Mapping[int | None, Sequence[int]]  # by label, or `None` for all: each point's counterpart


class Origin(NamedTuple):
    """The object in this row of this target."""

    target: Target
    row: int


class TrackedLabels(Tensor):
    """Real labels that remember their objects through indexing and `torch.cat`.

    Most transforms, `SanitizeBoundingBoxes` among them, filter only the boxes and the labels.
    The labels then say what must happen to the other fields.
    """

    plain: Tensor
    places: Tensor  # of each label in `origins`
    origins: list[Origin | None]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = func.__name__, {key: _untracked(v) for key, v in (kwargs or {}).items()}
        result = func(*_untracked(args), **options)
        if not isinstance(result, Tensor) or not args or "out" in options:
            return result
        if name in JOINING:
            places, origins = _joined(args[0])
            return _tracked(result, func(places, *args[1:], **options), origins)
        own = next((each for each in args if isinstance(each, cls)), None)
        if own is None or result is own.plain:  # changed in place
            return result if own is None else own
        if name in SELECTING and own is args[0]:
            return _tracked(result, func(own.places, *_untracked(args[1:]), **options), own.origins)
        # `table[labels]` maps each label to another.
        is_elementwise = name in ELEMENTWISE or name == "__getitem__"
        if is_elementwise and result.shape == own.plain.shape and result.dtype != torch.bool:
            return _tracked(result, own.places, own.origins)
        return result


def with_tracked_labels(target: Target) -> Target:
    """A copy of the dict, for a transform to edit."""
    count = len(target["labels"])
    origins: list[Origin | None] = [Origin(target, row) for row in range(count)]
    return target | {"labels": _tracked(target["labels"].clone(), torch.arange(count), origins)}


def origins_of(before: Target, boxes: Tensor, labels: Any) -> list[Origin | None]:
    """Where each box that a transform returned comes from; `None` for one that it made up."""
    if isinstance(labels, TrackedLabels):
        return [labels.origins[place] for place in labels.places.tolist()]
    # The labels were made anew, say from a list: go by the boxes.
    labels = torch.as_tensor(labels).tolist()
    free = dict(enumerate(zip(before["boxes"].tolist(), before["labels"].tolist(), strict=True)))
    origins: list[Origin | None] = []
    for box, label in zip(boxes.tolist(), labels, strict=True):
        rows = [row for row, (other, _) in free.items() if other == box]
        row = next((row for row in rows if free[row][1] == label), rows[0] if rows else None)
        origins.append(None if row is None else Origin(before, row))
        if row is not None:
            del free[row]
    if free and labels == before["labels"].tolist():  # the same objects, moved
        return [Origin(before, row) for row in range(len(labels))]
    return origins


def _untracked(value: Any) -> Any:
    """`value`, or the items of a list or tuple, without the tracking."""
    if type(value) in (list, tuple):
        return type(value)(map(_untracked, value))
    return value.plain if isinstance(value, TrackedLabels) else value


def _tracked(labels: Tensor, places: Tensor, origins: list[Origin | None]) -> TrackedLabels:
    tracked = labels.as_subclass(TrackedLabels)
    tracked.plain, tracked.places, tracked.origins = labels, places, origins
    return tracked


def _joined(parts: Any) -> tuple[list[Tensor], list[Origin | None]]:
    places: list[Tensor] = []
    origins: list[Origin | None] = [None]
    for part in parts:
        if isinstance(part, TrackedLabels):
            places.append(part.places + len(origins))
            origins += part.origins
        else:
            places.append(torch.zeros(part.shape, dtype=torch.int64))
    return places, origins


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
    target = before | {name: _untracked(value) for name, value in after.items()}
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
    hint = " (0 marks a point that is not labelled)" if name == VISIBILITY else ""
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


def settled_keypoints(
    target: Target, size: Sequence[int], flips: Flips, on_fault: Callable[[str], None]
) -> Target:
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
            unchanged = Setting("keypoint_flip", list(range(points.shape[1])))
            on_fault(
                "a transform mirrors keypoints, and the data does not say which are left and "
                f"right: set {Setting('keypoint_flip')} to each one's counterpart, or {unchanged} "
                "if they have no sides"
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
