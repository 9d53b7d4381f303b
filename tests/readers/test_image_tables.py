import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from readers.cases import table, ways_out
from readers.reading import read, rows, write

from lightning_collate import MixUpDataModule
from lightning_collate.errors import InputError
from lightning_collate.readers.labelled_images import open_images, read_images
from lightning_collate.readers.records import Notes, ReadOptions, Unused

KINDS = ("cat", "dog")


def images(name, numbers=range(4)):
    return {name.format(n, KINDS[n % 2]): (4 + n, 4) for n in numbers}


def listed(header, row, numbers=range(4)):
    return table(numbers, header, lambda n: row.format(n, KINDS[n % 2]))


def found(path, **options):
    splits, _ = read(open_images, path, **options)
    return {split: [(r.image.stem, r.label) for r in records] for split, records in splits.items()}


EXPECTED = [(str(n), KINDS[n % 2]) for n in range(4)]
KAGGLE = images("train/{}.jpg") | images("test/{}.jpg")
KAGGLE |= {"sample_submission.csv": listed("id,breed", "{},cat")}


@pytest.mark.parametrize(
    "files",
    [
        KAGGLE | {"labels.csv": listed("id,breed", "{},{}")},
        KAGGLE
        | {"train.csv": listed("Image;Label", "{}.jpg;{}"), "test.csv": listed("Image", "{}.jpg")},
        images("w/images/{}.png") | {"w/labels.csv": listed("", "images/{}.png,{}")},
        images("{}.png")
        | {"metadata.jsonl": listed("", '{{"file_name": "{}.png", "label": "{}"}}')},
        images("train/{}.png") | {"train/_labels.csv": listed("file,size,class", "{}.png,4,{}")},
        images("{1}/{0}.png") | {"labels.csv": listed("file,label", "{}.png,{}")},
    ],
)
def test_images_listed_in_a_table(tmp_path, files):
    [(split, records)] = found(write(tmp_path, files)).items()
    assert (split, sorted(records)) == ("train", EXPECTED)
    if "test/0.jpg" in files:
        assert open_images(tmp_path, ReadOptions()).unused[tmp_path / "test"] == Unused.UNLABELLED
        assert {image.parent.name for image, _ in rows(open_images, tmp_path)} == {"train"}


def test_validation_labels_in_a_list_beside_class_folders(tmp_path):
    files = images("train/{1}/images/t{0}.png") | images("val/images/{}.png")
    write(tmp_path, files | {"val/val_annotations.txt": listed("", "{0}.png\t{1}\t0\t{0}\t9\t9")})
    assert found(tmp_path)["val"] == EXPECTED


def test_a_table_that_contradicts_the_folders_is_refused(tmp_path):
    files = images("part_1/{}.png", range(2)) | images("part_2/{}.png", range(2, 4))
    write(tmp_path, files | {"labels.csv": listed("image_id,label", "{},{}")})
    options = {"path": tmp_path, "val_fraction": 0, "test_fraction": 0}
    choices = ways_out(MixUpDataModule, "or the folders", **options)
    assert [each.classes for each in choices] == [["part_1", "part_2"], ["cat", "dog"]]


def test_a_table_of_metadata_leaves_class_folders_alone(tmp_path):
    meta = table(range(4), "file,camera", lambda n: f"{n}.png,c{n // 2}")
    write(tmp_path, images("{1}/{0}.png") | {"meta.csv": meta})
    assert sorted(found(tmp_path)["train"]) == EXPECTED


def test_folders_of_folds_are_not_taken_for_classes(tmp_path):
    write(tmp_path, images("fold0/train/{1}/{0}.png") | images("fold1/train/{1}/{0}.png"))
    choices = ways_out(MixUpDataModule, "each a data set", path=tmp_path)
    assert [each.classes for each in choices] == [["cat", "dog"]] * 2 + [["fold0", "fold1"]]


def test_a_missing_image_is_named_with_its_row_or_skipped(tmp_path):
    write(tmp_path, images("{}.png", range(3)) | {"a.csv": listed("file,label", "{}.png,{}")})
    with pytest.raises(InputError, match="a.csv:5: .*3.png.*skip_corrupt=True"):
        found(tmp_path)
    assert found(tmp_path / "a.csv", skip_corrupt=True) == {"train": EXPECTED[:3]}


def test_parquet_with_image_bytes(tmp_path):
    def cell(n):
        Image.new("L", (3, 2), n).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": f"{n}.png"}

    features = {"kind": {"names": KINDS, "_type": "ClassLabel"}, "img": {"_type": "Image"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    data = pa.table({"img": [cell(7), cell(8)], "kind": [1, 0]}, metadata=metadata)
    (tmp_path / "data").mkdir()
    pq.write_table(data, path := tmp_path / "data/train-00000-of-00001.parquet")
    assert [(x[0, 0, 0], y) for x, y in rows(open_images, tmp_path)] == [(7, "dog"), (8, "cat")]
    assert [x.shape for x, _ in read_images(path, ReadOptions(), Notes())] == [(2, 3, 1)] * 2


def test_a_table_that_loses_to_folders_says_how_to_read_it(tmp_path):
    content = listed("id,dx,sex", "i{0},{1},f")
    files = images("part_1/i{}.png", [0, 1]) | images("part_2/i{}.png", [2, 3])
    write(tmp_path, files | {"meta.csv": content})
    [reason] = open_images(tmp_path, ReadOptions()).unused.values()
    assert "folders part_1, part_2" in reason and "label_column" in reason
    assert [y for _, y in rows(open_images, tmp_path, label_column="dx")] == [*KINDS] * 2
