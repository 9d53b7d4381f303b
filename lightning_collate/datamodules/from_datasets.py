"""`CollateDataModule.from_datasets`."""

from collections.abc import Callable
from typing import Any

from attrs import field

from lightning_collate.core.walk import collate
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.options import with_options


# Lightning files a DataModule's state under the name of its class, so the name must stay.
@with_options
class _FromDatasets(CollateDataModule):
    """A `CollateDataModule` of ready Datasets, with no subclass. It takes that class's options.

    Args:
        train_dataset: Anything with `__len__` and `__getitem__`. So are the other three.
        collate_fn: A list of samples -> a batch.
        length_fn: A sample -> its length, or a tuple with one for each side. It turns grouping on.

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

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return self.collate_fn

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        return self.length_fn and read_each(dataset, self.length_fn)
