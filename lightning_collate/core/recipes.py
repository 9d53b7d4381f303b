"""Recipes say how one field is batched; a `Wrapped` value carries its recipe in the sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_collate.core.arrays import row_lengths, to_torch
from lightning_collate.core.chaining import Flat, chain_rows
from lightning_collate.core.containers import copied
from lightning_collate.core.errors import Field
from lightning_collate.core.packing import pack_flat, pack_rows
from lightning_collate.core.padding import Padding
from lightning_collate.core.widths import WidthRule


class Wrapped:
    """A part of a sample, marked with the recipe that will batch it."""

    __slots__ = ("obj", "recipe")

    def __init__(self, obj: Any, recipe: "Recipe") -> None:
        self.obj = obj
        self.recipe = recipe

    def __repr__(self) -> str:
        return f"Wrapped({self.obj!r}, {self.recipe!r})"


class Recipe:
    """The base of a recipe of your own: override `collate`.

    Call an instance to wrap a field of a sample, or give the instance to a `Collator`.

    >>> from lightning_collate import collate
    >>> class Join(Recipe):
    ...     def collate(self, values):
    ...         return " ".join(values)
    >>> collate([{"text": Join()("good")}, {"text": Join()("morning")}])
    {'text': 'good morning'}
    """

    def collate(self, values: list[Any]) -> Any:
        """One field's values, one for each sample and as they were wrapped -> the batched field."""
        raise NotImplementedError(f"{type(self).__name__} must override collate(values)")

    def __call__(self, obj: Any) -> Wrapped:
        return Wrapped(obj, self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        try:
            return self.collate(list(values))
        except Exception as error:
            error.add_note(f"while {self!r} collated field '{field.path}'")
            raise


class ArrayRecipe(Recipe):
    """A recipe that reaches into containers, and applies to each array that it finds there."""


class Layout(Recipe):
    """A recipe that places rows, so that a tracker can follow it."""

    @property
    def rule(self) -> WidthRule:
        return WidthRule()

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        """How much of each row is in the batch."""
        return row_lengths(rows, field)

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        """Put one value for each step where the field has that step, and `fill` elsewhere."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pad(Layout, ArrayRecipe):
    padding: Padding

    @property
    def rule(self) -> WidthRule:
        return self.padding.rules[0]

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        return self.padding.sizes(rows, field)

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return replace(self.padding, value=fill, dtype=None).pad_flat(flat, field)

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        return self.padding.pad(values, field)[0]


@dataclass(frozen=True)
class Chain(Layout, ArrayRecipe):
    allow_missing_keys: bool = False

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return to_torch(flat.values)

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        return to_torch(chain_rows(values, field).values)


class Pack(Layout, ArrayRecipe):
    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return pack_flat(flat, field)

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        return pack_rows(values, field)


class Keep(Layout):
    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return list(to_torch(flat.values).split(flat.lengths.tolist()))

    def _apply(self, values: Sequence[Any], field: Field) -> Any:
        return [copied(value, field, row) for row, value in enumerate(values)]
