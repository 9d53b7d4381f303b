"""Sentence pairs -> `((X, Y), Y)`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_collate.core.batches import Seq2SeqBatch
from lightning_collate.core.sequences import pad_batch
from lightning_collate.datamodules.sequence_codecs import PairCodec
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.datamodules.text import TextDataModule
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.records import Pair, Source
from lightning_collate.storage.flat import FlatDataset, Store
from lightning_collate.storage.prepare import Codec, Schema


class Seq2SeqDataModule(TextDataModule):
    """Translation, with one vocabulary for both sides. X has SOS and EOS; Y has EOS only.

    Ready Datasets hold two texts, or two rows of ids that are used as they are: PAD is then 0,
    SOS 1 and EOS 2.

    >>> rows = [([1, 5, 2], [6, 2]), ([1, 5, 5, 2], [2])]
    >>> [((x, y), target)] = Seq2SeqDataModule(val_dataset=rows, group=False).val_dataloader()
    >>> x.tolist(), y.tolist()
    ([[1, 5, 2, 0], [1, 5, 5, 2]], [[6, 2], [2, 0]])
    """

    _task = "seq2seq"
    _text_record = Pair
    _default_batch_size = 64
    _default_tokenizer = "bpe"
    _default_vocab_size = 8000

    def __init__(
        self,
        path: Any = None,
        *,
        source: str | int | None = None,
        target: str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._read_options = replace(self._read_options, source=source, target=target)

    @property
    def pad_id(self) -> int:
        return self._vocabulary.pad_id if self._is_stored and self._vocabulary else 0

    @property
    def sos_id(self) -> int:
        return self._vocabulary.sos_id if self._is_stored and self._vocabulary else 1

    @property
    def eos_id(self) -> int:
        return self._vocabulary.eos_id if self._is_stored and self._vocabulary else 2

    @property
    def data_info(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("vocab_size", "pad_id", "sos_id", "eos_id")}

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Rows of ids as text, without PAD, SOS and EOS. With no vocabulary, as spaced numbers."""
        if self._vocabulary:
            return self._vocabulary.decode(rows)
        return [" ".join(str(int(token)) for token in row if token > self.eos_id) for row in rows]

    def references(self, split: str, indices: list[int]) -> list[str]:
        """The targets as they were written, which tokenising may not give back."""
        stored = self._texts(split, "target", indices)
        return stored or self.decode([_ids(self.datasets[split][index][1]) for index in indices])

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        multiple, widths, _ = self._width_rule
        return partial(pad_batch, pad_id=self.pad_id, multiple=multiple, widths=widths)

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, FlatDataset):
            return np.stack([dataset.lengths("input"), dataset.lengths("target")], axis=1)
        return read_each(dataset, lambda sample: (len(sample[0]), len(sample[1])))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        move = partial(move_data_to_device, device=device)
        return batch.moved(move) if isinstance(batch, Seq2SeqBatch) else move(batch)

    def _open(self, data: Any) -> Source[Any]:
        return open_pairs(data, self._read_options)

    def _codec(self, source: Source[Any]) -> Codec:
        return PairCodec(self._text_options)

    def _dataset(self, store: Store, split: str) -> FlatDataset:
        return FlatDataset(store, split, "input", "target")

    def _schema_of_ready(self) -> Schema:
        largest = self._ready_samples(lambda pair: max(_ids(pair[0]) + _ids(pair[1]), default=0))
        return {"classes": [], "vocab_size": max([*largest, self.eos_id]) + 1}

    def _in_users_terms(self, prediction: Any) -> str:
        return self.decode([_ids(prediction)])[0]

    def _example(self, split: str, index: int) -> tuple[str, Any]:
        source = self._texts(split, "input", [index])
        source = source or self.decode([_ids(self.datasets[split][index][0])])
        return source[0], self.references(split, [index])[0]


def _ids(row: Any) -> list[int]:
    return row.tolist() if hasattr(row, "tolist") else list(row)
