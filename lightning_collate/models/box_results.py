"""A detector's results for each class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from lightning_collate.models.class_results import NO_CLASS, ClassResults, Error, worst

CONFIDENT = 0.5  # the score from which a box counts as predicted
SAME_BOX = 0.5  # the intersection over union from which two boxes match
# COCO's evaluation ignores an object past its largest area, and what matches it: that is how
# Pascal VOC treats a difficult one.
IGNORED_AREA = 1e12
Boxes = dict[str, Tensor]


def detected(images: Sequence[tuple[int, Boxes, Boxes]], summary: dict[str, Any]) -> ClassResults:
    """`images` are (index, found, truth). `summary` is torchmetrics' extended one of them."""
    confusions, errors = Counter[tuple[int, int]](), []
    for index, found, truth in images:
        pairs = list(_matches(found, truth))
        confusions.update(pairs)
        if wrong := [pair for pair in pairs if pair[0] != pair[1]]:
            missed, false = (
                [n for n in side if n != NO_CLASS] for side in zip(*wrong, strict=True)
            )
            errors.append(Error(index, missed, false, len(wrong)))
    extra: dict[str, dict[int, float]] = {"ap": {}, "ap_50": {}}
    for place, label in enumerate(summary["classes"].reshape(-1).tolist()):
        # (IoU thresholds, recalls), for all areas and the most boxes; -1 where there is no object.
        curves = summary["precision"][:, :, place, 0, -1] if "precision" in summary else None
        if curves is not None and curves.min() >= 0:
            extra["ap"][label - 1] = curves.mean().item()
            extra["ap_50"][label - 1] = curves[0].mean().item()
    return ClassResults(confusions, worst(errors), extra)


def _matches(found: Boxes, truth: Boxes) -> Iterator[tuple[int, int]]:
    """(expected, predicted) classes. Boxes choose in order of score, their own class first."""
    order = found["scores"].argsort(descending=True, stable=True)
    order = order[found["scores"][order] >= CONFIDENT]
    boxes, guesses = found["boxes"][order], (found["labels"][order] - 1).tolist()
    objects, classes = truth["boxes"].reshape(-1, 4), truth["labels"] - 1
    is_crowd = truth.get("iscrowd", torch.zeros(len(classes))).bool()
    ignored = is_crowd | (truth.get("area", torch.zeros(len(classes))) >= IGNORED_AREA / 2)
    overlaps = box_iou(boxes, objects)
    # A crowd covers a box by the share of that box which lies inside it.
    areas = box_area(boxes)[:, None]
    inside = overlaps * (areas + box_area(objects)) / (1 + overlaps) / areas
    is_close = torch.where(is_crowd, inside, overlaps) >= SAME_BOX
    free, left = ~ignored, list(range(len(guesses)))
    for own_class in (True, False):
        for box in list(left):
            allowed = is_close[box] & ((classes == guesses[box]) | (not own_class))
            if (allowed & free).any():
                match = int(overlaps[box].masked_fill(~(allowed & free), -1).argmax())
                free[match] = False
                left.remove(box)
                yield int(classes[match]), guesses[box]
            elif own_class and (allowed & ignored).any():
                left.remove(box)
    yield from ((NO_CLASS, guesses[box]) for box in left)
    yield from ((missed, NO_CLASS) for missed in classes[free].tolist())
