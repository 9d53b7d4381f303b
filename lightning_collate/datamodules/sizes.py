"""Finds the sizes of a user's samples, and makes sure that the collator keeps to them."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from lightning_collate.core.collator import Collator
from lightning_collate.core.containers import family, parts_of
from lightning_collate.core.measure import measure, recipes_of
from lightning_collate.core.recipes import Chain, Pack, Pad, Tracker
from lightning_collate.core.rows import RowLength, for_each_side
from lightning_collate.core.walk import collate
from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import globals_restored, seed_globals

Collate = Callable[[Any], Any]
CHECKED_SAMPLES = 16


def recipe_lengths(dataset: Any, collator: Any, in_rows: bool) -> list[list[int]]:
    """Each sample's length on every padded axis and, unless `in_rows`, in every unpadded field."""
    sized = Pad if in_rows else (Pad, Pack, Chain)

    def of_sample(sample: Any) -> list[int]:
        fields = [field for field in measure(sample, collator) if isinstance(field.recipe, sized)]
        return [length for field in fields for length in field.lengths]

    lengths = read_each(dataset, of_sample)
    if not (sides := max(map(len, lengths))):
        option = "row_length" if in_rows else "max_tokens"
        raise InputError(f"{option} needs sizes: pass sizes=, or override sample_sizes")
    return [each or [0] * sides for each in lengths]  # A sample may be `None`.


def sharing_rows(collator: Collate, row_length: RowLength | None) -> Collate:
    """`collate` or a `Collator`, told to share rows. Any other function must do so by itself."""
    if row_length is not None and collator is collate:
        return Collator({}, row_length=row_length)
    if row_length is not None and isinstance(collator, Collator) and collator.row_length is None:
        collator = copy.copy(collator)
        collator.row_length = row_length
    return collator


def require_unpadded(
    dataset: Any, collator: Collate, sizes: np.ndarray, row_length: RowLength | None
) -> None:
    """Collate a few samples, and refuse a collator that would exceed the plan's count of cells."""
    with globals_restored():
        seed_globals(0)
        function = collator.func if isinstance(collator, partial) else collator
        if function is collate or isinstance(function, Collator):
            _check_recipes(dataset, collator, sizes, row_length)
        if (chosen := _few_that_share_a_row(sizes, row_length)) is None:
            return
        shapes = list(_shapes(collator([dataset[index] for index in chosen.tolist()])))
    few, totals = len(chosen), sizes[chosen].sum(axis=0).tolist()
    if row_length is None:
        least = max(few, sizes[chosen].max(axis=0).min())
        is_flat = any(_one_row(shape) > least for shape in shapes)
        if is_flat or not any(len(shape) > 1 and few in shape[:2] for shape in shapes):
            return
        advice = "cost=summed is for fields with no padding: chain or pack them, or use cost=padded"
    else:
        widths = [*totals, *for_each_side(row_length, len(totals)).tolist()]
        if any(_one_row(shape) in widths for shape in shapes):
            return
        advice = (
            f"with row_length={row_length} it must put them into one row of that length. Call "
            "collate(samples, row_length=...) in it, or leave row_length unset"
        )
    raise InputError(
        f"the collator turns {few} samples of sizes {sizes[chosen].tolist()} into the shapes "
        f"{shapes[:4]}, which would break the budget; {advice}"
    )


def _check_recipes(
    dataset: Any, collator: Collate, sizes: np.ndarray, row_length: RowLength | None
) -> None:
    for index in np.linspace(0, len(sizes) - 1, CHECKED_SAMPLES, dtype=int).tolist():
        sample = dataset[index]
        fields = [field for field in measure(sample, collator) if isinstance(field.recipe, Pad)]
        padded = [field.rules[0].cut(field.lengths[0]) for field in fields]
        if padded and row_length is None:
            raise InputError("cost=summed counts no padding, and these samples have a padded field")
        if max(padded, default=0) > sizes[index].max():
            raise InputError(
                f"sample {index} has a padded field of length {max(padded)}, and the sizes "
                f"{sizes[index].tolist()}: for shared rows, give one size for each padded field"
            )
    kinds = {recipe.kind for recipe in recipes_of(sample, collator) if isinstance(recipe, Tracker)}
    if padded and not kinds & {"batch", "positions", "offsets", "lengths"}:
        warnings.warn(
            "samples share rows, and nothing in the batch tells them apart, so a model would mix "
            "them. Add track_batch(x) beside x = pad(...), and attend through segment_mask.",
            stacklevel=2,
        )


def _few_that_share_a_row(sizes: np.ndarray, row_length: RowLength | None) -> np.ndarray | None:
    """Two or three samples, of different sizes where possible."""
    totals = sizes.sum(axis=1)
    candidates = np.flatnonzero(totals[:10_000])
    if len(candidates) < 2:
        return None
    candidates = candidates[np.argsort(totals[candidates], kind="stable")]
    room = np.inf if row_length is None else for_each_side(row_length, sizes.shape[1])
    for places in ([0, len(candidates) // 4, len(candidates) // 2], [0, 1]):
        chosen = np.unique(candidates[places])
        if len(chosen) > 1 and (sizes[chosen].sum(axis=0) <= room).all():
            return chosen
    return None


def _shapes(batch: Any) -> Iterator[tuple[int, ...]]:
    if getattr(batch, "ndim", 0):
        yield tuple(batch.shape)
    elif family(type(batch)):
        for part in parts_of(batch).values():
            yield from _shapes(part)


def _one_row(shape: tuple[int, ...]) -> int:
    """The length of an array that is one row: `(1, L, *)`, `(L, 1, *)` or `(L, *)`."""
    return shape[1] if len(shape) > 1 and shape[0] == 1 else shape[0]
