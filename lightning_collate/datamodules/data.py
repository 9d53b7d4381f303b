"""A DataModule's Datasets by split: as they were given, and with the splits that we hold out."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_collate.datamodules.options import SplitOptions
from lightning_collate.errors import InputError
from lightning_collate.loading.datasets import wrapped_datasets
from lightning_collate.loading.loader import require_indexable
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.loading.streams.libraries import is_stream
from lightning_collate.storage.keys import dataset_keys
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.storage.splits import hold_out, hold_out_again

SPLITS = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class LoadedData:
    """All that a DataModule has loaded. Loading again makes a new one.

    Attributes:
        datasets: Each split's Dataset, before `wrap_dataset`. Several sets of one split are named
            like `val/a` and `val/b`.
        prepared: A task's cached data; `None` for Datasets that are used as they are.
        schema: What the training data fixes, such as the classes; `None` until it is asked for.
        held_out: Hashes of the samples or groups of each split that we held out.
    """

    datasets: Mapping[str, Any]
    prepared: PreparedData | None = None
    schema: Schema | None = None
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)


class HeldOutPart(Subset[Any]):
    """A split that we made."""


def split_of(name: str) -> str:
    """`val` for `val`, and for `val/a`."""
    return name.partition("/")[0]


def named_datasets(given: Mapping[str, Any]) -> dict[str, Any]:
    """A dict or list of evaluation sets becomes `val/a` and `val/b`, or `val/0` and `val/1`."""
    datasets = {}
    for split, data in given.items():
        if split_of(split) not in SPLITS:
            raise InputError(f"load_datasets gave the split {split!r}; use {', '.join(SPLITS)}")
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


def require_datasets(datasets: Mapping[str, Any]) -> None:
    for dataset in datasets.values():
        if not is_stream(dataset):
            require_indexable(dataset)


def with_held_out(
    datasets: dict[str, Any],
    options: SplitOptions,
    labels_of: Callable[[Any, str], Any],
    before: Mapping[str, np.ndarray],
) -> LoadedData:
    """Add the splits that `options` ask for. What was held out `before` stays so."""
    present = set(map(split_of, datasets))
    fractions, fold = options.fractions(present), options.validation_fold
    if "train" not in present or not (fractions or fold):
        return LoadedData(datasets)
    if fold and "val" in present:
        raise InputError("a fold is the validation split: give no validation Dataset")
    if is_stream(whole := datasets["train"]):
        raise InputError(
            "a stream cannot be split by val_fraction, test_fraction or folds: keep some of "
            "its shards apart, and give those as the validation or test data"
        )
    keys = dataset_keys(whole, similar=options.keep_together != "equal")
    if not (rows := hold_out_again(keys, before)):
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        labels = labels_of(whole, "train")
        rows = hold_out(first[inverse], labels, fractions, options.split_seed, fold=fold)
    parts = {name: HeldOutPart(whole, found.tolist()) for name, found in rows.items()}
    held_out = {name: np.unique(keys[found]) for name, found in rows.items() if name != "train"}
    return LoadedData(datasets | parts, held_out=held_out)


def values_of(dataset: Any, hook: Callable[[Any], Any]) -> Any:
    """A hook's value for each sample. It sees the Dataset as it was given, not a part we cut."""
    if not isinstance(dataset, HeldOutPart):
        return hook(dataset)
    values = hook(dataset.dataset)
    return None if values is None else np.asarray(values)[dataset.indices]


def is_view_of(dataset: Any, ours: Mapping[str, Any]) -> bool:
    """Whether `dataset` is one of `ours`, or only selects, joins or wraps them."""
    if any(dataset is each for each in ours.values()):
        return True
    if isinstance(dataset, ConcatDataset):
        return all(is_view_of(part, ours) for part in dataset.datasets)
    return hasattr(dataset, "dataset") and is_view_of(dataset.dataset, ours)


def same_view_of(view: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> Any:
    """What `view` is of the `old` Datasets, of the `new` ones, which encode them otherwise."""
    for name, dataset in old.items():
        if view is not dataset:
            continue
        if name not in new or (not is_stream(view) and len(new[name]) != len(view)):
            raise InputError(
                f"the checkpoint's vocabulary gives other {name} samples than those that were "
                "selected in setup(): select them in load_datasets() instead"
            )
        return new[name]
    view = copy.copy(view)
    if isinstance(view, ConcatDataset):
        view.datasets = [same_view_of(part, old, new) for part in view.datasets]
    else:
        view.dataset = same_view_of(view.dataset, old, new)
    return view


def mixture_in(dataset: Any) -> tuple[Mixture, np.ndarray] | None:
    """The mixture that a Dataset is, or is a Subset of, and the source of each sample."""
    if isinstance(dataset, Mixture):
        return dataset, dataset.source_numbers()
    if isinstance(dataset, Subset):
        found = mixture_in(dataset.dataset)
        return found and (found[0], found[1][np.asarray(dataset.indices, int)])
    if any(map(mixture_in, wrapped_datasets(dataset))):
        raise InputError(
            f"a Mixture inside a {type(dataset).__name__} would lose its shares: wrap its sources"
        )
    return None


def _is_list_of_sets(data: Any, train: Any) -> bool:
    """A list is a Dataset too, so its items decide."""
    if not isinstance(data, list | tuple) or not data:
        return False
    first = data[0]
    if isinstance(first, Dataset) or is_stream(first) or hasattr(first, "column_names"):
        return True
    # Lists in a list are samples, unless the training samples are of another type.
    if not (isinstance(first, list) and first and hasattr(train, "__getitem__")):
        return False
    if is_stream(train) or isinstance(train, Mapping) or not len(train):
        return False
    with globals_restored():
        kind = type(train[0])
    return kind is not list and type(first[0]) is kind
