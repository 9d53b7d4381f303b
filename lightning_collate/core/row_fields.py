"""Lays the padded fields of a batch into shared rows, and has their trackers follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.errors import CollateError, Field
from lightning_collate.core.padding import Padding
from lightning_collate.core.recipes import ArrayRecipe, Layout, Pad, Recipe
from lightning_collate.core.rows import RowLayout, RowLength, row_layouts
from lightning_collate.core.trackers import Tracker
from lightning_collate.core.widths import WidthRule


class PaddedField(NamedTuple):
    recipe: Pad
    values: Sequence[Any]
    field: Field


@dataclass(frozen=True)
class InRows(Layout, ArrayRecipe):
    """Stands in for a `pad` recipe in one batch."""

    padding: Padding
    layout: RowLayout

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        return self.layout.lengths.copy()

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return self._lay(replace(self.padding, value=fill, dtype=None), flat, field)

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        if limit := self.padding.rules[0].max_length:
            values = self.padding.cut_rows(values, field, limit)
        return self._lay(self.padding, chain_rows(values, field), field)

    def _lay(self, padding: Padding, flat: Flat, field: Field) -> Any:
        padding = replace(padding, rules=(WidthRule(widths=(self.layout.width,)),))
        return padding.pad_flat(Flat(flat.values, self.layout.used), field)


class SharedRows:
    """The rows of one batch. Each of its padded fields is a side."""

    def __init__(self, fields: list[PaddedField], row_length: RowLength) -> None:
        if not fields:
            raise CollateError("row_length lays padded fields into rows: wrap a field in pad().")
        for recipe, _, field in fields:
            if recipe.padding.left or recipe.padding.axes != (0,):
                raise field.error("shared rows are padded on the right, and along axis 0 only.")
        lengths = [recipe.sizes(values, field) for recipe, values, field in fields]
        self.sides = list(zip(fields, row_layouts(lengths, row_length), strict=True))
        asked = np.broadcast_to(row_length, len(fields)).tolist()
        self.one_length = len(set(asked)) == 1
        for (recipe, _, field), length in zip(fields, asked, strict=True):
            multiple, widths, _ = recipe.padding.rules[0]
            if length % multiple or length not in (widths or [length]):
                raise field.error(f"its recipe allows no width of {length}, the row_length.")

    def recipe_for(self, recipe: Recipe, values: Sequence[Any], field: Field) -> Recipe:
        """What takes the place of `recipe`."""
        if isinstance(recipe, Pad):
            layout = next(rows for padded, rows in self.sides if padded.field.path == field.path)
            return InRows(recipe.padding, layout)
        if isinstance(recipe, Tracker) and isinstance(recipe.layout, Pad):
            layout = self._tracked(recipe.layout, values, field)
            return Tracker(recipe.kind, InRows(recipe.layout.padding, layout))
        return recipe

    def _tracked(self, pad: Pad, values: Sequence[Any], field: Field) -> RowLayout:
        lengths = pad.sizes(values, field)
        for padded, layout in self.sides:
            # Sides of other row lengths can have equal sample lengths by chance.
            is_its_side = self.one_length or padded.values[0] is values[0]
            if is_its_side and np.array_equal(layout.lengths, lengths):
                return layout
        raise field.error(
            "in shared rows a tracker must follow a padded field of the sample. Give it the same "
            "wrapped value: x = pad(ids), and then x and track_batch(x)."
        )
