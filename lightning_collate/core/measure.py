"""What a collate function will allocate for one sample, for a token budget."""

from collections.abc import Sequence
from typing import Any

from lightning_collate.core.arrays import is_array
from lightning_collate.core.collator import Collator, Entry, KeyedWalk
from lightning_collate.core.errors import Field
from lightning_collate.core.recipes import Chain, Pack, Pad, Recipe
from lightning_collate.core.shapes import axis_sizes
from lightning_collate.core.widths import WidthRule


def measure(sample: Any, collate_fn: Any = None) -> list[tuple[int, WidthRule]]:
    """The raw length and the width rule of each padded, packed or chained field of one sample.

    A `Collator`'s fields come first, in its order, then those wrapped in the sample. A field
    padded on several axes is measured along the first of them.

    >>> from lightning_collate import pad, track_mask
    >>> [(length, rule)] = measure({"x": pad([1, 2], multiple=8), "mask": track_mask([1, 2])})
    >>> length, rule.allocated(length)
    (2, 8)
    """
    recipes = recipes_of(sample, collate_fn)
    return [(length, _rule(r)) for r, length in recipes if isinstance(r, Pad | Pack | Chain)]


def recipes_of(sample: Any, collate_fn: Any = None) -> list[tuple[Recipe, int]]:
    """The recipe of each field, in `measure`'s order, and the field's length where it has one."""
    walk = _Measuring(collate_fn.entries if isinstance(collate_fn, Collator) else {})
    walk.run([sample])
    return [found for path in sorted(walk.found, key=walk.order_of) for found in walk.found[path]]


def _rule(recipe: Recipe) -> WidthRule:
    return recipe.padding.rules[0] if isinstance(recipe, Pad) else WidthRule()


class _Measuring(KeyedWalk):
    """Walks as collating would, but only notes sizes; it leaves other fields alone."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        super().__init__(entries)
        self.found: dict[str, list[tuple[Recipe, int]]] = {}

    def apply(self, recipe: Recipe, values: Sequence[Any], field: Field) -> None:
        length = 0
        if isinstance(recipe, (Pad, Pack, Chain)):
            axes, rule = recipe.padding.axes if isinstance(recipe, Pad) else (0,), _rule(recipe)
            length = len(values[0]) if axes == (0,) else int(axis_sizes(values, field, axes)[0, 0])
            if not rule.fits(length):
                raise field.error(f"{field.sample(0)} has {rule.overflow(length)}")
        self.found.setdefault(field.path, []).append((recipe, length))

    def stack(self, values: Sequence[Any], field: Field) -> None:
        return None

    def descend(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> None:
        if recipe is None and not self.entries and is_array(values[0]):
            return  # a long list of numbers holds no wrapper
        self.visit_parts(self.open(values, field, recipe), recipe)
