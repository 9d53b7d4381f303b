"""An image's objects as COCO's records. Scores and `coco_results.json` are both made of these.

Objects are a dict of `boxes` `(N, 4)` as xyxy and `labels` `(N,)`, and perhaps `scores`, `masks`,
`keypoints` `(N, K, 3)`, `iscrowd` and `area`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_collate import rle

Objects = dict[str, Any]


def in_original_pixels(objects: Objects, size: Sequence[int], original: Sequence[int]) -> Objects:
    """Objects on an image of `size`, scaled to `original`, with their masks as RLE."""
    size, original = ([int(side) for side in sides] for sides in (size, original))
    objects = with_encoded_masks(objects, original)
    return objects if size == original else scaled(objects, size, original)


def with_encoded_masks(objects: Objects, size: Sequence[int] | None = None) -> Objects:
    """With dense masks as RLE, resized if a `size` is given."""
    if not isinstance(masks := objects.get("masks"), Tensor):
        return objects
    return objects | {"masks": [_encoded(mask, list(size or masks.shape[-2:])) for mask in masks]}


def scaled(objects: Objects, size: Sequence[int], new_size: Sequence[int]) -> Objects:
    """With the boxes, keypoints and areas of an image that is resized, but not its masks."""
    x, y = new_size[1] / size[1], new_size[0] / size[0]
    factors = {"boxes": [x, y, x, y], "keypoints": [x, y, 1], "area": [x * y]}
    found = {name: objects[name].float() for name in factors if name in objects}
    return objects | {name: v * v.new_tensor(factors[name]) for name, v in found.items()}


def records_of(objects: Objects, image_id: Any, category_ids: Mapping[int, int]) -> list[Objects]:
    """Results if the objects have `scores`, or else annotations. `category_ids` is by label."""
    corners = objects["boxes"].reshape(-1, 4).double()
    sides = corners[:, 2:] - corners[:, :2]
    labels = objects["labels"].tolist()
    columns = {
        "image_id": [image_id] * len(labels),
        "category_id": [category_ids.get(label, label) for label in labels],
        "bbox": torch.cat([corners[:, :2], sides], dim=1).tolist(),
    }
    if "masks" in objects:
        columns["segmentation"] = [dict(mask) for mask in objects["masks"]]
    if "keypoints" in objects:
        columns["keypoints"] = objects["keypoints"].flatten(1).tolist()
    if "scores" in objects:
        columns["score"] = objects["scores"].tolist()
    else:
        columns["area"] = objects.get("area", sides.prod(dim=1)).tolist()
        columns["iscrowd"] = objects.get("iscrowd", torch.zeros(len(labels))).long().tolist()
        if "keypoints" in objects:
            columns["num_keypoints"] = (objects["keypoints"][..., 2] > 0).sum(dim=1).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def numbered(records: list[Objects]) -> list[Objects]:
    """With the ids that annotations need. COCO's tools take the id 0 for no match."""
    return [{"id": number} | record for number, record in enumerate(records, start=1)]


def _encoded(mask: Tensor, size: list[int]) -> rle.Rle:
    """`mask` is `(H, W)` or `(1, H, W)`, of probabilities or of 0 and 1."""
    mask = mask.reshape(1, *mask.shape[-2:])
    if list(mask.shape[1:]) != size:
        mask = interpolate(mask[None].float(), size, mode="bilinear")[0]
    return rle.encode((mask > 0.5).cpu().numpy())[0]
