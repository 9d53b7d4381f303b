import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from readers.reading import counts, read, write

from lightning_collate.errors import InputError
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.images import load_image
from lightning_collate.readers.records import ReadOptions

SIZE = (40, 20)
BOX = [10, 5, 30, 15]
YOLO = "1 0.5 0.5 0.5 0.5\n"
NAMES = "names: [cat, no]\n"


def coco(*annotations, name="a.png", size=SIZE, categories=None):
    default = {"image_id": 7, "category_id": 5, "bbox": [10, 5, 20, 10]}
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
            "annotations": [default | annotation for annotation in annotations or [{}]],
            "categories": categories or [{"id": 5, "name": "no"}, {"id": 0, "name": "cat"}],
        }
    )


def voc(corners=(11, 6, 30, 15), extra="", name="a.png"):
    tags = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=True))
    return (
        f"<annotation><filename>{name}</filename><size><width>40</width><height>20</height></size>"
        f"<object>{extra}<name>no</name><bndbox>{box}</bndbox></object></annotation>"
    )


def per_split(files):
    return {name.format(s): content for s in ("train", "valid") for name, content in files.items()}


def only_image(folder, **options):
    splits, notes = read(open_detection, folder, **options)
    [image] = splits["train"]
    return image, notes


LAYOUTS = {
    "coco": per_split({"annotations/instances_{}2017.json": coco(), "{}2017/a.png": SIZE})
    | {"annotations/captions_train2017.json": '{"images": [], "annotations": []}'},
    "coco from roboflow": per_split({"{}/_annotations.coco.json": coco(), "{}/a.png": SIZE}),
    "coco from cvat": per_split({"annotations/instances_{}.json": coco(), "images/{}/a.png": SIZE}),
    "coco with foreign paths": per_split({"{}.json": coco(name="C:\\x\\a.png"), "{}/a.png": SIZE}),
    "voc": per_split({"VOC/Annotations/{}.xml": voc(), "VOC/JPEGImages/{}.jpg": SIZE})
    | per_split({"VOC/SegmentationClass/{}.png": SIZE})
    | {"VOC/ImageSets/Main/train.txt": "train", "VOC/ImageSets/Main/trainval.txt": "train\nvalid"},
    "voc from cvat": per_split({"Annotations/{}.xml": voc(), "JPEGImages/{}.png": SIZE})
    | {"ImageSets/Main/default.txt": "train", "ImageSets/Main/Validation.txt": "valid"},
    "voc from roboflow": per_split({"{}/a.rf.1.xml": voc(), "{}/a.rf.1.png": SIZE}),
    "voc by filename": per_split({"{}/ann/b.xml": voc(), "{}/img/a.png": SIZE}),
    "yolo": per_split({"labels/{}/a.txt": YOLO, "images/{}/a.png": SIZE})
    | {"set.yaml": "path: ../x\ntrain: images/train\nval: [images/valid]\ntest:\n" + NAMES},
    "yolo from roboflow": per_split({"{}/labels/a.txt": YOLO, "{}/images/a.png": SIZE})
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES},
    "yolo from cvat": per_split({"obj_{}_data/a.txt": YOLO, "obj_{}_data/a.png": SIZE})
    | {f"{split}.txt": f"data/obj_{split}_data/a.png" for split in ("train", "valid")}
    | {"obj.names": "cat\nno\n", "obj.data": "classes = 2"},
    "ultralytics from cvat": per_split(
        {"labels/{}/a.txt": YOLO[:-1] + " 3", "images/{}/a.png": SIZE}
    )
    | {f"{split}.txt": f"data/images/{split}/a.png" for split in ("train", "valid")}
    | {"data.yaml": "path: .\nTrain: train.txt\nValidation: valid.txt\nnames: {0: cat, 1: no}"},
    "yolo from labelimg": per_split(
        {"{}/a.txt": YOLO, "{}/a.png": SIZE, "{}/classes.txt": "cat\nno"}
    ),
    "yolo outlines": per_split({"{}/a.txt": "1 .25 .25 .75 .25 .5 .75", "{}/a.png": SIZE})
    | {"data.yaml": NAMES},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_box(tmp_path, name):
    splits, notes = read(open_detection, write(tmp_path, LAYOUTS[name]))
    assert list(splits) == ["train", "val"] and not notes.dropped
    for split, [image] in splits.items():
        assert (image.boxes.tolist(), image.labels) == ([BOX], ["no"])
        assert split in str(image.path.relative_to(tmp_path))
        assert "Segmentation" not in str(image.path)


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("coco", "annotations/instances_valid2017.json"),
        ("coco from roboflow", "valid"),
        ("yolo", "images/valid"),
        ("yolo from roboflow", "valid/images"),
    ],
)
def test_one_split_on_its_own_keeps_its_class_names(tmp_path, name, inner):
    image, _ = only_image(write(tmp_path, LAYOUTS[name]) / inner)
    assert image.labels == ["no"] and "valid" in str(image.path)


def test_coco_drops_a_degenerate_box_with_all_its_fields(tmp_path):
    boxes = [{"bbox": [10, 10, 0, 5]}, {"bbox": [2, 2, 4, 4], "iscrowd": 1, "category_id": 0}]
    image, notes = only_image(write(tmp_path, {"a.json": coco(*boxes), "a.png": SIZE}))
    assert (image.boxes.tolist(), image.labels) == ([[2, 2, 6, 6]], ["cat"])
    assert (image.crowd.tolist(), image.difficult.tolist()) == ([True], [False])
    assert notes.places == {"degenerate box": [f"{tmp_path / 'a.json'}:annotations[0]"]}
    assert open_detection(tmp_path, ReadOptions()).category_ids == {"cat": 0, "no": 5}


def test_roboflows_parent_category_is_not_a_class(tmp_path):
    categories = [
        {"id": 0, "name": "pet", "supercategory": "none"},
        {"id": 5, "name": "pet", "supercategory": "pet"},
    ]
    write(tmp_path, {"a.json": coco(categories=categories), "a.png": SIZE})
    assert open_detection(tmp_path, ReadOptions()).category_ids == {"pet": 5}


def test_voc_reads_difficult_and_not_the_parts_of_an_object(tmp_path):
    extra = "<difficult>1</difficult><part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part>"
    image, _ = only_image(write(tmp_path, {"a.xml": voc(extra=extra), "a.png": SIZE}))
    assert (image.boxes.tolist(), image.labels, image.difficult.tolist()) == ([BOX], ["no"], [True])


@pytest.mark.parametrize("annotation", [{"a.xml": voc()}, {"a.txt": YOLO}])
def test_an_image_without_objects_is_kept(tmp_path, annotation):
    splits, _ = read(open_detection, write(tmp_path, {"a.png": SIZE, "b.png": SIZE} | annotation))
    assert [(i.boxes.shape, i.boxes.dtype) for i in splits["train"]] == [
        ((1, 4), "f4"),
        ((0, 4), "f4"),
    ]


def test_yolo_reports_what_it_cannot_use(tmp_path):
    files = {"train/a.png": SIZE, "train/a.txt": YOLO, "train/lost.txt": YOLO, "test/b.png": SIZE}
    splits, notes = read(open_detection, write(tmp_path, files))
    assert list(splits) == ["train"] and sum(notes.dropped.values()) == 1
    assert open_detection(tmp_path, ReadOptions()).unused == {tmp_path / "test": "it has no labels"}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [False, True])
def test_boxes_follow_an_exif_rotation(tmp_path, orientation, drawn_upright):
    def extent(pixels):
        ys, xs = np.nonzero(pixels[..., 0])
        return [int(value) for value in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]

    stored, exif = np.zeros((20, 40, 3), np.uint8), Image.Exif()
    stored[2:6, 3:12], exif[274] = 255, orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    upright = load_image(tmp_path / "a.png")
    drawn = upright if drawn_upright else stored
    left, top, right, bottom = extent(drawn)
    document = coco({"bbox": [left, top, right - left, bottom - top]}, size=drawn.shape[1::-1])
    image, _ = only_image(write(tmp_path, {"a.json": document}))
    assert (image.width, image.height, image.boxes.tolist()) == (20, 40, [extent(upright)])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": coco(name="gone.png")}, "gone.png.*skip_corrupt"),
        ({"a.json": coco(size=(80, 40))}, "is for a 80x40 image, but .*a.png is 40x20"),
        ({"a.json": coco({"category_id": 9})}, r"annotations\[0\]: category_id 9"),
        ({"a.json": coco({"bbox": [1, 2, "x", 4]})}, "expected a number, not 'x'"),
        ({"a.json": coco()[:-30]}, "a.json: not valid JSON"),
        ({"a.xml": voc()[:-5]}, "a.xml is not valid XML"),
        ({"a.xml": voc((1, 2, "", 4))}, "a.xml:object 1 has no <xmax>"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'}, "entities"),
        ({"train/b.xml": voc(name="b.png"), "val/b.png": SIZE}, "its image b.png is missing"),
        ({"a.txt": "0 20 10 8 8"}, "a.txt:1: .*not pixels"),
        ({"a.txt": "\n0 .5 .5 .5"}, "a.txt:2: 4 numbers"),
        ({"a.txt": "2 .5 .5 .5 .5", "data.yaml": NAMES}, "2 is not one of the class numbers"),
        ({"a.txt": YOLO, "data.yaml": "names: [a"}, "data.yaml is not valid YAML"),
        ({}, "holds no COCO, Pascal VOC, YOLO"),
    ],
)
def test_bad_annotations_name_the_place(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(open_detection, write(tmp_path, {"a.png": SIZE} | files))


def test_corrupt_images_and_annotations_can_be_skipped(tmp_path):
    files = {"a.png": SIZE, "b.png": b"junk", "c.png": SIZE, "c.xml": "<annotation>"}
    write(tmp_path, files | {"a.xml": voc(), "b.xml": voc()})
    assert counts(open_detection, tmp_path, skip_corrupt=True) == {"train": 1}
    assert only_image(tmp_path, skip_corrupt=True)[1].dropped == {"corrupt or missing file": 2}


@given(st.integers(-5, 45), st.integers(-5, 25), st.integers(2, 12), st.integers(2, 8))
def test_the_three_formats_agree_on_any_box(tmp_path_factory, x, y, width, height):
    inside = np.clip([x, y, x + width, y + height], 0, SIZE * 2)
    expected = inside[None] if (inside[2:] > inside[:2]).all() else np.empty((0, 4))
    files = {
        "a.png": SIZE,
        "a.json": coco({"bbox": [x, y, width, height]}),
        "a.xml": voc((x + 1, y + 1, x + width, y + height)),
        "a.txt": f"0 {(x + width / 2) / 40} {(y + height / 2) / 20} {width / 40} {height / 20}",
    }
    folder = write(tmp_path_factory.getbasetemp() / "agree", files)
    for kind in ("coco", "voc", "yolo"):
        image, notes = only_image(folder, format=kind)
        np.testing.assert_allclose(image.boxes, expected, atol=1e-4)
        assert notes.dropped["degenerate box"] == 1 - len(expected)


@pytest.mark.parametrize(("name", "text"), [("a.json", coco()), ("a.xml", voc()), ("a.txt", YOLO)])
@given(st.integers(0, 300), st.integers(0, 6), st.text('0-.e"<>[]{}, ', max_size=3))
def test_damage_gives_sound_boxes_or_an_error(tmp_path_factory, name, text, place, cut, insert):
    place %= len(text)
    files = {"a.png": SIZE, name: text[:place] + insert + text[place + cut :]}
    try:
        splits, _ = read(open_detection, write(tmp_path_factory.getbasetemp() / name[2:], files))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert all((i.boxes[:, 2:] > i.boxes[:, :2]).all() for i in splits["train"])
