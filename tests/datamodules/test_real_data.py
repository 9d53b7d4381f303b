import pytest

import lightning_collate as lc
from lightning_collate.readers.records import Dropped

COUNTS = [
    (lc.RNNDataModule, "surnames", 20_050, 18),
    (lc.RNNDataModule, "sms_spam", 5_574, 2),
    (lc.RNNDataModule, "trec", 5_444 + 499, 6),
    (lc.RNNDataModule, "japanese_vowels", 640, 9),
    (lc.Seq2SeqDataModule, "tatoeba_eng_cmn_3col", 1_056, 0),
    (lc.MixUpDataModule, "fashion_mnist", 7_000, 10),
    (lc.MixUpDataModule, "flower_photos", 60, 5),
    (lc.DetectionDataModule, "bccd_voc", 364, 3),
    (lc.DetectionDataModule, "coco_tiny", 27, 80),
    (lc.DetectionDataModule, "coco_yolo", 16, 80),
]


def rows_of(datamodule):
    """With the training rows that are left out, as they repeat an evaluation input."""
    shared = datamodule.prepared_data.notes["dropped"].get(Dropped.EVALUATION_INPUT, 0)
    return sum(map(len, datamodule.datasets.values())) + shared


@pytest.mark.parametrize(("kind", "name", "samples", "classes"), COUNTS)
def test_each_set_loads_whole_and_gives_batches(real_data, kind, name, samples, classes):
    datamodule = kind(real_data / name)
    assert rows_of(datamodule) == samples
    assert len(datamodule.classes) == classes and not datamodule.prepared_data.warnings
    assert len(next(iter(datamodule.train_dataloader()))) == 2


def assert_no_input_is_on_two_sides(datamodule):
    inputs = [
        set(datamodule.texts_of("input.text", split, list(range(len(dataset)))))
        for split, dataset in datamodule.datasets.items()
    ]
    assert len(inputs) == 3 and len(set.union(*inputs)) == sum(map(len, inputs))


def test_no_surname_is_on_two_sides(real_data):
    assert_no_input_is_on_two_sides(lc.RNNDataModule(real_data / "surnames"))


@pytest.mark.parametrize(
    ("kind", "name", "samples", "batch_size"),
    [
        (lc.Seq2SeqDataModule, "tatoeba_eng_fra/fra-eng.zip", 142_787, 128),
        (lc.Seq2SeqDataModule, "multi30k_en_fr", 31_014, 128),
        (lc.RNNDataModule, "sms_spam", 5_574, 64),
    ],
)
def test_padding_stays_within_five_percent(real_data, kind, name, samples, batch_size):
    datamodule = kind(real_data / name, batch_size=batch_size, group=True)
    assert rows_of(datamodule) == samples
    plan = datamodule.train_dataloader().plan
    assert max(plan.padding(epoch) for epoch in range(3)) <= 0.05
    if name.startswith("tatoeba"):
        assert_no_input_is_on_two_sides(datamodule)
