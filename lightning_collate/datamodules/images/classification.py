"""How images with classes are decoded and measured, and how a run keeps to that when it resumes."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from attrs import field

from lightning_collate import Notes, Record, Source
from lightning_collate.datamodules.images.base import ImageDataModule
from lightning_collate.datamodules.images.statistics import fit_statistics, released_statistics
from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.datamodules.subclassing import is_users
from lightning_collate.options import with_options
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.cache import open_remembered

RULES = {"image_rules": 2}  # in the schema and in the state; those of the first release lack it


@with_options
class ImageClassificationBase(ImageDataModule):
    reduced_decoding: bool = True
    _resumes_released_run: bool = field(default=False, init=False)

    @property
    def is_released_run(self) -> bool:
        """Whether this goes on from a checkpoint of the first release, whose batches must stay."""
        fixed = self._fixed_schema
        return self._resumes_released_run or bool(fixed and not RULES.keys() & fixed)

    @cached_property
    def data_schema(self) -> Schema:
        schema = super().data_schema
        if not self.is_released_run:
            return schema | RULES
        is_newly_fitted = not self._fixed_schema or RULES.keys() & schema
        if is_newly_fitted and isinstance(training := self.raw_datasets.get("train"), StoredImages):
            schema = schema | released_statistics(training)
        return {name: value for name, value in schema.items() if name not in RULES}

    def read_records(self, path: Any, notes: Notes) -> Source[Any]:
        open_source = partial(open_images, path, self.read_options)
        # A subclass that reads may wrap this source, and needs to be told each of its files.
        if not isinstance(path, Path) or is_users(self, "read_records"):
            return open_source()
        return open_remembered(path, open_source, ascii(self.read_options), self._cache)

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        return fit_statistics(records)

    def load_datasets(self) -> Mapping[str, Any]:
        datasets = super().load_datasets()
        # Test scores and predictions are those of the whole image, as any other program reads it.
        for dataset in (datasets.get("train"), datasets.get("val")):
            if isinstance(dataset, StoredImages) and not self.is_released_run:
                reduces = self.reduced_decoding and dataset.has_files
                dataset.may_reduce = reduces or self.store_size is not None
        return datasets

    def data_identity(self) -> dict[str, Any]:
        decoding = {} if self.is_released_run else {"reduced_decoding": self.reduced_decoding}
        return super().data_identity() | decoding

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self.is_released_run else RULES)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not RULES.keys() & state_dict:
            self.follow_first_release()
        super().load_state_dict(state_dict)

    def follow_first_release(self) -> None:
        if self.is_released_run:
            return
        self._resumes_released_run = True
        for dataset in vars(self).get("raw_datasets", {}).values():
            if isinstance(dataset, StoredImages):
                dataset.may_reduce = False
        vars(self).pop("datasets", None)
        # In place: the loaders that are already made hold these lists.
        before = vars(self).pop("data_schema", {})
        for name in before.keys() & {"mean", "std", "size"}:
            before[name][:] = self.data_schema[name]
