"""Where a task's records come from: paths, a mixture, ready Datasets or a generated sample."""

import inspect
import marshal
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lightning_collate.datamodules.data import SPLITS
from lightning_collate.datamodules.subclassing import users_classes
from lightning_collate.errors import InputError, Setting, did_you_mean
from lightning_collate.files import hide_secrets
from lightning_collate.loading.loader import require_indexable
from lightning_collate.loading.mixture import Mixture
from lightning_collate.readers.files.locate import is_location, locate, names_in
from lightning_collate.readers.joining import (
    amended,
    guard_against_changes,
    open_alike,
    open_mixed,
    open_paths,
    with_notes,
    with_unused_files,
)
from lightning_collate.readers.layout import walk
from lightning_collate.readers.records import Notes, Record, Source, Unused
from lightning_collate.readers.refusals import PATH_OPTIONS, Choice
from lightning_collate.storage import cache
from lightning_collate.storage.fingerprint import records_digest, settings_digest
from lightning_collate.storage.flat import Store
from lightning_collate.storage.prepared import PreparedData, record_numbers

SAMPLE_VERSION = 2  # raise it when a generated sample changes, so that it is written anew
ReadRecords = Callable[[Any, Notes], Iterable[Record] | Source[Any]]


class Reader(Protocol):
    """The hooks of `TaskDataModule` that read."""

    def read_records(self, path: Path, notes: Notes) -> Iterable[Record] | Source[Any]: ...

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterable[Record]: ...

    def write_sample(self, folder: Path) -> Path: ...


class Files(Protocol):
    """How the files that a path names are reached, and where their prepared data is kept.

    Attributes:
        names: The paths and URLs that were opened, which the cached data cites.
        roots: The local files and folders that were opened, of which all must be accounted for.
    """

    names: list[str]
    roots: list[Path]

    def open(self, location: Any, split: str, taken: Sequence[str]) -> Source[Any]:
        """The files that are given for `split`. `taken` are the splits that are given elsewhere."""

    def paths(self, location: Any) -> list[Path]:
        """What to name, if the files at `location` are not read."""

    def store(
        self, key: Callable[[], Any], build: Callable[..., dict[str, Any]]
    ) -> tuple[Store, dict[str, Any]]:
        """What `build` writes and returns, now or when it last ran for this key."""


@dataclass
class CachedFiles:
    """Files are fetched and unpacked, and what is prepared from them is cached."""

    read_records: ReadRecords
    cache_dir: Path
    member: str | Sequence[str] | None
    checksum: str | None
    names: list[str] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)

    def open(self, location: Any, split: str, taken: Sequence[str]) -> Source[Any]:
        within: dict[str, Any] = {}
        if split == "train":
            within = {"checksum": self.checksum, "member": self.member}

        def amend(choice: Choice) -> Choice:
            if split != "train":
                return {f"{split}_path": choice["path"]}
            # The offered paths lie inside the archive's unpacked copy.
            unset = {name: None for name, value in within.items() if value}
            stated = [PATH_OPTIONS.get(split) for split in taken]
            return {k: v for k, v in choice.items() if k not in stated} | unset

        paths = locate(location, self.cache_dir, **within)
        self.names += names_in(location)
        self.roots += paths
        open_one = partial(open_records, self.read_records)
        return amended(partial(open_paths, open_one=open_one, taken=taken), paths, amend)

    def paths(self, location: Any) -> list[Path]:
        return locate(location, self.cache_dir)

    def store(
        self, key: Callable[[], Any], build: Callable[..., dict[str, Any]]
    ) -> tuple[Store, dict[str, Any]]:
        return cache.open_or_build(self.cache_dir, key(), build)


@dataclass
class Sources:
    """Opens what a task was given as `Source`s, which are read only if the cache lacks them."""

    reader: Reader
    files: Files
    cache_dir: Path
    is_generated: bool = False

    def all(self, path: Any, paths: dict[str, Any], ready: dict[str, Any]) -> list[Source[Any]]:
        """The source at `path`, and one for each split that has a path or Dataset of its own."""
        extra = {split: data for split, data in (paths | ready).items() if data is not None}
        parts = []
        if "train" not in ready and (path is not None or not ready):
            parts.append(self._main(path, list(extra)))
        for split, data in sorted(extra.items(), key=lambda item: item[0] != "train"):
            first = next(iter(parts), None)
            part = open_alike(partial(self._as_split, split, data), first, split)
            if part is None:
                unread = self.files.paths(data) if is_location(data) else [Path(split)]
                part = with_unused_files(Source("unlabelled", [], {}), unread, Unused.UNLABELLED)
            elif first and split in first.splits:
                remark = f"the {split} split that path holds is replaced, and not read"
                part = with_notes(part, [remark])
            parts.append(part)
        return parts

    def only(self, split: str, data: Any) -> list[Source[Any]]:
        """Data to test a trained model on, or inputs for it to answer."""
        if split == "predict":
            return [self._inputs(data)]
        return [self._as_split(split, data)]

    def _open(self, data: Any) -> Source[Any]:
        return open_records(self.reader.read_records, data)

    def _main(self, path: Any, taken: list[str]) -> Source[Any]:
        def open_one(data: Any) -> Source[Any]:
            return self.files.open(data, "train", taken) if is_location(data) else self._open(data)

        if mixture := as_mixture(path):
            return self._mixed(mixture, open_one)
        if path is not None:
            return open_one(path)
        if taken:
            raise InputError(
                f"val_path and test_path need training data too: set {Setting('path')}"
            )
        return self._generated()

    def _mixed(self, mixture: Mixture, open_one: Callable[[Any], Source[Any]]) -> Source[Any]:
        def version_of(parts: list[Source[Any]]) -> str:
            facts = [[p.format, list(p.splits), content_of(p, self.cache_dir)] for p in parts]
            return cache.json_digest(facts)

        openers = [partial(open_one, source) for source in mixture.sources]
        return open_mixed(mixture.names, openers, version_of)

    def _generated(self) -> Source[Any]:
        self.is_generated = True
        owner = next(kind for kind in type(self.reader).__mro__ if "write_sample" in vars(kind))
        version = settings_digest(code_of(owner)) if users_classes(owner) else SAMPLE_VERSION
        folder = self.cache_dir / "samples" / f"{owner.__name__}-{version}"
        return self._open(cache.written_once(folder, self.reader.write_sample))

    def _as_split(self, split: str, data: Any) -> Source[Any]:
        if isinstance(data, Mixture) and split == "train":
            return self._mixed(data, partial(self._as_split, split))
        if _is_table(data):
            source = self._open(data)
        elif is_location(data):
            source = self.files.open(data, split, SPLITS)
        else:
            return Source("Dataset", [], {split: lambda _: _records_in(data, split)})
        if len(source.splits) == 1:
            return replace(source, splits={split: next(iter(source.splits.values()))})
        shown = hide_secrets(str(data))
        if split not in source.splits:
            raise InputError(f"{shown} holds {list(source.splits)}, and none of them is {split}")
        source = replace(source, splits={split: source.splits[split]})
        return with_notes(source, [f"{shown}: only its {split} split is read"])

    def _inputs(self, data: Any) -> Source[Any]:
        # A list of texts is inputs, whatever they spell. A list of `Path`s is files.
        is_files = not isinstance(data, list) or all(isinstance(item, Path) for item in data)
        paths = locate(data, self.cache_dir) if is_files and is_location(data) else []

        def read(notes: Notes) -> Iterator[Record]:
            for given in paths or [data]:
                yield from self.reader.read_inputs(given, notes)

        return Source("inputs", [], {"predict": read}, guards=[guard_against_changes(paths)])


def open_records(read_records: ReadRecords, data: Any) -> Source[Any]:
    """`read_records` may return a `Source`, or be a generator, which is then not yet run."""
    if isinstance(source := read_records(data, Notes()), Source):
        return source
    files = []
    if isinstance(data, Path):
        files = walk(data) if data.is_dir() else [data]
    return Source("records", files, {"train": partial(read_records, data)})  # type: ignore[dict-item]


def content_of(source: Source[Any], cache_dir: Path) -> str:
    """A digest that changes when the source's records do."""
    if source.version:
        return source.version
    return cache.content_digest(source.files, cache_dir) if source.files else records_digest(source)


def code_of(kind: type) -> Any:
    try:
        return inspect.getsource(inspect.getmodule(kind))  # type: ignore[arg-type]
    except (OSError, TypeError):  # a notebook has no source file
        return [marshal.dumps(f.__code__) for f in vars(kind).values() if inspect.isfunction(f)]


def as_mixture(path: Any) -> Mixture | None:
    """A `Mixture`, or the mapping of its arguments that a config gives for one."""
    if isinstance(path, Mixture):
        return path
    if not isinstance(path, Mapping):
        return None
    if "sources" not in path and not any(map(is_location, path.values())):
        return None  # Hugging Face's DatasetDict
    known = inspect.signature(Mixture).parameters
    if unknown := [str(key) for key in path if key not in known]:
        example = {"sources": {"web": "a.jsonl", "code": "b.jsonl"}, "weights": [3, 1]}
        raise InputError(
            f"a mixture has no key {unknown[0]}{did_you_mean(unknown[0], known)}. Write "
            f"{Setting('path', example)}"
        )
    arguments: dict[str, Any] = {"sources": None, **path}
    return Mixture(**arguments)


def source_numbers(data: PreparedData, training: Any) -> np.ndarray:
    """For each sample of a mixture's training split, the number of its source."""
    sources = data.store.array("where.source")[data.rows("train")]
    return sources[record_numbers(training, len(sources))]


def needs_encoding(dataset: Any) -> bool:
    """Whether a ready Dataset holds records, and not tensors that are used as they are."""
    if isinstance(dataset, Mixture):
        return any(map(needs_encoding, dataset.sources))
    if hasattr(dataset, "column_names"):  # Hugging Face's
        return True
    first = dataset[0] if hasattr(dataset, "__len__") and len(dataset) else None
    return isinstance(first, Record) or (
        isinstance(first, tuple | list) and _is_text_or_path(first[0])
    )


def _records_in(dataset: Any, split: str) -> Iterator[Record]:
    require_indexable(dataset)
    for index in range(len(dataset)):
        sample, where = dataset[index], f"{split} sample {index}"
        if isinstance(sample, Record):
            yield sample._replace(where=sample.where or where)
            continue
        if len(sample) != 2 or not _is_text_or_path(sample[0]):
            raise InputError(f"{where} is not a pair that starts with a text or a Path")
        if not str(sample[0]).strip():
            raise InputError(f"{where} has an empty text: remove it")
        target = sample[1].tolist() if hasattr(sample[1], "tolist") else sample[1]
        yield Record(sample[0], target, where)


def _is_table(data: Any) -> bool:
    """Hugging Face's, or a list of rows."""
    is_rows = isinstance(data, list) and bool(data) and isinstance(data[0], Mapping)
    return is_rows or hasattr(data, "column_names")


def _is_text_or_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)
