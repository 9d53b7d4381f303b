"""What would make a score meaningless stops a run, and the rest is told."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from readers.cases import sizes, table, text, told, warned, ways_out
from readers.reading import one_file, write

from lightning_collate import CollateDataModule, RNNDataModule, Seq2SeqDataModule, keep
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import refuse_changes

TRAIN = table(range(100))


def labelled(numbers, label):
    return table(numbers, row=lambda n: f"{text(n)},{label(n)}")


def relabelled(numbers):
    return "".join(f"{text(n)},{1 - n % 2}\n" for n in numbers)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dev.csv": TRAIN.upper()}, r"100 of the val inputs \(100.0%\).*dev.csv:\d+ and"),
        (
            {
                "train.csv": labelled(
                    range(99), lambda n: ["a", "b", "c", "a|b", "b|c", "a|c"][n % 6]
                )
            },
            "multi_",
        ),
        ({"test.csv": labelled(range(100, 130), lambda n: "ab"[n % 2])}, "training lacks: a, b"),
        ({"test.csv": labelled(range(100, 130), lambda n: 0)}, "may be a placeholder"),
        ({"train.csv": labelled(range(100), "item{}".format)}, "100 classes in 100"),
        ({"train.csv": labelled(range(100), lambda n: n % 30 + 0.5)}, "regression"),
    ],
)
def test_meaningless_scores_stop_every_start_unless_allowed(tmp_path, files, message):
    write(tmp_path, {"train.csv": TRAIN} | files)
    for _ in range(2):
        *_, allowed = ways_out(RNNDataModule, message, path=tmp_path)
        assert allowed.data_checks == "warn" and warned(allowed)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (dict.fromkeys(["dev.csv", "test.csv"], table(range(100, 130))), "in the val split too"),
        ({"train.csv": TRAIN + relabelled(range(20))}, "40 of the 120 training rows have an input"),
        ({"test.csv": table(range(100, 130)) + "odd one,2\n"}, "training lacks: 2"),
        ({"test.csv": labelled(range(100, 130), lambda n: 1)}, "all 30 test labels are '1'"),
        ({"train.csv": TRAIN + "no label,\n" * 150}, "60% of the 250 rows were dropped"),
    ],
)
def test_doubts_are_told_also_from_the_cache(tmp_path, caplog, monkeypatch, files, message):
    write(tmp_path, {"train.csv": TRAIN} | files)
    for _ in range(2):
        caplog.clear()
        RNNDataModule(tmp_path).prepare_data()
        assert caplog.text.count(message) == 1
        monkeypatch.setattr("lightning_collate.storage.prepare.Checks", None)


@pytest.mark.parametrize("label", [lambda n: n % 2, lambda n: (-1, 1)[n % 2]])
def test_sound_data_gives_no_warning(tmp_path, caplog, label):
    files = {"train.csv": labelled(range(100), label), "test.csv": labelled(range(100, 130), label)}
    assert RNNDataModule(write(tmp_path, files)).num_classes == 2
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_single_withheld_labels_are_dropped_and_counted(tmp_path):
    write(tmp_path, {"train.csv": TRAIN, "test.csv": table(range(100, 130)) + "unsure,-1\n"})
    data = RNNDataModule(tmp_path)
    assert (data.classes, sizes(data)["test"]) == (["0", "1"], 30)
    assert data.prepared_data.notes["places"] == {"withheld label": [f"{tmp_path}/test.csv:32"]}


def test_an_unlabelled_test_path_is_not_scored(tmp_path):
    write(tmp_path, {"a.csv": TRAIN, "b.csv": labelled(range(100, 130), lambda n: -1)})
    data = RNNDataModule(tmp_path / "a.csv", test_path=tmp_path / "b.csv")
    assert "unlabelled" in told(data) and sum(sizes(data).values()) == 100
    with pytest.raises(InputError, match="unlabelled.*mode='predict'"):
        data.use_schema(data.data_schema)


def test_ready_pairs_are_checked_too():
    rows = [(text(n), text(n).upper()) for n in range(30)]
    data = Seq2SeqDataModule(train_dataset=rows, test_dataset=rows[:15], val_fraction=0)
    assert sizes(data) == {"train": 15, "test": 15}


def test_a_class_that_leaves_with_the_shared_rows_is_refused_for_that_reason(tmp_path):
    rows = [f"word {n},a,{split}" for n in range(20) for split in ("train", "test")]
    rows += [f"item {n},{'bc'[n % 2]},train" for n in range(20)]
    (path := tmp_path / "a.csv").write_text("\n".join(["text,label,split", *rows]))
    with pytest.raises(InputError, match="lacks: a, since all their training rows are evaluated"):
        RNNDataModule(path).prepare_data()


def test_a_published_test_set_stays_whole(real_data):
    data = RNNDataModule(real_data / "trec")
    assert sizes(data)["test"] == 499 and sum(data.prepared_data.notes["dropped"].values()) == 10


@pytest.mark.parametrize(
    "make",
    [
        lambda n: keep(Path(f"{n}.wav")),
        lambda n: keep(Image.new("L", (2, 2), n)),
        lambda n: np.array([f"word {n}", None], object),
    ],
)
def test_inputs_that_are_objects_are_told_apart(make):
    def build(start):
        rows = [(make(n), n % 2) for n in range(start, start + 100)]
        return CollateDataModule.from_datasets(rows, val_fraction=0.2)

    assert sizes(build(0)) == {"train": 80, "val": 20}
    now = build(0).data_identity()
    refuse_changes(build(0).data_identity(), now)
    refuse_changes({name: digest.partition("+")[0] for name, digest in now.items()}, now)
    with pytest.raises(InputError, match="training data changed"):
        refuse_changes(build(2).data_identity(), now)


def test_inputs_that_cannot_be_compared_count_as_different():
    rows = [(keep(object()), n % 2) for n in range(100)]
    assert sizes(CollateDataModule.from_datasets(rows, val_fraction=0.2))["val"] == 20


def test_a_huge_text_is_refused_at_its_line_or_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_collate.datamodules.text.MOST_CHARACTERS", 20_000)
    path = one_file(tmp_path, "a.csv", table(range(20), "source,target") + "ab" * 50_000 + ",x\n")
    [cut] = ways_out(Seq2SeqDataModule, "a.csv:22: a text has 100,000 characters", path=path)
    assert sum(sizes(cut).values()) == 21


def test_the_generated_sample_opens_in_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    expected = sizes(RNNDataModule(cache_dir=tmp_path))
    monkeypatch.setattr("lightning_collate.readers.files.cache_folder._make_folder_of", None)
    assert sizes(RNNDataModule(cache_dir=tmp_path)) == expected
