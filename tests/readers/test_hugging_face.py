import numpy as np
import pytest
from PIL import Image
from readers.reading import read, rows

from lightning_collate.errors import InputError
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.text import open_sequences

datasets = pytest.importorskip("datasets")
LABEL = datasets.ClassLabel(names=["neg", "pos"])


def test_class_numbers_become_names_and_splits_are_kept():
    features = datasets.Features({"sentence": datasets.Value("string"), "label": LABEL})
    table = datasets.Dataset.from_dict({"sentence": ["a", "b"], "label": [1, -1]}, features)
    data = datasets.DatasetDict(train=table.with_format("numpy"), validation=table, extra=table)
    splits, notes = read(open_sequences, data)
    assert splits == {"train": [("a", "pos", "train[0]")], "val": [("a", "pos", "validation[0]")]}
    assert notes.dropped == {"blank label": 2}
    source = open_sequences(data, ReadOptions())
    assert (source.classes, source.files) == (["neg", "pos"], [])
    assert list(map(str, source.unused)) == ["extra"]


def test_a_translation_column():
    data = datasets.Dataset.from_list([{"translation": {"en": "Yes", "fr": "Oui"}}])
    assert rows(open_pairs, data) == [("Yes", "Oui")]
    assert rows(open_pairs, data, source="fr") == [("Oui", "Yes")]


def test_images():
    features = datasets.Features({"img": datasets.Image(), "label": LABEL})
    data = datasets.Dataset.from_dict({"img": [Image.new("L", (3, 2), 9)], "label": [0]}, features)
    [(pixels, label)] = rows(open_images, data)
    assert (pixels.tolist(), label) == (np.full((2, 3, 1), 9).tolist(), "neg")


def test_other_objects_are_refused():
    with pytest.raises(InputError, match="not list"):
        read(open_sequences, [("a", "b")])
