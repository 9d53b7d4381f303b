import re

import pytest
from readers.reading import read, rows
from tasks import write_sample

from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.images import load_image
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.layout import walk
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.text import open_sequences


@pytest.mark.parametrize(
    ("task", "opener", "count"),
    [
        ("rnn", open_sequences, 2000),
        ("seq2seq", open_pairs, 4000),
        ("mixup", open_images, 800),
        ("detection", open_detection, 160),
    ],
)
def test_a_sample_is_the_same_every_time_and_reads_whole(tmp_path, task, opener, count):
    splits, notes = read(opener, write_sample(task, tmp_path / "a"))
    assert len({record[0] for record in splits["train"]}) == count and not notes.dropped
    write_sample(task, tmp_path / "b")
    first, second = ([file.read_bytes() for file in walk(tmp_path / name)] for name in "ab")
    assert first == second


def test_the_french_is_grammatical(tmp_path):
    pairs = dict(rows(open_pairs, write_sample("seq2seq", tmp_path)))
    assert pairs["We do not sleep."] == "Nous ne dormons pas."
    assert pairs["I wait."] == "J'attends."
    for english, french in pairs.items():
        assert not re.search(
            r"(?i)\b(je|ne|le|la|de) [aeéiou]|pas une? |\bla (petit|chat)\b", french
        )
        assert (" not " in english) == (" pas" in french)
        assert 2 <= len(english.split()) <= 14


def test_each_box_holds_a_bright_shape_and_nothing_lies_outside_them(tmp_path):
    images = read(open_detection, write_sample("detection", tmp_path))[0]["train"]
    assert {len(image.boxes) for image in images} == {0, 1, 2, 3, 4}
    for image in images:
        bright = load_image(image.path).min(2) >= 130
        for left, top, right, bottom in image.boxes.astype(int):
            assert bright[top:bottom, left:right].mean() > 0.4
            bright[top:bottom, left:right] = False
        assert not bright.any()
