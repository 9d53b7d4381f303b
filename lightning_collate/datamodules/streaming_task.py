"""`streaming=True`: a task trains on its shards where they lie, and prepares only their head."""

import codecs
import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_only

from lightning_collate.datamodules.stream_notices import say_what_a_stream_lacks, warn_if_large
from lightning_collate.datamodules.subclassing import is_users
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.datamodules.task_stream import TaskStream
from lightning_collate.errors import InputError, require_count
from lightning_collate.files import hide_secrets
from lightning_collate.options import with_options
from lightning_collate.readers import layout
from lightning_collate.readers.files.fetch import remember
from lightning_collate.readers.files.locate import names_in
from lightning_collate.readers.files.remote import ListedFile
from lightning_collate.readers.joining import merged, open_alike, with_notes
from lightning_collate.readers.records import Finding, Notes, Source, Unused
from lightning_collate.readers.refusals import explained
from lightning_collate.readers.tables.sharded import STREAMED_FORMATS as FORMATS
from lightning_collate.readers.tables.sharded import Parts, ShardedTable, list_shards
from lightning_collate.storage.flat import MemoryWriter, Store
from lightning_collate.storage.prepared import PreparedData

log = logging.getLogger(__name__)

HEAD_ROWS = 10_000
TRIED_ROWS = 256  # of the head's training rows, encoded to find a fault before the first step
# Each of these needs all rows, or a local copy, before the first step.
NOT_FOR_STREAMS = ("folds", "fold", "group_column", "balance_classes", "member", "checksum")


@with_options
class StreamingTask(TaskDataModule):
    """A task whose `read_records` takes a `Table` too. Its `prepared_data` lies in memory."""

    streaming: bool = False
    head_rows: int = HEAD_ROWS

    def __attrs_post_init__(self) -> None:
        self._keeps_to_head = False
        self._forget_shards()
        super().__attrs_post_init__()

    def check_options(self) -> None:
        super().check_options()
        require_count(head_rows=self.head_rows)
        if not isinstance(self.streaming, bool):
            raise InputError(f"streaming must be true or false, not {self.streaming!r}")
        if not self.streaming:
            if self.head_rows != HEAD_ROWS:
                raise InputError("head_rows has an effect only with streaming=true")
            return
        for option in NOT_FOR_STREAMS:
            if getattr(self, option) is not None and getattr(self, option) is not False:
                raise InputError(
                    f"{option} needs all the data before the first step, so it does not go with "
                    "streaming=true: leave one of them unset"
                )
        if is_users(self, "read_records"):
            name = type(self).__name__
            raise InputError(f"streaming=true cannot use {name}.read_records, which reads files")
        if self.path is None and self.test_path is None:
            raise InputError("streaming=true needs datamodule.path=, which names the shards")
        layout.stated_format(self.read_options, FORMATS)
        with explained(f"datamodule.encoding={self.encoding} is not a known encoding", LookupError):
            if codecs.lookup(self.encoding).name.startswith(("utf-16", "utf-32")):
                raise InputError(f"streaming=true cannot find the lines of {self.encoding} text")

    def prepare_data(self) -> None:
        if not self.streaming:  # else there is no cache that one rank could build for the others
            super().prepare_data()

    def load_datasets(self) -> Mapping[str, Any]:
        self._forget_shards()
        datasets = dict(super().load_datasets())
        if not (self.streaming and "train" in datasets):
            return datasets
        data, mixture = self._prepared, self._mixture
        if data is None or len(self._tables) != (len(mixture.names) if mixture else 1):
            raise InputError(
                "streaming=true reads the JSON Lines or Parquet files that path names. To train on "
                "an iterable Dataset, use CollateDataModule.from_datasets"
            )
        if self._keeps_to_head:
            return datasets
        streams = self._task_streams(data)
        if mixture is None:
            return datasets | {"train": streams[0]}
        head = datasets["train"]
        sizes = self._estimated_sizes(head, mixture.unit) if self._estimates_sizes else None
        return datasets | {"train": mixture.with_sources(streams, sizes)}

    def keep_to_head(self) -> None:
        """For `mode=inspect`: make a stream's head the training split, as an indexed Dataset."""
        if self.streaming:
            self._forget_data()
            self._keeps_to_head, self.steps_per_epoch, self.window = True, None, None

    def data_facts(self) -> dict[str, Any]:
        if not (self.streaming and self.prepared_data and self._tables):
            return {}
        files = [file for table, _ in self._tables for file in table.parts.files]
        size, head = sum(file.size for file in files), sum(rows for _, rows in self._tables)
        rows = (
            head if self._is_head_whole else sum(t.parts.estimate_rows() for t, _ in self._tables)
        )
        facts = {"shards": len(files), "bytes": size, "head_rows": head, "about_rows": round(rows)}
        line = (
            f"Stream: about {rows:,.0f} rows in {len(files):,} shard(s) of {size / 1e6:,.1f} MB in "
            f"all. The training figures here are those of its head of {head:,} rows"
        )
        return {"stream": facts, "shown": [line]}

    def _forget_shards(self) -> None:
        self._tables: list[tuple[ShardedTable, int]] = []  # each with the rows that its head has
        self._evaluation_files: dict[str, str] = {}  # a file's URL -> its split
        self._is_head_whole = True

    def _open_location(self, location: Any, split: str, taken: Sequence[str]) -> Source[Any]:
        if not self.streaming:
            return super()._open_location(location, split, taken)
        listing = list_shards(location, self.format and self.format.lower(), taken)
        remember(names_in(location), self._cache)
        groups, unused = listing.splits, dict(listing.unused)
        if len(groups) == 1:  # a lone split is what it was given as
            groups = {split: next(iter(groups.values()))}
        parts: list[Source[Any]] = []
        for name, files in groups.items():
            if name == split or (split == "train" and name not in taken):
                part = open_alike(partial(self._open_shards, files, name), [*parts, None][0], name)
                parts += [part] if part else []
                reason = None if part else Unused.UNLABELLED
            else:
                reason = f"it is of the {name} split, which is not read from there"
            unused |= {file.url: reason for file in files if reason}
        if not parts or split not in parts[0].splits:
            shown = hide_secrets(str(location))
            raise InputError(f"{shown} holds {list(groups)}, and none of them is {split}")
        doubts = listing.warnings + [
            f"not reading {layout.listing([url for url in unused if unused[url] == why])}: {why}"
            for why in dict.fromkeys(unused.values())
        ]
        return with_notes(replace(merged(parts), version="streamed"), [], doubts)

    def _open_shards(self, files: list[ListedFile], split: str) -> Source[Any]:
        reader = partial(self._detached().read_records, notes=Notes())
        parts = Parts(files, self.format and self.format.lower())
        table = ShardedTable(parts, self.encoding, reader)  # type: ignore[arg-type]
        if split != "train":

            def read(notes: Notes) -> Iterator[Any]:
                return table.source(table.all_rows()).splits["train"](notes)

            self._evaluation_files |= {file.url: split for file in files}
            warn_if_large(files, split)
            return replace(table.source(()), splits={split: read})
        head = parts.head(self.head_rows)
        for part in head.parts:
            table.require_columns(part)
        self._tables.append((table, len(head.rows)))
        self._is_head_whole &= head.is_whole
        warn_if_large(files, split)
        return table.source(head.rows)

    def _unused_paths(self, location: Any) -> list[Path]:
        if not self.streaming:
            return super()._unused_paths(location)
        return [Path(name) for name in hide_secrets(names_in(location))]

    def _store(
        self, key: Callable[[], Any], build: Callable[..., dict[str, Any]]
    ) -> tuple[Store, dict[str, Any]]:
        if not self.streaming:
            return super()._store(key, build)
        if self._tables:
            say_what_a_stream_lacks(sum(n for _, n in self._tables), self._is_head_whole)
        # The stream encodes the training rows for itself, so most of that work can be spared.
        is_used = self._is_head_whole or self._keeps_to_head or self._estimates_sizes
        facts = build(writer := MemoryWriter(), most_training_rows=None if is_used else TRIED_ROWS)
        # The head alone may share too few inputs with the evaluation data for the checks to stop.
        for url in (file.url for table, _ in self._tables for file in table.parts.files):
            if split := self._evaluation_files.get(url):
                facts["findings"].append(Finding(f"{url} is both training and {split} data", True))
        return writer.written(), facts

    def _task_streams(self, data: PreparedData) -> list[TaskStream]:
        def keys_of(splits: set[str]) -> frozenset[bytes]:
            found = (data.store.array("keys")[data.rows(split)] for split in splits)
            return frozenset(key.tobytes() for keys in found for key in keys)

        others, stated = set(data.splits) - {"train"}, set(self._evaluation_files.values())
        keys = keys_of(others - stated), keys_of(others & stated)
        task, tables = self._detached(), [table for table, _ in self._tables]
        for table in tables[1:]:
            table.like = tables[0].source(()).columns
        return [TaskStream(task, table, data, *keys) for table in tables]

    @property
    def _estimates_sizes(self) -> bool:
        return bool((mixture := self._mixture) and not (mixture.weights or mixture.sizes))

    def _estimated_sizes(self, head: Any, unit: str) -> list[float]:
        """Each source's size, by what its head holds for each row."""
        sizes = np.asarray(self.sample_sizes(head, "train")).reshape(len(head), -1).sum(axis=1)
        weights = sizes if unit == "tokens" else None
        in_head = np.bincount(self._source_numbers(head), weights, len(self._tables))
        estimates = [
            float(round(amount if self._is_head_whole else amount * t.parts.estimate_rows() / rows))
            for amount, (t, rows) in zip(in_head, self._tables, strict=True)
        ]
        rank_zero_only(log.info)(
            "Data: the sources have about %s %s", ", ".join(f"{n:,.0f}" for n in estimates), unit
        )
        return estimates

    def _detached(self) -> "StreamingTask":
        """A copy for workers to read and encode with, which must not take a Trainer along."""
        task = copy.copy(self)
        task.trainer, task._tables = None, []  # noqa: SLF001
        return task
