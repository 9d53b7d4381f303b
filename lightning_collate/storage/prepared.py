"""A task's data once it has been read, split and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.loading.datasets import by_sample, leaves
from lightning_collate.readers.records import Finding
from lightning_collate.storage.flat import FlatDataset, Store

Schema = dict[str, Any]  # what training fixes about the data: JSON values, kept in checkpoints


@dataclass(frozen=True)
class PreparedData:
    """What `TaskDataModule.prepared_data` gives. All of it comes from the cache.

    Attributes:
        store: `store.array(name)` and `store.ragged(name)` are a column, over all splits.
        splits: The names of the splits that have samples.
        schema: `classes`, and what `fit_schema` returned.
        fields: The numeric columns that make a sample, in order.
        format: How the files were read.
        notes: `choices` that reading made, `dropped` counts by reason, their `places`, and the
            `unused` files by reason.
        findings: What the checks found: each a `text`, and whether it `stops` a run.
        stored_classes: The classes as the files hold them: numbers, if only metadata names them.
        training_digest: Changes when the training samples do.
        held_out_digest: Changes when the validation or test samples that the files state do.
        is_split_by_group: Whether the splits that we made keep groups together.

    >>> from lightning_collate import RNNDataModule
    >>> rows = [("hello", "greeting"), ("bye", "parting")]
    >>> data = RNNDataModule(train_dataset=rows, val_dataset=rows).prepared_data
    >>> data.texts("input.text", "val", [1]), data.labels("val").tolist()
    (['bye'], [0, 1])
    """

    store: Store
    splits: list[str]
    schema: Schema
    fields: list[str]
    format: str
    notes: dict[str, Any]
    training_digest: str
    findings: Sequence[Finding] = ()
    stored_classes: Sequence[str] = ()
    held_out_digest: str = ""
    is_split_by_group: bool = False

    def __post_init__(self) -> None:
        # The cache holds each finding as a list.
        object.__setattr__(self, "findings", [Finding(*finding) for finding in self.findings])

    @property
    def warnings(self) -> list[str]:
        """The findings' texts, as the run's one warning and `metrics.json` give them."""
        return [str(finding.text) for finding in self.findings]

    def rows(self, split: str) -> np.ndarray:
        """The store's row for each sample of a split."""
        return self.store.array(f"rows.{split}")

    def held_out_ids(self) -> dict[str, np.ndarray]:
        """Hashes of the groups, or else the inputs, of each split that we held out."""
        names = {split: f"keys.held_out.{split}" for split in self.splits}
        return {
            s: self.store.array(name) for s, name in names.items() if name in self.store.layouts
        }

    def dataset(self, split: str) -> FlatDataset:
        """A split whose samples are tuples of `fields`."""
        return FlatDataset(self.store, split, *self.fields)

    def texts(self, name: str, split: str, indices: Sequence[int]) -> list[str] | None:
        """A text column at these samples of a split, or `None` if there is no such column."""
        if name not in self.store.layouts:
            return None
        column = self.store.ragged(name)
        return [column.text(row) for row in self.rows(split)[list(indices)]]

    def labels(self, split: str) -> np.ndarray:
        """Every class id of a split. Those of samples with several labels lie end to end."""
        if self.store.is_ragged("labels"):
            return self.store.ragged("labels").gather(self.rows(split)).values
        return self.store.array("labels")[self.rows(split) if self.schema["classes"] else []]


def record_numbers(dataset: Any, records: int) -> np.ndarray:
    """For each sample of a split with so many records, the place of the one that it came from."""

    def own_numbers(leaf: Any) -> np.ndarray | None:
        if hasattr(leaf, "record_numbers"):
            return leaf.record_numbers
        return np.arange(records) if len(leaf) == records else None

    numbers = getattr(dataset, "record_numbers", None)
    if numbers is None:
        numbers = by_sample(leaves(dataset), own_numbers)
    if numbers is None:  # Parts that each hold some of the records, in order.
        numbers = own_numbers(dataset)
    if numbers is None:
        raise InputError(
            f"a stream or a mixture must know each sample's record, and {type(dataset).__name__} "
            f"has {len(dataset)} samples for {records}: give it an array `record_numbers`"
        )
    return numbers
