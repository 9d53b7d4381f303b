"""Finds a DataModule's Dataset for each split, and makes the splits that are asked for."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from inspect import ismethod
from os import PathLike
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_collate.datamodules.batching import BatchingOptions
from lightning_collate.datamodules.subclassing import PLAIN, is_users, users_classes
from lightning_collate.errors import InputError
from lightning_collate.loading.loader import require_indexable
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.loading.streams.libraries import is_stream
from lightning_collate.storage.fingerprint import input_keys
from lightning_collate.storage.splits import Fold
from lightning_collate.storage.splits import hold_out

SPLITS = ("train", "val", "test", "predict")
ATTRIBUTES = {f"{split}_dataset": split for split in SPLITS}
READ_ONCE = ("path", "val_path", "test_path", "val_fraction", "test_fraction", "split_seed", "fold")


class HeldOutPart(Subset[Any]):
    """A split that we made."""


class DatasetsBySplit(BatchingOptions):
    """Datasets come from `load_datasets`, which by default reads `self.train_dataset` and so on."""

    train_dataset = val_dataset = test_dataset = predict_dataset = None
    _prepared: Any = None  # a task's data, whose splits are made before it is cached

    def __attrs_post_init__(self) -> None:
        self._has_run_setup = False
        super().__attrs_post_init__()

    def load_datasets(self) -> Mapping[str, Any]:
        """Map any of train, val, test and predict to a Dataset. Every rank must load the same."""
        if datasets := self._assigned():
            return datasets
        raise NotImplementedError(
            f"{type(self).__name__} must override load_datasets(), or set self.train_dataset"
        )

    def wrap_dataset(self, dataset: Any, split: str) -> Any:
        """The Dataset that a loader reads. Augment here: the splits have been made by now."""
        return dataset

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """Classes `(N,)`, for `balance_classes` and for stratifying the splits that we make."""
        return None

    @cached_property
    def datasets(self) -> dict[str, Any]:
        """Split name to its Dataset, with the splits that were made."""
        raw = self.raw_datasets
        made_in_setup = vars(self).get("datasets")
        return made_in_setup or {
            split: self.wrap_dataset(d, split_of(split)) for split, d in raw.items()
        }

    @cached_property
    def raw_datasets(self) -> dict[str, Any]:
        """The same before `wrap_dataset`."""
        self._run_users_setup()
        if made_in_setup := vars(self).get("raw_datasets"):
            return made_in_setup
        datasets = one_by_one(self.load_datasets())
        for name, dataset in datasets.items():
            if split_of(name) not in SPLITS:
                raise InputError(f"load_datasets gave the split {name!r}; use {', '.join(SPLITS)}")
            if not is_stream(dataset):
                require_indexable(dataset)
        splits = [split_of(name) for name in datasets]
        fold = self._fold if self._prepared is None and "train" in splits else None
        if fold and "val" in splits:
            raise InputError("a fold is the validation split: give no validation Dataset")
        if (fractions := self._fractions_to_make(splits, default=0)) or fold:
            return datasets | self._hold_out(datasets["train"], fractions, fold)
        return datasets

    def dataset_of(self, split: str) -> Any:
        """What the split's loader reads, or `None`. A subclass may have narrowed `datasets`."""
        name = self.names_of(split)[0]
        return self._narrowed.get(name, self.datasets.get(name))

    def names_of(self, split: str) -> list[str]:
        """A split's keys in `datasets`: its name, or `val/a` and `val/b` for several sets."""
        return [name for name in self.datasets if split_of(name) == split] or [split]

    def labels_of(self, split: str) -> Any:
        """The classes of a split's samples, from `sample_labels`."""
        return self._ask(lambda whole: self.sample_labels(whole, split_of(split)), split)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in READ_ONCE and "raw_datasets" in vars(self):
            before = getattr(self, name, None)
            if isinstance(value, (*PLAIN, PathLike)) and str(value) != str(before):
                message = f"{name}={value!r} has no effect, as the data is loaded already"
                warnings.warn(f"{message}: make a new DataModule with it", stacklevel=2)
        super().__setattr__(name, value)
        if name not in ATTRIBUTES:
            return
        if _is_made_of(value, list(vars(self).get("datasets", {}).values())):
            # Such as a Subset of one of ours: the classes and the other splits stay.
            self._narrowed[ATTRIBUTES[name]] = value
            self._sizes.pop(ATTRIBUTES[name], None)
        elif not is_users(self, "load_datasets"):
            self._forget_data()

    @cached_property
    def _narrowed(self) -> dict[str, Any]:
        return {}

    @cached_property
    def _sizes(self) -> dict[str, Any]:
        return {}

    @property
    def _setup_may_set_datasets(self) -> bool:
        return is_users(self, "setup") and not is_users(self, "load_datasets")

    def _assigned(self) -> dict[str, Any]:
        found = {split: getattr(self, name) for name, split in ATTRIBUTES.items()}
        return {split: d for split, d in found.items() if d is not None and not ismethod(d)}

    def _warn_of_unused_datasets(self) -> None:
        """Where a subclass has `load_datasets`, that decides, whatever its `setup` sets."""
        if not (is_users(self, "load_datasets") and is_users(self, "setup")):
            return
        for split in self._assigned():
            used = self.raw_datasets.get(self.names_of(split)[0])
            if used is None and split not in self._narrowed:
                warnings.warn(
                    f"self.{split}_dataset is not used: return it from load_datasets", stacklevel=2
                )

    def _run_users_setup(self) -> None:
        """A model is built from the data's classes before a Trainer has called `setup`."""
        if self._has_run_setup or not self._setup_may_set_datasets or "train" in self._assigned():
            return
        self._has_run_setup = True
        try:
            if self.trainer is None:
                self.prepare_data()
            self.setup("fit")
        except AttributeError as error:
            if self.trainer is not None or "NoneType" not in str(error):
                raise  # else it needs `self.trainer`, and the Trainer will call it

    def _reload_data(self) -> None:
        """For `reload_dataloaders_every_n_epochs`: the data may have grown or changed."""
        self._sizes.clear()
        if self._narrowed:
            return
        before = self.raw_datasets["train"]
        self._forget_data()
        now = self.raw_datasets["train"]
        if isinstance(now, HeldOutPart) and now.indices != getattr(before, "indices", None):
            warnings.warn(
                "the training data has changed, and is split anew, so the held-out splits may get "
                "samples that were trained on: give a validation Dataset of your own",
                stacklevel=2,
            )

    def _forget_data(self) -> None:
        for kind in set(type(self).__mro__) - set(users_classes(type(self))):
            for name, value in vars(kind).items():
                if isinstance(value, cached_property):
                    vars(self).pop(name, None)

    def _hold_out(
        self, whole: Any, fractions: dict[str, float], fold: Fold | None
    ) -> dict[str, Any]:
        if is_stream(whole):
            raise InputError(
                "a stream cannot be split by val_fraction, test_fraction or folds: keep some of "
                "its shards apart, and give those as the validation or test data"
            )
        labels = self.sample_labels(whole, "train")
        rows = hold_out(input_keys(whole), labels, fractions, self.split_seed, fold=fold)
        return {name: HeldOutPart(whole, found.tolist()) for name, found in rows.items()}

    def _unwrapped(self, split: str) -> Any:
        raw, narrowed = self.raw_datasets, self._narrowed.get(split)
        return raw[split] if narrowed is None or narrowed is self.datasets.get(split) else narrowed

    def _ask(self, hook: Callable[[Any], Any], split: str) -> Any:
        """Hooks see the Dataset that `load_datasets` gave, not the part that we cut from it."""
        dataset = self._unwrapped(split)
        if not isinstance(dataset, HeldOutPart):
            return hook(dataset)
        answer = hook(dataset.dataset)
        return None if answer is None else np.asarray(answer)[dataset.indices]


def split_of(name: str) -> str:
    """`val` for `val`, and for `val/a`."""
    return name.partition("/")[0]


def one_by_one(given: Mapping[str, Any]) -> dict[str, Any]:
    """A dict or list of evaluation sets becomes `val/a` and `val/b`, or `val/0` and `val/1`."""
    datasets = {}
    for split, data in given.items():
        if _is_list_of_sets(data, given.get("train")):
            data = {str(number): each for number, each in enumerate(data)}
        if not (isinstance(data, Mapping) and data and all(isinstance(key, str) for key in data)):
            datasets[split] = data
        elif split == "train":
            raise InputError(
                "there can be one training Dataset: join them in a ConcatDataset, or give "
                "Trainer.fit a dict of the train_dataloader() of several DataModules"
            )
        else:
            datasets |= {f"{split}/{name}": each for name, each in data.items()}
    return {name: data for name, data in datasets.items() if data is not None}


def _is_made_of(dataset: Any, ours: list[Any]) -> bool:
    if any(dataset is each for each in ours):
        return True
    if isinstance(dataset, ConcatDataset):
        return all(_is_made_of(part, ours) for part in dataset.datasets)
    return hasattr(dataset, "dataset") and _is_made_of(dataset.dataset, ours)


def _is_list_of_sets(data: Any, train: Any) -> bool:
    """A list is a Dataset too, so its items decide."""
    if not isinstance(data, list | tuple) or not data:
        return False
    if isinstance(data[0], Dataset) or is_stream(data[0]) or hasattr(data[0], "column_names"):
        return True
    # Lists in a list are samples, unless the training samples are of another type.
    is_nested = isinstance(data[0], list) and train is not None and hasattr(train, "__getitem__")
    is_nested = is_nested and not is_stream(train)
    if not is_nested or isinstance(train, Mapping) or not len(train) or not data[0]:
        return False
    with globals_restored():
        kind = type(train[0])
    return kind is not list and type(data[0][0]) is kind
