import json

import numpy as np
import pytest
from PIL import Image
from readers.reading import read, write

from lightning_collate import rle
from lightning_collate.errors import InputError
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.detection.boxes import NO_OUTLINE, counterparts
from lightning_collate.readers.images import load_image

SIZE = (40, 20)
MASK = np.zeros((20, 40), np.uint8)
MASK[5:15, 10:30] = 1
POLYGON = [10, 5, 30, 5, 30, 15, 10, 15]
RUNS = [205, *[10, 10] * 19, 10, 205]
POSE = "names: [cat]\nkpt_shape: [2, {}]\nflip_idx: [1, 0]"


def coco(*annotations):
    default = {"image_id": 7, "category_id": 5, "bbox": [10, 5, 20, 10]}
    document = {
        "images": [{"id": 7, "file_name": "a.png", "width": 40, "height": 20}],
        "annotations": [default | annotation for annotation in annotations],
        "categories": [{"id": 5, "name": "cat", "keypoints": ["left_ear", "right_ear"]}],
    }
    return {"a.json": json.dumps(document)}


def outlined(*outlines):
    return coco(*({"segmentation": outline} for outline in outlines))


def only_image(folder, files, **options):
    splits, notes = read(open_detection, write(folder, {"a.png": SIZE} | files), **options)
    return splits["train"][0], notes


@pytest.mark.parametrize(
    "files",
    [
        outlined([POLYGON]),
        outlined(POLYGON),
        outlined([[1, 1, 9, 9], [10, 5, 20, 5, 20, 15, 10, 15], [20, 5, 30, 5, 30, 15, 20, 15]]),
        outlined({"size": [20, 40], "counts": RUNS}),
        outlined(rle.encode(MASK[None])[0]),
        {"a.txt": "0 .25 .25 .75 .25 .75 .75 .25 .75"},
    ],
)
def test_an_outline_is_read_on_request_and_else_reported(tmp_path, files):
    image, _ = only_image(tmp_path, files, masks=True)
    assert np.array_equal(rle.decode(image.masks, (20, 40)), [MASK])
    image, notes = only_image(tmp_path, files)
    assert not image.masks and "masks=True" in notes.as_json()["choices"][-1]


def test_an_object_without_an_outline_fills_its_box_and_is_counted(tmp_path):
    image, notes = only_image(tmp_path, outlined([POLYGON], []), masks=True)
    assert image.masks[0] == image.masks[1] and notes.counts[NO_OUTLINE] == 1


@pytest.mark.parametrize(
    "files",
    [
        coco({"keypoints": [20, 10, 2, 3, 3, 0]}),
        {"person_keypoints_train.json": coco({"keypoints": [20, 10, 2, 0, 0, 0]})["a.json"]}
        | {"instances_train.json": coco({})["a.json"]},
        {"a.txt": "0 .5 .5 .5 .5 .5 .5 2 0 0 0", "data.yaml": POSE.format(3)},
        {"a.txt": "0 .5 .5 .5 .5 .5 .5 -1 -1", "data.yaml": POSE.format(2)},
    ],
)
def test_keypoints_are_read_with_their_sides(tmp_path, files):
    image, _ = only_image(tmp_path, files, keypoints=True)
    assert image.keypoints.tolist() == [[[20, 10, 2], [0, 0, 0]]]
    assert image.legend.flips == {"cat": [1, 0]}


def test_sides_are_told_from_the_usual_names():
    names = ["nose", "LeftEye", "RightEye", "hip_r", "hip_l", "lwrist", "rwrist", "tail"]
    assert counterparts(names) == [0, 2, 1, 4, 3, 6, 5, 7] and counterparts(["1", "2"]) is None


@pytest.mark.parametrize(
    ("files", "option", "message"),
    [
        (coco({}), "masks", "has no outlines"),
        (coco({}), "keypoints", "has no keypoints"),
        (outlined([POLYGON[:-1]]), "masks", r"annotations\[0\]: the outline is neither"),
        (outlined("text"), "masks", "the outline is neither"),
        (outlined([[1e9, *POLYGON[1:]]]), "masks", "far outside"),
        (outlined({"size": [20, 40], "counts": RUNS[:-1]}), "masks", "covers 595 pixels"),
        (outlined({"size": [40, 20], "counts": RUNS}), "masks", r"size \[40, 20\]"),
        (outlined({"size": [20, 40], "counts": "é"}), "masks", "out of place"),
        (coco({"keypoints": [1, 2, 2]}), "keypoints", "1 keypoints; its category has 2"),
        ({"a.txt": "0 .5 .5 .5 .5 .5", "data.yaml": POSE.format(3)}, "keypoints", "a.txt:1: 1 num"),
    ],
)
def test_bad_outlines_and_keypoints_name_the_place(tmp_path, files, option, message):
    with pytest.raises(InputError, match=message):
        only_image(tmp_path, files, **{option: True})


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_masks_and_keypoints_follow_an_exif_rotation(tmp_path, orientation):
    stored, exif = np.zeros((20, 40, 3), np.uint8), Image.Exif()
    stored[2:6, 3:12, 0], stored[2, 3, 1], exif[274] = 1, 1, orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    shapes = {"segmentation": [[3, 2, 12, 2, 12, 6, 3, 6]], "keypoints": [3.5, 2.5, 2, 0, 0, 0]}
    splits, _ = read(open_detection, write(tmp_path, coco(shapes)), masks=True, keypoints=True)
    [image], upright = splits["train"], load_image(tmp_path / "a.png")
    assert np.array_equal(rle.decode(image.masks, (40, 20))[0], upright[..., 0])
    assert upright[int(image.keypoints[0, 0, 1]), int(image.keypoints[0, 0, 0]), 1]
