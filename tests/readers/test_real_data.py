import pytest
from readers.reading import read

from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.files.locate import fetch
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.text import open_sequences


def both_ways(opener, real_data, cache, path):
    """The records from a data set's top folder, checked against those from the inner path."""
    top, notes = read(opener, fetch(real_data / path.split("/")[0], cache))
    if "/" in path:
        inner, _ = read(opener, fetch(real_data / path, cache))
        assert [record.where for record in inner["train"]] == [r.where for r in top["train"]]
    return [len(split) for split in top.values()], sum(top.values(), []), notes


@pytest.mark.parametrize(
    ("opener", "path", "sizes", "classes"),
    [
        (open_sequences, "surnames/names", [20050], 18),
        (open_sequences, "sms_spam/SMSSpamCollection", [5574], 2),
        (open_sequences, "trec/train_5500.label", [5444, 499], 6),
        (open_sequences, "japanese_vowels/JapaneseVowels_TRAIN.ts", [270, 370], 9),
        (open_images, "fashion_mnist/fashion_mnist_subset.npz", [6000, 1000], 10),
        (open_images, "flower_photos", [60], 5),
    ],
)
def test_classification(real_data, tmp_path, opener, path, sizes, classes):
    found, records, notes = both_ways(opener, real_data, tmp_path, path)
    assert (found, len({record.label for record in records}), notes.dropped) == (sizes, classes, {})


@pytest.mark.parametrize(
    ("path", "sizes", "start"),
    [
        ("tatoeba_eng_fra/fra-eng.zip", [142787], "Go."),
        ("tatoeba_eng_cmn_3col/cmn.txt", [1056], "Hi."),
        ("multi30k_en_fr/train.en.gz", [29000, 1014, 1000], "Two young"),
    ],
)
def test_translation(real_data, tmp_path, path, sizes, start):
    found, records, notes = both_ways(open_pairs, real_data, tmp_path, path)
    assert (found, notes.dropped) == (sizes, {}) and records[0].source.startswith(start)


@pytest.mark.parametrize(
    ("path", "sizes", "boxes", "crowds", "dropped"),
    [
        ("bccd_voc/BCCD", [205, 87, 72], 4886, 0, {"degenerate box": 2}),
        ("coco_tiny/annotations/instances_train2017.json", [13, 14], 145, 2, {}),
        ("coco_yolo/config.yaml", [11, 5], 111, 0, {}),
    ],
)
def test_detection(real_data, tmp_path, path, sizes, boxes, crowds, dropped):
    found, images, notes = both_ways(open_detection, real_data, tmp_path, path)
    assert (found, notes.dropped) == (sizes, dropped)
    assert sum(len(image.boxes) for image in images) == boxes
    assert sum(image.crowd.sum() for image in images) == crowds
