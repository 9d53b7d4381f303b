"""The base of a task that reads files: a path or ready Datasets in, cached samples out."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_collate.core.collator import Collator
from lightning_collate.datamodules.classes import flagged_classes
from lightning_collate.datamodules.sample_values import IGNORED_LABEL
from lightning_collate.datamodules.splits import SPLITS
from lightning_collate.datamodules.task_cache import TaskCache
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.mixture import Mixture
from lightning_collate.options import with_options
from lightning_collate.readers.records import Notes, Record
from lightning_collate.storage.cache import json_digest
from lightning_collate.storage.flat import FlatDataset, StoredSplit
from lightning_collate.storage.labels import RecordLabels, strata
from lightning_collate.storage.prepared import PreparedData, Schema, record_numbers


@with_options
class TaskDataModule(TaskCache):
    """A task of your own: override `read_records` and `encode_records`.

    It gets the cache, the splits, and `mode=inspect`, `test` and `predict`. It takes the options
    of `CollateDataModule` too.

    Args:
        path: A file, folder, archive or URL; a glob; or a list of those. Each is fetched and
            unpacked before `read_records`. Or a `Mixture` of such paths, or its arguments.
        val_path: The validation data, where `path` has none or another.
        test_path: The same for the test data.
        train_dataset: In place of paths. Pairs that start with a text or a `Path` are encoded like
            records, and tensors are used as they are. So are the other three Datasets.
        member: A path inside the archive, or several of which the first found is read.
        checksum: The MD5 or SHA digest that the file at `path` must have.
        format: The format's name, where it is not recognised.
        encoding: That of text files.
        cache_dir: By default `LIGHTNING_COLLATE_CACHE`, else your user cache folder.
        group_column: Rows with one value here stay on one side of the splits that we make.
        id_column: The column of a prediction's input that the answers keep, if not one like `id`.
        data_checks: `warn` goes on with data whose scores would mean nothing; `stop` refuses it.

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
        dataset = self.raw_datasets[split]
        fields = dataset.fields if isinstance(dataset, FlatDataset) else ()
        varying = {n: name for n, name in enumerate(fields) if dataset.store.is_ragged(name)}
        rounding = {"multiple": self.pad_multiple, "widths": self.pad_widths}
        # A `target` column stands in for the class ids, as where tags are aligned with subwords.
        is_tagged = varying and self.data_schema.get("labels") == "several"
        tags = ("labels", "target") if is_tagged else ()
        values = {n: IGNORED_LABEL * (name in tags) for n, name in varying.items()}
        return Collator({n: {"value": value, **rounding} for n, value in values.items()})

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """By default the length of each field that varies in length, a list of classes too."""
        fields = dataset.fields if isinstance(dataset, FlatDataset) else ()
        if self.read_options.multi_label:  # its target has one width
            fields = tuple(name for name in fields if name != "labels")
        sides = [dataset.lengths(name) for name in fields if dataset.store.is_ragged(name)]
        return np.stack(sides, axis=1) if len(sides) > 1 else next(iter(sides), None)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """By default the stored classes. A sample with several counts as its rarest."""
        classes = strata(dataset.store) if isinstance(dataset, StoredSplit) else None
        return None if classes is None else classes[dataset.rows]

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        """The schema of labelled ready Datasets that are used as they are."""
        if self.read_options.multi_label:
            return flagged_classes(datasets)
        found = [self.labels_of(split) for split in datasets]
        largest = max((max(labels) for labels in found if labels is not None), default=-1)
        return {"classes": [str(n) for n in range(largest + 1)]}

    def decode_predictions(self, predictions: Sequence[Any]) -> list[Any]:
        """What `predict_step` gave for each sample -> JSON values. By default, class names."""
        arrays = [np.asarray(prediction) for prediction in predictions]
        if self.read_options.multi_label:  # a yes or no for each class
            return [[self.classes[n] for n in np.flatnonzero(array)] for array in arrays]
        if not self.classes or any(a.size and a.dtype.kind not in "iu" for a in arrays):
            return [array.tolist() for array in arrays]
        names = np.array(self.classes, object)
        return [names[ids.astype(int).reshape(-1)].reshape(ids.shape).tolist() for ids in arrays]

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        """A sample's input as a short text, and its right answer, to show beside a prediction."""
        text, where = (self.texts_of(name, split, [index]) for name in ("input.text", "where"))
        [answer] = self.decode_predictions([self._unwrapped(split)[index][-1]])
        return (text or where or [f"sample {index}"])[0], answer

    @property
    def data_info(self) -> dict[str, Any]:
        """What a model must know: by default `num_classes`, and the numbers in the schema."""
        numbers = {k: v for k, v in self.data_schema.items() if isinstance(v, int | float)}
        return {"num_classes": self.num_classes} | numbers

    @property
    def classes(self) -> list[str]:
        """The user's class names, in the order of their ids."""
        return self.data_schema["classes"]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @cached_property
    def data_schema(self) -> Schema:
        if self._fixed_schema:
            return self._fixed_schema
        if self.prepared_data:
            return self.prepared_data.schema
        labelled = {split: d for split, d in self.raw_datasets.items() if split != "predict"}
        return self.infer_schema(labelled or self.raw_datasets)

    def texts_of(self, column: str, split: str, indices: Sequence[int]) -> list[str] | None:
        """A text column of `encode_records` at these samples, or `None` if it is not stored."""
        dataset = self._unwrapped(split)
        if not (self.prepared_data and isinstance(dataset, StoredSplit)):
            return None
        return self.prepared_data.texts(column, dataset.split, indices)

    def data_identity(self) -> dict[str, Any]:
        if not self.prepared_data:
            return super().data_identity()
        return {
            "split_seed": self.split_seed,
            "the training data": UNSHOWN + self.prepared_data.training_digest,
            "the list of classes": UNSHOWN + json_digest(self.prepared_data.stored_classes),
        }

    def prepare_data(self) -> None:
        if not self._setup_may_set_datasets:
            self.datasets  # noqa: B018  (the first rank builds the cache; the others find it)

    def load_datasets(self) -> Mapping[str, Any]:
        as_they_are, data = self._prepare(self)
        self._prepared = data
        stored = {s: self.make_dataset(data, s) for s in SPLITS if data and s in data.splits}
        return stored | as_they_are

    def predict_dataloader(self) -> Any:
        if self.dataset_of("predict") is None and "test" in self.datasets:
            self.predict_on("test")
        return super().predict_dataloader()

    def predict_on(self, split: str, indices: Sequence[int] | None = None) -> None:
        """Make these samples of a split, or all of them, the `predict` split."""
        dataset = self._unwrapped(split)
        self.raw_datasets["predict"] = dataset if indices is None else Subset(dataset, indices)
        self.datasets["predict"] = self.wrap_dataset(self.raw_datasets["predict"], "predict")
        self._sizes.pop("predict", None)

    def _training_mixture(self) -> tuple[Mixture, np.ndarray] | None:
        data, mixture = self.prepared_data, self._mixture
        if not (mixture and data and "where.source" in data.store.layouts):
            return super()._training_mixture()
        return mixture, self._source_numbers(self._unwrapped("train"))

    def _source_numbers(self, training: Any) -> np.ndarray:
        sources = self._prepared.store.array("where.source")[self._prepared.rows("train")]  # type: ignore[union-attr]
        return sources[record_numbers(training, len(sources))]
