"""COCO's average precision of boxes, masks and keypoints."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from lightning_collate.coco_records import Objects, numbered, records_of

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
