"""The options that decide how samples are split, batched and loaded."""

import multiprocessing
import os
import warnings
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
from attrs import field

from lightning_collate.core.rows import RowLength
from lightning_collate.core.kernels import WidthRule
from lightning_collate.datamodules.subclassing import SubclassableDataModule
from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.plan.batch_plan import DEFAULT_RANDOMNESS
from lightning_collate.options import with_options
from lightning_collate.storage.splits import Fold

DEFAULT_FOLDS = 5


@with_options
class BatchingOptions(SubclassableDataModule):
    """The options that every DataModule takes. `CollateDataModule` describes them."""

    default_batch_size: ClassVar[int] = 32

    _batch_size: int | None = field(default=None, alias="batch_size")
    max_tokens: int | None = None
    cost: Literal["padded", "summed"] = "padded"
    row_length: int | Sequence[int] | None = None
    oversized: Literal["alone", "drop", "error"] = "alone"
    group: bool = True
    randomness: float = DEFAULT_RANDOMNESS
    largest_first: bool = False
    pad_multiple: int = 1
    pad_widths: Sequence[int] | None = None
    balance_classes: bool = False
    steps_per_epoch: int | None = None
    window: int | None = None
    seed: int | None = None
    split_seed: int = 0
    val_fraction: float | None = None
    test_fraction: float | None = None
    folds: int | None = None
    fold: int | None = None
    num_workers: int = 0
    pin_memory: bool | None = None
    multiprocessing_context: str | None = None

    def check_options(self) -> None:
        require_count(batch_size=self._batch_size, max_tokens=self.max_tokens)
        require_count(steps_per_epoch=self.steps_per_epoch, window=self.window)
        require_count(0, num_workers=self.num_workers, seed=self.seed, split_seed=self.split_seed)
        fractions = [self.val_fraction or 0, self.test_fraction or 0]
        if not all(isinstance(f, Real) and f >= 0 for f in fractions) or sum(fractions) >= 1:
            raise InputError("val_fraction and test_fraction must be 0 or more, and sum to under 1")
        require_count(2, folds=self.folds)
        require_count(0, fold=self.fold)
        if self._fold and self._fold.number >= self._fold.of:
            raise InputError(f"fold counts from 0, and must be below folds={self._fold.of}")
        if self._fold and self.val_fraction is not None:
            raise InputError("a fold is the validation split: leave val_fraction unset")
        context = self.multiprocessing_context
        if context not in (None, *multiprocessing.get_all_start_methods()):
            raise InputError(f"there is no multiprocessing_context {context!r}")
        WidthRule.checked(self.pad_multiple, self.pad_widths)
        is_unpadded = self.row_length is not None or self.cost == "summed"
        if is_unpadded and (self.pad_multiple != 1 or self.pad_widths is not None):
            raise InputError("pad_multiple and pad_widths do not go with row_length or cost=summed")

    def row_length_of(self, split: str) -> RowLength | None:
        """The length of the rows that this split's samples share, or `None` if they are padded."""
        return self.row_length

    @property
    def batch_size(self) -> int | None:
        unset = self._batch_size is None and self.max_tokens is None
        return self.default_batch_size if unset else self._batch_size

    @batch_size.setter
    def batch_size(self, rows: int | None) -> None:
        if rows is not None and self.batch_size is None:
            raise InputError("these batches are cut by max_tokens: tune that, not batch_size")
        self._batch_size = rows

    @property
    def _fold(self) -> Fold | None:
        if self.folds is None and self.fold is None:
            return None
        return Fold(self.fold or 0, self.folds or DEFAULT_FOLDS)

    def plan_options(self, split: str, sizes: Any) -> dict[str, Any]:
        """The keyword arguments of a split's `BatchPlan`, given its sizes or `None`."""
        if np.ndim(sizes) == 0 and (self.pad_multiple != 1 or self.pad_widths is not None):
            warnings.warn(
                "pad_multiple and pad_widths round the samples' sizes, and these samples have "
                "none, so they have no effect. To pad so, write pad(x, multiple=...).",
                stacklevel=2,
            )
        options: dict[str, Any] = {
            "batch_size": self.batch_size,
            "max_tokens": self.max_tokens,
            "cost": self.cost,
            "row_length": self.row_length_of(split),
            "training": split == "train",
            # `Trainer.predict` returns a bare list, which people read as being in input order.
            "group": self.group and split != "predict",
            "randomness": self.randomness,
            "oversized": self.oversized,
            "seed": int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed,
        }
        training = {"steps_per_epoch": self.steps_per_epoch, "largest_first": self.largest_first}
        return options | training if split == "train" else options

    def _fractions_to_make(self, present: Collection[str], default: float) -> dict[str, float]:
        # Whoever brings a validation split has decided what to train on: take none of it unasked.
        defaults = {"test": 0 if "val" in present else default, "val": default}
        stated = {"test": self.test_fraction, "val": self.val_fraction}
        fractions = defaults | {name: share for name, share in stated.items() if share is not None}
        wanted = {name: share for name, share in fractions.items() if share and name not in present}
        return wanted if "train" in present else {}
