"""Every file and column is used or reported, and a refusal's advice works."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers.cases import advice, sizes, table, text, told, total, warned, ways_out
from readers.reading import one_file, read, rows, write

from lightning_collate import DetectionDataModule, RNNDataModule, Seq2SeqDataModule
from lightning_collate.app.overrides import hydra_spelling
from lightning_collate.errors import InputError
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.refusals import offer
from lightning_collate.readers.text import open_sequences, read_texts

FOLDS = {f"train_fold_{k}.csv": table(n for n in range(60) if n % 3 != k - 1) for k in (1, 2, 3)}
FOLDS |= {f"test_fold_{k}.csv": table(range(k - 1, 60, 3)) for k in (1, 2, 3)}


@pytest.fixture(autouse=True, scope="module")
def on_the_command_line():
    with hydra_spelling():
        yield


def parquet(path, numbers, label=lambda n: n % 2, metadata=None, **columns):
    data = {"sentence": list(map(text, numbers)), "label": list(map(label, numbers))} | columns
    pq.write_table(pa.table(data, metadata=metadata), path)


@given(st.text(" a1/\\\"'$,{}[]=*é", min_size=1))
def test_an_offered_value_survives_the_shell_and_hydra(value):
    assert advice(offer([{"path": value, "source": [value, 0]}])) == [
        {"path": value, "source": [value, 0]}
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_folds_are_refused_and_each_can_be_chosen(tmp_path, packed):
    options = {"path": write(tmp_path / "my folds", FOLDS)}
    if packed:
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            for name, content in FOLDS.items():
                archive.writestr(f"data/{name}", content)
        options = {"path": tmp_path / "a.zip", "member": "data"}
    found = ways_out(RNNDataModule, "train_fold_1.csv, train_fold_2.csv.* folds", **options)
    assert [sizes(each) for each in found] == [{"train": 36, "val": 4, "test": 20}] * 3
    assert not any(map(warned, found))


def test_two_folds_are_refused_though_their_training_rows_differ(tmp_path):
    halves = [table(range(30)), table(range(30, 60))]
    files = {
        f"{s}_fold{k}.csv": halves[k - (s == "test")] for s in ("train", "test") for k in (0, 1)
    }
    found = ways_out(RNNDataModule, "train_fold1.csv are folds", path=write(tmp_path, files))
    assert [(total(each), warned(each)) for each in found] == [(60, "")] * 2


@pytest.mark.parametrize("name", ["train_{}.csv", "train/part{}.csv", "train_{}/a.csv"])
def test_nested_subsets_are_refused(tmp_path, name):
    files = {name.format(n): table(range(n)) for n in (20, 40, 60)}
    write(
        tmp_path, files | {"test.csv" if "/" not in name else "test/a.csv": table(range(90, 100))}
    )
    found = ways_out(RNNDataModule, "not shards", path=tmp_path)
    assert [(total(each), sizes(each)["test"]) for each in found] == [(30, 10), (50, 10), (70, 10)]


@pytest.mark.parametrize(
    "name",
    ["train-0000{0}-of-00004-{0}e1f{0}a3b9c.parquet", "part-{0}.parquet", "train_20{0}5.parquet"],
)
def test_shards_are_joined(tmp_path, name):
    for k in range(4):
        file = name.format(k).replace("0e1f0", "abcde").replace("1e1f1", "12345")
        parquet(tmp_path / file, range(10 * k, 10 * k + 10))
    datamodule = RNNDataModule(tmp_path)
    assert total(datamodule) == 40 and not warned(datamodule)


def test_missing_shards_are_refused(tmp_path):
    for k in range(2):
        parquet(tmp_path / f"train-{k}-of-8.parquet", range(10 * k, 10 * k + 10))
    [datamodule] = ways_out(RNNDataModule, "only 2 of 8 shards", path=tmp_path)
    assert total(datamodule) == 20


def test_shards_of_repetitive_data_are_not_taken_for_folds(tmp_path):
    draws = np.random.default_rng(0).integers(0, 40, (2, 100))
    write(tmp_path, {f"train_{k}.csv": table(draws[k]) for k in range(2)})
    assert len(rows(open_sequences, tmp_path)) == 200


def test_rivals_for_training_are_refused_unless_one_is_plain(tmp_path):
    write(tmp_path, {"train_a.csv": table(range(20)), "train_bb.csv": table(range(20, 50))})
    assert list(map(total, ways_out(RNNDataModule, "cannot tell", path=tmp_path))) == [20, 30, 50]
    write(tmp_path, {"train.csv": table(range(40))})
    datamodule = RNNDataModule(tmp_path)
    others = [total(RNNDataModule(**choice)) for choice in advice(warned(datamodule))]
    assert (total(datamodule), others) == (40, [20, 30])


def test_every_file_is_used_or_listed_also_when_it_comes_later(tmp_path, caplog):
    write(tmp_path, {"w/train.csv": table(range(30)), "README.md": "", "w/.old": ""})
    assert not warned(RNNDataModule(tmp_path))
    write(tmp_path, {"w/more.xlsx": "", "w/extra/a/b.bin": ""})
    unused = RNNDataModule(tmp_path).prepared_data.notes["unused"]
    listed = {path.removeprefix(f"{tmp_path}/") for paths in unused.values() for path in paths}
    assert listed == {"README.md", "w/.old", "w/more.xlsx", "w/extra"}
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "more.xlsx" in warning.getMessage() and "README" not in warning.getMessage()


def test_unused_columns_are_listed(tmp_path):
    records = [{"text": text(n), "label": n % 2, "by": "x"} for n in range(1001)]
    records[-1]["late"] = 1
    _, notes = read(open_sequences, one_file(tmp_path, "a.json", json.dumps(records)))
    assert "not using 'by'" in str(notes.choices) and "not using 'late'" in str(notes.choices)


def test_globs_and_lists_say_exactly_what_is_read(tmp_path):
    write(tmp_path, FOLDS | {"a[1].csv": table(range(100, 120))})
    assert sizes(RNNDataModule(f"{tmp_path}/*_2.csv")) == {"train": 36, "val": 4, "test": 20}
    assert total(RNNDataModule(f"{tmp_path}/test_*.csv")) == 60
    listed = RNNDataModule([tmp_path / "a[1].csv"], test_path=f"{tmp_path}/test_fold_[12].csv")
    assert sizes(listed) == {"train": 18, "val": 2, "test": 40}
    for path in ([tmp_path / "a[1].csv", tmp_path / "gone.csv"], f"{tmp_path}/gone*"):
        with pytest.raises(InputError, match="gone.* does not exist"):
            RNNDataModule(path).prepare_data()


def test_a_glob_reads_parallel_files_once_and_test_path_keeps_the_direction(tmp_path):
    write(tmp_path, {"a.en": "one\ntwo\n", "a.fr": "un\ndeux\n", "b.csv": "fr,en\ntrois,three\n"})
    data = Seq2SeqDataModule(f"{tmp_path}/a.*", test_path=tmp_path / "b.csv", val_fraction=0)
    assert sizes(data) == {"train": 2, "test": 1} and data.references("test", [0]) == ["trois"]


@pytest.mark.parametrize("names", [None, ["bad", "good"]])
def test_withheld_labels_are_no_class(tmp_path, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = names and {"huggingface": json.dumps({"info": {"features": features}})}
    parquet(tmp_path / "train.parquet", range(40), metadata=metadata)
    parquet(tmp_path / "validation.parquet", range(40, 50), metadata=metadata)
    parquet(tmp_path / "test.parquet", range(50, 60), lambda n: -1, metadata)
    datamodule = RNNDataModule(tmp_path, test_fraction=0)
    assert (datamodule.classes, total(datamodule)) == (names or ["0", "1"], 50)
    assert advice(told(datamodule)) == [{"mode": "predict", "input": f"{tmp_path}/test.parquet"}]
    again = RNNDataModule(tmp_path, test_fraction=0)
    again.use_schema(datamodule.data_schema)
    assert sizes(again) == sizes(datamodule)


def test_naming_a_files_class_numbers_keeps_its_runs_and_checkpoints(tmp_path):
    features = {"label": {"names": ["good", "bad"], "_type": "ClassLabel"}}
    parquet(tmp_path / "a.parquet", range(40))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet(tmp_path / "b.parquet", range(40), metadata=metadata)
    numbered, named = (RNNDataModule(tmp_path / f"{name}.parquet") for name in "ab")
    assert named.classes == ["good", "bad"] and named.data_identity() == numbered.data_identity()
    named.use_schema(numbered.data_schema)
    assert named.labels_of("test").tolist() == numbered.labels_of("test").tolist()


@pytest.mark.parametrize("options", [{}, {"text_column": "text", "label_column": "target"}])
@pytest.mark.parametrize("extra", ["tag", "tag,town"])
def test_a_test_table_without_labels_is_offered_for_prediction(tmp_path, options, extra):
    def row(n):
        return f"{n},{','.join([f'k{n % 3}'] * len(extra.split(',')))},{text(n)}"

    files = {
        "train.csv": table(range(60), f"id,{extra},text,target", lambda n: f"{row(n)},{n % 2}"),
        "test.csv": table(range(60, 90), f"id,{extra},text", row),
        "sample_submission.csv": table(range(60, 90), "id,target", "{},0".format),
    }
    datamodule = RNNDataModule(write(tmp_path, files), **options)
    assert (total(datamodule), datamodule.classes) == (60, ["0", "1"])
    assert advice(warned(datamodule)) == [{"mode": "predict", "input": f"{tmp_path}/test.csv"}]


@pytest.mark.parametrize("first", ["instruction", "request"])
def test_an_input_in_two_columns(tmp_path, first):
    records = [
        {first: f"Describe shelf {n}.", "input": f"n = {n}" * (n % 2), "output": text(n)}
        for n in range(40)
    ]
    path = one_file(tmp_path, "a.json", json.dumps(records))
    found = ways_out(Seq2SeqDataModule, f"'{first}', 'input', 'output'", path=path)
    assert list(map(total, found)) == [40, 40, 20]
    sources = [source for source, _ in rows(open_pairs, path, source=found[0].source)]
    assert sources[:2] == ["Describe shelf 0.", "Describe shelf 1.\n\nn = 1"]


def test_an_incomplete_first_record_does_not_turn_the_pairs(tmp_path):
    path = one_file(tmp_path, "a.jsonl", '{"fr": "Non"}\n{"en": "Yes", "fr": "Oui"}\n')
    assert rows(open_pairs, path) == [("Yes", "Oui")]


@pytest.mark.parametrize(
    ("name", "gap"), [("a.tsv", "\t"), ("train.txt", " NN "), ("a.conll", " ")]
)
def test_tagged_words_are_not_read_as_texts(tmp_path, name, gap):
    content = "".join(f"Mara{n}{gap}PER\nsings{n}{gap}O\nnow{n}{gap}O\n\n" for n in range(9))
    write(tmp_path, {name: content})
    [words] = ways_out(RNNDataModule, "looks like CoNLL", path=tmp_path)
    assert words.classes == ["O", "PER"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda n: {"audio": f"{n}.wav", "duration": n % 3, "text": text(n)}, "manifest of audio"),
        (lambda n: {"image": f"{n}.jpg", "label": n % 2}, "manifest of image"),
        (lambda n: {"tokens": ["a", str(n)], "tags": [0, 1]}, "hold lists"),
        (lambda n: {"text": text(n), "label": n / 7}, "real numbers"),
    ],
)
def test_data_for_another_task_is_named(tmp_path, record, message):
    path = one_file(tmp_path, "a.json", json.dumps(list(map(record, range(40)))))
    with pytest.raises(InputError, match=message):
        RNNDataModule(path).prepare_data()


@pytest.mark.parametrize(
    ("texts", "labels"),
    [("{}_text.txt", "{}_labels.txt"), ("{}.txt", "{}.labels"), ("{}/x.txt", "{}/y.txt")],
)
def test_labels_in_a_file_of_their_own(tmp_path, texts, labels):
    for split, numbers in (("train", range(6)), ("val", range(6, 10))):
        files = {texts: table(numbers, "", text), labels: table(numbers, "", lambda n: str(n % 2))}
        write(tmp_path, {name.format(split): content for name, content in files.items()})
    splits, _ = read(open_sequences, tmp_path)
    assert [r[:2] for r in splits["val"]] == [(text(n), str(n % 2)) for n in range(6, 10)]
    assert len(rows(open_sequences, tmp_path / texts.format("train"))) == 6


@pytest.mark.parametrize(
    "content", ["1\t.5\t-1.5\t2.5\n2\t1e-1\t3.5\tNaN\n", ".5,-1.5,2.5,1.0\n.1,3.5,,2.0\n"]
)
def test_a_series_a_row(tmp_path, content):
    found = rows(open_sequences, one_file(tmp_path, "Waves_TRAIN.tsv", content))
    assert [(values.shape, label) for values, label in found] == [((3, 1), "1"), ((2, 1), "2")]


@pytest.mark.parametrize("cell", ["n/a", "2,5", "inf"])
def test_a_bad_cell_in_a_series_is_named(tmp_path, cell):
    content = table(range(9), "", lambda n: f"{n % 2}\t1.5\t{cell if n == 2 else 2.5}\t3.5")
    with pytest.raises(InputError, match=f"a.tsv:3: '{cell}' is not a number"):
        rows(open_sequences, one_file(tmp_path, "a.tsv", content))


def test_the_group_column_is_never_guessed_to_be_the_label(tmp_path):
    path = one_file(tmp_path, "a.csv", table(range(9), "text,ward,mood", "a b,w,m{}".format))
    assert rows(open_sequences, path, group_column="ward")[1] == ("a b", "m1")


def test_a_label_inside_a_list(tmp_path):
    def record(n):
        result = [{"type": "choices", "value": {"choices": [("bad", "good")[n % 2]]}}]
        notes = [{"id": n, "result": result}]
        return {"id": n, "data": {"text": text(n)}, "annotations": notes, "updated_by": n % 3}

    path = one_file(tmp_path, "export.json", json.dumps(list(map(record, range(40)))))
    found, _ = ways_out(RNNDataModule, "cannot tell", path=path)
    assert (found.classes, total(found)) == (["bad", "good"], 40)


def test_eval_is_the_validation_split_unless_there_is_another(tmp_path):
    write(tmp_path, {"a_training.csv": table(range(40)), "a_eval.csv": table(range(40, 50))})
    assert sizes(RNNDataModule(tmp_path))["val"] == 10
    write(tmp_path, {"a_validation.csv": table(range(50, 56))})
    assert sizes(RNNDataModule(tmp_path))["val"] == 6


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/a.csv eval/a.csv", ["train", "val"]),
        ("train.txt eval.txt test.txt", ["train", "val", "test"]),
        ("train/a.csv eval/score.py", ["train"]),
        ("train.csv eval_results.csv evaluation/a.csv", ["train"]),
        ("training/1.txt evaluation/1.txt sales/1.txt", ["train"]),
    ],
)
def test_eval_states_a_split_only_as_the_twin_of_train(tmp_path, names, expected):
    write(tmp_path, dict.fromkeys(names.split(), table(range(9))))
    assert list(read(open_sequences, tmp_path)[0]) == expected


@pytest.mark.parametrize("index", ["", "{},"])
def test_labels_in_a_table_of_their_own(tmp_path, index):
    def write_side(name, column, cell, numbers):
        lines = table(numbers, index.format("") + column, lambda n: index.format(n) + str(cell(n)))
        write(tmp_path, {name: lines})

    write_side("X_train.csv", "text", text, range(9))
    write_side("y_train.csv", "label", lambda n: n % 2, range(9))
    assert rows(open_sequences, tmp_path) == [(text(n), str(n % 2)) for n in range(9)]
    write_side("y_train.csv", "label", lambda n: n % 2, range(1, 10 if index else 9))
    with pytest.raises(InputError, match="do not line up"):
        rows(open_sequences, tmp_path)


def test_a_lone_split_is_unsplit_data_in_training_and_in_testing(tmp_path):
    write(tmp_path, dict.fromkeys(["test_2020.aa", "test_2020.bb"], table(range(40), "", text)))
    trained, tested = Seq2SeqDataModule(tmp_path), Seq2SeqDataModule(tmp_path)
    tested.use_schema(trained.data_schema)
    assert sizes(trained) == sizes(tested) == {"train": 32, "val": 4, "test": 4}


def test_an_unused_parquet_column_is_never_converted(tmp_path):
    times = pa.array([1, 2], pa.timestamp("ns"))
    far = pa.array([2**62] * 2, pa.timestamp("ms"))
    parquet(tmp_path / "a.parquet", range(2), at=times, far=far)
    assert rows(open_sequences, tmp_path) == [(text(0), "0"), (text(1), "1")]


def yolo(root, settings, size=8):
    files = {"data.yaml": "train: train/images\nval: valid/images\n" + settings}
    for n, split in enumerate(["train", "train", "valid"]):
        files |= {
            f"{split}/images/{n}.png": (size + n, 8),
            f"{split}/labels/{n}.txt": "1 .5 .5 .5 .5",
        }
    return write(root, files)


def test_yolo_files_are_read_as_ultralytics_reads_them(tmp_path):
    other = yolo(tmp_path / "other", "", size=20)
    here = yolo(tmp_path / "here", f"path: {other}\nnc: 2")
    write(here, {"old.yaml": "names: [a, b]"})
    data = DetectionDataModule(here, test_fraction=0)
    assert (sizes(data), data.classes) == ({"train": 2, "val": 1}, ["class_0", "class_1"])
    assert data.datasets["val"][0][0].shape[2] == 22 and "old.yaml" in warned(data)
    (here / "data.yaml").rename(here / "new.yaml")
    assert len(ways_out(DetectionDataModule, "each describe", path=here)) == 2


@pytest.mark.parametrize("listed", ["valid/gone", "gone.txt"])
def test_missing_yolo_images_are_an_error_that_can_be_skipped(tmp_path, listed):
    write(yolo(tmp_path, ""), {"gone.txt": "valid/images/2.png\nvalid/images/7.png"})
    write(tmp_path, {"data.yaml": f"train: train/images\nval: {listed}\nnc: 2"})
    with pytest.raises(InputError, match="skip_corrupt=true"):
        DetectionDataModule(tmp_path).prepare_data()
    data = DetectionDataModule(tmp_path, skip_corrupt=True).prepared_data
    assert data.notes["dropped"]["corrupt or missing file"] == 1


@pytest.mark.parametrize(("other", "is_multi"), [(1, False), (0, True)])
def test_a_column_for_each_class_is_offered_first(tmp_path, other, is_multi):
    content = table(range(40), "text,a,b,rare", lambda n: f"{text(n)},{n % 2},{(n + other) % 2},0")
    with pytest.raises(InputError, match="cannot tell") as refusal:
        RNNDataModule(path := one_file(tmp_path, "a.csv", content)).prepare_data()
    data = RNNDataModule(path, **advice(str(refusal.value))[0])
    assert (data.prepared_data.schema["classes"], data.multi_label) == (
        ["a", "b", "rare"],
        is_multi,
    )


def test_the_joined_input_that_is_offered_leaves_out_the_label(tmp_path):
    content = table(range(40), "Titel,Inhalt,Art", lambda n: f"No. {n},{text(n)},{'ab'[n % 2]}")
    found = ways_out(RNNDataModule, "cannot tell", path=one_file(tmp_path, "a.csv", content))
    assert [each.text_column for each in found] == [["Titel", "Inhalt"], "Titel", "Inhalt"]


def test_the_name_of_the_label_is_not_taken_for_the_text(tmp_path):
    content = table(
        range(40), "verse,label,label_text", lambda n: f"{text(n)},{n % 2},{'ab'[n % 2]}"
    )
    assert rows(open_sequences, path := one_file(tmp_path, "a.csv", content))[1] == (text(1), "1")
    assert next(read_texts(path, ReadOptions(), Notes()))[0] == text(0)


@pytest.mark.parametrize(
    ("opener", "suffix", "content"),
    [(open_sequences, "txt", "a text"), (open_images, "png", (4, 4))],
)
@pytest.mark.parametrize(
    ("folders", "doubt"),
    [
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "cat, dog"),
        ("cat/images cat/masks dog/images dog/masks", "images, masks"),
        ("cat dog pets/cat pets/dog", "pets"),
        ("cat/images dog/images dog/more", None),
    ],
)
def test_classes_that_may_lie_at_another_level_are_a_fault(
    tmp_path, opener, suffix, content, folders, doubt
):
    write(tmp_path, {f"{folder}/1.{suffix}": content for folder in folders.split()})
    assert [doubt in each for each in read(opener, tmp_path)[1].faults] == [True] * bool(doubt)


def test_a_split_that_is_read_by_another_input_column_is_refused(tmp_path):
    train = table(range(40), "title,text,label", lambda n: f"on {n},{text(n)},{n % 2}")
    write(tmp_path, {"train.csv": train, "test.csv": table(range(40, 50), "title,label")})
    ways_out(RNNDataModule, "'text' in the first file, but in 'title' in the test", path=tmp_path)


def test_a_rival_that_cannot_be_read_is_not_offered(tmp_path):
    files = {"train.csv": table(range(40)), "test.csv": table(range(40, 50))}
    files |= {"test_more.csv": table(range(50, 60))}
    files |= {"test_answers.csv": table(range(40, 50), "id,label", lambda n: f"{n},{n % 2}")}
    doubts = warned(RNNDataModule(write(tmp_path, files)))
    assert "test_answers.csv" in doubts
    assert [way["test_path"] for way in advice(doubts)] == [str(tmp_path / "test_more.csv")]
