import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from readers.cases import table, text, told, warned
from readers.reading import one_file, write

from lightning_collate import DetectionDataModule, Record, RNNDataModule
from lightning_collate.errors import InputError
from lightning_collate.storage.splits import Fold, hold_out


def patients(numbers):
    return table(numbers, "text,label,patient", lambda n: f"{text(n)},{n % 2},p{n // 5}")


def numbers_in(datamodule, split):
    indices = range(len(datamodule.datasets[split]))
    return {int(each.split()[4]) for each in datamodule.texts_of("input.text", split, indices)}


@given(st.integers(0, 99), st.integers(2, 4), st.booleans())
def test_folds_partition_the_rows_and_part_no_input_or_group(seed, folds, grouped):
    rng = np.random.default_rng(seed)
    keys, labels = rng.integers(1, 9000, 150).astype(np.uint64), rng.integers(0, 3, 150)
    groups = rng.integers(1, 60, 150).astype(np.uint64) if grouped else None
    keys[1] = keys[0]
    made = [
        hold_out(keys, labels, {"test": 0.1}, seed, groups=groups, fold=Fold(n, folds))
        for n in range(folds)
    ]
    assert sorted([*made[0]["test"], *(row for each in made for row in each["val"])]) == [
        *range(150)
    ]
    for rows in made:
        assert sorted(np.concatenate(list(rows.values()))) == [*range(150)]
        assert rows["test"].tolist() == made[0]["test"].tolist()
        for column in [keys, groups] if grouped else [keys]:
            sides = [set(column[found]) for found in rows.values()]
            assert sum(map(len, sides)) == len(set(column))


def test_folds_are_stratified():
    labels = np.arange(200) < 20
    for n in range(5):
        rows = hold_out(np.arange(200, dtype=np.uint64), labels, {}, 0, fold=Fold(n, 5))
        assert (len(rows["val"]), labels[rows["val"]].sum()) == (40, 4)


@pytest.mark.parametrize("options", [{}, {"fold": 1}])
def test_a_group_stays_on_one_side(tmp_path, options):
    path = one_file(tmp_path, "a.csv", patients(range(200)) + f"{text(0)},0,p39\n")
    data = RNNDataModule(path, group_column="Patient", **options)
    sides = [{n // 5 for n in numbers_in(data, split)} for split in ("train", "val", "test")]
    assert sum(map(len, sides)) == 40 and len(sides[2]) in (3, 4, 5) and not warned(data)


def test_an_input_that_all_groups_share_does_not_merge_them():
    keys, groups = np.arange(200, dtype=np.uint64), np.arange(200, dtype=np.uint64) // 10 + 1
    keys[::10] = 0
    assert len(hold_out(keys, None, {"val": 0.2}, 0, groups=groups)["val"]) == 40


def test_given_splits_are_folded_together_and_their_shared_groups_reported(tmp_path):
    files = {"train.csv": range(50), "dev.csv": range(50, 62), "test.csv": range(62, 80)}
    write(tmp_path, {name: patients(numbers) for name, numbers in files.items()})
    folds = [RNNDataModule(tmp_path, group_column="patient", folds=2, fold=n) for n in range(2)]
    assert numbers_in(folds[0], "val") | numbers_in(folds[1], "val") == set(range(62))
    assert "1 group(s) in both" in told(folds[0])


def test_groups_of_arrays_boxes_and_records(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(12), y=[0, 1] * 6, speaker=np.arange(12) // 4)
    images = [{"id": n, "file_name": f"{n}.png", "video": n // 4} for n in range(12)]
    boxes = [{"image_id": n, "category_id": 1, "bbox": [0, 0, 2, 2]} for n in range(12)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
    write(tmp_path, {"a.json": json.dumps(coco)} | {f"{n}.png": (4 + n, 4) for n in range(12)})
    records = [Record(text(n), n % 2, group=n // 4) for n in range(12)]
    for data in (
        RNNDataModule(tmp_path / "a.npz", group_column="speaker"),
        DetectionDataModule(tmp_path / "a.json", group_column="video"),
        RNNDataModule(train_dataset=records),
    ):
        sides = [(data.prepared_data.rows(split) // 4).tolist() for split in data.datasets]
        assert sorted(sides) == [[0] * 4, [1] * 4, [2] * 4]


def test_folds_of_ready_tensors():
    rows = [(torch.tensor([n]), n % 2) for n in range(12)]
    folds = [RNNDataModule(train_dataset=rows, folds=3, fold=n).datasets["val"] for n in range(3)]
    assert sorted(n for fold in folds for n in fold.indices) == [*range(12)]
    for options in ({"group_column": "a"}, {"fold": 0, "val_dataset": rows}):
        with pytest.raises(InputError, match="group_column|no validation Dataset"):
            RNNDataModule(train_dataset=rows, **options).prepare_data()


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({"group_column": "ward"}, "", "'ward' is not in the data: .*text, label, patient"),
        ({"group_column": "patient"}, "odd,0,\n", "a.csv:12 has no group"),
        ({"group_column": "patient"}, "", r"2 group\(s\) are too few"),
        ({"group_column": "patient", "fold": 0, "test_fraction": 0}, "", "needs as many groups"),
        ({"fold": 5}, "", "below folds=5"),
        ({"folds": 1}, "", "2 or more"),
        ({"fold": 0, "val_fraction": 0.2}, "", "leave val_fraction unset"),
    ],
)
def test_splits_that_cannot_be_made(tmp_path, options, extra, message):
    with pytest.raises(InputError, match=message):
        RNNDataModule(
            one_file(tmp_path, "a.csv", patients(range(10)) + extra), **options
        ).prepare_data()
