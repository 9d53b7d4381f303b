import json

import numpy as np
import pytest
import torch
from lightning import Trainer
from readers.cases import ways_out
from readers.reading import one_file, read, rows

from lightning_collate import MixUpDataModule, RNNClassifier, RNNDataModule
from lightning_collate.readers.text import open_sequences


def as_json(*labels):
    return "\n".join(
        json.dumps({"text": t, "labels": y}) for t, y in zip("xyz", labels, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'text,label\nx,"0, 2"\ny,1\nz,\n', {}),
        ("a.csv", "text,label\nx,0|2\ny,1|1\nz,\n", {}),
        ("a.csv", "text,label\nx,\"['0', '2']\"\ny,[1]\nz,[]\n", {}),
        ("a.csv", "text,label\nx,\"('0', '2')\"\ny,\"(1,)\"\nz,()\n", {}),
        ("a.csv", 'text,label\nx,"[1, 0, 1]"\ny,"[0, 1, 0]"\nz,"[0, 0, 0]"\nw,\n', {}),
        ("a.csv", "text,label\nx,[1. 0. 1.]\ny,[0. 1. 0.]\nz,[0. 0. 0.]\n", {}),
        ("a.csv", "text,label\nx,0 2\ny,1\nz,\n", {"multi_label": " "}),
        (
            "a.tsv",
            "1\t0\tTrue\tx\n0\t1\t0\ty\n0\t0\t0\tz\n",
            {"label_column": [0, 1, 2], "text_column": 3},
        ),
        ("a.jsonl", as_json([0, 2], [1], []), {}),
        ("a.jsonl", as_json([1, 0, 1], [0, 1, 0], [0, 0, 0]), {}),
        ("a.txt", "__label__0 __label__2 x\n__label__1 y\nz\n", {}),
    ],
)
def test_every_form_gives_the_same_labels(tmp_path, name, content, options):
    found = rows(
        open_sequences, one_file(tmp_path, name, content), **{"multi_label": True} | options
    )
    assert found == [("x", ("0", "2")), ("y", ("1",)), ("z", ())]


def test_lists_are_refused_with_the_option_that_reads_them(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=[[1, 0, 1], [0, 1, 0], [0, 0, 0]])
    for path in (one_file(tmp_path, "a.jsonl", as_json([0, 2], [1], [])), tmp_path / "a.npz"):
        [data] = ways_out(RNNDataModule, "several", path=path, val_fraction=0, test_fraction=0)
        assert [y.tolist() for _, y in data.datasets["train"]] == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_a_model_learns_several_labels():
    rng, words = np.random.default_rng(0), np.array(["red", "big", "old"])
    picks = [words[flags].tolist() for flags in rng.random((200, 3)) < 0.5]
    samples = [(" ".join([*chosen, f"thing{n}"]), chosen) for n, chosen in enumerate(picks)]
    data = RNNDataModule(train_dataset=samples, multi_label=True, batch_size=16, min_frequency=2)
    torch.manual_seed(0)
    model = RNNClassifier(**data.data_info, hidden_size=16, lr=0.02, warmup_steps=1)
    trainer = Trainer(max_epochs=4, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(model, data)
    [scores] = trainer.test(model, data, verbose=False)
    assert scores["test/micro_f1"] > 0.95 and scores["test/accuracy"] > 0.9
    answers = data.decode_predictions(torch.cat(trainer.predict(model, data)))
    assert answers[0] == data.describe_sample("test", 0)[1]


def test_mixup_mixes_the_labels_as_it_mixes_the_images():
    flags = torch.tensor([[1.0, 1], [0, 1], [0, 0], [1, 0]])
    samples = [(row[:, None, None].expand(2, 4, 4), row) for row in flags]
    data = MixUpDataModule(train_dataset=samples, multi_label=True, soft_labels=True, alpha=5.0)
    images, targets = next(iter(data.train_dataloader()))
    torch.testing.assert_close(images.mean((2, 3)), targets)
    assert data.data_info["num_classes"] == 2 and (targets % 1).any()


@pytest.mark.parametrize(("zero", "dropped"), [("0", 2), ("", 1)])
def test_rows_of_flags_that_were_never_labelled_are_dropped(tmp_path, zero, dropped):
    path = one_file(tmp_path, "a.csv", f"text,a,b\nx,1,{zero}\ny,-1,-1\nz,,\n")
    splits, notes = read(open_sequences, path, label_column=["a", "b"], multi_label=True)
    assert notes.dropped == {"blank label": dropped} and len(splits["train"]) == 3 - dropped


@pytest.mark.parametrize(("separator", "faults"), [(True, 1), (" ", 0)])
def test_cells_that_never_split_are_a_fault(tmp_path, separator, faults):
    path = one_file(tmp_path, "a.csv", "text,label\n" + "x,haze road\ny,haze\n" * 10)
    notes = read(open_sequences, path, multi_label=separator)[1]
    assert sum("has two labels" in doubt for doubt in notes.faults) == faults
