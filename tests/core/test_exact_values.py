"""Values reach a stated dtype exactly, whatever they were given as."""

import numpy as np
import pytest
import torch

import lightning_collate as lc
from lightning_collate.core.sequences import pairs_in_rows

TIMES, BIG = [1700000001.0, 1700000060.5], 2**53 + 1
CASES = [
    ([TIMES, TIMES[1:]], "float64"),
    ([[1, 1700000060.5], [0.1]], "float64"),
    ([list(map(np.float64, TIMES)), np.array([0.5], np.float32)], "float64"),
    ([np.array([16777217]), np.array([0.5], np.float32)], "float64"),
    ([torch.tensor([16777217]), torch.tensor([0.5])], "float64"),
    ([[2**70], []], "float64"),
    ([[0.1], [1e-60]], "complex128"),
    ([[16777217.0], [1.0, 2.0]], "int64"),
    ([[16777217.0], [1]], "int32"),
    ([[1.0, BIG], [-BIG]], "int64"),
    ([[BIG], [1.0]], "int64"),
    ([[2**63 + 1, 1.0], [1]], "uint64"),
]
LAYOUTS = {
    "wrapped": lambda rows, **options: lc.collate([lc.pad(row, **options) for row in rows]),
    "by key": lambda rows, **options: lc.Collator({"x": options})([{"x": x} for x in rows])["x"],
    "last axis": lambda rows, **options: lc.collate([lc.pad(x, axes=-1, **options) for x in rows]),
    "in rows": lambda rows, **options: lc.collate(
        [lc.pad(x, **options) for x in rows], row_length=4
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "dtype"), CASES)
def test_values_and_padding_are_those_given(layout, rows, dtype):
    fill = 16777219 if "int" in dtype else 1700000060.25
    batch = LAYOUTS[layout](rows, dtype=dtype, value=fill, width=4)
    given = [value for row in rows for value in (row if type(row) is list else row.tolist())]
    assert batch.dtype == getattr(torch, dtype)
    assert [value for value in batch.flatten().tolist() if value != fill] == given


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("row", "dtype"), [([1e39], "float32"), ([2.0**63], "int64"), ([2**70], "int64")]
)
def test_a_value_out_of_range_is_refused(layout, row, dtype):
    with pytest.raises(lc.CollateError, match="sample 1 has the value"):
        LAYOUTS[layout]([[1.0], row], dtype=dtype)


def test_ids_and_labels_given_as_floats_stay_whole():
    pairs = [([16777217.0], [1.0, BIG]), ([1], [2, 3])]
    (x, y), _ = lc.pad_batch(pairs)
    assert (x.tolist(), y.tolist()) == ([[16777217], [1]], [[1, BIG], [2, 3]])
    assert pairs_in_rows(pairs, 4).source.tolist() == [[16777217, 1, 0, 0]]
    assert lc.pad_and_pack([([1], 1), ([1], 16777217.0)]).labels.tolist() == [1, 16777217]
    with pytest.raises(lc.CollateError, match="not whole numbers"):
        lc.pad_batch([([16777216.5], [1])])
