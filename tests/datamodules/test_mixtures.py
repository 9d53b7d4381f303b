"""Mixtures of indexed sources."""

import json
import logging
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import ConcatDataset

import lightning_collate as lc
from lightning_collate.loading.mixture import Mixture

from_datasets = lc.CollateDataModule.from_datasets


def source(number, count, shortest):
    rows = [[number] * (shortest + n % 5) for n in range(count)]
    return [{"ids": lc.pad(ids, value=-1), "row": (number, n)} for n, ids in enumerate(rows)]


SOURCES = {"web": source(0, 600, 2), "code": source(1, 300, 20), "math": source(2, 30, 8)}
SIZES = np.array([len(sample["ids"].obj) for rows in SOURCES.values() for sample in rows])


@pytest.mark.parametrize(
    "batching", [{"batch_size": 6}, {"max_tokens": 100}, {"batch_size": 2, "row_length": 48}]
)
@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_the_shares_come_out_as_asked_over_all_ranks(unit, batching):
    numbers = np.repeat([0, 1, 2], [600, 300, 30])
    amounts = SIZES if unit == "tokens" else np.ones(len(SIZES))
    roots = np.bincount(numbers, amounts) ** 0.5
    for asked, options in (
        ([0.25, 0.25, 0.5], {"weights": {"math": 2, "code": 1, "web": 1}}),
        ([0.5, 0, 0.5], {"weights": [3, 0, 3]}),
        (roots / roots.sum(), {"temperature": 2}),
    ):
        mixture = Mixture(SOURCES, unit=unit, **options)
        plans = [
            lc.BatchPlan(SIZES, weights=mixture, rank=rank, world_size=2, **batching)
            for rank in range(2)
        ]
        drawn = np.concatenate([batch for plan in plans for batch in plan])
        found = np.bincount(numbers[drawn], amounts[drawn])
        assert found / found.sum() == pytest.approx(asked, abs=0.01)
        assert len(list(plans[0])) == len(list(plans[1])) == len(plans[0])


def test_a_source_gives_every_sample_before_it_repeats_one():
    mixture = Mixture(SOURCES, [2, 1, 1])
    plan = lc.BatchPlan(len(mixture), weights=mixture, batch_size=4, steps_per_epoch=35)
    seen = np.zeros(len(mixture), int)
    for epoch in range(1, 13):
        plan.set_epoch(epoch - 1)
        np.add.at(seen, np.concatenate(list(plan)), 1)
        parts = np.split(seen, [600, 900])
        assert [part.sum() for part in parts] == [70 * epoch, 35 * epoch, 35 * epoch]
        assert all(np.ptp(part) <= 1 for part in parts)


class Seeing(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.rows += zip(*(column.tolist() for column in batch["row"]), strict=True)
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_the_shares_are_logged_and_survive_a_resume_that_cannot_change_them(tmp_path):
    def fit(name, weights=(1, 1, 2), ckpt_path=None, **limits):
        options = {"sizes": "ids", "batch_size": 8, "steps_per_epoch": 6, "val_fraction": 0.1}
        data = from_datasets(Mixture(SOURCES, weights), **options)
        logger, saver = CSVLogger(tmp_path, name, 0), lc.ExactCheckpoint(tmp_path / name)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = Trainer(max_epochs=2, logger=logger, callbacks=[saver], **quiet, **limits)
        trainer.fit(model := Seeing(), datamodule=data, ckpt_path=ckpt_path)
        return model.rows, {sample["row"] for sample in data.datasets["val"]}

    whole, held_out = fit("whole")
    assert Counter(number for number, _ in whole) == {0: 24, 1: 24, 2: 48}
    assert held_out and held_out.isdisjoint(whole)
    logged = np.genfromtxt(tmp_path / "whole/version_0/metrics.csv", delimiter=",", names=True)
    assert [share for share in logged["mixturesamplesmath"] if share >= 0] == [0.5, 0.5]
    last = tmp_path / "broken/last.ckpt"
    first = fit("broken", max_steps=8)[0]
    with pytest.raises(lc.InputError, match="the mixture's weights changed"):
        fit("other", (1, 1, 1), last)
    assert first + fit("broken", ckpt_path=last)[0] == whole


def test_a_task_mixes_paths_of_different_forms_and_new_weights_need_no_new_cache(tmp_path, caplog):
    rows = {
        "prose": [{"text": f"tale {n} " + "la " * 30} for n in range(40)],
        "sums": [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(200)],
    }
    for name, found in rows.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, found)))
    paths = {"prose": str(tmp_path / "prose.jsonl"), "sums": str(tmp_path / "sums.jsonl")}
    options = {"row_length": 16, "max_vocab_size": 270, "cache_dir": tmp_path / "cache"}
    for share in (0.2, 0.7):
        path = {"sources": paths, "weights": [share, 1 - share], "unit": "tokens"}
        data, tokens = lc.LanguageModelDataModule(path, **options), Counter()
        with caplog.at_level(logging.INFO), pytest.warns(UserWarning, match="check_model"):
            for _ in data.train_dataloader():
                indices = data.batch_info.indices
                for n, text in zip(
                    indices, data.texts_of("input.text", "train", indices), strict=True
                ):
                    tokens[text.startswith("tale")] += len(data.datasets["train"][n]["input_ids"])
        assert tokens[True] / tokens.total() == pytest.approx(share, abs=0.02)
        assert f"prose {tokens[True] / tokens.total():.1%}" in caplog.text
    assert len(list((tmp_path / "cache/data").glob("*/"))) == 1


def test_a_task_keeps_the_shares_of_ready_datasets():
    texts = {name: [(f"{name} {n}", name) for n in range(k)] for name, k in (("a", 5), ("b", 95))}
    tensors = {name: [(torch.ones(2), int(name == "b"))] * len(texts[name]) for name in texts}
    for sources in (texts, tensors):
        options = {"batch_size": 10, "val_fraction": 0, "test_fraction": 0}
        data = lc.RNNDataModule(train_dataset=Mixture(sources, [4, 1]), **options)
        assert torch.cat([y for _, y in data.train_dataloader()]).bincount().tolist() == [80, 20]


EVEN = Mixture(SOURCES, [1, 1, 1])
REFUSED = {
    "for each of": lambda: Mixture(SOURCES, [1, 2]),
    "did you mean web": lambda: Mixture(SOURCES, {"webs": 1}),
    "0 or more": lambda: Mixture(SOURCES, [1, -1, float("nan")]),
    "not both": lambda: Mixture(SOURCES, [1, 1, 1], temperature=2),
    "above 0": lambda: Mixture(SOURCES, temperature=0),
    "tokens need sizes": lambda: from_datasets(Mixture(SOURCES, unit="tokens")).setup(),
    "'none' has no training": lambda: from_datasets(
        Mixture({"a": [1], "none": []}, [1, 1])
    ).setup(),
    "sets the shares": lambda: from_datasets(EVEN, weights=lambda _: 1).setup(),
    "would lose its shares": lambda: from_datasets(ConcatDataset([EVEN])).setup(),
    "weights=mixture": lambda: lc.PlannedLoader(EVEN, lc.BatchPlan(SIZES, batch_size=2)),
    "only a task reads paths": lambda: from_datasets(Mixture({"a": "a.jsonl"})).setup(),
    "is for training": lambda: lc.RNNDataModule("a", val_path=Mixture({"a": "b"})),
    "has no key web": lambda: lc.RNNDataModule({"web": "a.jsonl"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mixture_that_could_not_have_its_shares_is_refused(message):
    with pytest.raises(lc.InputError, match=message):
        REFUSED[message]()
