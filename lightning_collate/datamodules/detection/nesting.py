"""Transforms inside a container such as `RandomApply`, between which no target is checked."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torchvision.transforms import v2

CHOOSING_ONE = ("RandomChoice", "OneOf", "OneOrOther")


def nested(transform: Any) -> Iterator[Any]:
    """The transform and all that it holds."""
    yield transform
    for each in _held(transform):
        yield from nested(each)


def warn_of_unchecked(transform: Any, has_keypoints: bool) -> None:
    name, inner = type(transform).__name__, list(nested(transform))
    for number, each in enumerate(inner):
        if isinstance(each, v2.ToPureTensor) and any(map(_moves, inner[number:])):
            warnings.warn(
                f"after ToPureTensor, the other transforms in {name} move the image but not its "
                "boxes: leave ToPureTensor out, as batches have plain tensors anyway",
                stacklevel=1,
            )
    if has_keypoints and _most_moves(transform) > 1:
        warnings.warn(
            f"{name} moves keypoints several times, and they are checked only after it. A point "
            "that was cut off may come back, and a warp may hide a mirror: list those transforms "
            "one by one",
            stacklevel=1,
        )


def _held(transform: Any) -> list[Any]:
    inner = getattr(transform, "transforms", None)
    return list(inner) if isinstance(inner, Sequence | torch.nn.ModuleList) else []


def _most_moves(transform: Any) -> int:
    if not (counts := list(map(_most_moves, _held(transform)))):
        return _moves(transform)
    return max(counts) if type(transform).__name__ in CHOOSING_ONE else sum(counts)


def _moves(transform: Any) -> bool:
    """Whether it is a geometric transform of torchvision or of albumentations."""
    return any(
        kind.__module__ == v2.Resize.__module__ or kind.__name__ == "DualTransform"
        for kind in type(transform).__mro__
    )
