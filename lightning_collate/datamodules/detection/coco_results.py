"""Writes predictions as COCO's results, in the ids and pixels of the user's own files."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_collate import files
from lightning_collate.coco_records import Objects, numbered, records_of
from lightning_collate.datamodules.detection.annotations import StoredAnnotatedImages
from lightning_collate.datamodules.images.transforms import as_image
from lightning_collate.readers.detection.boxes import stored_mask, stored_points
from lightning_collate.readers.detection.coco import find_listing

log = logging.getLogger(__name__)

RESULTS, GROUND_TRUTH, IMAGES = "coco_results.json", "coco_ground_truth.json", "coco_images.json"


class CocoImage(NamedTuple):
    id: Any  # `None` until one is made up
    file_name: str
    size: Sequence[int]  # of the upright image
    turned: int = 1  # the user's annotations are in the frame before this EXIF orientation


def stored_images(dataset: StoredAnnotatedImages, indices: Sequence[int]) -> list[CocoImage]:
    store, images = dataset.store, []
    for index in indices:
        row = dataset.rows[index]
        path, image_id = store.ragged("path").text(row), store.ragged("image_id").text(row)
        turned = int(store.array("turned")[row])
        images.append(CocoImage(json.loads(image_id), path, dataset.original_size(index), turned))
    return images


def ready_image(image: Any, target: Any) -> CocoImage:
    stated = target.get("image_id")
    stated = stated.item() if hasattr(stated, "item") else stated
    return CocoImage(stated, "", list(as_image(image).shape[1:]))


def with_listed_ids(images: list[CocoImage]) -> tuple[list[CocoImage], dict[str, int]]:
    """Takes the ids of inputs from the COCO file that lists them, if one lies near them."""
    is_wanted = all(image.id is None and image.file_name for image in images)
    listing = find_listing([Path(image.file_name) for image in images]) if is_wanted else None
    if listing is None:
        return images, {}
    log.info("The ids in %s are those of %s", RESULTS, listing.path)
    pairs = zip(images, listing.images, strict=True)
    return [i._replace(id=own.id, turned=own.turned) for i, own in pairs], listing.category_ids


def write_coco(
    folder: Path,
    images: list[CocoImage],
    category_ids: Mapping[str, int],
    found: Sequence[Objects],
    truths: Sequence[Objects] | None,
) -> list[Path]:
    """The results, and the images that their ids stand for, with any `truths` as annotations."""
    images, by_label = _identified(images), dict(enumerate(category_ids.values(), start=1))

    def records(objects: Sequence[Objects]) -> list[Objects]:
        pairs = zip(objects, images, strict=True)
        return [r for own, i in pairs for r in records_of(_as_drawn(own, i), i.id, by_label)]

    listed = []
    for image in images:
        height, width = image.size if image.turned == 1 else image.size[::-1]
        listed.append(
            {"id": image.id, "file_name": image.file_name, "width": width, "height": height}
        )
    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    document = {"info": {}, "images": listed, "categories": categories}
    document["annotations"] = numbered(records(truths)) if truths else []
    if truths:
        log.info(
            "%s has what was scored. A file with more or other objects scores differently.",
            GROUND_TRUTH,
        )
    contents = {RESULTS: records(found), GROUND_TRUTH if truths else IMAGES: document}
    for name, content in contents.items():
        files.write_text(folder / name, json.dumps(content, separators=(",", ":")) + "\n")
    files.remove(folder / (IMAGES if truths else GROUND_TRUTH))  # It would not fit these results.
    return [folder / name for name in contents]


def complete_ids(
    classes: Sequence[str], stated: Mapping[str, int], trained: Mapping[str, int]
) -> dict[str, int]:
    """An id for each class: as the images' file states, as in training, or else its label."""
    ids, taken = {}, set(stated.values())
    for label, name in enumerate(classes, start=1):
        number = trained.get(name, label)
        ids[name] = stated.get(name, max(taken, default=0) + 1 if number in taken else number)
        taken.add(ids[name])
    return ids


def _identified(images: list[CocoImage]) -> list[CocoImage]:
    """Without ids of the user's, a file's stem is its id, as a number if all stems are such."""
    stated = [image.id for image in images]
    stems = [Path(image.file_name).stem or None for image in images]
    numbers = [int(stem) if stem and stem.isdecimal() else None for stem in stems]
    candidates: list[list[Any]] = [stated, numbers, stems, list(range(len(images)))]
    ids = next(each for each in candidates if None not in each and len(set(each)) == len(each))
    if ids is not stated and any(each is not None for each in stated):
        log.warning("Warning: the image ids are not unique, so %s has others", RESULTS)
    return [image._replace(id=own) for image, own in zip(images, ids, strict=True)]


def _as_drawn(objects: Objects, image: CocoImage) -> Objects:
    """In the frame of the user's annotations, where that is not the upright image's."""
    if image.turned == 1:
        return objects

    def turned_back(points: torch.Tensor) -> torch.Tensor:
        places = stored_points(points.numpy(), image.turned, image.size)
        return torch.from_numpy(np.array(places))

    corners = turned_back(objects["boxes"].reshape(-1, 2, 2))
    objects = objects | {"boxes": corners.sort(dim=1).values.reshape(-1, 4)}
    if "masks" in objects:
        objects["masks"] = [stored_mask(mask, image.turned) for mask in objects["masks"]]
    if "keypoints" in objects:
        points = objects["keypoints"]
        objects["keypoints"] = torch.cat([turned_back(points[..., :2]), points[..., 2:]], dim=-1)
    return objects
