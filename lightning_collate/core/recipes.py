"""Recipes say how one field is batched; a `Wrapped` value carries its recipe in the sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_collate.core.arrays import to_torch
from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.containers import copied
from lightning_collate.core.errors import Field
from lightning_collate.core.packing import pack_flat, pack_rows
from lightning_collate.core.padding import Padding
from lightning_collate.core.shapes import row_lengths


class Wrapped:
    """A part of a sample, marked with the recipe that will batch it. `wrap` makes one."""

    # One is made for each field of each sample, and an `__init__` would take twice the time.
    __slots__ = ("obj", "recipe")
    obj: Any
    recipe: "Recipe"

    def __repr__(self) -> str:
        return f"Wrapped({self.obj!r}, {self.recipe!r})"


def wrap(obj: Any, recipe: "Recipe") -> Wrapped:
    wrapped = Wrapped()
    wrapped.obj, wrapped.recipe = obj, recipe
    return wrapped


class Recipe:
    """The base of a recipe of your own: override `collate`.

    Call an instance to wrap a field of a sample, or give the instance to a `Collator`. All
    samples must wrap a field in equal recipes: of one class, with equal attributes.

    Examples:
        >>> from lightning_collate import collate
        >>> class Join(Recipe):
        ...     def collate(self, values):
        ...         return " ".join(values)
        >>> collate([{"text": Join()("good")}, {"text": Join()("morning")}])
        {'text': 'good morning'}
    """

    def collate(self, values: list[Any]) -> Any:
        """Batch one field. An error raised here gets a note that names the field.

        Args:
            values: The field's value in each sample, as it was wrapped.

        Returns:
            What the batch holds for this field.
        """
        raise NotImplementedError(f"{type(self).__name__} must override collate(values)")

    def __call__(self, obj: Any) -> Wrapped:
        return wrap(obj, self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


class BuiltInRecipe(Recipe):
    """One of our recipes. It is told where its values come from, so that errors can say so."""

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        raise NotImplementedError


class ArrayRecipe(BuiltInRecipe):
    """A recipe that reaches into containers, and applies to each array that it finds there."""


class Layout(BuiltInRecipe):
    """A recipe that knows where each row ends up, so that a tracker can follow it."""

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        """The length of each row in the batch, after any truncation."""
        return row_lengths(rows, field)

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        """Lay out `flat`, one value for each step of each row, as the field is; pad with `fill`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pad(Layout, ArrayRecipe):
    padding: Padding

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        return self.padding.sizes(rows, field)

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return replace(self.padding, value=fill, dtype=None).pad_flat(flat, field)

    def with_sizes(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        return self.padding.pad(rows, field)[:2]


@dataclass(frozen=True)
class Chain(Layout, ArrayRecipe):
    allow_missing_keys: bool = False

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return to_torch(flat.values)

    def with_sizes(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        values, lengths = chain_rows(rows, field)
        return to_torch(values), lengths


class Pack(Layout, ArrayRecipe):
    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return pack_flat(flat, field)

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        return pack_rows(values, field)


class Keep(Layout):
    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return list(to_torch(flat.values).split(flat.lengths.tolist()))

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        return [copied(value, field, row) for row, value in enumerate(values)]
