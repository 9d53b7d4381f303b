"""A shortcut past the walk for the commonest samples: a dict or tuple of padded fields.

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
Column = tuple[Any, Any, Sequence[Any]]  # a key, its recipe if it has one, and each sample's value


def collate_flat(samples: Sequence[Any], keyed: PaddedKeys, walk: "Walk") -> Any:
    """What the walk would give, or None. All but padded fields and their masks go to `walk`."""
    columns = _columns(samples, keyed)
    if columns is None:
        return None
    field = Field("", range(len(samples)))
    batch: dict[Any, Any] = {}
    masks: list[tuple[Pad, Sequence[Any], Tensor]] = []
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
    return batch if type(samples[0]) is dict else list(batch.values())


def are_the_same(rows: Sequence[Any], others: Sequence[Any]) -> bool:
    return rows is others or (len(rows) == len(others) and all(map(is_, rows, others)))


def _columns(samples: Sequence[Any], keyed: PaddedKeys) -> list[Column] | None:
    count = len(samples)
    if not count or (kind := type(first := samples[0])) not in (dict, tuple):
        return None
    if not countOf(map(type, samples), kind) == count == countOf(map(len, samples), len(first)):
        return None
    columns: dict[Any, Column] = {}
    try:
        for key, value in first.items() if kind is dict else enumerate(first):
            if type(value) is Wrapped and key not in keyed:
                recipe = value.recipe
                values = [each.obj for sample in samples if (each := sample[key]).recipe is recipe]
                if len(values) < count:
                    return None
                columns[key] = key, recipe, values
            else:
                values = [sample[key] for sample in samples]
                # As from `default_collate`, strings come in a tuple if the sample is one.
                columns[key] = key, None, values if kind is dict else tuple(values)
    except (KeyError, AttributeError):
        return None
    if keyed:
        if not keyed.keys() <= columns.keys():
            return None
        for key in filter(keyed.__contains__, first):
            (recipe, trackers), rows = keyed[key], columns[key][2]
            columns[key] = key, recipe, rows
            for new_key, tracker in trackers.items():
                if new_key in columns:
                    return None
                columns[new_key] = new_key, tracker, rows
    return list(columns.values())


def _take_mask(masks: list[Any], tracker: Tracker, values: Sequence[Any]) -> Tensor | None:
    """The mask that padding these values has made. Each is taken once, so no two fields share."""
    for i, (recipe, rows, _) in enumerate(masks):
        if recipe is tracker.layout and are_the_same(rows, values):
            return masks.pop(i)[2]
    return None
