"""What a split states, what it never parts, and which labels are one class."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningModule, Trainer
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import lightning_collate as lc
from lightning_collate.storage.keys import linked

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def word(n):
    return "".join(chr(97 + int(digit)) for digit in str(n))


def table(folder, header, rows, name="data.csv"):
    (folder / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return folder / name


def texts(datamodule):
    data = datamodule.prepared_data
    return {s: data.texts("input.text", s, range(len(data.rows(s)))) for s in data.splits}


def sizes(datamodule):
    return {split: len(dataset) for split, dataset in datamodule.datasets.items()}


def picture(file, seed):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (8, 8, 3), np.uint8)).save(file)


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("split", ("train", "val", "test")),
        ("Set", ("TRAIN", "Validation", "Test")),
        ("Usage", ("Training", "PublicTest", "PrivateTest")),
        ("part", ("train", "dev", "holdout")),
    ],
)
@pytest.mark.parametrize(
    ("task", "header"),
    [
        (lc.RNNDataModule, "remark,mood"),
        (lc.Seq2SeqDataModule, "en,fr"),
        (lc.LanguageModelDataModule, "prompt,completion"),
    ],
)
def test_a_column_states_the_splits(tmp_path, task, header, column, names):
    stated = [names[0]] * 1200 + [names[1]] * 20 + [names[2]] * 30  # The head shows one alone.
    rows = [(split, f"a {word(n)}", "ab"[n % 2]) for n, split in enumerate(stated)]
    found = texts(task(table(tmp_path, f"{column},{header}", rows)))
    assert found["test"] == [row[1] for row in rows[-30:]]
    assert (len(found["train"]), len(found["val"])) == (1200, 20)


def test_a_flag_states_a_split_and_the_column_can_be_ignored(tmp_path):
    rows = [(f"a {word(n)}", "ab"[n % 2], n >= 70) for n in range(100)]
    path = table(tmp_path, "text,label,is_valid", rows)
    assert sizes(lc.RNNDataModule(path)) == {"train": 70, "val": 30}
    assert sizes(lc.RNNDataModule(path, split_column=False))["train"] == 80


def test_an_unknown_split_is_refused_by_line(tmp_path):
    rows = [(f"a {word(n)}", "ab"[n % 2], "tset" if n == 7 else "train") for n in range(40)]
    with pytest.raises(lc.InputError, match=r"data.csv:9: 'tset'.*split_column=False"):
        lc.RNNDataModule(table(tmp_path, "text,label,split", rows)).setup()


def test_a_test_path_is_filtered_only_by_a_column_that_names_the_test_split(tmp_path):
    rows = [(f"a {word(n)}", "ab"[n % 2], "train" if n < 30 else "test") for n in range(40)]
    both = table(tmp_path, "text,label,split", rows)
    assert sizes(lc.RNNDataModule(both, test_path=both, val_fraction=0)) == {
        "train": 30,
        "test": 10,
    }
    carved = [(f"b {word(n)}", "ab"[n % 2], "train") for n in range(6)]
    other = table(tmp_path, "text,label,split", carved, "other.csv")
    assert sizes(lc.RNNDataModule(both, test_path=other))["test"] == 6


def test_split_folders_may_lie_inside_class_folders(tmp_path):
    for n in range(40):
        picture(tmp_path / ("cat", "dog")[n % 2] / ("train" if n < 30 else "test") / f"{n}.png", n)
    datamodule = lc.MixUpDataModule(tmp_path, val_fraction=0)
    assert (datamodule.classes, sizes(datamodule)) == (["cat", "dog"], {"train": 30, "test": 10})


def test_copies_of_a_photo_stay_on_one_side(tmp_path):
    from torchvision.datasets import ImageFolder

    for n in range(120):
        picture(tmp_path / "ab"[n // 3 % 2] / f"img{n // 3}_jpg.rf.{n:032x}.png", n)
    data = lc.MixUpDataModule(tmp_path).prepared_data
    names = data.texts("where", "val", range(len(data.rows("val"))))
    assert len(names) == 3 * len({name.partition(".rf.")[0] for name in names}) > 0
    folder = ImageFolder(tmp_path)
    held_out = lc.CollateDataModule.from_datasets(folder, val_fraction=0.2).datasets["val"].indices
    assert len(held_out) == 3 * len({folder.samples[n][0].partition(".rf.")[0] for n in held_out})


def test_texts_that_differ_by_punctuation_stay_on_one_side(tmp_path):
    rows = [(f"it's {word(n)}{end}", "ab"[n % 2]) for n in range(100) for end in ("", "!", " ...")]
    found = texts(lc.RNNDataModule(train_dataset=rows))
    bare = {split: {text.rstrip("!. ") for text in found[split]} for split in found}
    assert sum(map(len, bare.values())) == 100 and len(found["val"]) == 30
    apart = texts(lc.RNNDataModule(train_dataset=rows, keep_together="equal"))
    assert {text.rstrip("!. ") for text in apart["val"]} & set(apart["train"])


def hugging_face(rows):
    from datasets import Dataset

    return Dataset.from_list([{"id": n, "ids": row.tolist()} for n, row in enumerate(rows)])


@pytest.mark.parametrize(
    "kind",
    [
        lambda rows: [{"x": row, "label": n % 2} for n, row in enumerate(rows)],
        lambda rows: [lc.pad(row) for row in rows],
        lambda rows: TensorDataset(rows, torch.arange(len(rows))),
        lambda rows: ConcatDataset([Subset(rows, range(70)), rows[70:].numpy()]),
        hugging_face,
    ],
)
def test_equal_samples_of_a_ready_dataset_stay_on_one_side(kind):
    rows = torch.arange(50).repeat(4)[:, None].expand(-1, 3)
    parts = lc.CollateDataModule.from_datasets(kind(rows), val_fraction=0.2).datasets
    train, val = ({n % 50 for n in parts[split].indices} for split in ("train", "val"))
    assert len(val) == 10 and not train & val


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_linked_rows_get_their_least_key(pairs):
    units = [key for key, _ in pairs]
    for _ in pairs:
        units = [
            min(u for u, other in zip(units, pairs, strict=True) if a == other[0] or b == other[1])
            for a, b in pairs
        ]
    assert linked(*np.array(pairs).T).tolist() == units


@pytest.mark.parametrize("column", ["patient_id", "PatientID", "subject", "thread_id"])
def test_a_column_of_repeating_ids_is_the_group(tmp_path, column):
    rows = [(f"p{word(n // 5)} {word(n)}", "ab"[n // 5 % 2], n // 5, n) for n in range(200)]
    path = table(tmp_path, f"text,label,{column},id", rows)

    def patients(**options):
        found = texts(lc.RNNDataModule(path, **options))
        return sum(len({text.split()[0] for text in split}) for split in found.values())

    assert patients() == 40 < patients(group_column=False)


def test_ids_that_are_no_groups_leave_the_split_as_it_is(tmp_path):
    rows = [(f"a {word(n)}", "ab"[n % 2], n % 2, n) for n in range(100)]
    path = table(tmp_path, "text,label,mood_id,user_id", rows)
    assert texts(lc.RNNDataModule(path)) == texts(lc.RNNDataModule(path, group_column=False))


@pytest.mark.parametrize(
    ("ids", "offers"),
    [
        (lambda n: (n % 3, n), "group_column='site_id'.*group_column=False"),
        (lambda n: (n % 23, n % 29), "group_column='site_id'.*group_column='shop_id'"),
    ],
)
def test_doubtful_groups_are_refused_with_each_reading(tmp_path, ids, offers):
    rows = [(f"a {word(n)}", "ab"[n % 2], *ids(n)) for n in range(100)]
    path = table(tmp_path, "text,label,site_id,shop_id", rows)
    with pytest.raises(lc.InputError, match=offers):
        lc.RNNDataModule(path).setup()
    assert sizes(lc.RNNDataModule(path, group_column="site_id"))["val"]


@pytest.mark.parametrize("streaming", [False, True])
def test_training_never_sees_an_evaluation_input(tmp_path, streaming):
    for name, numbers, end in (("train", range(300), ""), ("val", range(251, 351), "!")):
        rows = (json.dumps({"text": word(n) + end, "label": n % 2}) for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    options = {"streaming": True, "head_rows": 100} if streaming else {}

    def counts(**more):
        datamodule = lc.RNNDataModule(tmp_path, **options, **more)
        loaders = datamodule.train_dataloader(), datamodule.val_dataloader()
        return [sum(len(labels) for _, labels in loader) for loader in loaders]

    assert counts() == [251, 100]
    assert counts(shared_inputs="keep") == [300, 100]
    if not streaming:
        assert sum(lc.RNNDataModule(tmp_path).prepared_data.notes["dropped"].values()) == 49


def test_an_input_that_ties_all_groups_is_left_out_of_training(tmp_path):
    rows = [("ok" if n % 3 == 0 else word(n), "ab"[n % 2], n // 3) for n in range(300)]
    found = texts(lc.RNNDataModule(table(tmp_path, "text,label,g", rows), group_column="g"))
    assert "ok" in found["val"] and not {*found["val"], *found["test"]} & set(found["train"])


class Growing(LightningModule):
    def __init__(self, grow):
        super().__init__()
        self.layer, self.grow, self.trained, self.held_out = torch.nn.Linear(1, 1), grow, set(), []

    def training_step(self, batch):
        self.trained |= set(batch.flatten().tolist())
        return self.layer(batch.float()).sum()

    def on_train_epoch_end(self):
        dataset = self.trainer.datamodule.datasets["val"]
        self.held_out.append({int(dataset[n][0]) for n in range(len(dataset))})
        self.grow()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def test_data_that_grows_keeps_its_held_out_samples_also_when_resumed(tmp_path):
    numbers = list(range(100))

    class Reloaded(lc.CollateDataModule):
        def load_datasets(self):
            random.Random(len(numbers)).shuffle(numbers)
            return {"train": [torch.tensor([n]) for n in numbers]}

    model = Growing(lambda: numbers.append(len(numbers)))
    for epochs, start in ((2, None), (4, tmp_path / "last.ckpt")):
        options = {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0, **QUIET}
        trainer = Trainer(max_epochs=epochs, callbacks=[lc.ExactCheckpoint(tmp_path)], **options)
        trainer.fit(model, Reloaded(val_fraction=0.1), ckpt_path=start)
    assert model.held_out == [model.held_out[0]] * 4
    assert len(model.trained) == 93 and not model.trained & model.held_out[0]


def test_a_file_that_grows_keeps_its_held_out_rows(tmp_path):
    rows = [(f"a {word(n)}", "ab"[n % 2]) for n in range(300)]
    datamodule = lc.RNNDataModule(table(tmp_path, "text,label", rows[:100]))
    before = texts(datamodule)
    table(tmp_path, "text,label", rows)
    datamodule._load_again()
    after = texts(datamodule)
    assert (after["val"], after["test"], len(after["train"])) == (
        before["val"],
        before["test"],
        280,
    )


def labelled(tmp_path, labels, **options):
    rows = [(f"a {word(n)}", labels[n % len(labels)]) for n in range(20 * len(labels))]
    return lc.RNNDataModule(table(tmp_path, "text,label", rows), **options)


@pytest.mark.parametrize(
    ("labels", "classes", "dropped"),
    [
        (["0", "1", "1.0", "0.00"], ["0", "1"], 0),
        (["True", "TRUE", "False", "false"], ["False", "TRUE"], 0),
        (["a", "b", "NULL", "nan", "#N/A"], ["a", "b"], 60),
        (["0", "1", "NA", "None"], ["0", "1"], 40),
        (["C", "C++", "c", "None", "A-", "A"], ["A", "A-", "C", "C++", "None", "c"], 0),
    ],
)
def test_plain_spellings_are_merged_and_missing_labels_counted(tmp_path, labels, classes, dropped):
    datamodule = labelled(tmp_path, labels)
    assert datamodule.classes == classes
    assert datamodule.prepared_data.notes["dropped"].get("missing label", 0) == dropped
    assert sum(sizes(datamodule).values()) == 20 * len(labels) - dropped


@pytest.mark.parametrize("labels", [["Pos", "pos", "pos.", "neg"], ["EU", "NA", "AS"]])
def test_doubtful_spellings_are_refused_with_each_reading(tmp_path, labels):
    with pytest.raises(lc.InputError, match="label_spelling='merge'.*label_spelling='exact'"):
        labelled(tmp_path, labels).setup()
    assert labelled(tmp_path, labels, label_spelling="merge").num_classes == 2
    assert labelled(tmp_path, labels, label_spelling="exact").num_classes == len(labels)


def test_spellings_are_settled_for_boxes_and_for_several_labels(tmp_path):
    names = ["buoy", "BUOY", "caf\u00e9", "cafe\u0301"]
    for n in range(12):
        picture(tmp_path / f"{n}.png", n)
    rows = [(f"{n}.png", 0, 0, 2, 3, name) for n in range(12) for name in names]
    boxes = table(tmp_path, "filename,xmin,ymin,xmax,ymax,class", rows, "boxes.csv")
    tags = table(tmp_path, "text,label", [(word(n), "|".join(names)) for n in range(30)], "a.csv")
    for make in (
        partial(lc.DetectionDataModule, boxes),
        partial(lc.RNNDataModule, tags, multi_label=True),
    ):
        with pytest.raises(lc.InputError, match="'BUOY' and 'buoy' may be one class"):
            make().setup()
        assert (merged := make(label_spelling="merge")).classes == ["BUOY", "caf\u00e9"]
        target = next(iter(merged.train_dataloader()))[1][0]
        assert (target["labels"] if isinstance(target, dict) else target).tolist() in (
            [1, 1, 2, 2],
            [1, 1],
        )


def test_a_trained_model_knows_its_classes_in_another_spelling(tmp_path):
    schema = labelled(tmp_path, ["0", "1"]).data_schema
    other = table(tmp_path, "text,label", [("a", "1.0"), ("b", "0.0"), ("c", "nan")], "new.csv")
    datamodule = lc.RNNDataModule(test_path=other)
    datamodule.use_schema(schema)
    assert datamodule.prepared_data.labels("test").tolist() == [1, 0]


@pytest.mark.parametrize("folders", ["fold{n}/{c}", "{c}/masks"])
def test_folders_that_are_not_classes_are_refused(tmp_path, folders):
    for n in range(12):
        picture(tmp_path / folders.format(n=n % 3, c="ab"[n % 2]) / f"{n}.png", n)
    with pytest.raises(lc.InputError, match="format='class_folders'"):
        lc.MixUpDataModule(tmp_path).setup()
    assert lc.MixUpDataModule(tmp_path, format="class_folders").num_classes > 1


@pytest.mark.parametrize(
    "names",
    [
        ["doc1.txt", "doc2.txt"],
        ["news.en.txt", "news.fr.txt"],
        ["a.txt", "b.txt", "a.wav", "b.wav"],
    ],
)
def test_text_files_that_are_plainly_no_classes_are_refused(tmp_path, names):
    for number, name in enumerate(names):
        (tmp_path / name).write_text("\n".join(f"a {word(n)} {number}" for n in range(20)))
    with pytest.raises(lc.InputError, match="format='class_files'"):
        lc.RNNDataModule(tmp_path).setup()
    assert lc.RNNDataModule(tmp_path, format="class_files").num_classes == 2


def test_a_stored_run_keeps_its_splits_and_classes(tmp_path):
    rows = [
        (f"{word(n // 2)}{'!' * (n % 2)}", ("1", "1.0", "NULL")[n % 3], n // 4) for n in range(99)
    ]
    path = table(tmp_path, "text,label,user_id", rows)
    options = {"keep_together": "equal", "label_spelling": "exact", "group_column": False}
    then = lc.RNNDataModule(path, **options)
    now = lc.RNNDataModule(path)
    now.load_state_dict({"format_version": 2, "batch_size": 64})
    assert (texts(now), now.classes) == (texts(then), ["1", "1.0", "NULL"])
