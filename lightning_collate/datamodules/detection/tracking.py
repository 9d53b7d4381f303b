"""Finds out which object each box is after a transform has dropped, reordered or added some."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        name, options = func.__name__, {key: plain(v) for key, v in (kwargs or {}).items()}
        result = func(*plain(args), **options)
        if not isinstance(result, Tensor) or not args or "out" in options:
            return result
        if name in JOINING:
            places, origins = _joined(args[0])
            return _tracked(result, func(places, *args[1:], **options), origins)
        own = next((each for each in args if isinstance(each, cls)), None)
        if own is None or result is own.plain:  # changed in place
            return result if own is None else own
        if name in SELECTING and own is args[0]:
            return _tracked(result, func(own.places, *plain(args[1:]), **options), own.origins)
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


def plain(value: Any) -> Any:
    """`value`, or the items of a list or tuple, without the tracking."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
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
