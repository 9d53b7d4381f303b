"""A task's training shards as a stream: rows are read and encoded a block at a time."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_collate.core.kernels import Chained
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit
from lightning_collate.readers.records import Notes, Record
from lightning_collate.readers.tables.sharded import ShardedTable
from lightning_collate.storage.cache import json_digest
from lightning_collate.storage.fingerprint import input_key
from lightning_collate.storage.flat import FlatDataset, MemoryWriter
from lightning_collate.storage.labels import LabelCollector
from lightning_collate.storage.prepared import PreparedData, record_numbers

log = logging.getLogger(__name__)

HELD_OUT = "row(s) left out, as their input is held out for validation or testing"
SHARED = "row(s) trained on whose input is in the validation or test data too"


@dataclass(eq=False)
class TaskStream(Stream):
    """Its samples are those that the task would give from its cache.

    Attributes:
        head: The prepared head of the data, which fixed the schema.
        held_out: The keys of the inputs that were taken from the head, and are not trained on.
        evaluated: Those of the evaluation data that the user gave.
    """

    task: TaskDataModule
    table: ShardedTable
    head: PreparedData
    held_out: frozenset[bytes]
    evaluated: frozenset[bytes]
    _reported: set[str] = field(default_factory=set)
    _maker: int = field(default_factory=os.getpid)

    splits_records = True

    def shard_count(self, readers: int) -> int:
        return len(self.table.parts)

    def shard_name(self, visit: Visit) -> str:
        return self.table.parts.file_of(visit.shard)[0].url

    def open(self, visit: Visit, state: Any) -> OpenShard:
        cursor = self.table.open(visit.shard, state)
        return OpenShard(iter(cursor), cursor.state)

    def encode(self, records: list[Any], counts: Counter[str]) -> tuple[list[Any], Sequence[int]]:
        if os.getpid() != self._maker:  # a fork has none of the tokenizer's threads, and would wait
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        return self.table.with_line_numbers(partial(self._encode, counts=counts), records)

    def _encode(
        self, records: Sequence[Any], counts: Counter[str]
    ) -> tuple[list[Any], Sequence[int]]:
        notes = Notes()
        read = [Record(*item) for item in self.table.source(records).splits["train"](notes)]
        kept = self._trainable(read, counts)
        samples, numbers = [], []
        if kept:
            dataset = self._dataset(kept, notes)
            number_of = {where: number for number, (_, where) in enumerate(records)}
            samples = _samples_of(dataset)
            numbers = [number_of[kept[n].where] for n in record_numbers(dataset, len(kept))]
        self._count(notes, counts)
        return samples, numbers

    def identity(self) -> dict[str, Any]:
        # By name, not URL: the data may move to another folder.
        files = [[os.path.basename(f.path), f.size, f.tag] for f in self.table.parts.files]
        return {"the list of training shards, or one of them,": UNSHOWN + json_digest(files)}

    def _trainable(self, records: list[Record], counts: Counter[str]) -> list[Record]:
        if not (self.held_out or self.evaluated):
            return records
        keys = [input_key(record.input) for record in records]
        kept = [r for r, key in zip(records, keys, strict=True) if key not in self.held_out]
        shared = sum(map(self.evaluated.__contains__, keys))
        counts += Counter({HELD_OUT: len(records) - len(kept), SHARED: shared})
        return kept

    def _dataset(self, records: list[Record], notes: Notes) -> Any:
        writer, schema = MemoryWriter(), self.head.schema
        if schema["classes"]:
            labels = LabelCollector(schema, [])
            for record in records:
                labels.add(self.task.record_labels(record), record.where)
            for name, where in labels.unknown.items():
                raise InputError(
                    f"{where}: the class {name!r} is not among the {len(schema['classes'])} that "
                    "the head of the stream has, so the model has no output for it. Start a new "
                    "run, with all classes in datamodule.class_names=[...]"
                )
            labels.write(writer)
        for name, column in self.task.encode_records(records, schema, notes).items():
            writer.append_column(name, column)
        writer.append("rows.train", np.arange(len(records)))
        return self.task.make_dataset(replace(self.head, store=writer.written()), "train")

    def _count(self, notes: Notes, counts: Counter[str]) -> None:
        counts += Counter({str(remark): count for remark, count in notes.counts.items()})
        for reason, count in notes.dropped.items():
            counts[f"row(s) dropped: {reason}"] += count
            if reason not in self._reported and reason not in self.head.notes["dropped"]:
                self._reported.add(reason)
                log.warning(
                    "Data: dropping rows: %s (first at %s)", reason, notes.places[reason][0]
                )


def _samples_of(dataset: Any) -> list[Any]:
    if not isinstance(dataset, FlatDataset) or (
        type(dataset).__getitem__ is not FlatDataset.__getitem__
    ):
        return [dataset[index] for index in range(len(dataset))]
    columns = dataset.__getitems__(np.arange(len(dataset))).columns
    return list(zip(*map(_rows_of, columns), strict=True))


def _rows_of(column: Chained | np.ndarray) -> Sequence[torch.Tensor]:
    """What indexing a `FlatDataset` gives, for all of its rows at once."""
    values = torch.as_tensor(column.values if isinstance(column, Chained) else column)
    values = values if values.is_floating_point() else values.long()
    return values.split(column.lengths.tolist()) if isinstance(column, Chained) else values.unbind()
