"""Where a task's records come from: paths, a mixture, ready Datasets or a sample."""

import inspect
import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import attrs
from attrs import field

from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.mixing import as_mixture
from lightning_collate.datamodules.ready_records import records_in
from lightning_collate.datamodules.splits import SPLITS
from lightning_collate.datamodules.subclassing import users_classes
from lightning_collate.errors import InputError
from lightning_collate.files import hide_secrets
from lightning_collate.loading.mixture import Mixture
from lightning_collate.options import with_options
from lightning_collate.readers.files.locate import is_location, locate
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
from lightning_collate.readers.records import Notes, ReadOptions, Record, Source, Unused
from lightning_collate.readers.refusals import PATH_OPTIONS, Choice
from lightning_collate.storage import cache
from lightning_collate.storage.fingerprint import records_digest, settings_digest

SAMPLE_VERSION = 2  # raise it when a generated sample changes, so that it is written anew


@with_options
class TaskSources(CollateDataModule):
    """Reads `path`; or takes ready Datasets; or, with neither, writes a generated sample."""

    path: Any = field(default=None, kw_only=False)
    val_path: Any = None
    test_path: Any = None
    _train_dataset: Any = field(default=None, alias="train_dataset")
    _val_dataset: Any = field(default=None, alias="val_dataset")
    _test_dataset: Any = field(default=None, alias="test_dataset")
    _predict_dataset: Any = field(default=None, alias="predict_dataset")
    member: str | Sequence[str] | None = None
    checksum: str | None = None
    format: str | None = None
    encoding: str = "utf-8"
    cache_dir: str | Path | None = None
    group_column: str | int | None = None
    id_column: str | int | None = None
    data_checks: Literal["stop", "warn"] = "stop"

    def __attrs_post_init__(self) -> None:
        self._only: tuple[str, Any] | None = None
        self._is_generated = False
        self._roots: list[Path] = []
        if self.data_checks not in ("stop", "warn"):
            raise InputError(f"data_checks must be stop or warn, not {self.data_checks!r}")
        if self._given() and not (self.path is self.val_path is self.test_path is None):
            raise InputError("give paths or ready Datasets, not both")
        if as_mixture(self.val_path) or as_mixture(self.test_path):
            raise InputError("a mixture is for training: evaluation counts each sample once")
        as_mixture(self.path)  # it refuses wrong weights
        super().__attrs_post_init__()
        self.cache_dir = self._cache

    def read_records(self, path: Path, notes: Notes) -> Iterable[Record] | Source[Any]:
        """Yield a `Record` for each sample in a file or folder. Count what you skip in `notes`.

        As a generator it runs only when the cache has no entry for the files beneath `path`.
        Return a `Source` instead to declare classes, or to say exactly which files count.
        """
        raise NotImplementedError(f"{type(self).__name__} must override read_records()")

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterable[Record]:
        """The records that `mode=predict` answers: by default a list's items, or `read_records`."""
        if isinstance(inputs, list):
            return (Record(item, where=f"input {n}") for n, item in enumerate(inputs))
        return (record for _, record in self._open(inputs).records(notes))

    def write_sample(self, folder: Path) -> Path:
        """Write generated data, the same every time, for a run with no `path`. Return its path."""
        raise InputError(f"{type(self).__name__} has no data: set path, or train_dataset")

    @property
    def read_options(self) -> ReadOptions:
        """The options that our own readers take."""
        options = attrs.fields_dict(type(self)).keys() & vars(ReadOptions()).keys()  # type: ignore[arg-type]
        return ReadOptions(**{name: getattr(self, name) for name in options})

    @property
    def _cache(self) -> Path:
        return Path(self.cache_dir or cache.default_cache_dir()).expanduser()

    @property
    def _mixture(self) -> Mixture | None:
        ready = (self._given() | self._assigned()).get("train")
        return ready if isinstance(ready, Mixture) else as_mixture(self.path)

    def _given(self) -> dict[str, Any]:
        found = {split: getattr(self, f"_{split}_dataset") for split in SPLITS}
        return {split: dataset for split, dataset in found.items() if dataset is not None}

    def _content_of(self, source: Source[Any]) -> str:
        if source.version:
            return source.version
        files = source.files
        return cache.content_digest(files, self._cache) if files else records_digest(source)

    def _sources(self, ready: dict[str, Any]) -> list[Source[Any]]:
        if self._only:
            return [self._as_split(*self._only)]
        extra = {"val": self.val_path, "test": self.test_path} | ready
        extra = {split: data for split, data in extra.items() if data is not None}
        parts = (
            [] if "train" in ready or (ready and self.path is None) else [self._main(list(extra))]
        )
        for split, data in sorted(extra.items(), key=lambda item: item[0] != "train"):
            first = next(iter(parts), None)
            part = open_alike(partial(self._as_split, split, data), first, split)
            if part is None:
                paths = self._unused_paths(data) if is_location(data) else [Path(split)]
                part = with_unused_files(Source("unlabelled", [], {}), paths, Unused.UNLABELLED)
            elif first and split in first.splits:
                part = with_notes(
                    part, [f"the {split} split that path holds is replaced, and not read"]
                )
            parts.append(part)
        return parts

    def _unused_paths(self, location: Any) -> list[Path]:
        return locate(location, self._cache)

    def _main(self, taken: list[str]) -> Source[Any]:
        def open_one(data: Any) -> Source[Any]:
            is_files = is_location(data)
            return self._open_location(data, "train", taken) if is_files else self._open(data)

        if mixture := as_mixture(self.path):
            return self._mixed(mixture, open_one)
        if self.path is None:
            return self._open_sample(has_other_splits=bool(taken))
        return open_one(self.path)

    def _mixed(self, mixture: Mixture, open_one: Callable[[Any], Source[Any]]) -> Source[Any]:
        def version_of(parts: list[Source[Any]]) -> str:
            return cache.json_digest(
                [[p.format, list(p.splits), self._content_of(p)] for p in parts]
            )

        openers = [partial(open_one, source) for source in mixture.sources]
        return open_mixed(mixture.names, openers, version_of)

    def _open_location(self, location: Any, split: str, taken: Sequence[str]) -> Source[Any]:
        """The files that are given for `split`. `taken` are the splits that are given elsewhere."""
        is_main = split == "train"

        def amend(choice: Choice) -> Choice:
            if not is_main:
                return {f"{split}_path": choice["path"]}
            # The offered paths lie inside the archive's unpacked copy.
            unset = {name: None for name in ("member", "checksum") if getattr(self, name)}
            stated = [PATH_OPTIONS.get(split) for split in taken]
            return {k: v for k, v in choice.items() if k not in stated} | unset

        within: Any = {"checksum": self.checksum, "member": self.member} if is_main else {}
        paths = locate(location, self._cache, **within)
        self._roots += paths
        return amended(partial(open_paths, open_one=self._open, taken=taken), paths, amend)

    def _open_sample(self, has_other_splits: bool) -> Source[Any]:
        if has_other_splits:
            raise InputError("val_path and test_path need training data too: set datamodule.path")
        self._is_generated = True
        owner = next(kind for kind in type(self).__mro__ if "write_sample" in vars(kind))
        version = settings_digest(code_of(owner)) if users_classes(owner) else SAMPLE_VERSION
        folder = self._cache / "samples" / f"{owner.__name__}-{version}"
        return self._open(cache.written_once(folder, self.write_sample))

    def _as_split(self, split: str, data: Any) -> Source[Any]:
        if self._only and split == "predict":
            return self._inputs(data)
        if isinstance(data, Mixture) and split == "train":
            return self._mixed(data, partial(self._as_split, split))
        if hasattr(data, "column_names"):
            source = self._open(data)
        elif is_location(data):
            source = self._open_location(data, split, SPLITS)
        else:
            return Source("Dataset", [], {split: lambda _: records_in(data, split)})
        shown = hide_secrets(str(data))
        if split not in source.splits and len(source.splits) > 1:
            raise InputError(f"{shown} holds {list(source.splits)}, and none of them is {split}")
        read = source.splits.get(split) or next(iter(source.splits.values()))
        others = [f"{shown}: only its {split} split is read"] * (len(source.splits) > 1)
        return with_notes(replace(source, splits={split: read}), others)

    def _inputs(self, data: Any) -> Source[Any]:
        # A list of texts is inputs, whatever they spell. A list of `Path`s is files.
        is_files = not isinstance(data, list) or all(isinstance(item, Path) for item in data)
        paths = locate(data, self._cache) if is_files and is_location(data) else []

        def read(notes: Notes) -> Iterator[Record]:
            for given in paths or [data]:
                yield from self.read_inputs(given, notes)

        return Source("inputs", [], {"predict": read}, guards=[guard_against_changes(paths)])

    def _open(self, data: Any) -> Source[Any]:
        if isinstance(source := self.read_records(data, Notes()), Source):
            return source
        files = (walk(data) if data.is_dir() else [data]) if isinstance(data, Path) else []
        return Source("records", files, {"train": partial(self.read_records, data)})  # type: ignore[dict-item]


def code_of(kind: type) -> Any:
    try:
        return inspect.getsource(inspect.getmodule(kind))  # type: ignore[arg-type]
    except (OSError, TypeError):  # a notebook has no source file
        return [marshal.dumps(f.__code__) for f in vars(kind).values() if inspect.isfunction(f)]
