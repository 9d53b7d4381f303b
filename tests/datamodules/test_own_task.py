"""A task written on the public hooks alone."""

import json

import numpy as np
import pytest
import torch
from own_tasks import Tagged, write_tagged
from processes import cli

import lightning_collate as lc


@pytest.fixture
def sentences(tmp_path):
    return write_tagged(tmp_path / "tagged.txt")


def test_each_word_keeps_its_tag_and_padding_is_ignored(sentences):
    datamodule = Tagged(sentences, batch_size=8, group=False)
    assert datamodule.classes == ["LONG", "SHORT"]
    assert {split: len(rows) for split, rows in datamodule.datasets.items()}.keys() == {
        "train",
        "val",
        "test",
    }
    words = np.array(["", *datamodule.data_schema["words"]])
    for ids, tags in datamodule.train_dataloader():
        expected = np.where(np.char.str_len(words[ids]) > 3, 0, 1)
        assert tags.tolist() == np.where(ids > 0, expected, -100).tolist()


def test_it_is_read_once_until_its_data_settings_or_code_change(sentences, monkeypatch):
    class Shouting(Tagged):
        def __init__(self, path, upper=False, **options):
            super().__init__(path, **options)
            self.upper = upper

    def folder(datamodule):
        return datamodule.prepared_data.store.folder

    first = folder(Shouting(sentences))
    with monkeypatch.context() as unusable:
        unusable.setattr(Tagged, "encode_records", None)
        assert folder(Shouting(sentences, batch_size=3, num_workers=1)) == first
    assert len({first, folder(Shouting(sentences, upper=True)), folder(Tagged(sentences))}) == 3
    with monkeypatch.context() as edited:
        edited.setattr("inspect.getsource", lambda module: "other code")
        assert folder(Shouting(sentences)) != first
    sentences.write_text(sentences.read_text() + "goat/LONG\n")
    assert folder(Shouting(sentences)) != first


def test_the_app_inspects_trains_and_predicts_sequences_of_tags(sentences, tmp_path):
    (tmp_path / "datamodule").mkdir()
    (tmp_path / "datamodule/tags.yaml").write_text("defaults: [task]\n_target_: own_tasks.Tagged\n")
    run = [f"--config-dir={tmp_path}", "datamodule=tags", "+model._target_=own_tasks.Tagger"]
    run += [f"datamodule.path={sentences}", f"output_dir={tmp_path}"]
    assert "Dropped 1: a word has no tag" in cli(*run, "mode=inspect").succeeded().output
    facts = json.loads((tmp_path / "inspect.json").read_text())
    assert facts["lengths"]["train"]["input"]["max"] == 6
    assert sum(sum(counts.values()) for counts in facts["class_counts"].values()) == 210
    cli(*run).succeeded()
    (tmp_path / "new.txt").write_text("a/? horse/?\nox/?\n")
    best = f"ckpt_path={tmp_path}/checkpoints/best.ckpt"
    cli(*run, "mode=predict", best, f"input={tmp_path}/new.txt").succeeded()
    lines = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
    assert [line["prediction"] for line in lines] == [["SHORT", "LONG"], ["SHORT"]]


class Given(lc.TaskDataModule):
    """Encodes its records as `encode` says."""

    def __init__(self, records, encode):
        super().__init__(train_dataset=records, val_fraction=0, test_fraction=0, group=False)
        self.encode = encode

    def encode_records(self, records, schema, notes):
        return self.encode(records)


def test_a_real_valued_target_is_a_column_and_no_class():
    def encode(records):
        return {"input": [r.input for r in records], "target": [r.target for r in records]}

    datamodule = Given([lc.Record([1, 2], 0.5), lc.Record([3], 1.5)], encode)
    inputs, targets = next(iter(datamodule.train_dataloader()))
    assert datamodule.classes == [] and targets.dtype == torch.float32
    assert dict(zip(targets.tolist(), inputs.tolist(), strict=True)) == {0.5: [1, 2], 1.5: [3, 0]}


@pytest.mark.parametrize(
    ("targets", "columns", "message"),
    [
        (["a", ["b"]], {"input": [1, 2]}, "sample 1 has a sequence of labels, and earlier"),
        (["a", "b"], {"input": [1]}, "gave 1 input for 2 rows"),
        (["a", "b"], {"keys": [1, 2]}, "cannot call a column 'keys'"),
        (["a", "b"], {"input": [np.ones((2, 3)), np.ones((2, 4))]}, "train sample 1.* has shape"),
    ],
)
def test_a_faulty_hook_is_named(targets, columns, message):
    records = [lc.Record(str(n), target) for n, target in enumerate(targets)]
    with pytest.raises(lc.InputError, match=message):
        Given(records, lambda _: columns).setup()


def test_a_record_of_another_split_is_counted_and_never_moved_into_this_one(tmp_path, caplog):
    class Marked(Tagged):
        def read_records(self, path, notes):
            for n, record in enumerate(super().read_records(path, notes)):
                yield record._replace(split="test" if n < 10 else "train")

    file = write_tagged(tmp_path / "a.txt")
    assert len(Marked(file).datasets["test"]) == 10
    datamodule = Marked(file, test_path=file, val_fraction=0, shared_inputs="keep")
    assert [len(rows) for rows in datamodule.datasets.values()] == [50, 10]
    assert "dropped 50: in the test data, but of the train split" in caplog.text


def test_tags_aligned_with_subwords_are_padded_as_ignored(sentences):
    class Halves(Tagged):
        def encode_records(self, records, schema, notes):
            number = schema["classes"].index
            tags = [[n for tag in r.target for n in (number(tag), -100)] for r in records]
            return {"input": [[1] * len(row) for row in tags], "target": tags}

    for ids, tags in Halves(sentences, group=False).train_dataloader():
        assert (ids == 0).any() and (tags[ids == 0] == -100).all()
    with pytest.raises(lc.InputError, match="has the tag -100"):
        _ = Tagged(train_dataset=[("a ox", [0, -100])]).classes


@pytest.mark.parametrize("rounding", [{"pad_multiple": 8}, {"pad_widths": [8]}])
def test_the_default_collator_pads_as_the_plan_counts(sentences, rounding):
    batches = Tagged(sentences, **rounding).train_dataloader()
    assert {field.shape[1] for batch in batches for field in batch} == {8}


@pytest.mark.parametrize("counts", [None, True])
def test_tags_count_toward_the_budget_only_if_asked(sentences, counts):
    batches = Tagged(sentences, max_tokens=60, count_tags=counts).train_dataloader()
    assert 30 < max(ids.numel() + bool(counts) * tags.numel() for ids, tags in batches) <= 60


def test_the_cache_follows_a_class_attribute_that_the_source_does_not_show(sentences):
    class Constant(Tagged):
        def encode_records(self, records, schema, notes):
            return {"input": [[self.token] * len(record.input) for record in records]}

    for Constant.token in (1, 2):
        assert Constant(sentences).datasets["train"][0][0][0] == Constant.token


def test_a_doubt_from_encoding_reaches_the_warning(sentences):
    class Doubting(Tagged):
        def encode_records(self, records, schema, notes):
            notes.warn("some words look odd")
            return super().encode_records(records, schema, notes)

    assert "some words look odd" in Doubting(sentences).prepared_data.warnings
