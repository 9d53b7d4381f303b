"""The base of every DataModule: splitting, planning, workers, seeding, sharding and resuming."""

import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import Subset

from lightning_collate.core.walk import collate
from lightning_collate.core.widths import WidthRule
from lightning_collate.datamodules.sizes import allocated_widths, read_each, recipe_lengths
from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.identity import UNSHOWN, refuse_changes
from lightning_collate.loading.loader import BatchInfo, Position, require_indexable
from lightning_collate.loading.plan.batch_plan import DEFAULT_RANDOMNESS, BatchPlan
from lightning_collate.storage.fingerprint import fingerprint, input_keys
from lightning_collate.storage.splits import split_rows
from lightning_collate.training.loader import DataModuleLoader
from lightning_collate.training.position import TrainingProgress

SPLITS = ("train", "val", "test", "predict")
CHECKPOINT_FORMAT = 1


class CollateDataModule(LightningDataModule):
    """Exact batches for any data. A subclass overrides `load_datasets`, and other hooks at will.

    The options are described in docs/datamodules.md.

    >>> from lightning_collate import pad
    >>> class Rows(CollateDataModule):
    ...     def load_datasets(self):
    ...         return {"train": [pad([7] * n) for n in (1, 9, 1, 9)]}
    ...     def sample_sizes(self, dataset, split):
    ...         return [1, 9, 1, 9]
    >>> loader = Rows(batch_size=2, randomness=0).train_dataloader()
    >>> sorted(tuple(batch.shape) for batch in loader)
    [(2, 1), (2, 9)]
    """

    _default_batch_size = 32

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        oversized: Literal["alone", "drop", "error"] = "alone",
        group: bool = True,
        randomness: float = DEFAULT_RANDOMNESS,
        largest_first: bool = False,
        pad_multiple: int = 1,
        pad_widths: Sequence[int] | None = None,
        balance_classes: bool = False,
        steps_per_epoch: int | None = None,
        seed: int | None = None,
        split_seed: int = 0,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        multiprocessing_context: str | None = None,
    ) -> None:
        super().__init__()
        require_count(batch_size=batch_size, max_tokens=max_tokens)
        require_count(least=0, num_workers=num_workers, seed=seed, split_seed=split_seed)
        fractions = [val_fraction or 0, test_fraction or 0]
        if not all(isinstance(f, Real) and f >= 0 for f in fractions) or sum(fractions) >= 1:
            raise InputError("val_fraction and test_fraction must be 0 or more, and sum to under 1")
        if multiprocessing_context not in (None, *multiprocessing.get_all_start_methods()):
            raise InputError(f"there is no multiprocessing_context {multiprocessing_context!r}")
        self._batch_size = batch_size
        self.max_tokens = max_tokens
        self.oversized = oversized
        self.group = group
        self.randomness = randomness
        self.largest_first = largest_first
        self.balance_classes = balance_classes
        self.steps_per_epoch = steps_per_epoch
        self.seed = seed
        self.split_seed = split_seed
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.multiprocessing_context = multiprocessing_context
        self.batch_info: BatchInfo | None = None
        self._width_rule = WidthRule.checked(pad_multiple, pad_widths)
        self._widths: dict[str, Any] = {}
        self._progress = TrainingProgress()
        self._train_loader: DataModuleLoader | None = None

    @classmethod
    def from_datasets(  # type: ignore[override]
        cls,
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        *,
        collate_fn: Callable[[Any], Any] = collate,
        length_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> "CollateDataModule":
        """The same with no subclass. `length_fn(sample)` is an int, or a tuple of one a side."""
        if cls is not CollateDataModule:
            raise InputError(f"call CollateDataModule.from_datasets, or {cls.__name__} directly")
        datasets = (train_dataset, val_dataset, test_dataset, predict_dataset)
        given = dict(zip(SPLITS, datasets, strict=True))
        return _FromDatasets(given, collate_fn, length_fn, **options)

    def load_datasets(self) -> Mapping[str, Any]:
        """Map any of train, val, test and predict to a Dataset. Called once in each process."""
        raise NotImplementedError(f"{type(self).__name__} must override load_datasets()")

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return collate

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Lengths `(N,)` or `(N, sides)`, which turn grouping on; or `None`."""
        return None

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """Classes `(N,)`, for `balance_classes` and for stratifying the splits that we make."""
        return None

    def sample_weights(self, dataset: Any) -> Any:
        """Weights `(N,)` to draw training samples by; or `None` to see each once an epoch."""
        if not self.balance_classes:
            return None
        labels = self.sample_labels(dataset, "train")
        if labels is None:
            raise InputError("balance_classes needs classes: override sample_labels")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / counts[classes]

    @property
    def batch_size(self) -> int | None:
        unset = self._batch_size is None and self.max_tokens is None
        return self._default_batch_size if unset else self._batch_size

    @batch_size.setter
    def batch_size(self, rows: int | None) -> None:
        if rows is not None and self.batch_size is None:
            raise InputError("these batches are cut by max_tokens: tune that, not batch_size")
        self._batch_size = rows

    @cached_property
    def datasets(self) -> dict[str, Any]:
        """Split name to the Dataset that its loader reads, with the splits that were made."""
        return {split: self._transformed(data, split) for split, data in self._loaded.items()}

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        datasets = {name: data for name, data in self.load_datasets().items() if data is not None}
        for name, dataset in datasets.items():
            if name not in SPLITS:
                raise InputError(f"load_datasets gave the split {name!r}; use {', '.join(SPLITS)}")
            require_indexable(dataset)
        return self._with_held_out(datasets)

    def setup(self, stage: str | None = None) -> None:
        # Planning now settles oversized samples at the start, not at the first validation.
        splits = {"fit": ("train", "val"), "validate": ("val",)}.get(str(stage), (stage,))
        for split in self.datasets:
            if stage is None or split in splits:
                self._plan(split)

    def train_dataloader(self) -> DataModuleLoader:
        self._train_loader = loader = self._loader("train")
        if self.trainer is None and self._progress.start != Position():
            position = self._progress.start.as_state()
            loader.load_state_dict({"position": position, "plan": loader.plan.identity})
        return loader

    def val_dataloader(self) -> DataModuleLoader | list[DataModuleLoader]:
        return self._loader("val") if "val" in self.datasets else []

    def test_dataloader(self) -> DataModuleLoader:
        return self._loader("test")

    def predict_dataloader(self) -> DataModuleLoader:
        return self._loader("predict")

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": CHECKPOINT_FORMAT, "batch_size": self.batch_size}
        if self._train_loader is None:
            return state
        state |= self._train_loader.state_dict()
        state["data"] = self._data_identity
        if self.trainer is not None:
            state["position"] = self._progress.now(self.trainer).as_state()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format(state_dict["format_version"])
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        position = Position.from_state(state_dict.get("position") or Position().as_state())
        self._progress = TrainingProgress(position)
        if position == Position():  # nothing to continue: the Tuner restores such a state
            return
        plan = self._plan("train")
        saved = state_dict["data"] | state_dict["plan"]
        refuse_changes(saved, self._data_identity | plan.identity)
        if position.done:
            # On another world size the rest takes more or fewer steps; it still ends at `len`.
            rest = len(plan.steps(position))
            self._progress = TrainingProgress(position, len(plan) - rest)
        if self.trainer is not None:
            self._progress.impose_on(self.trainer)

    @cached_property
    def _data_identity(self) -> dict[str, Any]:
        return {"the training data": f"{UNSHOWN}{fingerprint(self._loaded['train'])}"}

    def _transformed(self, dataset: Any, split: str) -> Any:
        return dataset

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        self.batch_info = info

    def _with_held_out(self, datasets: dict[str, Any]) -> dict[str, Any]:
        fractions = self._fractions_to_make(datasets, default=0)
        if not fractions:
            return datasets
        whole = datasets["train"]
        labels = self.sample_labels(whole, "train")
        rows = split_rows(input_keys(whole), labels, fractions, self.split_seed)
        return datasets | {name: _Part(whole, found.tolist()) for name, found in rows.items()}

    def _fractions_to_make(self, present: Mapping[str, Any], default: float) -> dict[str, float]:
        # Whoever brings a validation split has decided what to train on: take none of it unasked.
        fractions = {
            "test": _or(self.test_fraction, 0 if "val" in present else default),
            "val": _or(self.val_fraction, default),
        }
        wanted = {name: share for name, share in fractions.items() if share and name not in present}
        return wanted if "train" in present else {}

    def _ask(self, hook: Callable[[Any], Any], split: str) -> Any:
        """Hooks see the Dataset that `load_datasets` gave, not the part that we cut from it."""
        dataset = self._loaded[split]
        if not isinstance(dataset, _Part):
            return hook(dataset)
        answer = hook(dataset.dataset)
        return None if answer is None else np.asarray(answer)[dataset.indices]

    def _padded_widths(self, split: str) -> Any:
        """What the plan takes as sizes: the widths that will be allocated, or the sample count."""
        if split not in self._widths:
            dataset, collator = self._loaded[split], self.make_collator(split)
            source = "train" if isinstance(dataset, _Part) else split
            sizes = self._ask(lambda whole: self.sample_sizes(whole, source), split)
            if sizes is None and self.max_tokens is None:
                return len(dataset)
            if sizes is None:
                sizes = recipe_lengths(dataset, collator)
            if len(sizes) != len(dataset):
                raise InputError(f"{len(sizes)} sizes for the {len(dataset)} {split} samples")
            widths = allocated_widths(sizes, dataset if self.max_tokens else None, collator)
            self._widths[split] = self._width_rule.allocated(widths)
        return self._widths[split]

    def _plan(self, split: str, **changes: Any) -> BatchPlan:
        if not len(self.datasets.get(split, ())):
            raise InputError(f"there are no {split} samples; the splits are {list(self.datasets)}")
        options: dict[str, Any] = {
            "batch_size": self.batch_size,
            "max_tokens": self.max_tokens,
            "training": split == "train",
            # `Trainer.predict` returns a bare list, which people read as being in input order.
            "group": self.group and split != "predict",
            "randomness": self.randomness,
            "oversized": self.oversized,
            "seed": _or(self.seed, int(os.environ.get("PL_GLOBAL_SEED", 0))),
        }
        if split == "train":
            options["weights"] = self._ask(self.sample_weights, split)
            options["steps_per_epoch"] = self.steps_per_epoch
            options["largest_first"] = self.largest_first
        if self.trainer is not None:
            options |= {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}
        return BatchPlan(self._padded_widths(split), **options | changes)

    def _loader(self, split: str) -> DataModuleLoader:
        plan = self._plan(split)
        on_cuda = torch.cuda.is_available()
        if self.trainer is not None:
            on_cuda = self.trainer.strategy.root_device.type == "cuda"
        return DataModuleLoader(
            self.datasets[split],
            plan,
            self,
            collate_fn=self.make_collator(split),
            num_workers=self.num_workers,
            pin_memory=_or(self.pin_memory, on_cuda),
            persistent_workers=self.num_workers > 0,
            multiprocessing_context=self.multiprocessing_context if self.num_workers else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_train_loader": None}  # running workers do not pickle


class _Part(Subset[Any]):
    """A split that we made."""


class _FromDatasets(CollateDataModule):
    def __init__(
        self,
        datasets: dict[str, Any],
        collate_fn: Callable[[Any], Any],
        length_fn: Callable[[Any], Any] | None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._given, self._collate_fn, self._length_fn = datasets, collate_fn, length_fn

    def load_datasets(self) -> Mapping[str, Any]:
        return self._given

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return self._collate_fn

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        return self._length_fn and read_each(dataset, self._length_fn)


def require_known_format(version: int) -> None:
    if version > CHECKPOINT_FORMAT:
        raise InputError(
            f"the checkpoint has format {version}, and this release reads up to "
            f"{CHECKPOINT_FORMAT}: upgrade lightning_collate"
        )


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
