"""Texts or numeric series, with a class each -> `(PackedSequence, labels)`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_collate.core.batches import PackedBatch
from lightning_collate.core.sequences import pad_and_pack
from lightning_collate.datamodules.sequence_codecs import SeriesCodec, TextCodec
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.datamodules.text import TextDataModule
from lightning_collate.errors import InputError
from lightning_collate.readers.records import LabelledSeries, LabelledText, Notes, Source
from lightning_collate.readers.sequences import open_sequences
from lightning_collate.readers.unlabelled import read_series
from lightning_collate.storage.flat import FlatDataset, Store
from lightning_collate.storage.prepare import Codec, Schema


class RNNDataModule(TextDataModule):
    """Sequence classification. Ready Datasets hold `(text or ids or (T, C) series, class)`.

    >>> rows = [(torch.tensor([4, 5, 6]), 1), (torch.tensor([7]), 0)]
    >>> sequences, labels = next(iter(RNNDataModule(val_dataset=rows).val_dataloader()))
    >>> sequences.batch_sizes.tolist(), labels.tolist()
    ([2, 1, 1], [0, 1])
    """

    _task = "rnn"
    _text_record = LabelledText
    _default_batch_size = 64
    _default_tokenizer = "words"
    _default_vocab_size = 30_000

    def __init__(
        self,
        path: Any = None,
        *,
        text_column: str | int | None = None,
        label_column: str | int | None = None,
        label_separator: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._read_options = replace(
            self._read_options,
            text_column=text_column,
            label_column=label_column,
            label_separator=label_separator,
        )

    @property
    def data_info(self) -> dict[str, Any]:
        features = len(self._schema["mean"]) if "mean" in self._schema else None
        return {
            "num_classes": self.num_classes,
            "vocab_size": self.vocab_size,
            "feature_size": self._schema.get("feature_size", features),
        }

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return pad_and_pack

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, FlatDataset):
            return dataset.lengths("input")
        lengths = read_each(dataset, lambda sample: len(sample[0]))
        if 0 in lengths:
            raise InputError(f"{split} sample {lengths.index(0)} is empty, and cannot be packed")
        return lengths

    def sample_labels(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, FlatDataset):
            return dataset.store.array("labels")[dataset.rows]
        return read_each(dataset, lambda sample: int(sample[1]))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, PackedBatch) and device.type == "cuda":
            # Lightning copies only plain tensors without blocking.
            sequences: Any = batch.sequences  # torch's stub has no form for these arguments
            batch = batch._replace(sequences=sequences.to(device, non_blocking=True))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _open(self, data: Any) -> Source[Any]:
        return open_sequences(data, self._read_options)

    def _codec(self, source: Source[Any]) -> Codec:
        if source.format in ("ts", "npz", "series"):
            return SeriesCodec(self._text_options.max_length)
        return TextCodec(self._text_options)

    def _dataset(self, store: Store, split: str) -> FlatDataset:
        return FlatDataset(store, split, "input", "labels")

    def _schema_of_ready(self) -> Schema:
        first = torch.as_tensor(next(iter(self.datasets.values()))[0][0])
        labels = self._ready_samples(lambda sample: int(sample[1]))
        schema: Schema = {"classes": [str(n) for n in range(max(labels) + 1)]}
        if first.is_floating_point():
            return schema | {"feature_size": first[0].numel()}
        ids = self._ready_samples(lambda sample: int(torch.as_tensor(sample[0]).max()))
        return schema | {"vocab_size": max(ids) + 1}

    def _unlabelled(self, inputs: Path | list[Any]) -> Source[Any]:
        assert self._restored_schema is not None
        if "tokenizer" in self._restored_schema:
            return super()._unlabelled(inputs)

        def read(notes: Notes) -> Any:
            if isinstance(inputs, Path):
                series: Any = read_series(inputs, self._read_options, notes)
            else:
                series = (_as_series(values, f"input {n}") for n, values in enumerate(inputs))
            return (LabelledSeries(values, "", where) for values, where in series)

        return Source("series", [], {"predict": read})

    def _example(self, split: str, index: int) -> tuple[str, Any]:
        values, label = self.datasets[split][index]
        texts = self._texts(split, "input", [index])
        return texts[0] if texts else f"{len(values)} steps", self.classes[int(label)]


def _as_series(values: Any, where: str) -> tuple[np.ndarray, str]:
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{where} must be numbers shaped (steps, channels)")
    return array.astype(np.float32).reshape(len(array), -1), where
