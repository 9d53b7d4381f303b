"""What a ready Dataset such as `ImageFolder` says of itself without decoding its images."""

import copy
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.datasets import by_sample, leaves
from lightning_collate.storage.prepare import spread

SAMPLES_TO_CHECK = 4


def listed_labels(dataset: Any) -> np.ndarray | None:
    """Each sample's class, if the Datasets list them."""
    return by_sample(leaves(dataset, unchanged=True), _own_labels)


def class_names(
    datasets: Mapping[str, Any], count: int, on_fault: Callable[[str], None]
) -> list[str] | None:
    """The Datasets' own names for the first `count` classes. They must number them alike."""
    named = [(s, names) for s, d in datasets.items() for names in own_class_names(d, count)]
    if not named:
        return None
    first_split, longest = max(named, key=lambda each: (len(each[1]), each[0] == "train"))
    numbers = {name: number for number, name in enumerate(longest)}
    for split, names in named:
        for number, name in enumerate(names):
            if numbers.get(name, number) != number:
                raise InputError(
                    f"the class {name!r} is {numbers[name]} in a {first_split} Dataset and "
                    f"{number} in a {split} Dataset: give them the same class folders, or give "
                    f"the folders as {Setting('path')} and {Setting('val_path')}, which match "
                    "classes by name"
                )
        if other := [pair for pair in zip(longest, names, strict=False) if pair[0] != pair[1]]:
            message = f"{other[0][1]!r} of a {split} Dataset counts as the class {other[0][0]!r}"
            on_fault(f"{message}, whose number it has: give them the same class folders")
    return longest[:count] if len(longest) >= count else None


def own_class_names(dataset: Any, count: int) -> list[list[str]]:
    """The names that each Dataset beneath this one has for its classes, if it has any."""
    return [names for leaf in leaves(dataset, []) if (names := _names(leaf.dataset, count))]


def own_transforms(dataset: Any) -> list[Any]:
    found = (getattr(leaf.dataset, "transform", None) for leaf in leaves(dataset, []))
    return list(filter(callable, found))


def reads_files(dataset: Any) -> bool:
    parts = (leaf.dataset for leaf in leaves(dataset, []))
    return any(hasattr(part, "loader") or hasattr(part, "samples") for part in parts)


def _own_labels(dataset: Any) -> np.ndarray | None:
    is_torchvisions = getattr(type(dataset).__getitem__, "__module__", "").startswith(
        "torchvision."
    )
    labels = _label_list(dataset)
    if labels is None and is_torchvisions and hasattr(dataset, "loader"):  # such as Food101
        unread = copy.copy(dataset)
        unread.loader, unread.transform = str, None
        return np.array(read_each(unread, lambda sample: int(sample[1])))
    if labels is None or is_torchvisions:
        return labels
    # Another `__getitem__` may give other labels than it lists.
    some = spread(range(len(labels)), SAMPLES_TO_CHECK)
    given = read_each(Subset(dataset, some), lambda sample: int(sample[1]))
    return labels if given == labels[some].tolist() else None


def _label_list(dataset: Any) -> np.ndarray | None:
    # `samples` first: ImageFolder reads those, and people who filter them leave `targets` stale.
    samples = getattr(dataset, "samples", None)
    is_pairs = isinstance(samples, list) and all(type(s) is tuple and len(s) == 2 for s in samples)
    lists = [[label for _, label in samples]] if is_pairs else []  # type: ignore[union-attr]
    for labels in chain(lists, (getattr(dataset, name, None) for name in ("targets", "labels"))):
        try:
            array = np.asarray(labels)
        except (ValueError, TypeError):  # of different lengths, or on a GPU
            continue
        if array.shape == (len(dataset),) and array.dtype.kind in "iu":
            transform = getattr(dataset, "target_transform", None)
            return np.array(read_each(array.tolist(), transform), int) if transform else array
    return None


def _names(dataset: Any, count: int) -> list[str] | None:
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    if len(classes) != count and listed_labels(dataset) is None:  # it may have merged some
        return None
    names = [", ".join(each) if isinstance(each, tuple) else str(each) for each in classes]
    return names if len(set(names)) == len(names) else [f"{n} {s}" for n, s in enumerate(names)]
