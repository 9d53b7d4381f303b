"""A task's prepared data: built once, and found again under a key of all that it depends on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_collate.datamodules.ready_records import needs_encoding
from lightning_collate.datamodules.splits import one_by_one, split_of
from lightning_collate.datamodules.subclassing import is_users, users_classes
from lightning_collate.datamodules.task_findings import (
    refuse_meaningless,
    report,
    with_unused_files,
)
from lightning_collate.datamodules.task_sources import TaskSources, code_of
from lightning_collate.errors import InputError
from lightning_collate.files import hide_secrets
from lightning_collate.options import with_options
from lightning_collate.readers.files.changes import again_if_changed
from lightning_collate.readers.files.locate import is_location, names_in
from lightning_collate.readers.joining import (
    merged,
    with_notes,
)
from lightning_collate.storage import cache
from lightning_collate.storage.fingerprint import settings_digest
from lightning_collate.storage.flat import Store
from lightning_collate.storage.prepare import Encoder, Splitting, prepare
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.training.lightning_internals import is_reloading

HELD_OUT_FRACTION = 0.1
CACHED_HOOKS = ("read_records", "record_labels", "fit_schema", "encode_records")


@with_options
class TaskCache(TaskSources):
    """Prepares the records of its sources, or opens what an earlier run has prepared."""

    def __attrs_post_init__(self) -> None:
        self._prepared: PreparedData | None = None
        self._fixed_schema: Schema | None = None
        super().__attrs_post_init__()

    def cache_key(self) -> dict[str, Any]:
        """All that the cached data depends on, beside the files and the splits.

        By default that is the reading options and, for a subclass that reads or encodes, the
        source of its module and the attributes that it sets.
        """
        key: dict[str, Any] = vars(self.read_options) | {"member": self.member}
        if any(is_users(self, hook) for hook in CACHED_HOOKS):
            key |= self._users_settings()
            key["code"] = [(k.__qualname__, code_of(k)) for k in users_classes(type(self))]
        return key

    @property
    def prepared_data(self) -> PreparedData | None:
        if self._prepared is None:
            self.raw_datasets  # noqa: B018  (our own `load_datasets` prepares the data)
        return self._prepared

    def fix_schema(self, schema: Schema) -> None:
        """From now on encode with this schema, in place of one that `fit_schema` learns."""
        self._forget_data()
        self._fixed_schema = schema

    def use_schema(self, schema: Schema, *, inputs: Any = None) -> None:
        """Encode with a checkpoint's schema, and read only `inputs` or `test_path` if given."""
        self.fix_schema(schema)
        if inputs is not None or self.test_path is not None:
            self._only = ("test", self.test_path) if inputs is None else ("predict", inputs)
            if self.prepared_data is None:
                name = type(self).__name__
                raise InputError(f"{name} loads its own data, and reads no other files")

    def _adopt(self, state: dict[str, Any]) -> None:
        schema = state.get("schema")
        if schema is None and state.get("schema_without"):
            schema = {k: v for k, v in self.data_schema.items() if k not in state["schema_without"]}
        if schema and schema != self._known_schema():
            self.fix_schema(schema)

    def _forget_data(self) -> None:
        # The model was built for this schema, and Lightning calls `setup` again for each stage.
        has_schema = "data_schema" in vars(self) and not self._is_generated
        if has_schema and (self._setup_may_set_datasets or is_reloading(self.trainer)):
            self._fixed_schema = self.data_schema
        self._prepared, self._is_generated = None, False
        super()._forget_data()

    def _prepare(self, encoder: Encoder) -> tuple[dict[str, Any], PreparedData | None]:
        """The ready Datasets of tensors, which are used as they are, and all other data."""
        assigned = {} if is_users(self, "load_datasets") else self._assigned()
        ready = {} if self._only else self._given() | assigned
        if several := [name for name in one_by_one(ready) if "/" in name]:
            raise InputError(
                f"a task takes one {split_of(several[0])} Dataset: join them in a ConcatDataset, "
                "or give the Trainer the loaders of several DataModules"
            )
        if not ready or needs_encoding(next(iter(ready.values()))):
            # A subclass that sets its training data has made its own splits.
            return {}, self._cached(encoder, ready, 0 if "train" in assigned else HELD_OUT_FRACTION)
        if "train" in ready or self.path is None:
            if self.group_column is not None:
                raise InputError("group_column needs data with columns, not a Dataset of tensors")
            return ready, None
        return ready, self._cached(encoder, {}, HELD_OUT_FRACTION)

    def _cached(self, encoder: Encoder, ready: dict[str, Any], share: float) -> PreparedData:
        return again_if_changed(partial(self._open_or_prepare, encoder, ready, share))

    def _open_or_prepare(
        self, encoder: Encoder, ready: dict[str, Any], share: float
    ) -> PreparedData:
        self._roots = []
        parts = self._sources(ready)
        source, schema = merged(parts), self._fixed_schema
        lone = None if self._only or ready or len(source.splits) > 1 else next(iter(source.splits))
        # A folder with only test files is unsplit data, unless a model of other data is tested.
        if lone not in (None, "train") and (schema is None or "lone_split" in schema):
            source = replace(source, splits={"train": source.splits[str(lone)]})
            source = with_notes(
                source, [f"the data has only a {lone} split, so it is read as unsplit"]
            )
        fractions = partial(self._fractions_to_make, default=share)
        splitting = Splitting(fractions, self.split_seed, self._fold, self.group_column)

        def key() -> list[Any]:
            locations = self.path, self.val_path, self.test_path
            return [
                next(kind.__name__ for kind in type(self).__mro__ if not users_classes(kind)),
                settings_digest(self.cache_key()),
                [schema, splitting[1:], self.val_fraction, self.test_fraction, share],
                [[part.format, list(part.splits), part.classes] for part in parts],
                [hide_secrets(names_in(at)) for at in locations if is_location(at)],
                list(map(str, self._roots)),
                [self._content_of(part) for part in parts if part.splits],
            ]

        build = partial(prepare, encoder=encoder, source=source, splitting=splitting, schema=schema)
        store, facts = self._store(key, build)
        if lone and lone not in source.splits:
            facts["schema"] |= {"lone_split": lone}
        data = with_unused_files(PreparedData(store, **facts), source, self._roots)
        if self.data_checks == "stop":
            refuse_meaningless(data)
        report(data, type(self).__name__ if self._is_generated else None)
        return data

    def _store(
        self, key: Callable[[], Any], build: Callable[..., dict[str, Any]]
    ) -> tuple[Store, dict[str, Any]]:
        return cache.open_or_build(self._cache, key(), build)
