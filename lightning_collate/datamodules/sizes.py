"""Finds the sizes of a user's samples, and what their collator will allocate for them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from lightning_collate.core.measure import Allocation, measure
from lightning_collate.core.recipes import Chain, Pack, Pad
from lightning_collate.core.kernels import WidthRule
from lightning_collate.errors import InputError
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
    """Each sample's length on every padded axis and, unless `in_rows`, in every unpadded field."""
    sized = Pad if in_rows else (Pad, Pack, Chain)

    def of_sample(sample: Any) -> list[int]:
        fields = [field for field in measure(sample, collator) if isinstance(field.recipe, sized)]
        return [length for field in fields for length in field.lengths]

    lengths = read_each(dataset, of_sample)
    if not lengths[0]:
        option = "row_length" if in_rows else "max_tokens"
        raise InputError(f"{option} needs sizes: pass sizes=, or override sample_sizes")
    return lengths


def allocation_of(
    sizes: np.ndarray, dataset: Any, collator: Any, rounding: WidthRule, in_rows: bool
) -> Allocation:
    """What becomes of the `(N, sides)` sizes, by the recipes in the first sample of `dataset`.

    With no `dataset`, no sample is read, and only `rounding` applies.
    """
    fields = []
    if dataset is not None and not isinstance(dataset, FlatDataset):
        fields = read_each(dataset, lambda sample: measure(sample, collator), count=1)[0]
    return Allocation.matching(fields, sizes[0].tolist(), rounding, in_rows)
