"""Notices a Dataset whose samples change their length, which no plan can keep within a budget."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_collate.core.arrays import is_array
from lightning_collate.core.recipes import Wrapped
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.seeding import globals_restored, seed_globals

SAMPLES_TRIED = 16


def warn_of_random_sizes(dataset: Any, plan: BatchPlan) -> None:
    """Reads a few samples twice. A plan that was given their largest sizes is fine."""
    with globals_restored():
        for index in plan.kept[:: -(-len(plan.kept) // SAMPLES_TRIED)].tolist():
            draws = []
            for seed in (2 * index, 2 * index + 1):
                seed_globals(seed)
                draws.append(list(_extents(dataset[index])))
            drawn = [max(pair) for pair in zip(*draws, strict=False) if pair[0] != pair[1]]
            if max(drawn, default=0) > (planned := plan.widths[:, index].max()):
                warnings.warn(
                    f"batches will exceed their budget: the Dataset's __getitem__ gives sample "
                    f"{index} a random length ({max(drawn)}, where {planned} was planned). Give "
                    "each sample's largest possible length as its size, with sizes= or "
                    "sample_sizes.",
                    stacklevel=2,
                )
                return


def _extents(value: Any) -> Iterator[int]:
    """The size of each axis of each array in a sample."""
    if isinstance(value, Wrapped):
        yield from _extents(value.obj)
    elif is_array(value):
        yield from [len(value)] if isinstance(value, list) else np.shape(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _extents(part)
