"""The options of every DataModule, as frozen and checked values."""

import dataclasses
import enum
import multiprocessing
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import attrs

from lightning_collate.core.kernels import WidthRule
from lightning_collate.errors import InputError, require_choice, require_count
from lightning_collate.loading.plan.batch_plan import require_full_batches, require_global_batch
from lightning_collate.storage.splits import Fold

DEFAULT_FOLDS = 5
Options = TypeVar("Options")


class Affects(enum.Enum):
    """What changes with an option. The data is loaded once; the rest is read for each loader."""

    DATA = enum.auto()
    BATCHES = enum.auto()
    NOTHING = enum.auto()


# The metadata of a DataModule's field. One without any affects the data.
BATCHES = {"affects": Affects.BATCHES}
NOTHING = {"affects": Affects.NOTHING}


def effects_of_options(kind: type) -> dict[str, Affects]:
    """What each keyword of a DataModule class affects."""
    return {f.alias: f.metadata.get("affects", Affects.DATA) for f in attrs.fields(kind) if f.init}


def defaults_of(kind: type) -> dict[str, Any]:
    """Our default for each keyword of a DataModule class."""
    return {field.alias: field.default for field in attrs.fields(kind) if field.init}


def options_from(kind: type[Options], holder: Any, **others: Any) -> Options:
    """Build a dataclass from the attributes of `holder` that its fields name, and `others`."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(holder, name) for name in names if name not in others}, **others)


@dataclass(frozen=True)
class BatchOptions:
    """How samples are batched and loaded. `CollateDataModule` describes each field."""

    batch_size: int | None
    global_batch_size: int | None
    max_tokens: int | None
    cost: str
    row_length: int | Sequence[int] | None
    oversized: str
    group: bool | None
    randomness: float
    drop_last: bool
    largest_first: bool
    pad_multiple: int
    pad_widths: Sequence[int] | None
    balance_classes: bool
    steps_per_epoch: int | None
    window: int | None
    seed: int | None
    num_workers: int
    pin_memory: bool | None
    multiprocessing_context: str | None

    def __post_init__(self) -> None:
        require_count(batch_size=self.batch_size, max_tokens=self.max_tokens)
        require_count(steps_per_epoch=self.steps_per_epoch, window=self.window)
        require_global_batch(self.global_batch_size, self.max_tokens)
        if self.drop_last:
            require_full_batches(self.max_tokens, has_oversized=False)
        require_count(0, num_workers=self.num_workers, seed=self.seed)
        context = self.multiprocessing_context
        if context not in (None, *multiprocessing.get_all_start_methods()):
            raise InputError(f"there is no multiprocessing_context {context!r}")
        WidthRule.checked(self.pad_multiple, self.pad_widths)
        if self.rounds_widths and (self.row_length is not None or self.cost == "summed"):
            raise InputError("pad_multiple and pad_widths do not go with row_length or cost=summed")

    @property
    def rounds_widths(self) -> bool:
        return self.pad_multiple != 1 or self.pad_widths is not None

    @property
    def rounding(self) -> WidthRule:
        return WidthRule.checked(self.pad_multiple, self.pad_widths)

    def plan_arguments(self, split: str) -> dict[str, Any]:
        """The keyword arguments of a split's `BatchPlan`."""
        arguments: dict[str, Any] = {
            "batch_size": self.batch_size,
            "max_tokens": self.max_tokens,
            "cost": self.cost,
            "row_length": self.row_length,
            "training": split == "train",
            # `Trainer.predict` returns a bare list, which people read as being in input order.
            "group": self.group is not False and split != "predict",
            "randomness": self.randomness,
            "oversized": self.oversized,
            "seed": int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed,
        }
        if split == "train":
            arguments.update(steps_per_epoch=self.steps_per_epoch, largest_first=self.largest_first)
            arguments.update(global_batch_size=self.global_batch_size, drop_last=self.drop_last)
        return arguments


@dataclass(frozen=True)
class SplitOptions:
    """How the splits that the data lacks are made. `CollateDataModule` describes each field."""

    split_seed: int
    val_fraction: float | None
    test_fraction: float | None
    folds: int | None
    fold: int | None
    keep_together: str | None

    def __post_init__(self) -> None:
        require_choice(("similar", "equal"), keep_together=self.keep_together)
        require_count(0, split_seed=self.split_seed, fold=self.fold)
        require_count(2, folds=self.folds)
        fractions = [self.val_fraction or 0, self.test_fraction or 0]
        if not all(isinstance(f, Real) and f >= 0 for f in fractions) or sum(fractions) >= 1:
            raise InputError("val_fraction and test_fraction must be 0 or more, and sum to under 1")
        fold = self.validation_fold
        if fold and fold.number >= fold.of:
            raise InputError(f"fold counts from 0, and must be below folds={fold.of}")
        if fold and self.val_fraction is not None:
            raise InputError("a fold is the validation split: leave val_fraction unset")

    @property
    def validation_fold(self) -> Fold | None:
        if self.folds is None and self.fold is None:
            return None
        return Fold(self.fold or 0, self.folds or DEFAULT_FOLDS)

    def fractions(self, present: Collection[str], default: float = 0) -> dict[str, float]:
        """The share of the training data to hold out for each split that is not `present`."""
        if "train" not in present:
            return {}
        # Whoever brings a validation split has decided what to train on: take none of it unasked.
        defaults = {"test": 0 if "val" in present else default, "val": default}
        stated = {"test": self.test_fraction, "val": self.val_fraction}
        fractions = defaults | {name: share for name, share in stated.items() if share is not None}
        return {name: share for name, share in fractions.items() if share and name not in present}
