"""The base of a task that reads files: a path or ready Datasets in, cached samples out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from attrs import field, fields_dict
from torch.utils.data import Subset

from lightning_collate.core.collator import Collator
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.data import (
    SPLITS,
    LoadedData,
    named_datasets,
    split_of,
    values_of,
)
from lightning_collate.datamodules.options import NOTHING
from lightning_collate.datamodules.preparing import (
    Encoding,
    prepare_sources,
    refuse_meaningless,
    report,
)
from lightning_collate.datamodules.sample_values import IGNORED_LABEL, flagged_classes
from lightning_collate.datamodules.sources import (
    CachedFiles,
    Files,
    Sources,
    as_mixture,
    code_of,
    needs_encoding,
    open_records,
    source_numbers,
)
from lightning_collate.datamodules.streaming import (
    NO_SHARDS,
    StreamedShards,
    StreamOptions,
    needs_estimates,
    require_streamable,
)
from lightning_collate.datamodules.subclassing import (
    our_class,
    overrides,
    users_classes,
    users_settings,
    with_options,
)
from lightning_collate.errors import InputError, require_choice
from lightning_collate.loading.identity import UNSHOWN, refuse_changes
from lightning_collate.loading.mixture import Mixture
from lightning_collate.migrations import migrate_state
from lightning_collate.readers.files.changes import again_if_changed
from lightning_collate.readers.records import Notes, ReadOptions, Record, Source
from lightning_collate.readers.refusals import refuse, warn
from lightning_collate.storage.cache import default_cache_dir, json_digest
from lightning_collate.storage.flat import FlatDataset, StoredSplit
from lightning_collate.storage.labels import RecordLabels, strata
from lightning_collate.storage.prepare import Splitting
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.training.lightning_internals import checkpoint_for_cli, is_reloading

HELD_OUT_FRACTION = 0.1
TOKEN_FIELDS = ("attention_mask", "token_type_ids")
CACHED_HOOKS = ("read_records", "record_labels", "fit_schema", "encode_records")


@with_options
class TaskDataModule(CollateDataModule):
    """A task of your own: override `read_records` and `encode_records`.

    It gets the cache, the splits, and `mode=inspect`, `test` and `predict`. It takes the options
    of `CollateDataModule` too.

    Args:
        path: A file, folder, archive or URL; a glob; or a list of those. Each is fetched and
            unpacked before `read_records`. Or a `Mixture` of such paths, or its arguments.
        val_path: The validation data, where `path` has none or another.
        test_path: The test data, likewise.
        train_dataset: In place of paths. Pairs that start with a text or a `Path` are encoded like
            records, and tensors are used as they are. So are the other three Datasets.
        member: A path inside the archive, or several of which the first found is read.
        checksum: The MD5 or SHA digest that the file at `path` must have.
        format: The format's name, where it is not recognised.
        encoding: That of text files.
        cache_dir: By default `LIGHTNING_COLLATE_CACHE`, else your user cache folder.
        sheet: Of an Excel workbook with several: its name or number.
        split_column: The column that states each row's split. By default one whose values name
            splits; `False` ignores it, and split folders inside class folders too.
        group_column: Rows with one value here stay on one side of the splits that we make. By
            default an unused column of repeating ids; `False` is none.
        shared_inputs: Training rows whose input is evaluated too: we `drop` and count them, which
            is the default, or `keep` them.
        label_spelling: By default `1` and `1.0` are one class, and `NULL` is none. `merge` joins
            `Pos`, `pos` and `pos.` too, and drops `NA`. `exact` makes each spelling a class.
        id_column: The column of a prediction's input that the answers keep, if not one like `id`.
        count_tags: Count a tag for each token toward `max_tokens`, beside the tokens themselves.
        data_checks: `warn` goes on with data or transforms whose scores would mean nothing.

    Raises:
        InputError: For data that cannot be read. The message names the place.

    >>> class Letters(TaskDataModule):
    ...     def encode_records(self, records, schema, notes):
    ...         return {"input": [list(record.input.encode()) for record in records]}
    >>> rows = [("ab", "x"), ("c", "y")]
    >>> datamodule = Letters(train_dataset=rows, val_dataset=rows, group=False)
    >>> [field.tolist() for field in next(iter(datamodule.val_dataloader()))]
    [[[97, 98], [99, 0]], [0, 1]]
    """

    # The entries that `_complete_schema` sets. Encoding does not depend on them.
    _completed_keys: ClassVar[tuple[str, ...]] = ()
    _has_users_sizes = False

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
    cache_dir: str | Path | None = field(default=None, metadata=NOTHING)
    sheet: str | int | None = None
    split_column: str | int | None = None
    group_column: str | int | None = None
    shared_inputs: Literal["drop", "keep"] | None = None
    label_spelling: Literal["merge", "exact"] | None = None
    id_column: str | int | None = None
    count_tags: bool | None = None
    data_checks: Literal["stop", "warn"] = field(default="stop", metadata=NOTHING)

    _prepared: PreparedData | None = field(default=None, init=False)
    _shards: StreamedShards | None = field(default=None, init=False)
    _stops_at_head: bool = field(default=False, init=False)
    _is_generated: bool = field(default=False, init=False)
    _fixed_schema: Schema | None = field(default=None, init=False)
    # The one split to read, and its data, where a trained model is given other data.
    _only: tuple[str, Any] | None = field(default=None, init=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        # LightningCLI builds the model from our attributes before it loads the checkpoint.
        state = checkpoint_for_cli().get(type(self).__qualname__)
        if state and "schema" in (state := migrate_state(state, our_class(type(self)).__name__)):
            self._take_options(state.get("options", {}))
            self._fix_schema(state["schema"])

    def _check_options(self) -> None:
        super()._check_options()
        require_choice(("stop", "warn"), data_checks=str(self.data_checks))
        require_choice(("drop", "keep"), shared_inputs=self.shared_inputs)
        require_choice(("merge", "exact"), label_spelling=self.label_spelling)
        if self._given_datasets() and not (self.path is self.val_path is self.test_path is None):
            raise InputError("give paths or ready Datasets, not both")
        if as_mixture(self.val_path) or as_mixture(self.test_path):
            raise InputError("a mixture is for training: evaluation counts each sample once")
        as_mixture(self.path)  # it refuses wrong weights
        self.cache_dir = self._cache
        if self._streaming:
            require_streamable(self, self._read_options)

    # The hooks that a task overrides.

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
        return (record for _, record in open_records(self.read_records, inputs).records(notes))

    def write_sample(self, folder: Path) -> Path:
        """Write generated data, the same every time, for a run with no `path`. Return its path."""
        raise InputError(f"{type(self).__name__} has no data: set path, or train_dataset")

    def record_labels(self, record: Record) -> RecordLabels:
        """The record's class, or its list of classes; `None` if its target is something else.

        By default texts and whole numbers are classes. Their ids become a sample's last field.
        """
        target = record.target
        if isinstance(target, list | tuple) and all(isinstance(t, str | Integral) for t in target):
            if IGNORED_LABEL in target:
                raise InputError(
                    f"{record.where} has the tag -100, which would be numbered as a class: keep it "
                    "out of the Record, and put it in a `target` column in encode_records"
                )
            return [str(each) for each in target]
        return str(target) if isinstance(target, str | Integral) else None

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        """What encoding learns from the training records, such as a vocabulary, as JSON values.

        Checkpoints keep it. `records` is read from disk as it is used, and may be sliced.
        """
        return {}

    def encode_records(
        self, records: list[Record], schema: Schema, notes: Notes
    ) -> Mapping[str, Any]:
        """Name -> a column with an entry for each record. It is called once, and cached.

        A column is a list of arrays `(T, *)`, an array `(len(records), *)`, numbers, or texts. The
        numeric columns are a sample's fields, in order. The class ids follow, unless a column is
        called `target`. A record to predict on has no target.
        """
        raise NotImplementedError(f"{type(self).__name__} must override encode_records()")

    def make_dataset(self, data: PreparedData, split: str) -> Any:
        """A split's Dataset, for samples that are more than their columns."""
        return data.dataset(split)

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        """By default fields of varying length are padded: class ids with -100, others with 0."""
        dataset = self._split(split).raw
        fields = dataset.fields if isinstance(dataset, FlatDataset) else ()
        varying = {n: name for n, name in enumerate(fields) if dataset.store.is_ragged(name)}
        rounding = {"multiple": self.pad_multiple, "widths": self.pad_widths}
        # A `target` column stands in for the class ids, as where tags are aligned with subwords.
        is_tagged = varying and self.data_schema.get("labels") == "several"
        tags = ("labels", "target") if is_tagged else ()
        values = {n: IGNORED_LABEL * (name in tags) for n, name in varying.items()}
        return Collator({n: {"value": value, **rounding} for n, value in values.items()})

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """By default the length of each field that varies, but for tags and a tokenizer's masks."""
        fields = dataset.fields if isinstance(dataset, FlatDataset) else ()
        if self._read_options.multi_label:  # its target has one width
            fields = tuple(name for name in fields if name != "labels")
        varying = [name for name in fields if dataset.store.is_ragged(name)]
        sides = [dataset.lengths(name) for name in varying]
        if len(sides) > 1 and not self.count_tags:
            is_tagged = self.data_schema.get("labels") == "several"
            beside = (*TOKEN_FIELDS, *(("labels", "target") if is_tagged else ()))
            sides[1:] = [
                lengths
                for name, lengths in zip(varying[1:], sides[1:], strict=True)
                if name not in beside or (lengths != sides[0]).any()
            ]
        return np.stack(sides, axis=1) if len(sides) > 1 else next(iter(sides), None)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """By default the stored classes. A sample with several counts as its rarest."""
        classes = strata(dataset.store) if isinstance(dataset, StoredSplit) else None
        return None if classes is None else classes[dataset.rows]

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        """The schema of labelled ready Datasets that are used as they are."""
        if self._read_options.multi_label:
            return flagged_classes(datasets)
        found = [self._raw_labels(name, dataset) for name, dataset in datasets.items()]
        largest = max((max(labels) for labels in found if labels is not None), default=-1)
        return {"classes": [str(n) for n in range(largest + 1)]}

    def decode_predictions(self, predictions: Sequence[Any]) -> list[Any]:
        """What `predict_step` gave for each sample -> JSON values. By default, class names."""
        arrays = [np.asarray(prediction) for prediction in predictions]
        if self._read_options.multi_label:  # a yes or no for each class
            return [[self.classes[n] for n in np.flatnonzero(array)] for array in arrays]
        if not self.classes or any(a.size and a.dtype.kind not in "iu" for a in arrays):
            return [array.tolist() for array in arrays]
        names = np.array(self.classes, object)
        return [names[ids.astype(int).reshape(-1)].reshape(ids.shape).tolist() for ids in arrays]

    def prediction_facts(self, prediction: Any) -> dict[str, Any]:
        """More entries for this prediction's line in `predictions.jsonl`."""
        return {}

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        """A sample's input as a short text, and its right answer, to show beside a prediction."""
        text, where = (self.texts_of(name, split, [index]) for name in ("input.text", "where"))
        [answer] = self.decode_predictions([self._split(split).raw[index][-1]])
        return (text or where or [f"sample {index}"])[0], answer

    @property
    def data_info(self) -> dict[str, Any]:
        """What a model must know: by default `num_classes`, and the numbers in the schema."""
        numbers = {k: v for k, v in self.data_schema.items() if isinstance(v, int | float)}
        return {"num_classes": self.num_classes} | numbers

    def cache_key(self) -> dict[str, Any]:
        """All that the cached data depends on, beside the files and the splits.

        By default that is the reading options and, for a subclass that reads or encodes, the
        source of its module and the attributes that it sets.
        """
        key: dict[str, Any] = vars(self._read_options) | {"member": self.member}
        if any(overrides(self, hook) for hook in CACHED_HOOKS):
            key |= users_settings(self)
            key["code"] = [(k.__qualname__, code_of(k)) for k in users_classes(type(self))]
        return key

    def load_datasets(self) -> Mapping[str, Any]:
        assigned = {} if overrides(self, "load_datasets") else self._assigned_datasets()
        ready = {} if self._only else self._given_datasets() | assigned
        if several := [name for name in named_datasets(ready) if "/" in name]:
            raise InputError(
                f"a task takes one {split_of(several[0])} Dataset: join them in a ConcatDataset, "
                "or give the Trainer the loaders of several DataModules"
            )
        if not ready or needs_encoding(next(iter(ready.values()))):
            # A subclass that sets its training data has made its own splits.
            return self._read(ready, 0 if "train" in assigned else HELD_OUT_FRACTION)
        if "train" not in ready and self.path is not None:
            return self._read({}, HELD_OUT_FRACTION) | ready
        if self._streaming:
            raise InputError(NO_SHARDS)
        if self._stated_group is not None:
            raise InputError("group_column needs data with columns, not a Dataset of tensors")
        return ready

    def data_identity(self) -> dict[str, Any]:
        if not (data := self.prepared_data):
            return super().data_identity()
        return {
            "split_seed": self.split_seed,
            "the training data": UNSHOWN + data.training_digest,
            "the list of classes": UNSHOWN + json_digest(data.stored_classes),
        }

    def data_facts(self) -> dict[str, Any]:
        self._load()
        return self._shards.facts() if self._shards else {}

    # What a user may read and call.

    @property
    def classes(self) -> list[str]:
        """The user's class names, in the order of their ids."""
        return self.data_schema["classes"]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def prepared_data(self) -> PreparedData | None:
        # A subclass's `load_datasets` may ask once it has called ours.
        return self._prepared or self._load().prepared

    @property
    def data_schema(self) -> Schema:
        if self._data is None and self._prepared is not None:
            return self._prepared.schema
        if self._data is None and self._fixed_schema is not None:  # an export reads no data
            return self._complete_schema(self._fixed_schema, {})
        data = self._load()
        if data.schema is not None:
            return data.schema
        schema = self._fixed_schema or (data.prepared and data.prepared.schema)
        if not schema:
            labelled = {name: d for name, d in data.datasets.items() if name != "predict"}
            schema = self.infer_schema(labelled or data.datasets)
        schema = self._complete_schema(schema, data.datasets)
        self._data = replace(data, schema=schema)
        return schema

    def texts_of(self, column: str, split: str, indices: Sequence[int]) -> list[str] | None:
        """A text column of `encode_records` at these samples, or `None` if it is not stored."""
        dataset = self._split(split).raw
        if not (self.prepared_data and isinstance(dataset, StoredSplit)):
            return None
        return self.prepared_data.texts(column, dataset.split, indices)

    def use_schema(self, schema: Schema, *, inputs: Any = None) -> None:
        """Encode with a trained model's schema, and read only `inputs` or `test_path` if given.

        Args:
            schema: The `data_schema` of the DataModule that the model was trained with.
            inputs: A path or a list, which becomes the `predict` split.
        """
        self._fix_schema(schema)
        if inputs is None and self.test_path is None:
            return
        self._unload()
        self._only = ("test", self.test_path) if inputs is None else ("predict", inputs)
        if self.prepared_data is None:
            raise InputError(f"{type(self).__name__} loads its own data, and reads no other files")

    def predict_on(self, split: str, indices: Sequence[int] | None = None) -> None:
        """Make these samples of a split, or all of them, the `predict` split."""
        raw = self._split(split).raw
        raw = raw if indices is None else Subset(raw, indices)
        wrapped = self.wrap_dataset(raw, "predict")
        self._own_splits()["predict"] = self._new_split("predict", raw, wrapped)

    # Lightning's hooks.

    def prepare_data(self) -> None:
        if not (self._setup_may_set_datasets or self._awaits_checkpoint or self._streaming):
            self._load()  # the first rank builds the cache, and the others find it

    def predict_dataloader(self) -> Any:
        if "predict" not in map(split_of, self.splits) and "test" in self.splits:
            self.predict_on("test")
        return super().predict_dataloader()

    def state_dict(self) -> dict[str, Any]:
        schema = self._known_schema()
        return super().state_dict() | ({"schema": schema} if schema else {})

    # The schema.

    def _complete_schema(self, schema: Schema, datasets: Mapping[str, Any]) -> Schema:
        """Add what does not come from the records alone, such as the size of images."""
        return schema

    def _known_schema(self) -> Schema | None:
        """`None` where it would take loading the data, or reading all of ready Datasets."""
        if self._data is not None and self._data.prepared is None and self._data.schema is None:
            return self._fixed_schema
        return self._fixed_schema if self._data is None else self.data_schema

    def _fix_schema(self, schema: Schema) -> None:
        """From now on encode with this schema, in place of one that `fit_schema` learns."""
        known, self._fixed_schema = self._known_schema(), schema
        fitted = ((known or {}).keys() | schema.keys()) - set(self._completed_keys)
        if known is None or any(known.get(key) != schema.get(key) for key in fitted):
            self._encode_again()
        else:
            self._complete_schema_again()

    def _complete_schema_again(self) -> None:
        if self._data is not None:
            self._data = replace(self._data, schema=None)

    def _take_schema(self, state: dict[str, Any]) -> None:
        if "schema" in state:
            self._fix_schema(state["schema"])
            return
        if digests := state.get("schema_digests"):
            now = self.data_identity()
            refuse_changes(digests, {name: now.get(name) for name in digests})
        if unwanted := state.get("schema_without"):
            self._fix_schema({k: v for k, v in self.data_schema.items() if k not in unwanted})

    def _unload(self) -> None:
        self._prepared, self._shards, self._is_generated = None, None, False
        super()._unload()

    def _unload_changed_data(self) -> None:
        # The model was built for this schema, and Lightning calls `setup` again for each stage.
        if is_reloading(self.trainer):
            self._fixed_schema = self._known_schema()
        elif self._setup_may_set_datasets and not self._is_generated:
            self._fixed_schema = self._load().schema or self._fixed_schema
        super()._unload_changed_data()

    # From paths to `LoadedData`.

    @property
    def _read_options(self) -> ReadOptions:
        """The options that our own readers take."""
        own = fields_dict(our_class(type(self)))
        return ReadOptions(
            **{f.name: getattr(self, f.name) for f in fields(ReadOptions) if f.name in own}
        )

    @property
    def _on_fault(self) -> Callable[[str], None]:
        return refuse if self.data_checks == "stop" else warn

    @property
    def _stated_group(self) -> str | int | None:
        return None if self.group_column is False else self.group_column

    @property
    def _cache(self) -> Path:
        return Path(self.cache_dir or default_cache_dir()).expanduser()

    @property
    def _streaming(self) -> StreamOptions | None:
        """A task whose `read_records` takes a `Table` too may train on shards where they lie."""
        return None

    @property
    def _mixture(self) -> Mixture | None:
        ready = (self._given_datasets() | self._assigned_datasets()).get("train")
        return ready if isinstance(ready, Mixture) else as_mixture(self.path)

    def _given_datasets(self) -> dict[str, Any]:
        found = {split: getattr(self, f"_{split}_dataset") for split in SPLITS}
        return {split: dataset for split, dataset in found.items() if dataset is not None}

    def _read(self, ready: dict[str, Any], held_out: float) -> dict[str, Any]:
        """Each split's Dataset. `held_out` is the default share of a split that we make."""
        return again_if_changed(partial(self._read_once, ready, held_out))

    def _read_once(self, ready: dict[str, Any], held_out: float) -> dict[str, Any]:
        files: Files = CachedFiles(self.read_records, self._cache, self.member, self.checksum)
        shards = None
        if self._streaming:
            reader = self._without_trainer().read_records
            needs_head = self._stops_at_head or needs_estimates(self._mixture)
            files = shards = StreamedShards(reader, self._streaming, self._cache, needs_head)
        sources = Sources(self, files, self._cache)
        if only := self._only_split(ready):
            parts = sources.only(*only)
        else:
            parts = sources.all(self.path, {"val": self.val_path, "test": self.test_path}, ready)
        splits = self._split_options()
        splitting = Splitting(
            partial(splits.fractions, default=held_out),
            splits.split_seed,
            splits.validation_fold,
            self._stated_group,
            keeps_similar_together=splits.keep_together != "equal",
            drops_shared_inputs=self.shared_inputs != "keep",
            label_spelling=self.label_spelling,
            held_out=self._held_out,
        )
        settings = [our_class(type(self)).__name__, self.cache_key(), splits, held_out]
        settings += [self.group_column, self.split_column, self.sheet]
        encoding = Encoding(self, settings, self._fixed_schema, splitting, not (only or ready))
        data = prepare_sources(parts, files, encoding, self._cache)
        if self.data_checks == "stop":
            refuse_meaningless(data)
        report(data, type(self).__name__ if sources.is_generated else None)
        self._prepared, self._is_generated = data, sources.is_generated
        datasets = {s: self.make_dataset(data, s) for s in SPLITS if s in data.splits}
        if shards and "train" in datasets:
            if not self._stops_at_head:
                task = self._without_trainer()
                datasets["train"] = shards.training(
                    task, data, splitting, datasets["train"], self._mixture
                )
            self._shards = shards
        return datasets

    def _only_split(self, ready: dict[str, Any]) -> tuple[str, Any] | None:
        has_only_test_data = self.test_path and not (self.path or self.val_path or ready)
        if self._only is None and self._fixed_schema and has_only_test_data:
            return "test", self.test_path
        return self._only

    def _loaded_data(self, datasets: dict[str, Any]) -> LoadedData:
        if self._prepared is None:
            return super()._loaded_data(datasets)
        # It was split before it was cached.
        return LoadedData(datasets, self._prepared, held_out=self._prepared.held_out_ids())

    def _sources_of(self, training: Any) -> tuple[Mixture, np.ndarray] | None:
        data, mixture = self.prepared_data, self._mixture
        if not (mixture and data and "where.source" in data.store.layouts):
            return super()._sources_of(training)
        return mixture, source_numbers(data, training)

    def _raw_labels(self, name: str, dataset: Any) -> Any:
        return values_of(dataset, lambda whole: self.sample_labels(whole, split_of(name)))


def prepare_for_inspection(datamodule: CollateDataModule) -> None:
    """Let doubtful data through, and make a stream's head the training split, as a Dataset."""
    if not isinstance(datamodule, TaskDataModule):
        return
    datamodule.data_checks = "warn"
    if datamodule._streaming:  # noqa: SLF001
        datamodule._stops_at_head = True  # noqa: SLF001
        datamodule.steps_per_epoch = datamodule.window = None


def restore_for_evaluation(datamodule: TaskDataModule, schema: Schema) -> None:
    """Take a checkpoint's schema with no Trainer, and without reading the training data."""
    datamodule._fix_schema(schema)  # noqa: SLF001
