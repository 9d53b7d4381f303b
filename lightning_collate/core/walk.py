"""The walk through the samples' structure, which hands each field to its recipe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_collate.core.arrays import is_array
from lightning_collate.core.containers import Parts, family, parts_of, rebuild, transpose
from lightning_collate.core.errors import MAX_DEPTH, CollateError, Field
from lightning_collate.core.flat_samples import are_the_same, collate_flat
from lightning_collate.core.recipes import ArrayRecipe, BuiltInRecipe, Chain, Pad, Recipe, Wrapped
from lightning_collate.core.row_fields import PaddedField, SharedRows
from lightning_collate.core.rows import RowLength
from lightning_collate.core.stacking import stack_values
from lightning_collate.core.trackers import Tracker


def collate(batch: Sequence[Any], *, row_length: RowLength | None = None) -> Any:
    """Batch samples into the same structure. A wrapped field follows its recipe.

    Anything else comes out as from `default_collate`, except that dataclasses work, and that a
    key in only some samples is an error.

    Args:
        batch: The samples: arrays, numbers, strings and wrapped fields, nested at will in dicts,
            tuples, lists and dataclasses.
        row_length: Let the samples share rows of this length, filling them in order. Each padded
            field is then `(rows, row_length, *)`, and its trackers follow it: `track_batch` gives
            the segment ids. One number, or one for each padded field.

    Returns:
        The structure of one sample, with each field batched. An unwrapped array `(*)` is `(B, *)`.

    Raises:
        CollateError: The batch is empty, a value is `None`, or the samples differ in structure,
            in their recipes, or in a shape that no recipe pads; or a sample is longer than a row.

    Examples:
        >>> from lightning_collate import pad, track_mask
        >>> batch = collate([{"x": pad(x), "mask": track_mask(x), "y": 1} for x in ([1, 2], [3])])
        >>> {key: value.tolist() for key, value in batch.items()}
        {'x': [[1, 2], [3, 0]], 'mask': [[True, True], [True, False]], 'y': [1, 1]}
        >>> collate([pad([1, 2]), pad([3]), pad([4, 5])], row_length=4).tolist()
        [[1, 2, 3, 0], [4, 5, 0, 0]]
    """
    samples = as_samples(batch)
    if row_length is None and (batched := collate_flat(samples, {}, Walk())) is not None:
        return batched
    return Walk().run(samples, row_length)


def as_samples(batch: Sequence[Any]) -> Sequence[Any]:
    return batch if isinstance(batch, (list, tuple)) else list(batch)


def innermost(outer: Recipe | None, inner: Recipe, field: Field) -> Recipe:
    """The inner recipe wins, unless the outer one is there to track it."""
    return outer.following(inner, field) if isinstance(outer, Tracker) else inner


class Walk:
    """One pass over a batch. `recipe` is that of the innermost wrapper so far, if any."""

    rows: SharedRows | None = None
    # Rows depend on every padded field, so a first pass only collects those.
    padded: list[PaddedField] | None = None
    # The fields padded or chained so far, with their sizes, which trackers need not measure again.
    measured: tuple[tuple[Recipe, Sequence[Any], np.ndarray], ...] = ()

    def run(self, samples: Sequence[Any], row_length: RowLength | None = None) -> Any:
        if row_length is not None:
            padded: list[PaddedField] = []
            self.padded = padded
            self.run(samples)
            padded.sort(key=lambda each: self.order_of(each.field.path))
            self.rows, self.padded = SharedRows(padded, row_length), None
        return self.visit(samples, Field.of(samples), None)

    def order_of(self, path: str) -> int:
        """Sorts fields into sides. Fields that tie keep the order of the sample."""
        return 0

    def visit(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> Any:
        while type(values[0]) is Wrapped:
            inner, values = values[0].recipe, _unwrapped(values, field)
            recipe = inner if recipe is None else innermost(recipe, inner, field)
        # Arrays and containers refuse a stray wrapper anyway, so only their errors look for one.
        try:
            if recipe is not None and self.applies(recipe, values, field):
                if not isinstance(recipe, ArrayRecipe):
                    _require_wrapped_alike(values, field)
                return self.apply(recipe, values, field)
            if family(type(values[0])) is not None:
                return self.descend(values, field, recipe)
        except CollateError:
            _require_wrapped_alike(values, field)
            raise
        _require_wrapped_alike(values, field)
        return self.stack(values, field)

    def applies(self, recipe: Recipe, values: Sequence[Any], field: Field) -> bool:
        """Whether `recipe` takes this field whole. If not, the walk opens the field."""
        if not isinstance(recipe, ArrayRecipe):
            return not _holds_wrapper(values[0], field.depth)
        for value in values:
            # An empty list may stand for strings or for numbers, so look at the next sample.
            if type(value) is not list or value:
                return is_array(value)
        return True

    def apply(self, recipe: Recipe, values: Sequence[Any], field: Field) -> Any:
        if self.padded is not None:
            _require_wrapped_alike(values, field)
            self.padded += [PaddedField(recipe, values, field)] if isinstance(recipe, Pad) else []
            return None
        if self.rows is not None:
            recipe = self.rows.recipe_for(recipe, values, field)
        if isinstance(recipe, (Pad, Chain)):
            batched, sizes = recipe.with_sizes(values, field)
            self.measured += ((recipe, values, sizes),)
            return batched
        if isinstance(recipe, Tracker):
            for layout, rows, sizes in self.measured:
                if layout is recipe.layout and are_the_same(rows, values):
                    return recipe.of_sizes(sizes, values, field)
        if isinstance(recipe, BuiltInRecipe):
            return recipe.collate_field(values, field)
        try:
            return recipe.collate(list(values))
        except Exception as error:
            error.add_note(f"while {recipe!r} collated field '{field.path}'")
            raise

    def stack(self, values: Sequence[Any], field: Field) -> Any:
        return stack_values(values, field) if self.padded is None else None

    def descend(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> Any:
        return rebuild(values[0], self.visit_parts(self.open(values, field, recipe), recipe))

    def open(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> Parts:
        layout = recipe.layout if isinstance(recipe, Tracker) else recipe
        return transpose(values, field, isinstance(layout, Chain) and layout.allow_missing_keys)

    def visit_parts(self, parts: Parts, recipe: Recipe | None) -> dict[Any, Any]:
        return {key: self.visit(values, field, recipe) for key, (values, field) in parts.items()}


def _unwrapped(values: Sequence[Any], field: Field) -> list[Any]:
    """What the wrappers hold. Their recipes must be equal, and are nearly always one object."""
    recipe = values[0].recipe
    try:
        held = [value.obj for value in values if value.recipe is recipe]
        if len(held) == len(values):
            return held
    except AttributeError:
        pass
    _require_wrapped_alike(values, field)
    for row, value in enumerate(values):
        if value.recipe is not recipe and value.recipe != recipe:
            raise field.error(
                f"{field.sample(0)} has the recipe {recipe!r} but {field.sample(row)} has "
                f"{value.recipe!r}. Wrap the field the same way in every sample."
            )
    return [value.obj for value in values]


def _require_wrapped_alike(values: Sequence[Any], field: Field) -> None:
    kinds = set(map(type, values))
    if Wrapped not in kinds or len(kinds) == 1:
        return
    wrapped = [isinstance(value, Wrapped) for value in values]
    bare = wrapped.index(False)
    if values[bare] is None:
        raise field.is_none(bare) from None
    raise field.error(
        f"{field.sample(wrapped.index(True))} has a recipe but {field.sample(bare)} has none. "
        "Wrap the field the same way in every sample."
    ) from None


def _holds_wrapper(value: Any, depth: int) -> bool:
    if isinstance(value, Wrapped):
        return True
    if family(type(value)) is None or is_array(value):
        return False
    # At the depth limit, answer yes: the walk then descends, and reports the cycle.
    parts = parts_of(value).values()
    return any(depth >= MAX_DEPTH or _holds_wrapper(part, depth + 1) for part in parts)
