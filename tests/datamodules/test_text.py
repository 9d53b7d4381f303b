import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import unpack_sequence
from toys import make_trainer

import lightning_collate as lc
from lightning_collate.storage.vocabulary import TextOptions, Vocabulary

PAIRS = [("Go!", "Va !"), ("I like <pad> tea.", "J'aime le thé </s>."), ("We try.", "我们来试试。")]


def trained(kind, texts):
    return Vocabulary(TextOptions(kind, 1000, 1, False, None).fit(texts))


@pytest.mark.parametrize("kind", ["chars", "words", "bpe"])
@given(
    words=st.lists(st.sampled_from(["<pad>", "</s>", "l'été,", "试试", "a.b", "🙂"]), min_size=1)
)
def test_text_comes_back_and_never_becomes_a_marker(kind, words):
    text = " ".join(words)
    vocabulary = trained(kind, [text])
    ids, _ = vocabulary.encode([text])
    assert (vocabulary.pad_id, vocabulary.sos_id, vocabulary.eos_id) == (0, 1, 2)
    assert ids.values.min() > 3 and vocabulary.decode([ids[0].tolist()]) == [text]


@pytest.mark.parametrize("kind", ["chars", "words", "bpe"])
def test_ties_in_frequency_give_the_same_ids_in_any_order(kind):
    texts = ["pear", "plum", "lime"]
    assert trained(kind, texts).tokenizer.to_str() == trained(kind, texts[::-1]).tokenizer.to_str()


def test_a_script_without_spaces_is_split_into_characters():
    assert trained("words", ["我们来试试。"]).encode(["来我们"])[0].lengths.tolist() == [3]


def test_seq2seq_batches_have_their_markers_and_the_vocabulary_is_the_training_splits():
    datamodule = lc.Seq2SeqDataModule(
        train_dataset=PAIRS, val_dataset=[("Go zebra!", "Va")], tokenizer="words"
    )
    (x, y), targets = next(iter(datamodule.train_dataloader()))
    assert x.dtype == y.dtype == torch.int64 and targets is y
    assert (x[:, 0] == 1).all() and not (y == 1).any()
    assert all(row[row != 0][-1] == 2 and (row == 2).sum() == 1 for row in [*x, *y])
    order = datamodule.batch_info.indices
    assert datamodule.decode(y.tolist()) == [PAIRS[index][1] for index in order]
    assert datamodule.decode([datamodule.datasets["val"][0][0].tolist()]) == ["Go<unk>!"]


def test_a_cut_keeps_eos_and_references_stay_whole():
    datamodule = lc.Seq2SeqDataModule(
        train_dataset=PAIRS, val_fraction=0, test_fraction=0, max_length=3
    )
    x, y = datamodule.datasets["train"][1]
    assert len(x) == len(y) == 3 and x[-1] == y[-1] == 2
    assert datamodule.references("train", [1]) == [PAIRS[1][1]]


def test_a_pretrained_tokenizer_without_pad_gets_one(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<|endoftext|>": 1, "b": 2}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_padding(pad_id=1, pad_token="<|endoftext|>")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pairs = [("a b", "b"), ("b", "a a")]
    datamodule = lc.Seq2SeqDataModule(train_dataset=pairs, val_dataset=pairs, tokenizer=tmp_path)
    pad, eos = datamodule.pad_id, datamodule.eos_id
    assert eos == 1 and 2 < pad < datamodule.vocab_size
    assert sorted(next(iter(datamodule.val_dataloader()))[1].tolist()) == [
        [0, 0, eos],
        [2, eos, pad],
    ]


def test_the_budget_counts_markers_and_rounding():
    datamodule = lc.Seq2SeqDataModule(max_tokens=200, pad_multiple=8)
    for (x, y), _ in datamodule.train_dataloader():
        assert x.shape[1] % 8 == y.shape[1] % 8 == 0 and x.numel() + y.numel() <= 200


def test_labels_stay_with_their_texts_under_one_map_for_all_splits(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\naaa,NA\nb,007\ncc,10\n")
    (tmp_path / "val.csv").write_text("text,label\nccc,10\nab,9\n")
    datamodule = lc.RNNDataModule(tmp_path, tokenizer="chars", label_spelling="exact")
    assert datamodule.classes == ["007", "9", "10", "NA"] and list(datamodule.datasets) == [
        "train",
        "val",
    ]
    sequences, labels = next(iter(datamodule.train_dataloader()))
    texts = datamodule.tokenizer.decode_batch([row.tolist() for row in unpack_sequence(sequences)])
    names = [datamodule.classes[label] for label in labels]
    assert dict(zip(texts, names, strict=True)) == {"aaa": "NA", "b": "007", "cc": "10"}


def test_series_are_standardised_by_the_training_split_and_gaps_are_filled(tmp_path, caplog):
    header = "@problemName a\n@univariate true\n@classLabel true a b\n@data\n"
    (tmp_path / "a_TRAIN.ts").write_text(header + "1,3:a\n1,?,3:b\n")
    (tmp_path / "a_TEST.ts").write_text(header + "4:b\n")
    with caplog.at_level("INFO", "lightning_collate"):
        datamodule = lc.RNNDataModule(tmp_path, val_fraction=0)
        assert datamodule.data_info == {"num_classes": 2, "vocab_size": None, "feature_size": 1}
    assert datamodule.datasets["train"][1][0].tolist() == [[-1], [0], [1]]
    assert datamodule.datasets["test"][0][0].tolist() == [[2]]
    assert "filled 1 missing" in caplog.text


def test_balanced_classes_are_drawn_evenly():
    samples = [([4] * (1 + n % 9), int(n < 50)) for n in range(1000)]
    loader = lc.RNNDataModule(train_dataset=samples, balance_classes=True).train_dataloader()
    assert torch.cat([y for _, y in loader]).float().mean().item() == pytest.approx(0.5, abs=0.06)


def test_an_empty_row_is_named_at_setup():
    samples = [(np.ones((n, 2), np.float32), 0) for n in (2, 0, 1)]
    with pytest.raises(lc.InputError, match="train sample 1 is empty"):
        lc.RNNDataModule(train_dataset=samples).setup("fit")


def test_a_hugging_face_dataset_trains():
    from datasets import Dataset

    dataset = Dataset.from_dict({"text": [f"a {n}" for n in range(30)], "label": ["x", "y"] * 15})
    for datamodule in (lc.RNNDataModule(dataset), lc.RNNDataModule(train_dataset=dataset)):
        trainer = make_trainer(max_epochs=1)
        trainer.fit(lc.RNNClassifier(**datamodule.data_info), datamodule)
        assert datamodule.classes == ["x", "y"] and "val/accuracy" in trainer.callback_metrics


def test_a_subclass_that_loads_its_own_data_describes_that_data():
    class Own(lc.RNNDataModule):
        def load_datasets(self):
            return {"train": [(torch.rand(n + 1, 3), n) for n in range(7)]}

    assert Own().data_info == {"num_classes": 7, "vocab_size": None, "feature_size": 3}


@pytest.mark.parametrize(
    "new", ["id,comment,Verse\n1,fine,a rose\n", "verse\na rose\n", "a rose\n"]
)
def test_prediction_reads_the_column_that_was_trained_on(tmp_path, new):
    rows = "".join(f"line number {n},{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "data.csv").write_text("verse,label\n" + rows)
    (tmp_path / "new.csv").write_text(new)
    datamodule = lc.RNNDataModule(tmp_path / "data.csv")
    datamodule.use_schema(datamodule.data_schema, inputs=tmp_path / "new.csv")
    assert len(datamodule.datasets["predict"]) == 1
    assert datamodule.texts_of("input.text", "predict", [0]) == ["a rose"]
