"""Sentence pairs -> `((X, Y), Y)`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attrs import field
from lightning.pytorch.utilities import move_data_to_device

from lightning_collate import Notes, Record, Source, pad_batch
from lightning_collate.core.arrays import moved_with_source
from lightning_collate.core.rows import RowLength, for_each_side
from lightning_collate.core.sequences import Seq2SeqBatch, Seq2SeqRows, pairs_in_rows
from lightning_collate.datamodules.generated_texts import write_translations
from lightning_collate.datamodules.options import BATCHES
from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.datamodules.text import MOST_ROWS_TO_FIT, TextDataModule
from lightning_collate.errors import InputError
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.records import Column
from lightning_collate.storage.flat import FlatDataset
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.vocabulary import load_vocabulary

OWN_TOKENS = "own_special_tokens"


@with_options
class Seq2SeqDataModule(TextDataModule):
    """Translation: batches of `((X, Y), Y)`, int64 `(B, T)` each, 64 by default.

    One vocabulary serves both sides. X has SOS and EOS; Y has EOS only. With a pretrained tokenizer
    that adds special tokens, both have those instead. Ready Datasets hold two texts, or two rows
    of ids that are used as they are: PAD is then 0, SOS 1 and EOS 2. It takes the options of
    `TaskDataModule` and `CollateDataModule` too.

    Args:
        tokenizer: `bpe` (the default), `words`, `chars`, a `tokenizer.json` or a hub name.
        max_vocab_size: Of a tokenizer that we train; 8,000 by default.
        min_frequency: Rarer words become unknown.
        lowercase: For a tokenizer that we train.
        max_length: Longer rows are cut at their end, and counted. SOS and EOS stay.
        delimiter: Of a table, where it is not recognised.
        header: Whether a table has one, where that is not recognised.
        streaming: Train on JSON Lines or Parquet shards where they lie, with no local copy.
        head_rows: With `streaming`, the rows that are read first, to fit to and to hold out from.
        source: A column's name or number, a list of them, or the suffix of a parallel file.
        target: The same for the other side.
        row_length: Training pairs share rows of this length: one number, or `(source, target)`.
            A training batch is then a NamedTuple of `source`, `source_positions`,
            `source_segments`, the same for `target`, and `decoder_input`. Other splits are padded.
        token_mean: Count each pair's target tokens in `batch_info.loss_scale`, which `Translator`
            then applies. It is on unless it is `False`.

    Raises:
        InputError: For data that cannot be read. The message names the place.

    >>> rows = [([1, 5, 2], [6, 2]), ([1, 5, 5, 2], [2])]
    >>> [((x, y), target)] = Seq2SeqDataModule(val_dataset=rows, group=False).val_dataloader()
    >>> x.tolist(), y.tolist()
    ([[1, 5, 2, 0], [1, 5, 5, 2]], [[6, 2], [2, 0]])
    """

    default_batch_size = 64
    default_tokenizer = "bpe"
    default_vocab_size = 8000

    source: Column = None
    target: Column = None
    token_mean: bool | None = field(default=None, metadata=BATCHES)

    @property
    def pad_id(self) -> int:
        return self._vocabulary.pad_id if self.prepared_data and self._vocabulary else 0

    @property
    def sos_id(self) -> int:
        return self._vocabulary.sos_id if self.prepared_data and self._vocabulary else 1

    @property
    def eos_id(self) -> int:
        return self._vocabulary.eos_id if self.prepared_data and self._vocabulary else 2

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
        return self._written(1, split, indices)

    def write_sample(self, folder: Path) -> Path:
        return write_translations(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        return open_pairs(path, self._read_options)

    def record_labels(self, record: Record) -> None:
        return None

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        some = spread(records, MOST_ROWS_TO_FIT)
        schema = self._fitted((str(text), record.where) for record in some for text in record[:2])
        has_own = any(load_vocabulary(schema["tokenizer"]).own_special_tokens)
        return schema | ({OWN_TOKENS: True} if has_own else {})

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        sources, targets = ([self._bounded(str(r[n]), r.where) for r in records] for n in (0, 1))
        own = OWN_TOKENS in schema
        markers = {"own": True} if own else {"sos": True, "eos": True}
        columns = self._tokenised("input", sources, schema, notes, **markers)
        return columns | self._tokenised("target", targets, schema, notes, eos=True, own=own)

    def _loader_info(self, split: str) -> dict[str, Any]:
        return {"decode": self.decode, "references": partial(self._all_references, split)}

    def _all_references(self, split: str, indices: list[int]) -> list[list[str]]:
        """For the first of these samples with each source, the split's targets of that source."""
        every = list(range(len(self._split(split).raw)))
        sources, targets = self._written(0, split, every), self.references(split, every)
        by_source: dict[str, list[str]] = {}
        for source, target in zip(sources, targets, strict=True):
            by_source.setdefault(source, []).append(target)
        return [by_source.pop(sources[index], []) for index in indices]

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        def largest(pair: Any) -> int:
            return max([*_ids(pair[0]), *_ids(pair[1]), self.eos_id])

        found = [max(read_each(dataset, largest)) for dataset in datasets.values()]
        return {"classes": [], "vocab_size": max(found) + 1}

    def decode_predictions(self, predictions: Sequence[Any]) -> list[str]:
        return self.decode([_ids(prediction) for prediction in predictions])

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        return self._written(0, split, [index])[0], self.references(split, [index])[0]

    def _check_options(self) -> None:
        super()._check_options()
        if self.global_batch_size and self.token_mean is False:
            raise InputError("a global batch's loss is a mean over tokens: leave token_mean unset")

    def row_length_of(self, split: str) -> RowLength | None:
        return self.row_length if split == "train" else None  # decoding needs a row for each pair

    def sample_loss_counts(self, dataset: Any, split: str) -> Any:
        if self.token_mean is False:
            return None
        return np.asarray(self.sample_sizes(dataset, split))[:, 1]

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        if (length := self.row_length_of(split)) is not None:
            return partial(pairs_in_rows, row_length=length, pad_id=self.pad_id, sos_id=self.sos_id)
        rounding = {"multiple": self.pad_multiple, "widths": self.pad_widths}
        return partial(pad_batch, pad_id=self.pad_id, **rounding)  # type: ignore[arg-type]

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, FlatDataset):
            return super().sample_sizes(dataset, split)
        return read_each(dataset, lambda sample: (len(sample[0]), len(sample[1])))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        move = partial(move_data_to_device, device=device)
        # `Translator` reads the lengths on the host.
        keeping = partial(moved_with_source, move=move)
        if isinstance(batch, Seq2SeqRows):
            return Seq2SeqRows(*map(keeping, batch))
        return batch.moved(keeping) if isinstance(batch, Seq2SeqBatch) else move(batch)

    def plan_options(self, split: str, sizes: Any) -> dict[str, Any]:
        options = super().plan_options(split, sizes)
        if self.row_length is None or split == "train" or self.batch_size is None:
            return options
        # `batch_size` counts shared rows: padded batches get as many cells as those have.
        cells = self.batch_size * int(for_each_side(self.row_length, 2).sum())
        return options | {"batch_size": None, "max_tokens": min(cells, self.max_tokens or cells)}

    def _written(self, side: int, split: str, indices: list[int]) -> list[str]:
        stored = self.texts_of(("input.text", "target.text")[side], split, indices)
        return stored or self.decode([_ids(self._split(split).dataset[n][side]) for n in indices])


def _ids(row: Any) -> list[int]:
    return row.tolist() if hasattr(row, "tolist") else list(row)
