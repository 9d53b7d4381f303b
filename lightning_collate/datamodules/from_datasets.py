"""`CollateDataModule.from_datasets`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from attrs import field

from lightning_collate.core.walk import collate
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.sample_values import Column, Option, read_values
from lightning_collate.datamodules.sizes import StreamedSamples
from lightning_collate.errors import InputError
from lightning_collate.options import with_options


# Lightning files a DataModule's state under the name of its class, so the name must stay.
@with_options
class _FromDatasets(CollateDataModule):
    """A `CollateDataModule` of ready Datasets, with no subclass. It takes that class's options.

    Args:
        train_dataset: Anything with `__len__` and `__getitem__`; or a stream: an IterableDataset,
            also of Hugging Face `datasets`, litData or WebDataset. So are the other three.
        collate_fn: A list of samples -> a batch.
        length_fn: The same as a function given as `sizes`.
        sizes: Each sample's length, which turns grouping on. This and the next three are a column
            (a key, attribute or position) or a function of the sample. A Hugging Face column is
            read through Arrow. A column of sequences gives their lengths. For several sides, give
            a list of columns, or a function that returns a tuple.
        labels: Each sample's class, for `balance_classes` and to stratify the splits.
        weights: Draw training samples with replacement, in proportion to these.
        loss_counts: The units that a sample adds to the loss, for `batch_info.loss_scale`. A
            column of sequences gives their entries other than -100.

    >>> from lightning_collate import pad
    >>> datamodule = CollateDataModule.from_datasets([pad([1, 2]), pad([3])], max_tokens=4)
    >>> [tuple(batch.shape) for batch in datamodule.train_dataloader()]
    [(2, 2)]
    """

    train_dataset: Any = field(default=None, kw_only=False)
    val_dataset: Any = field(default=None, kw_only=False)
    test_dataset: Any = field(default=None, kw_only=False)
    predict_dataset: Any = field(default=None, kw_only=False)
    collate_fn: Callable[[Any], Any] = collate
    length_fn: Callable[[Any], Any] | None = None
    sizes: Column | Sequence[Column] | None = None
    labels: Column | None = None
    weights: Column | None = None
    loss_counts: Column | None = None

    def check_options(self) -> None:
        super().check_options()
        if self.length_fn is not None and self.sizes is not None:
            raise InputError("give sizes or length_fn, not both")
        if self.weights is not None and self.balance_classes:
            raise InputError("give weights or balance_classes, not both")
        if self.balance_classes and self.labels is None:
            raise InputError("balance_classes needs classes: pass labels=")
        for option in ("sizes", "labels", "weights", "loss_counts"):
            column = getattr(self, option)
            several = option == "sizes" and isinstance(column, Sequence) and len(column) < 10
            if not (column is None or several or callable(column) or isinstance(column, str | int)):
                raise InputError(f"{option} must name a column, or be a function of the sample")

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return self.collate_fn

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        column = self.length_fn or self.sizes
        return None if column is None else read_values(dataset, column, "sizes", self.collate_fn)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        return None if split == "predict" else self._read(dataset, self.labels, "labels")

    def sample_weights(self, dataset: Any) -> Any:
        weights = self._read(dataset, self.weights, "weights")
        return super().sample_weights(dataset) if weights is None else weights

    def sample_loss_counts(self, dataset: Any, split: str) -> Any:
        return self._read(dataset, self.loss_counts, "loss_counts")

    def _read(self, dataset: Any, column: Any, option: Option) -> Any:
        """Once for each Dataset, or again if it has grown: every plan asks."""
        if isinstance(dataset, StreamedSamples):
            return None if column is None else read_values(dataset, column, option)
        key = id(dataset), len(dataset), option
        if column is not None and key not in self._values:
            self._values[key] = read_values(dataset, column, option)
        return self._values.get(key)

    @cached_property
    def _values(self) -> dict[Any, Any]:
        return {}
