"""A detector's scores: COCO's average precision, and the results for each class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from torchvision.ops import box_area, box_iou

from lightning_collate.coco_records import (
    Objects,
    in_original_pixels,
    numbered,
    records_of,
    with_encoded_masks,
)
from lightning_collate.models.class_results import NO_CLASS, ClassResults, Error, worst

# A score's prefix -> the field that it needs of both sides, and COCO's name for it.
KINDS = {"": ("boxes", "bbox"), "mask_": ("masks", "segm"), "keypoint_": ("keypoints", "keypoints")}
COCO_KEYPOINTS = 17


class Precision(NamedTuple):
    """By label, for those that have an object."""

    ap: dict[int, float]  # over the IoUs from 0.5 to 0.95
    ap_50: dict[int, float]


def average_precisions(found: Sequence[Objects], truths: Sequence[Objects]) -> dict[str, Precision]:
    """By the prefixes of `KINDS`, for all that was both predicted and annotated."""
    return {
        prefix: _precision(found, truths, kind)
        for prefix, (name, kind) in KINDS.items()
        if all(name in objects for objects in (*found, *truths))
    }


def _precision(found: Sequence[Objects], truths: Sequence[Objects], kind: str) -> Precision:
    labels = sorted({label for truth in truths for label in truth["labels"].tolist()})
    if not labels:
        return Precision({}, {})
    # The evaluator wants a size for each image, but an RLE carries its own.
    images = [{"id": number, "height": 1, "width": 1} for number in range(len(truths))]

    def indexed(side: Sequence[Objects]) -> COCO:
        records = [record for n, each in enumerate(side) for record in records_of(each, n, {})]
        annotations = numbered([{"area": 1, "iscrowd": 0} | record for record in records])
        categories = [{"id": label} for label in labels]
        return COCO({"images": images, "categories": categories, "annotations": annotations})

    evaluation = COCOeval_faster(indexed(truths), indexed(found), kind)
    settings = evaluation.params
    settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
    if kind == "keypoints":
        count = max(truth["keypoints"].shape[1] for truth in truths)
        if count != COCO_KEYPOINTS:  # COCO's tolerances are those of a person's joints
            settings.kpt_oks_sigmas = np.full(count, 1 / count)
    evaluation.evaluate()
    evaluation.accumulate()
    # (IoU thresholds, recalls) with the most objects an image; -1 where all objects are ignored.
    precision = np.moveaxis(evaluation.eval["precision"][..., 0, -1], 2, 0)
    curves = {int(n): c for n, c in zip(settings.catIds, precision, strict=True) if c.min() >= 0}
    return Precision(
        {label: float(curve.mean()) for label, curve in curves.items()},
        {label: float(curve[0].mean()) for label, curve in curves.items()},
    )


CONFIDENT = 0.5  # the score from which a box counts as predicted
SAME_BOX = 0.5  # the intersection over union from which two boxes match
# COCO's evaluation ignores an object past its largest area, and what matches it: that is how
# Pascal VOC treats a difficult one.
IGNORED_AREA = 1e12


def detected(
    images: Sequence[tuple[int, Objects, Objects]], precisions: dict[str, Precision]
) -> ClassResults:
    """`images` are (index, found, truth)."""
    confusions, errors = Counter[tuple[int, int]](), []
    for index, found, truth in images:
        pairs = list(_matches(found, truth))
        confusions.update(pairs)
        if wrong := [pair for pair in pairs if pair[0] != pair[1]]:
            missed, false = (
                [n for n in side if n != NO_CLASS] for side in zip(*wrong, strict=True)
            )
            errors.append(Error(index, missed, false, len(wrong)))
    extra = {
        prefix + name: {label - 1: score for label, score in by_label.items()}
        for prefix, precision in precisions.items()
        for name, by_label in precision._asdict().items()
    }
    # Samples from a loader that is not ours are numbered below 0: nothing says which they are.
    known = [image for image in images if image[0] >= 0]
    predictions, truths = ({image[0]: image[side] for image in known} for side in (1, 2))
    return ClassResults(confusions, worst(errors), extra, predictions, truths)


def truth_of(target: Objects, image: Any) -> Objects:
    """What of a target is scored: on the CPU, in the file's pixels, and with masks as RLE."""
    names = ["boxes", "labels", "iscrowd", "area"]
    if "keypoints" in target and getattr(target["keypoints"], "shape", ())[2:] == (3,):
        names.append("keypoints")
    truth = on_cpu({name: target[name] for name in names if name in target})
    if "original_masks" in target:
        truth["masks"] = target["original_masks"]
    elif getattr(target.get("masks"), "ndim", 0) == 3:
        truth["masks"] = torch.as_tensor(target["masks"])
    truth = as_in_file(truth, target, image)
    if "difficult" in target:
        difficult = torch.as_tensor(target["difficult"]).cpu().bool()
        truth["area"] = truth["area"].masked_fill(difficult, IGNORED_AREA)
    return truth


def as_in_file(objects: Objects, target: Any, image: Any) -> Objects:
    """Undoes `store_size`, of which `original_size` tells."""
    if "original_size" not in target:
        return with_encoded_masks(objects)
    size = target["original_size"]
    return in_original_pixels(objects, image.shape[1:], size) | {"canvas_size": size}


def on_cpu(objects: Objects) -> Objects:
    """With floats as float32. Masks are left as they are."""
    tensors = {k: torch.as_tensor(v).cpu() for k, v in objects.items() if k != "masks"}
    return objects | {k: v.float() if v.is_floating_point() else v for k, v in tensors.items()}


def _matches(found: Objects, truth: Objects) -> Iterator[tuple[int, int]]:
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
