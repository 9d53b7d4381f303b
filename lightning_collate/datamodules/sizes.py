"""Finds the sizes of a user's samples, and what their collator will allocate for them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from lightning_collate.core.measure import measure, recipes_of
from lightning_collate.core.recipes import Chain, Pack, Pad
from lightning_collate.core.widths import WidthRule
from lightning_collate.errors import InputError
from lightning_collate.loading.plan.checks import as_widths
from lightning_collate.loading.seeding import globals_restored, seed_globals
from lightning_collate.storage.flat import FlatDataset


class StreamedSamples(list[Any]):
    """Some samples of a stream, which a DataModule's hooks get in place of a Dataset."""


def read_each(dataset: Any, read: Callable[[Any], Any], count: int | None = None) -> list[Any]:
    """`read` of each sample. Seeded, so that ranks agree even where the samples are augmented."""
    if isinstance(dataset, StreamedSamples):
        return list(map(read, dataset[:count]))
    indices = range(len(dataset) if count is None else count)
    with globals_restored():
        seed_globals(0)
        progress = tqdm(indices, "Measuring samples", delay=2, leave=False, disable=None)
        return [read(dataset[index]) for index in progress]


def recipe_lengths(dataset: Any, collator: Any, in_rows: bool) -> list[list[int]]:
    """The length of each padded field of each sample and, unless `in_rows`, each unpadded one."""
    sized = Pad if in_rows else (Pad, Pack, Chain)

    def of_sample(sample: Any) -> list[int]:
        return [size for recipe, size in recipes_of(sample, collator) if isinstance(recipe, sized)]

    lengths = read_each(dataset, of_sample)
    if not lengths[0]:
        option = "row_length" if in_rows else "max_tokens"
        raise InputError(f"{option} needs sizes: pass sizes=, or override sample_sizes")
    return lengths


def allocated_widths(sizes: Any, dataset: Any, collator: Any, in_rows: bool) -> np.ndarray:
    """`sizes`, cut and rounded as the recipes in the first sample of `dataset` say, if given.

    In shared rows a sample is cut, but not rounded.
    """
    sides = as_widths(sizes)
    return widths_under(width_rules(sides, dataset, collator), sides, in_rows).T


def width_rules(sides: np.ndarray, dataset: Any, collator: Any) -> list[list[WidthRule]]:
    """For each of the `(sides, N)` sizes, the rules of the fields that it may be the length of."""
    fields = []
    if dataset is not None and not isinstance(dataset, FlatDataset):
        fields = read_each(dataset, lambda sample: measure(sample, collator), count=1)[0]
    if [length for length, _ in fields] == sides[:, 0].tolist():
        return [[rule] for _, rule in fields]
    return [[rule for length, rule in fields if length == side[0]] for side in sides]


def widths_under(rules: list[list[WidthRule]], sides: np.ndarray, in_rows: bool) -> np.ndarray:
    widths = sides.copy()
    for side, own in zip(widths, rules, strict=True):
        if own:
            side[:] = np.max([(r.cut if in_rows else r.allocated)(side) for r in own], axis=0)
    return widths
