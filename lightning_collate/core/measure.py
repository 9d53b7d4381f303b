"""What a collate function will allocate, read from the same recipes that make the batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.core.arrays import Axes, are_leading, axis_sizes, nested_lengths
from lightning_collate.core.collator import collator_in
from lightning_collate.core.errors import Field
from lightning_collate.core.kernels import WidthRule
from lightning_collate.core.recipes import Chain, Indices, Pack, Pad, Recipe, Tracker, Wrapped
from lightning_collate.core.walk import Entry, FoundField, Walk, has_path, path_order


class FieldSize(NamedTuple):
    """A padded, packed or chained field: its `lengths` on the axes that vary, and their `rules`."""

    path: str
    recipe: Recipe
    lengths: tuple[int, ...]
    rules: tuple[WidthRule, ...]
    cells: int | None = None  # of nested lists, which need not fill their `lengths`


def measure(sample: Any, collate_fn: Any = None) -> list[FieldSize]:
    """The fields of one sample that vary in size: a `Collator`'s in its order, then wrapped ones.

    >>> from lightning_collate import pad, track_mask
    >>> wave = pad([[1, 2, 3]], axes=-1, multiple=8)
    >>> [field] = measure({"wave": wave, "mask": track_mask(wave)})
    >>> field.path, field.lengths, field.rules[0].allocated(3)
    ('wave', (3,), 8)
    """
    sizes, entries = [], _entries(collate_fn)
    if (sample := prepared(sample, collate_fn)) is None:
        return []
    found = Walk([sample], entries).fields
    for path, entry in entries.items():  # A sample that lacks a field has as many sides as others.
        if entry.is_optional and not has_path(sample, path):
            found.append(FoundField(entry.recipe, [[]], Field(path, [0])))
            found.sort(key=lambda each: path_order(entries, each.field.path))
    for recipe, values, field in found:
        if not isinstance(recipe, Pad | Pack | Chain):
            continue
        axes, (value, _) = _axes(recipe), unwrapped(values[0], (0,))
        rules = recipe.padding.rules if isinstance(recipe, Pad) else (WidthRule(),)
        cells = None
        if type(value) is list and are_leading(axes):
            lengths, cells = nested_lengths(value, len(axes), field, 0)
        else:
            lengths = [len(value)] if axes == (0,) else axis_sizes([value], field, axes)[0].tolist()
        for length, rule in zip(lengths, rules, strict=True):
            if not rule.fits(length):
                raise field.error(f"{field.sample(0)} has {rule.overflow(length)}")
        sizes.append(FieldSize(field.path, recipe, tuple(lengths), rules, cells))
    return sizes


def prepared(sample: Any, collate_fn: Any) -> Any:
    """The sample as a `Collator`'s fields describe it."""
    before = getattr(collator_in(collate_fn), "before", None)
    return before(sample) if before and sample is not None else sample


def recipes_of(sample: Any, collate_fn: Any = None) -> list[Recipe]:
    """Every recipe that collating this sample applies, the trackers included."""
    entries = _entries(collate_fn)
    added = [tracker for entry in entries.values() for tracker in entry.trackers.values()]
    sample = prepared(sample, collate_fn)
    fields = [] if sample is None else Walk([sample], entries).fields
    return [found.recipe for found in fields] + added


def axes_by_key(collate_fn: Any, path: str) -> Axes:
    """The axes that a `Collator` pads at `path`, unless a wrapper in the sample says otherwise."""
    entries = _entries(collate_fn)
    outer = [key for key in entries if not key or f"{path}.".startswith(f"{key}.")]
    return _axes(entries[max(outer, key=len)].recipe) if outer else (0,)


def unwrapped(value: Any, axes: Axes) -> tuple[Any, Axes]:
    """What any wrappers hold, and the axes of the innermost; `axes` if there is none."""
    while isinstance(value, Wrapped):
        value, axes = value.obj, _axes(value.recipe)
    return value.values if type(value) is Indices else value, axes


class Allocation(NamedTuple):
    """How a collator gets from the samples' sizes `(sides, N)` to the cells of a batch.

    Attributes:
        rules: For each side, the rules of the fields that it may be the length of.
        axes: How many sides, one after another, are the axes of each field. Those multiply.
        rounding: What the collator does to every width besides.
        in_rows: Samples share rows, so they are cut but not rounded.
        real_cells: Gives each sample's, where nested lists have fewer than their sizes say.
    """

    rules: tuple[tuple[WidthRule, ...], ...]
    axes: tuple[int, ...]
    rounding: WidthRule
    in_rows: bool
    real_cells: Callable[[], np.ndarray] | None = None

    @staticmethod
    def matching(
        fields: Sequence[FieldSize], sizes: list[int], rounding: WidthRule, in_rows: bool
    ) -> "Allocation":
        """Tells by one sample's `fields`, and the `sizes` stated for it, which side is which."""
        if [length for field in fields for length in field.lengths] == sizes:
            exact = tuple((rule,) for field in fields for rule in field.rules)
            return Allocation(exact, tuple(len(f.lengths) for f in fields), rounding, in_rows)
        blocks = [field for field in fields if len(field.lengths) > 1]
        rules: list[tuple[WidthRule, ...]] = []
        axes = []
        while rest := tuple(sizes[len(rules) :]):
            block = next((f for f in blocks if f.lengths == rest[: len(f.lengths)]), None)
            if block is None:
                rules.append(tuple(f.rules[0] for f in fields if f.lengths[0] == rest[0]))
            else:
                rules += [(rule,) for rule in block.rules]
            axes.append(1 if block is None else len(block.lengths))
        return Allocation(tuple(rules), tuple(axes), rounding, in_rows)

    def kept(self, sizes: np.ndarray) -> np.ndarray:
        """What is left of each size after truncation."""
        return self._each_side(WidthRule.cut, sizes)

    def widths(self, sizes: np.ndarray) -> np.ndarray:
        """The width to which each size would be padded, were it the largest of its batch."""
        widths = self.kept(sizes) if self.in_rows else self._each_side(WidthRule.allocated, sizes)
        return self.rounding.allocated(widths)

    def _each_side(self, apply: Any, sizes: np.ndarray) -> np.ndarray:
        result = sizes.copy()
        for side, rules in zip(result, self.rules, strict=True):
            if rules:
                side[:] = np.max([apply(rule, side) for rule in rules], axis=0)
        return result


def _entries(collate_fn: Any) -> dict[str, Entry]:
    return getattr(collator_in(collate_fn), "entries", {})


def _axes(recipe: Recipe) -> Axes:
    layout = recipe.layout if isinstance(recipe, Tracker) else recipe
    return layout.padding.axes if isinstance(layout, Pad) else (getattr(layout, "axis", 0),)
