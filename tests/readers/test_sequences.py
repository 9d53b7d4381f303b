import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from readers.reading import counts, one_file, read, rows, write

from lightning_collate.errors import InputError
from lightning_collate.readers.text import open_sequences

TABLE = "text,label\na,x\nb,y\n"
HEADER = "# about\n@problemName p\n@classLabel true a B\n@data\n"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["TRAIN.csv", "Dev.csv", "test.csv"], {"train": 2, "val": 2, "test": 2}),
        (["w/train/a.csv", "w/valid/a.csv", "README.md"], {"train": 2, "val": 2}),
        (["train-0-of-2.csv", "train-1-of-2.csv", "validation.csv.gz"], {"train": 4, "val": 2}),
        (["contest.csv", "test.csv"], {"train": 2, "test": 2}),
        (["train.txt", "test.txt"], {"train": 2, "test": 2}),
        (["test.csv", ".hidden.csv", "LICENSE"], {"test": 2}),
    ],
)
def test_splits_are_found_by_name(tmp_path, names, expected):
    assert counts(open_sequences, write(tmp_path, dict.fromkeys(names, TABLE))) == expected


def test_one_file_is_unsplit_whatever_its_name(tmp_path):
    assert counts(open_sequences, one_file(tmp_path, "test.csv", TABLE)) == {"train": 2}


def test_several_unnamed_tables_are_ambiguous(tmp_path):
    with pytest.raises(InputError, match="which of a.csv, b.csv"):
        read(open_sequences, write(tmp_path, {"a.csv": TABLE, "b.csv": TABLE}))


def test_a_file_a_class_even_one_called_train(tmp_path):
    files = {
        "train.txt": "Bullet, fast \n\n",
        "bus.txt": "Coach",
        "README.txt": "x",
        "._a.txt": "x",
    }
    assert rows(open_sequences, write(tmp_path, files)) == [
        ("Coach", "bus"),
        ("Bullet, fast", "train"),
    ]


def test_a_folder_a_class_even_one_called_train(tmp_path):
    files = {"train/1.txt": "two\r\nlines", "bus/7": "one", "bus/a.png": "x", ".git/a.txt": "x"}
    splits, notes = read(open_sequences, write(tmp_path, files))
    assert [record[:2] for record in splits["train"]] == [("one", "bus"), ("two\nlines", "train")]
    assert notes.dropped == {"not a text file": 1}


def test_class_folders_inside_split_folders(tmp_path):
    names = ["train/pos/1.txt", "train/neg/1.txt", "train/unsup/1.txt", "train/urls.txt"]
    write(tmp_path, dict.fromkeys([*names, "test/pos/1.txt"], "text"))
    splits, _ = read(open_sequences, tmp_path)
    labels = {split: [record.label for record in records] for split, records in splits.items()}
    assert labels == {"train": ["neg", "pos"], "test": ["pos"]}


def test_fasttext(tmp_path):
    files = {"x.train": "__label__a hi, you\nbye __label__b\n", "x.valid": "__label__2 , so\n"}
    splits, _ = read(open_sequences, write(tmp_path, files))
    assert [r[:2] for r in splits["train"] + splits["val"]] == [
        ("hi, you", "a"),
        ("bye", "b"),
        ("so", "2"),
    ]
    with pytest.raises(InputError, match="two.txt:1: 2 __label__ words"):
        read(open_sequences, one_file(tmp_path, "two.txt", "__label__a __label__b hi\n"))


def test_trec_is_coarse_unless_asked(tmp_path):
    path = one_file(tmp_path, "q.txt", "NUM:dist How far: here ?\n")
    assert rows(open_sequences, path) == [("How far: here ?", "NUM")]
    assert rows(open_sequences, path, format="label_first") == [("How far: here ?", "NUM:dist")]


@given(
    st.lists(
        st.tuples(st.text("ab:$0", min_size=1), st.text('é ,\t"').map("x{}y".format)), min_size=1
    )
)
def test_label_first_round_trip(tmp_path_factory, table):
    for prefix, options in (("__label__", {}), ("", {"format": "label_first"})):
        content = "".join(f"{prefix}{label} {text}\n" for label, text in table)
        path = one_file(tmp_path_factory.getbasetemp(), "first.txt", content)
        assert rows(open_sequences, path, **options) == [(text, label) for label, text in table]


def test_ts_missing_values_and_short_channels_are_nan(tmp_path):
    path = one_file(tmp_path, "a.ts", HEADER + "1,?,3e0:NaN,5:b\n?:?:a\n")
    splits, notes = read(open_sequences, path)
    [series] = splits["train"]
    np.testing.assert_array_equal(series.values, [[1, np.nan], [np.nan, 5], [3, np.nan]])
    assert (series.label, notes.dropped) == ("B", {"empty series": 1})


def test_ts_timestamps_may_hold_colons(tmp_path):
    content = "@timeStamps true\n" + HEADER + "(2007-01-01 00:00:00,1.5),(2007-01-01 00:01:00,2):a"
    [(values, _)] = rows(open_sequences, one_file(tmp_path, "a.ts", content))
    assert values.tolist() == [[1.5], [2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "1:2:a\n1:a\n", "a.ts:6: 1 channels where the file has 2"),
        (HEADER + "1,x:a\n", "a.ts:5: .*'x'"),
        (HEADER + "1e99:a\n", "too large"),
        (HEADER + "1:2\n", "'2' is not in @classLabel"),
        ("@targetLabel true\n@data\n1:0.5\n", "no class labels"),
    ],
)
def test_bad_ts_names_the_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(open_sequences, one_file(tmp_path, "a.ts", content))


@given(
    arrays(
        np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e6, 1e6, width=32)
    )
)
def test_series_round_trip(tmp_path_factory, values):
    folder = tmp_path_factory.getbasetemp()
    line = ":".join(",".join(map(repr, channel)) for channel in values.T.tolist())
    np.savez(folder / "round.npz", x=values[None], y=["a"])
    for path in (one_file(folder, "round.ts", f"{HEADER}{line}:a"), folder / "round.npz"):
        [(found, label)] = rows(open_sequences, path)
        assert (found.dtype, found.tolist(), label) == (np.float32, values.tolist(), "a")


def test_npz_series_end_at_their_length_or_their_padding(tmp_path):
    x = np.array([[1, 2, np.nan], [3, np.nan, 4]])
    np.savez(
        tmp_path / "a.npz",
        X_train=x,
        y_train=[0, 1],
        x_test=x,
        y_test=np.eye(2),
        test_lengths=[1, 2],
    )
    splits, _ = read(open_sequences, tmp_path)
    found = {
        split: [(len(r.values), r.label) for r in records] for split, records in splits.items()
    }
    assert found == {"train": [(2, "0"), (3, "1")], "test": [(1, "0"), (2, "1")]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.array([[1], [1, 2]], object), "y": [0, 1]}, "pickles are never loaded"),
        ({"x": np.ones((2, 3)), "y": [0]}, "2 rows but 1 labels"),
        ({"x": np.ones((2, 3)), "y": [0.5, 1]}, "fractions"),
        ({"x": np.ones((2, 3)), "y": [0, 2], "classes": ["a", "b"]}, "holds 2, but classes"),
        ({"x": np.ones((2, 3))}, "has no labels"),
        ({"a": [1], "b": [1]}, "it has a, b"),
    ],
)
def test_bad_npz_names_the_array(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=message):
        read(open_sequences, tmp_path / "a.npz")
