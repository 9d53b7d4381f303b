import numpy as np
import pytest
from readers.reading import one_file, write

from lightning_collate.errors import InputError
from lightning_collate.readers.labelled_images import read_images
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.series import read_series
from lightning_collate.readers.text import read_texts


def inputs(reader, path, **options):
    return [value for value, _ in reader(path, ReadOptions(**options), Notes())]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "Yes, sir.\n\n No, sir. \n", {}),
        ("a.csv", 'text\n"Yes, sir."\n"No, sir."\n', {}),
        ("a.csv", 'id,Body,notes\n1,"Yes, sir.",a\n2,"No, sir.",b\n', {"text_column": "body"}),
        ("a.tsv", "Yes, sir.\nNo, sir.\n", {"format": "fasttext"}),
        ("a.tsv", "ok\tYes, sir.\nok\tNo, sir.\n", {}),
        ("a.tsv", "Yes, sir.\tOui, monsieur.\nNo, sir.\tNon, monsieur.\n", {}),
        ("a.tsv", "fr\ten\nOui\tYes, sir.\nNon\tNo, sir.\n", {"source": "en"}),
        ("a.jsonl", '{"text": "Yes, sir.", "label": 1}\n{"text": "No, sir."}', {}),
    ],
)
def test_texts(tmp_path, name, content, options):
    for path in (one_file(tmp_path, name, content), tmp_path):
        assert inputs(read_texts, path, **options) == ["Yes, sir.", "No, sir."]


@pytest.mark.parametrize("header", ["text\n", ""])
def test_one_column_is_never_cut_at_its_commas(tmp_path, header):
    path = one_file(tmp_path, "a.csv", header + "Well\nYes, sir.\nNo, sir.\n")
    with pytest.raises(InputError, match="cells"):
        inputs(read_texts, path)


def test_series_with_and_without_labels(tmp_path):
    write(
        tmp_path,
        {"a.ts": "@classLabel false\n@data\n1:2", "b.ts": "@classLabel true x\n@data\n1:2:x"},
    )
    np.savez(tmp_path / "c.npz", np.array([[[1, 2]]]))
    assert [series.tolist() for series in inputs(read_series, tmp_path)] == [[[1, 2]]] * 3


def test_images_come_in_sorted_order(tmp_path):
    write(tmp_path, {"b.png": (4, 4), "a/z.jpg": (4, 4), "c.png": b"junk", "notes.txt": "x"})
    np.savez(tmp_path / "d.npz", x=np.zeros((1, 5, 6), np.uint8))
    *files, array = inputs(read_images, tmp_path, skip_corrupt=True)
    assert (files, array.shape) == ([tmp_path / "a/z.jpg", tmp_path / "b.png"], (5, 6, 1))
    with pytest.raises(InputError, match="c.png"):
        inputs(read_images, tmp_path / "c.png")
