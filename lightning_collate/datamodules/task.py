"""What the four task DataModules share: a path or ready Datasets in, a cached store out."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_collate.datamodules.base import SPLITS, CollateDataModule
from lightning_collate.datamodules.samples import SAMPLE_VERSION, write_sample
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.loader import require_indexable
from lightning_collate.readers.fetch import fetch
from lightning_collate.readers.records import ReadOptions, Source
from lightning_collate.storage.cache import (
    building,
    content_digest,
    default_cache_dir,
    json_digest,
    open_or_build,
)
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.prepare import Codec, Schema, content_of, prepare

log = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.1


class TaskDataModule(CollateDataModule):
    """Reads `path`; or takes ready Datasets; or, with neither, writes a generated sample."""

    _task: str
    _text_record: Callable[[str, str, str], Any] | None = None

    def __init__(
        self,
        path: Any = None,
        *,
        val_path: Any = None,
        test_path: Any = None,
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        member: str | Sequence[str] | None = None,
        checksum: str | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
        cache_dir: str | Path | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.member, self.checksum = member, checksum
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        ready = zip(
            SPLITS, (train_dataset, val_dataset, test_dataset, predict_dataset), strict=True
        )
        self._ready = {split: dataset for split, dataset in ready if dataset is not None}
        if self._ready and not (path is val_path is test_path is None):
            raise InputError("give paths or ready Datasets, not both")
        self._read_options = ReadOptions(format=format, encoding=encoding)
        self._restored_schema: Schema | None = None
        self._only: Callable[[], Source[Any]] | None = None

    @property
    def classes(self) -> list[str]:
        """The user's class names, in the order of their ids."""
        return self._schema["classes"]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def data_info(self) -> dict[str, Any]:
        """What a model must know of the data. Ours take these as keyword arguments."""
        raise NotImplementedError

    def prepare_data(self) -> None:
        self.datasets  # noqa: B018  (the first rank builds the cache; the others find it)

    def load_datasets(self) -> Mapping[str, Any]:
        if self._takes_ready_as_is:
            return self._ready
        store, facts = self._prepared
        return {split: self._dataset(store, split) for split in SPLITS if split in facts["splits"]}

    def predict_dataloader(self) -> Any:
        if "predict" not in self.datasets and "test" in self.datasets:
            self._predict_on(self._loaded["test"])
        return super().predict_dataloader()

    def _predict_on(self, dataset: Any) -> None:
        self._loaded["predict"] = dataset
        self.datasets["predict"] = self._transformed(dataset, "predict")
        self._widths.pop("predict", None)

    def _open(self, data: Any) -> Source[Any]:
        raise NotImplementedError

    def _codec(self, source: Source[Any]) -> Codec:
        raise NotImplementedError

    def _dataset(self, store: Store, split: str) -> Any:
        raise NotImplementedError

    def _schema_of_ready(self) -> Schema:
        raise NotImplementedError

    def _unlabelled(self, inputs: Path | list[Any]) -> Source[Any]:
        """The inputs of a prediction, as records with blank labels in a split `predict`."""
        raise NotImplementedError

    def _in_users_terms(self, prediction: Any) -> Any:
        return self.classes[int(prediction)]

    def _example(self, split: str, index: int) -> tuple[str, Any]:
        """An input, and what should be predicted for it, in the user's terms."""
        raise NotImplementedError

    def _restore(self, schema: Schema, *, inputs: Any = None) -> None:
        """Keep a checkpoint's schema, and read only `inputs` or `test_path` if there are any."""
        self._restored_schema = schema
        if inputs is not None:
            data = inputs if isinstance(inputs, list) else fetch(inputs, self.cache_dir)
            self._only = lambda: self._unlabelled(data)
        elif self.test_path is not None:
            self._only = lambda: self._as_split("test", self.test_path)
        if self._only and not self._is_stored:
            raise InputError(f"{type(self).__name__} loads its own data, and reads no other files")

    @cached_property
    def _takes_ready_as_is(self) -> bool:
        """Ready Datasets of tensors are; those of text, and Hugging Face's, are read as files."""
        if not self._ready:
            return False
        dataset = next(iter(self._ready.values()))
        if hasattr(dataset, "column_names"):
            return False
        return not (hasattr(dataset, "__len__") and len(dataset) and isinstance(dataset[0][0], str))

    @cached_property
    def _schema(self) -> Schema:
        if self._is_stored:
            return self._prepared[1]["schema"]
        return self._restored_schema or self._schema_of_ready()

    @property
    def _is_stored(self) -> bool:
        """False for ready Datasets, and for a subclass whose `load_datasets` reads its own."""
        if "_prepared" not in vars(self):
            self._loaded  # noqa: B018  (our own `load_datasets` prepares the store)
        return "_prepared" in vars(self)

    def _ready_samples(self, read: Callable[[Any], Any]) -> list[Any]:
        labelled = (dataset for split, dataset in self._loaded.items() if split != "predict")
        return [found for dataset in labelled for found in read_each(dataset, read)]

    @cached_property
    def _prepared(self) -> tuple[Store, dict[str, Any]]:
        source = self._only() if self._only else self._source()
        codec = self._codec(source)
        settings: dict[str, Any] = {
            "fractions": self._fractions_to_make(source.splits, HELD_OUT_FRACTION),
            "split_seed": self.split_seed,
            "schema": self._restored_schema,
        }
        key = [
            type(codec).__name__,
            codec.settings(),
            asdict(self._read_options),
            settings,
            [source.format, list(source.splits), source.classes, str(self.member)],
            [str(at) for at in (self.path, self.val_path, self.test_path) if _is_location(at)],
            self._content(codec, source),
        ]

        def build(writer: StoreWriter) -> dict[str, Any]:
            return prepare(writer, codec, source, **settings)

        store, facts = open_or_build(self.cache_dir, key, build)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _report(facts)
        return store, facts

    def _content(self, codec: Codec, source: Source[Any]) -> Any:
        given = (self.path, self.val_path, self.test_path)
        in_files = source.files and all(at is None or _is_location(at) for at in given)
        if in_files:
            return content_digest(source.files, self.cache_dir)
        return content_of(codec, source)

    def _source(self) -> Source[Any]:
        extra = {"val": self.val_path, "test": self.test_path} | self._ready
        parts = [self._as_split(split, data) for split, data in extra.items() if data is not None]
        if parts and not self._ready and not self._has_training_data:
            raise InputError("val_path and test_path need training data too: set datamodule.path")
        source = parts.pop(0) if self._ready else self._main_source()
        for part in parts:
            source = replace(
                source,
                files=source.files + part.files,
                splits=source.splits | part.splits,
                classes=list(dict.fromkeys(source.classes + part.classes)),
                category_ids=part.category_ids | source.category_ids,
            )
        return source

    @property
    def _has_training_data(self) -> bool:
        return self.path is not None

    def _main_source(self) -> Source[Any]:
        if self.path is None:
            return self._open(self._generated_sample())
        if not _is_location(self.path):
            return self._open(self.path)
        checksum, member = self.checksum, self.member
        return self._open(fetch(self.path, self.cache_dir, checksum=checksum, member=member))

    def _as_split(self, split: str, data: Any) -> Source[Any]:
        if _is_location(data):
            source = self._open(fetch(data, self.cache_dir))
        elif hasattr(data, "column_names"):
            source = self._open(data)
        else:
            return Source("Dataset", [], {split: lambda _: self._records_of(data, split)})
        if split not in source.splits and len(source.splits) > 1:
            raise InputError(f"{data} holds {list(source.splits)}, and none of them is {split}")
        read = source.splits.get(split) or next(iter(source.splits.values()))
        return replace(source, splits={split: read})

    def _records_of(self, dataset: Any, split: str) -> Iterator[Any]:
        require_indexable(dataset)
        for index in range(len(dataset)):
            sample, where = dataset[index], f"{split} sample {index}"
            if self._text_record is None or len(sample) != 2 or not isinstance(sample[0], str):
                raise InputError(f"{where} is not a pair that starts with a text")
            if not sample[0].strip():
                raise InputError(f"{where} has an empty text: remove it")
            target = sample[1].item() if hasattr(sample[1], "item") else sample[1]
            yield self._text_record(sample[0], str(target), where)

    def _generated_sample(self) -> Path:
        folder = self.cache_dir / "samples" / f"{self._task}-{SAMPLE_VERSION}"
        with building(folder) as draft:
            if not folder.exists():
                (draft / "data").mkdir()
                entry = write_sample(self._task, draft / "data").relative_to(draft)
                (draft / "entry").write_text(str(entry))
                draft.rename(folder)
        return folder / (folder / "entry").read_text()

    @cached_property
    def _data_identity(self) -> dict[str, Any]:
        if not self._is_stored:
            return super()._data_identity
        return {
            "split_seed": self.split_seed,
            "the training data": UNSHOWN + self._prepared[1]["training_digest"],
            "the list of classes": UNSHOWN + json_digest(self.classes),
        }


def _is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _report(facts: dict[str, Any]) -> None:
    notes = facts["notes"]
    for choice in notes["choices"]:
        log.info("Data: %s", choice)
    for reason, count in notes["dropped"].items():
        log.warning("Data: dropped %d: %s (first at %s)", count, reason, notes["places"][reason][0])
