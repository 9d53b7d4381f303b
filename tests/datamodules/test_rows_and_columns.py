"""`row_length`, `cost` and the columns of `from_datasets`."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

import lightning_collate as lc
from lightning_collate.datamodules.sample_values import read_values

from_datasets = lc.CollateDataModule.from_datasets
ROWS = [torch.full((n % 13 + 2,), n + 1) for n in range(60)]
RECORDS = [
    {
        "ids": [7] * (n % 5 + 1),
        "labels": [-100] + [3] * (n % 5),
        "kind": "ab"[n % 4 == 0],
        "w": n / 2,
    }
    for n in range(40)
]


def tracked(row, **options):
    padded = lc.pad(row, **options)
    return {"ids": padded, "segments": lc.track_batch(padded)}


@pytest.mark.filterwarnings("error:samples share rows")
@pytest.mark.parametrize(
    "options",
    [
        {"train_dataset": [tracked(row, multiple=8) for row in ROWS]},
        {
            "train_dataset": [{"ids": row} for row in ROWS],
            "collate_fn": lc.Collator({"ids": {"batch": "segments"}}),
        },
        {
            "train_dataset": ROWS,
            "sizes": len,
            "collate_fn": lambda rows: lc.collate(map(tracked, rows), row_length=32),
        },
    ],
    ids=["collate", "Collator", "own"],
)
def test_a_users_samples_share_rows_within_the_budget(options):
    batches = list(from_datasets(**options, row_length=32, max_tokens=128).train_dataloader())
    assert len(batches) == 4 and {batch["ids"].shape for batch in batches} <= {(4, 32), (3, 32)}
    found = [b["ids"][b["segments"] == n] for b in batches for n in range(b["segments"].max() + 1)]
    assert sorted(row.tolist() for row in found) == [row.tolist() for row in ROWS]


def test_truncated_samples_are_packed_by_what_is_left_of_them():
    samples = [tracked(row, max_length=2) for row in ROWS]
    loader = from_datasets(samples, row_length=8, batch_size=5).train_dataloader()
    assert [batch["ids"].count_nonzero() for batch in loader] == [40] * 3


@pytest.mark.parametrize("options", [{"row_length": 32}, {"cost": "summed"}])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_collator_that_pads_is_refused_before_the_first_step(options, batch_first):
    collator = partial(pad_sequence, batch_first=batch_first)
    datamodule = from_datasets(ROWS, collate_fn=collator, sizes=len, max_tokens=128, **options)
    with pytest.raises(lc.InputError, match="would break the budget"):
        datamodule.setup("fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": "summed"}, "have a padded field"),
        ({"row_length": 32, "collate_fn": lc.Collator({}, row_length=64)}, "break the budget"),
        ({"row_length": 32, "sizes": lambda sample: 2}, "one size for each padded field"),
        ({"row_length": 32, "pad_multiple": 8}, "do not go with"),
        ({"sizes": "idss"}, "no such column; did you mean ids"),
        ({"sizes": "ids", "length_fn": len}, "not both"),
        ({"weights": "ids"}, "holds sequences"),
        ({"weights": [1.0] * 59}, "59 values for 60 train samples"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises(lc.InputError, match=message):
        from_datasets([tracked(row) for row in ROWS], max_tokens=128, **options).setup("fit")


def test_rows_with_nothing_to_tell_the_samples_apart_get_a_warning():
    samples = [(lc.pad(row), lc.track_mask(row)) for row in ROWS]
    with pytest.warns(UserWarning, match="nothing in the batch tells them apart"):
        from_datasets(samples, row_length=32).setup("fit")


@pytest.mark.parametrize("wrap", [lc.chain, lc.pack])
def test_the_summed_rule_fills_the_budget_of_unpadded_fields(wrap):
    datamodule = from_datasets([wrap(row) for row in ROWS], max_tokens=128, cost="summed")
    tokens = [len(batch.data) for batch in datamodule.train_dataloader()]
    assert len(tokens) == 4 and max(tokens) <= 128 and sum(tokens) == sum(map(len, ROWS))


def test_a_run_that_had_no_rows_is_not_continued_with_them():
    samples = [tracked(row) for row in ROWS]
    loader = from_datasets(samples, batch_size=4).train_dataloader()
    next(iter(loader))
    with pytest.raises(lc.InputError, match="row_length changed from None to 32"):
        rows = from_datasets(samples, batch_size=4, row_length=32).train_dataloader()
        rows.load_state_dict(loader.state_dict())


def test_columns_reach_the_plan_through_the_splits_that_are_made():
    options = {
        "sizes": ["ids", "labels"],
        "labels": "kind",
        "loss_counts": "labels",
        "weights": "w",
    }
    datamodule = from_datasets(RECORDS, collate_fn=list, val_fraction=0.2, batch_size=4, **options)
    assert sorted(sample["kind"] for sample in datamodule.datasets["val"]) == list("aaaaaabb")
    loader = datamodule.train_dataloader()
    assert loader.plan.widths.shape == (2, 32)
    for batch in loader:
        assert loader.batch_info.step.units == sum(len(s["labels"]) - 1 for s in batch)
        assert all(sample["w"] for sample in batch)


def test_a_hugging_face_column_is_read_through_arrow(monkeypatch):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(RECORDS)
    columns = {"sizes": "ids", "loss_counts": "labels", "labels": "kind", "weights": "w"}
    tables = [table, table.shuffle(0).select(range(30)).with_format("torch"), Subset(table, [5, 2])]
    rows = [[each[n] for n in range(len(each))] for each in tables]
    with monkeypatch.context() as patch:
        patch.setattr("lightning_collate.datamodules.sample_values.read_each", None)
        found = [[read_values(t, name, option) for option, name in columns.items()] for t in tables]
    expected = [[read_values(r, name, option) for option, name in columns.items()] for r in rows]
    np.testing.assert_equal(found, expected)

    cut = table.with_transform(lambda batch: {"ids": [ids[:2] for ids in batch["ids"]]})
    assert read_values(cut, "ids", "sizes").max() == 2
    assert read_values(cut, "w", "weights").max() == 19.5
    with_gap = datasets.Dataset.from_dict({"ids": [[1], None, [1, 2]]})
    assert read_values(with_gap.select([2, 0]), "ids", "sizes").tolist() == [2, 1]
    with pytest.raises(lc.InputError, match="sample 1 has no value"):
        read_values(with_gap, "ids", "sizes")
