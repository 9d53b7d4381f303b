"""`streaming=True`: a task trains on its shards where they lie, and prepares only their head."""

import codecs
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_collate.core.kernels import Chained
from lightning_collate.datamodules.sources import ReadRecords, source_numbers
from lightning_collate.datamodules.subclassing import overrides
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.files import hide_secrets
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.streams.stream import OpenShard, Stream, Visit
from lightning_collate.readers import layout
from lightning_collate.readers.files.fetch import remember
from lightning_collate.readers.files.locate import names_in
from lightning_collate.readers.files.remote import ListedFile
from lightning_collate.readers.joining import merged, open_alike, with_notes
from lightning_collate.readers.records import (
    Dropped,
    Finding,
    Notes,
    ReadOptions,
    Record,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import explained, refuse
from lightning_collate.readers.tables.cursors import is_packed
from lightning_collate.readers.tables.sharded import (
    STREAMED_FORMATS,
    Parts,
    ShardedTable,
    list_shards,
)
from lightning_collate.storage.cache import json_digest
from lightning_collate.storage.flat import FlatDataset, MemoryWriter, Store
from lightning_collate.storage.keys import input_key, input_keys
from lightning_collate.storage.labels import LabelCollector
from lightning_collate.storage.prepare import Encoder, Splitting
from lightning_collate.storage.prepared import PreparedData, record_numbers

log = logging.getLogger(__name__)

HEAD_ROWS = 10_000
TRIED_ROWS = 256  # of the head's training rows, encoded to find a fault before the first step
# Each of these needs all rows, or a local copy, before the first step.
NOT_FOR_STREAMS = ("folds", "fold", "balance_classes", "member", "checksum")
LARGE_SPLIT_BYTES = 256 * 2**20
LARGE_PACKED_BYTES = 32 * 2**20  # a smaller shard is unpacked in about a second
HELD_OUT = "row(s) left out, as their input, group or split is for validation or testing"
SHARED = "row(s) trained on whose input is in the validation or test data too"
NO_SHARDS = (
    "streaming reads the JSON Lines or Parquet files that path names. To train on an iterable "
    "Dataset, use CollateDataModule.from_datasets"
)


class Task(Encoder, Protocol):
    """The hooks of `TaskDataModule` that turn records into samples."""

    data_checks: Any

    def make_dataset(self, data: PreparedData, split: str) -> Any: ...

    def sample_sizes(self, dataset: Any, split: str) -> Any: ...


class StreamOptions(NamedTuple):
    head_rows: int
    format: str | None
    encoding: str


def stream_options(task: Any) -> StreamOptions | None:
    """Those of a task that takes `streaming` and `head_rows`; `None` if it does not stream."""
    require_count(head_rows=task.head_rows)
    if not isinstance(task.streaming, bool):
        raise InputError(f"streaming must be true or false, not {task.streaming!r}")
    if task.streaming:
        return StreamOptions(task.head_rows, task.format and task.format.lower(), task.encoding)
    if task.head_rows != HEAD_ROWS:
        raise InputError(f"head_rows has an effect only with {Setting('streaming', True)}")
    return None


def require_streamable(task: Any, options: ReadOptions) -> None:
    streaming = Setting("streaming", True)
    for option in NOT_FOR_STREAMS:
        if getattr(task, option) is not None and getattr(task, option) is not False:
            raise InputError(
                f"{option} needs all the data before the first step, so it does not go with "
                f"{streaming}: leave one of them unset"
            )
    if overrides(task, "read_records"):
        name = type(task).__name__
        raise InputError(f"{streaming} cannot use {name}.read_records, which reads files")
    if task.path is None and task.test_path is None:
        raise InputError(f"{streaming} needs {Setting('path')}, which names the shards")
    layout.stated_format(options, STREAMED_FORMATS)
    with explained(f"{Setting('encoding', options.encoding)} is not a known encoding", LookupError):
        if codecs.lookup(options.encoding).name.startswith(("utf-16", "utf-32")):
            raise InputError(f"{streaming} cannot find the lines of {options.encoding} text")


def needs_estimates(mixture: Mixture | None) -> bool:
    """Whether its shares follow the sizes of its sources, which only their heads can tell."""
    return mixture is not None and not (mixture.weights or mixture.sizes)


class StreamedShards:
    """The `Files` of a task that streams. Only their head is prepared, and kept in memory.

    Args:
        read_records: The task's, which workers call too.
        needs_head: Whether all training rows of the head are to be encoded.

    Attributes:
        is_head_whole: Whether the training shards have no rows beyond their head.
    """

    def __init__(
        self, read_records: ReadRecords, options: StreamOptions, cache_dir: Path, needs_head: bool
    ) -> None:
        self.names: list[str] = []
        self.roots: list[Path] = []
        self.is_head_whole = True
        self._open_table: Any = partial(read_records, notes=Notes())  # type: ignore[call-arg]
        self._options, self._cache_dir, self._needs_head = options, cache_dir, needs_head
        self._tables: list[tuple[ShardedTable, int]] = []  # each with the rows that its head has
        self._evaluation_files: dict[str, str] = {}  # a file's URL -> its split

    def open(self, location: Any, split: str, taken: Sequence[str]) -> Source[Any]:
        listing = list_shards(location, self._options.format, taken)
        remember(names_in(location), self._cache_dir)
        groups, unused = listing.splits, dict(listing.unused)
        if len(groups) == 1:  # a lone split is what it was given as
            groups = {split: next(iter(groups.values()))}
        parts: list[Source[Any]] = []
        for name, files in groups.items():
            urls, first = [file.url for file in files], next(iter(parts), None)
            if name != split and (split != "train" or name in taken):
                reason = f"it is of the {name} split, which is not read from there"
                unused |= dict.fromkeys(urls, reason)
            elif part := open_alike(partial(self._open_split, files, name), first, name):
                parts.append(part)
            else:
                unused |= dict.fromkeys(urls, Unused.UNLABELLED)
        if not parts or split not in parts[0].splits:
            shown = hide_secrets(str(location))
            raise InputError(f"{shown} holds {list(groups)}, and none of them is {split}")
        doubts = [
            f"not reading {layout.listing([url for url in unused if unused[url] == why])}: {why}"
            for why in dict.fromkeys(unused.values())
        ]
        return with_notes(
            replace(merged(parts), version="streamed"), listing.remarks, doubts, listing.faults
        )

    def paths(self, location: Any) -> list[Path]:
        return [Path(name) for name in hide_secrets(names_in(location))]

    def store(
        self, key: Callable[[], Any], build: Callable[..., dict[str, Any]]
    ) -> tuple[Store, dict[str, Any]]:
        if self._tables:
            _say_what_a_stream_lacks(self._head_rows, self.is_head_whole)
        # The stream encodes the training rows for itself, so most of that work can be spared.
        is_used = self.is_head_whole or self._needs_head
        facts = build(writer := MemoryWriter(), most_training_rows=None if is_used else TRIED_ROWS)
        # The head alone may share too few inputs with the evaluation data for the checks to stop.
        for file in self._training_files:
            if split := self._evaluation_files.get(file.url):
                problem = f"{file.url} is both training and {split} data"
                facts["findings"].append(Finding(problem, stops=True))
        return writer.written(), facts

    def training(
        self,
        task: Task,
        data: PreparedData,
        splitting: Splitting,
        head: Any,
        mixture: Mixture | None,
    ) -> Any:
        """The stream, or mixture of streams, that takes the place of the `head` Dataset."""
        if len(self._tables) != (len(mixture.names) if mixture else 1):
            raise InputError(NO_SHARDS)

        def keys_of(splits: set[str]) -> frozenset[bytes]:
            found = (data.store.array("keys.similar")[data.rows(split)] for split in splits)
            return frozenset(key.tobytes() for keys in found for key in keys)

        others = set(data.splits) - {"train"}
        kept = set() if splitting.drops_shared_inputs else set(self._evaluation_files.values())
        groups = data.held_out_ids().values() if data.is_split_by_group else []
        keys = (
            keys_of(others - kept),
            keys_of(others & kept),
            frozenset(key.tobytes() for ids in groups for key in ids),
        )
        tables = [table for table, _ in self._tables]
        for table in tables[1:]:
            table.like = tables[0].source(()).columns
        streams = [TaskStream(task, table, data, splitting, *keys) for table in tables]
        if mixture is None:
            return streams[0]
        if not needs_estimates(mixture):
            return mixture.with_sources(streams, None)
        return mixture.with_sources(streams, self._estimated_sizes(task, data, head, mixture.unit))

    def facts(self) -> dict[str, Any]:
        files, head = self._training_files, self._head_rows
        size, rows = sum(file.size for file in files), float(head)
        if not self.is_head_whole:
            rows = sum(table.parts.estimate_rows() for table, _ in self._tables)
        facts = {"shards": len(files), "bytes": size, "head_rows": head, "about_rows": round(rows)}
        line = (
            f"Stream: about {rows:,.0f} rows in {len(files):,} shard(s) of {size / 1e6:,.1f} MB in "
            f"all. The training figures here are those of its head of {head:,} rows"
        )
        return {"stream": facts, "shown": [line]}

    @property
    def _training_files(self) -> list[ListedFile]:
        return [file for table, _ in self._tables for file in table.parts.files]

    @property
    def _head_rows(self) -> int:
        return sum(rows for _, rows in self._tables)

    def _open_split(self, files: list[ListedFile], split: str) -> Source[Any]:
        parts = Parts(files, self._options.format)
        table = ShardedTable(parts, self._options.encoding, self._open_table)
        _warn_if_large(files, split)
        if split != "train":

            def read(notes: Notes) -> Iterator[Any]:
                return table.source(table.all_rows()).splits["train"](notes)

            self._evaluation_files |= {file.url: split for file in files}
            return replace(table.source(()), splits={split: read})
        head = parts.head(self._options.head_rows)
        for part in head.parts:
            table.require_columns(part)
        self._tables.append((table, len(head.rows)))
        self.is_head_whole &= head.is_whole
        return table.source(head.rows)

    def _estimated_sizes(self, task: Task, data: PreparedData, head: Any, unit: str) -> list[float]:
        """Each source's size, by what its head holds for each row."""
        sizes = np.asarray(task.sample_sizes(head, "train")).reshape(len(head), -1).sum(axis=1)
        weights = sizes if unit == "tokens" else None
        in_head = np.bincount(source_numbers(data, head), weights, len(self._tables))
        estimates = [
            float(round(amount if self.is_head_whole else amount * t.parts.estimate_rows() / rows))
            for amount, (t, rows) in zip(in_head, self._tables, strict=True)
        ]
        rank_zero_only(log.info)(
            "Data: the sources have about %s %s", ", ".join(f"{n:,.0f}" for n in estimates), unit
        )
        return estimates


@dataclass(eq=False)
class TaskStream(Stream):
    """Its samples are those that the task would give from its cache.

    Attributes:
        head: The prepared head of the data, which fixed the schema.
        held_out: The keys of the evaluation inputs, which are not trained on.
        evaluated: Those that are trained on all the same, as the user has asked.
        held_out_groups: The keys of the groups that were taken from the head.
    """

    task: Task
    table: ShardedTable
    head: PreparedData
    splitting: Splitting
    held_out: frozenset[bytes]
    evaluated: frozenset[bytes]
    held_out_groups: frozenset[bytes]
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
        kept = self._labelled(self._trainable(read, counts), notes)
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
        def is_held_out(where: Any, key: bytes) -> bool:
            if key in self.held_out or getattr(where, "stated_split", None) not in (None, "train"):
                return True
            group = getattr(where, "group", None) if self.held_out_groups else None
            return group is not None and input_key(group) in self.held_out_groups

        if not (self.held_out or self.evaluated):
            keys = [b""] * len(records)
        elif self.splitting.keeps_similar_together:
            keys = [input_keys(record.input)[1] for record in records]
        else:
            keys = [input_key(record.input) for record in records]
        kept = [r for r, key in zip(records, keys, strict=True) if not is_held_out(r.where, key)]
        shared = sum(map(self.evaluated.__contains__, keys))
        counts += Counter({HELD_OUT: len(records) - len(kept), SHARED: shared})
        return kept

    def _labelled(self, records: list[Record], notes: Notes) -> list[Record]:
        if self.head.schema.get("labels") != "one":
            return records
        labels, kept = self._labels(), []
        for record in records:
            if labels.is_missing(str(self.task.record_labels(record))):
                notes.drop(Dropped.MISSING_LABEL, record.where)
            else:
                kept.append(record)
        return kept

    def _labels(self) -> LabelCollector:
        return LabelCollector(self.head.schema, [], self.splitting.label_spelling)

    def _dataset(self, records: list[Record], notes: Notes) -> Any:
        writer, schema = MemoryWriter(), self.head.schema
        if schema["classes"]:
            labels = self._labels()
            for record in records:
                labels.add(self.task.record_labels(record), record.where)
            for name, where in labels.unknown.items():
                raise InputError(
                    f"{where}: the class {name!r} is not among the {len(schema['classes'])} that "
                    "the head of the stream has, so the model has no output for it. Start a new "
                    f"run, with all classes in {Setting('class_names')}"
                )
            labels.write(writer)
        for name, column in self.task.encode_records(records, schema, notes).items():
            writer.append_column(name, column)
        writer.append("rows.train", np.arange(len(records)))
        return self.task.make_dataset(replace(self.head, store=writer.written()), "train")

    def _count(self, notes: Notes, counts: Counter[str]) -> None:
        if notes.faults and self.task.data_checks == "stop":
            refuse(notes.faults[0])
        counts += Counter({str(remark): count for remark, count in notes.counts.items()})
        for reason, count in notes.dropped.items():
            counts[f"row(s) dropped: {reason}"] += count
            if reason not in self._reported and reason not in self.head.notes["dropped"]:
                self._reported.add(reason)
                log.info("Data: dropping rows: %s (first at %s)", reason, notes.places[reason][0])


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


@rank_zero_only
def _say_what_a_stream_lacks(head_rows: int, is_whole: bool) -> None:
    if not is_whole:
        log.info(
            f"Data: streaming. The columns, a tokenizer that is trained, the classes and the "
            f"held-out splits come from a head of {head_rows:,} rows (head_rows), and the data "
            "checks see no more. Evaluation inputs are left out of all the rest, and counted; a "
            "bad row or a new class stops the run when it is reached"
        )


@rank_zero_only
def _warn_if_large(files: list[ListedFile], split: str) -> None:
    if split != "train" and sum(file.size for file in files) > LARGE_SPLIT_BYTES:
        log.warning(
            f"Data: each rank holds the {split} split in memory, and it is large: "
            f"{Setting(f'{split}_path')} can name fewer shards"
        )
    large = [file for file in files if is_packed(file) and file.size > LARGE_PACKED_BYTES]
    if split == "train" and large:
        log.warning(
            "Data: a compressed shard cannot be entered midway, so resuming unpacks it up to the "
            f"place that it had reached. {len(large)} of them are large, such as {large[0].url}"
        )
