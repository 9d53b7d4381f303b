"""Texts or numeric series, with a class each -> `(PackedSequence, labels)`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_collate import InputError, Notes, Record, Source, pad_and_pack
from lightning_collate.core.sequences import PackedBatch
from lightning_collate.datamodules.classes import class_labels, ready_labels
from lightning_collate.datamodules.rnn.sample import write_requests
from lightning_collate.datamodules.rnn.series import as_series, fit_series, standardised
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.datamodules.text import MOST_ROWS_TO_FIT, TextDataModule
from lightning_collate.options import with_options
from lightning_collate.readers.records import Column
from lightning_collate.readers.text import open_sequences
from lightning_collate.readers.tables.table import cell_text
from lightning_collate.readers.series import read_series
from lightning_collate.storage.flat import FlaggedDataset, FlatDataset
from lightning_collate.storage.labels import RecordLabels
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import PreparedData, Schema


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

    def check_options(self) -> None:
        super().check_options()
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
        source: Source[Any] = open_sequences(path, self.read_options)
        # Labels are read as text, in which a config's True is `true`.
        stated = [cell_text(name, "class_names", "class_names") for name in self.class_names or ()]
        return replace(source, classes=list(dict.fromkeys(stated + source.classes)))

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        if "tokenizer" in self.data_schema:
            return super().read_inputs(inputs, notes)
        if isinstance(inputs, Path):
            series: Any = read_series(inputs, self.read_options, notes)
        else:
            series = (as_series(values, f"input {n}") for n, values in enumerate(inputs))
        return (Record(values, "", where) for values, where in series)

    def record_labels(self, record: Record) -> RecordLabels:
        return class_labels(record, self.multi_label)

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        if not isinstance(records[0].input, str):
            return fit_series(records)
        return self._fitted((r.input, r.where) for r in spread(records, MOST_ROWS_TO_FIT))

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        if isinstance(records[0].input, str):
            texts = [self._bounded(record.input, record.where) for record in records]
            return self._tokenised("input", texts, schema, notes)
        return {"input": [standardised(r, schema, self.max_length, notes) for r in records]}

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
        if isinstance(batch, PackedBatch) and device.type == "cuda":
            # Lightning copies only plain tensors without blocking.
            sequences: Any = batch.sequences  # torch's stub has no form for these arguments
            batch = batch._replace(sequences=sequences.to(device, non_blocking=True))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)
