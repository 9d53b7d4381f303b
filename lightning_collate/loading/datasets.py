"""Looks inside Datasets that wrap others, such as `Subset` and `ConcatDataset`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset


class Leaf(NamedTuple):
    """A Dataset beneath the wrappers. Sample `places[i]` of the whole is `dataset[indices[i]]`."""

    dataset: Any
    places: np.ndarray
    indices: np.ndarray


def leaves(dataset: Any, indices: Any = None, *, unchanged: bool = False) -> list[Leaf]:
    """The Datasets beneath any `Subset` and `ConcatDataset`, also those that give no sample.

    Args:
        dataset: Any Dataset. One that is no such wrapper is its own leaf.
        indices: Follow only these samples. `places` then counts among them.
        unchanged: Stop at a subclass with its own `__getitem__`, which may change the samples.

    >>> whole = Subset(ConcatDataset(["abc", "de"]), [4, 0, 2])
    >>> [(leaf.dataset, leaf.places.tolist(), leaf.indices.tolist()) for leaf in leaves(whole)]
    [('abc', [1, 2], [0, 2]), ('de', [0], [1])]
    """

    def is_a(part: Any, kind: Any) -> bool:
        if not isinstance(part, kind):
            return False
        return not unchanged or type(part).__getitem__ is kind.__getitem__

    def beneath(part: Any, places: np.ndarray, chosen: np.ndarray) -> list[Leaf]:
        if is_a(part, Subset):
            inner = np.asarray(part.indices, np.int64)[chosen]
            return beneath(part.dataset, places, inner + (inner < 0) * len(part.dataset))
        if not is_a(part, ConcatDataset):
            return [Leaf(part, places, chosen)]
        found, start = [], 0
        for inner, end in zip(part.datasets, part.cumulative_sizes, strict=True):
            inside = (start <= chosen) & (chosen < end)
            found += beneath(inner, places[inside], chosen[inside] - start)
            start = end
        return found

    if indices is None:
        indices = np.arange(_length(dataset))
    return beneath(dataset, np.arange(len(indices)), np.asarray(indices, np.int64))


def by_sample(found: list[Leaf], values_of: Callable[[Any], Any]) -> np.ndarray | None:
    """A value for each sample of the whole, from `values_of(leaf's dataset)`, or `None` if any is.

    >>> by_sample(leaves(Subset(ConcatDataset(["abc", "de"]), [4, 0])), list).tolist()
    ['e', 'a']
    """
    parts = []
    for leaf in [leaf for leaf in found if len(leaf.places)] or found[:1]:
        if (values := values_of(leaf.dataset)) is None:
            return None
        parts.append(np.asarray(values)[leaf.indices])
    joined = np.concatenate(parts)
    ordered = np.empty_like(joined)
    ordered[np.concatenate([leaf.places for leaf in found])] = joined
    return ordered


def wrapped_datasets(dataset: Any) -> list[Any]:
    """What any wrapper holds under torch's names, `dataset` and `datasets`: one level down."""
    several = getattr(dataset, "datasets", None)
    if isinstance(several, Mapping):
        several = list(several.values())
    parts = list(several) if isinstance(several, list | tuple) else []
    parts.append(getattr(dataset, "dataset", None))
    return [part for part in parts if part is not None and part is not dataset]


def _length(dataset: Any) -> int:
    """0 for a stream, whose samples have no indices."""
    try:
        return len(dataset)
    except TypeError:
        return 0
