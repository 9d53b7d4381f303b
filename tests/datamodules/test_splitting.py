import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_collate.storage.splits import split_rows

FRACTIONS = {"test": 0.2, "val": 0.1}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4)), min_size=1), st.integers(0, 9))
def test_every_row_lands_once_with_its_equals_whatever_the_file_order(rows, seed):
    keys, labels = np.array(rows).T
    splits = split_rows(keys, labels, FRACTIONS, seed)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(rows)))
    sides = {name: set(keys[found]) for name, found in splits.items()}
    assert sum(map(len, sides.values())) == len(set(keys)) and sides["train"]
    backwards = split_rows(keys[::-1], labels[::-1], FRACTIONS, seed)
    assert {name: set(keys[::-1][found]) for name, found in backwards.items()} == sides


def test_splits_are_stratified_and_a_lone_sample_is_trained_on():
    labels = np.repeat([0, 1, 2, 3], [900, 90, 10, 1])
    splits = split_rows(np.arange(len(labels)), labels, FRACTIONS, seed=0)
    counts = {name: np.bincount(labels[rows]).tolist() for name, rows in splits.items()}
    assert counts == {"train": [630, 63, 7, 1], "test": [180, 18, 2], "val": [90, 9, 1]}


def test_many_small_classes_still_fill_a_split():
    splits = split_rows(np.arange(400), np.arange(400) // 4, {"val": 0.1}, seed=0)
    assert len(splits["val"]) == 40
