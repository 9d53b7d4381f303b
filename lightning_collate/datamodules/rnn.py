"""Texts or numeric series, with a class each -> `(PackedSequence, labels)`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_collate import InputError, Notes, Record, Source, pad_and_pack
from lightning_collate.core.arrays import is_async
from lightning_collate.core.sequences import PackedBatch
from lightning_collate.datamodules.generated_texts import write_requests
from lightning_collate.datamodules.sample_values import class_labels, read_each, ready_labels
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.datamodules.text import MOST_ROWS_TO_FIT, TextDataModule
from lightning_collate.readers.records import Column
from lightning_collate.readers.series import read_series
from lightning_collate.readers.tables.table import cell_text
from lightning_collate.readers.text import open_sequences
from lightning_collate.storage.flat import FlaggedDataset, FlatDataset
from lightning_collate.storage.labels import RecordLabels
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import PreparedData, Schema

MOST_VALUES_TO_FIT = 10**7


@with_options
class RNNDataModule(TextDataModule):
    """Sequence classification: batches of `(PackedSequence, int64 labels (B,))`, 64 by default.

    Ready Datasets hold `(text or ids or (T, C) series, class)`. It takes the options of
    `TaskDataModule` and `CollateDataModule` too.

    Args:
        tokenizer: `words` (the default), `chars`, `bpe`, a `tokenizer.json` or a hub name.
        max_vocab_size: Of a tokenizer that we train; 30,000 by default.
        min_frequency: Rarer words become unknown.
        lowercase: For a tokenizer that we train.
        max_length: Longer rows are cut at their end, and counted.
        delimiter: Of a table, where it is not recognised.
        header: Whether a table has one, where that is not recognised.
        streaming: Train on JSON Lines or Parquet shards where they lie, with no local copy.
        head_rows: With `streaming`, the rows that are read first, to fit to and to hold out from.
        text_column: Its name or number, or a list of columns to join.
        label_column: Its name or number, or a list of columns that each flag a class.
        label_separator: Keep the part of each label before this.
        multi_label: A sample has any number of labels, and its target is a float32 0 or 1 for each
            class. A text is the separator between the labels in a cell.
        class_names: These classes come first, in this order, whether or not the data has them. A
            stream needs them where its head may lack a class.

    Raises:
        InputError: For data that cannot be read, or an empty sequence.

    >>> rows = [(torch.tensor([4, 5, 6]), 1), (torch.tensor([7]), 0)]
    >>> sequences, labels = next(iter(RNNDataModule(val_dataset=rows).val_dataloader()))
    >>> sequences.batch_sizes.tolist(), labels.tolist()
    ([2, 1, 1], [0, 1])
    """

    default_batch_size = 64
    default_tokenizer = "words"
    default_vocab_size = 30_000

    text_column: Column = None
    label_column: Column = None
    label_separator: str | None = None
    multi_label: bool | str = False
    class_names: Sequence[str | int] | None = None

    def _check_options(self) -> None:
        super()._check_options()
        names = self.class_names
        if names is not None and (isinstance(names, str) or not isinstance(names, Sequence)):
            raise InputError(f"class_names must be a list, not {names!r}")
        if names is not None and self.path is None:
            raise InputError("class_names has an effect only with path")

    @property
    def data_info(self) -> dict[str, Any]:
        schema = self.data_schema
        features = len(schema["mean"]) if "mean" in schema else schema.get("feature_size")
        sizes = {"vocab_size": self.vocab_size, "feature_size": features}
        several = {"multi_label": True} if self.multi_label else {}
        return {"num_classes": self.num_classes} | sizes | several

    def write_sample(self, folder: Path) -> Path:
        return write_requests(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        source: Source[Any] = open_sequences(path, self._read_options)
        # Labels are read as text, in which a config's True is `true`.
        stated = [cell_text(name, "class_names", "class_names") for name in self.class_names or ()]
        return replace(source, classes=list(dict.fromkeys(stated + source.classes)))

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        if "tokenizer" in self.data_schema:
            return super().read_inputs(inputs, notes)
        if isinstance(inputs, Path):
            series: Any = read_series(inputs, self._read_options, notes)
        else:
            series = (_as_series(values, f"input {n}") for n, values in enumerate(inputs))
        return (Record(values, "", where) for values, where in series)

    def record_labels(self, record: Record) -> RecordLabels:
        return class_labels(record, self.multi_label)

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        if not isinstance(records[0].input, str):
            return _fit_series(records)
        return self._fitted((r.input, r.where) for r in spread(records, MOST_ROWS_TO_FIT))

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        if isinstance(records[0].input, str):
            texts = [self._bounded(record.input, record.where) for record in records]
            return self._tokenised("input", texts, schema, notes)
        return {"input": [_standardised(r, schema, self.max_length, notes) for r in records]}

    def make_dataset(self, data: PreparedData, split: str) -> Any:
        if self.multi_label:
            return FlaggedDataset(data.store, split, len(data.schema["classes"]), *data.fields)
        return super().make_dataset(data, split)

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        first = torch.as_tensor(next(iter(datasets.values()))[0][0])
        if first.is_floating_point():
            return super().infer_schema(datasets) | {"feature_size": first[0].numel()}
        ids = [read_each(d, lambda s: int(torch.as_tensor(s[0]).max())) for d in datasets.values()]
        return super().infer_schema(datasets) | {"vocab_size": max(map(max, ids)) + 1}

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return pad_and_pack

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, FlatDataset):
            return super().sample_sizes(dataset, split)
        lengths = read_each(dataset, lambda sample: len(sample[0]))
        if 0 in lengths:
            raise InputError(f"{split} sample {lengths.index(0)} is empty, and cannot be packed")
        return lengths

    def sample_labels(self, dataset: Any, split: str) -> Any:
        stored = super().sample_labels(dataset, split)
        return ready_labels(dataset, self.multi_label) if stored is None else stored

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, PackedBatch) and is_async(device):
            # Lightning copies only plain tensors without blocking.
            sequences: Any = batch.sequences  # torch's stub has no form for these arguments
            batch = batch._replace(sequences=sequences.to(device, non_blocking=True))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)


def _fit_series(records: Sequence[Record]) -> Schema:
    channels, total = records[0].input.shape[1], 0
    for record in records:
        _require_channels(record, channels)
        total += record.input.size
    some = spread(records, max(1, MOST_VALUES_TO_FIT * len(records) // total))
    known = np.ma.masked_invalid(np.concatenate([r.input for r in some]).astype(np.float64))
    mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    return {"mean": mean, "std": np.where(std > 0, std, 1)}


def _standardised(record: Record, schema: Schema, max_length: int | None, notes: Notes) -> Any:
    """By the training split. A missing value becomes its channel's mean."""
    if "mean" not in schema:
        raise InputError("the checkpoint was not trained on files of numeric series, as these are")
    _require_channels(record, len(schema["mean"]))
    values = (record.input[:max_length] - schema["mean"]) / schema["std"]
    missing = int(np.isnan(values).sum())
    notes.count("filled {} missing value(s) with their channel's training mean", missing)
    notes.count(f"cut {{}} series to max_length={max_length}", len(values) < len(record.input))
    return np.nan_to_num(values).astype(np.float32)


def _as_series(values: Any, where: str) -> tuple[np.ndarray, str]:
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{where} must be numbers shaped (steps, channels)")
    return array.astype(np.float32).reshape(len(array), -1), where


def _require_channels(record: Record, channels: int) -> None:
    if record.input.shape[1] != channels:
        raise InputError(
            f"{record.where}: {record.input.shape[1]} channel(s), where the training series have "
            f"{channels} channels"
        )
