"""A shortcut past the walk for the commonest samples: plain dicts with padded fields and masks.

It reports nothing itself. At the first irregular sample it gives up, and the walk says why.
"""

from collections.abc import Mapping, Sequence
from operator import countOf, is_
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.recipes import Pad, Wrapped
from lightning_collate.core.trackers import Tracker

if TYPE_CHECKING:
    from lightning_collate.core.walk import Walk

# For each key that a `Collator` pads: its recipe, and the tracker to add under each new key.
PaddedKeys = Mapping[Any, tuple[Any, Mapping[Any, Tracker]]]
Column = tuple[Any, Any, list[Any]]  # a key, its recipe if it has one, and each sample's value


def collate_dicts(samples: Sequence[Any], keyed: PaddedKeys, walk: "Walk") -> dict[Any, Any] | None:
    """What the walk would give, or None. Fields other than those named above go to `walk`."""
    columns = _columns(samples, keyed)
    if columns is None:
        return None
    field = Field("", range(len(samples)))
    batch: dict[Any, Any] = {}
    masks: list[tuple[Pad, list[Any], Tensor]] = []
    others: list[Column] = []
    for key, recipe, values in columns:
        batch[key] = None
        if type(recipe) is Pad and walk.applies(recipe, values, field):
            try:
                batch[key], sizes, mask = recipe.padding.pad(values, field)
            except CollateError:
                return None
            walk.measured += ((recipe, values, sizes),)
            if mask is not None:
                masks.append((recipe, values, mask))
        elif type(recipe) is Tracker and recipe.kind == "mask":
            batch[key] = _take_mask(masks, recipe, values)
        elif key in keyed:
            return None
        if batch[key] is None:
            others.append((key, recipe, values))
    for key, recipe, values in others:
        batch[key] = walk.visit(values, field.child(key), recipe)
    return batch


def are_the_same(rows: Sequence[Any], others: Sequence[Any]) -> bool:
    return rows is others or (len(rows) == len(others) and all(map(is_, rows, others)))


def _columns(samples: Sequence[Any], keyed: PaddedKeys) -> list[Column] | None:
    count = len(samples)
    if not count or type(first := samples[0]) is not dict:
        return None
    if not countOf(map(type, samples), dict) == count == countOf(map(len, samples), len(first)):
        return None
    columns: dict[Any, Column] = {}
    try:
        for key, value in first.items():
            if type(value) is Wrapped and key not in keyed:
                recipe = value.recipe
                values = [each.obj for sample in samples if (each := sample[key]).recipe is recipe]
                if len(values) < count:
                    return None
                columns[key] = key, recipe, values
            else:
                columns[key] = key, None, [sample[key] for sample in samples]
    except (KeyError, AttributeError):
        return None
    if keyed:
        if not keyed.keys() <= first.keys():
            return None
        for key in filter(keyed.__contains__, first):
            (recipe, trackers), values = keyed[key], columns[key][2]
            columns[key] = key, recipe, values
            for new_key, tracker in trackers.items():
                if new_key in columns:
                    return None
                columns[new_key] = new_key, tracker, values
    return list(columns.values())


def _take_mask(masks: list[Any], tracker: Tracker, values: list[Any]) -> Tensor | None:
    """The mask that padding these values has made. Each is taken once, so no two fields share."""
    for i, (recipe, rows, _) in enumerate(masks):
        if recipe is tracker.layout and are_the_same(rows, values):
            return masks.pop(i)[2]
    return None
