"""Recipes say how one field is batched; a `Wrapped` value carries its recipe in the sample."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_collate.core.arrays import axis_sizes, prefer_numpy, row_lengths, to_torch
from lightning_collate.core.containers import copied
from lightning_collate.core.errors import Field
from lightning_collate.core.kernels import (
    Flat,
    Padding,
    WidthRule,
    chain_along,
    chain_rows,
    pack_flat,
    pack_rows,
    row_positions,
    shifted,
)
from lightning_collate.core.rows import RowLayout

_PLAIN_PADDING = Padding()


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
        return replace(self.padding, value=fill).pad_flat(flat, field)

    def with_sizes(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        return self.padding.pad(rows, field)[:2]


class Indices:
    """A sample's indices, with the `count` of what they point into, or one for each row."""

    __slots__ = ("count", "values")

    def __init__(self, values: Any, count: int | list[int]) -> None:
        self.values, self.count = values, count


@dataclass(frozen=True)
class Chain(Layout, ArrayRecipe):
    """If it `shifts`, its values are `Indices`, or the walk finds counts by its `offset_keys`."""

    allow_missing_keys: bool = False
    axis: int = 0
    dtype: torch.dtype | None = None
    shifts: bool = False
    offset_keys: tuple[str, ...] = ()

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        rows = (
            [row.values if type(row) is Indices else row for row in rows] if self.shifts else rows
        )
        return (
            axis_sizes(rows, field, (self.axis,))[:, 0] if self.axis else row_lengths(rows, field)
        )

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return to_torch(flat.values)

    def with_sizes(self, rows: Sequence[Any], field: Field) -> tuple[Tensor, np.ndarray]:
        if not self.shifts:
            return chain_along(rows, self.axis, field, self.dtype)
        counts = np.array([row.count for row in rows], np.int64)
        return self.shifted_by([row.values for row in rows], counts, field)

    def shifted_by(
        self, rows: Sequence[Any], counts: np.ndarray, field: Field
    ) -> tuple[Tensor, np.ndarray]:
        indices, lengths = chain_along(rows, self.axis, field, self.dtype)
        return shifted(indices, self.axis, lengths, counts, field), lengths


def entry_count(field: Any, axis: int = 0) -> int:
    """How many entries indices may point to: a number itself, or a field's chained length."""
    while type(field) is Wrapped:
        field, axis = field.obj, getattr(field.recipe, "axis", 0)
    field = field.values if type(field) is Indices else field
    if isinstance(field, list):
        return np.shape(field)[axis] if axis else len(field)
    return field.shape[axis] if getattr(field, "ndim", 0) else operator.index(field)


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


@dataclass(frozen=True)
class InRows(Layout, ArrayRecipe):
    """Takes the place of a `pad` recipe in one batch whose samples share rows."""

    padding: Padding
    layout: RowLayout

    def sizes(self, rows: Sequence[Any], field: Field) -> np.ndarray:
        return self.layout.lengths.copy()

    def arrange(self, flat: Flat, fill: int, field: Field) -> Any:
        return self._lay(replace(self.padding, value=fill), flat, field)

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        if limit := self.padding.rules[0].max_length:
            values = self.padding.cut_rows(values, field, limit)
        return self._lay(self.padding, chain_rows(values, field, self.padding.dtype), field)

    def _lay(self, padding: Padding, flat: Flat, field: Field) -> Any:
        padding = replace(padding, rules=(WidthRule(widths=(self.layout.width,)),))
        return padding.pad_flat(Flat(flat.values, self.layout.used), field)


@dataclass(frozen=True)
class Tracker(ArrayRecipe):
    """Gives the mask, lengths or other `kind` of `TRACKERS` for a field laid out by `layout`.

    If it `is_bare`, it was given an array with no recipe, and `layout` is only assumed.
    """

    kind: str
    layout: Layout
    is_bare: bool = False
    invert: bool = False
    dtype: torch.dtype | None = None

    def view_of(self, layout: Recipe) -> tuple[Any, ...]:
        """The options of a layout that show in this tracker. Only `pad` has any."""
        padding = layout.padding if isinstance(layout, Pad) else _PLAIN_PADDING
        if isinstance(layout, Chain) and layout.axis:
            padding = Padding(axes=(layout.axis,))
        if self.kind in ("lengths", "offsets"):
            return padding.axes, *[rule.max_length for rule in padding.rules]
        return padding.axes, padding.rules, padding.left, padding.batch_first

    def agrees_with(self, layout: Recipe) -> bool:
        """Whether it is right as it is, beside a field of that layout."""
        if self.kind == "mask" and not isinstance(layout, Pad):
            return False
        return self.view_of(layout) == self.view_of(self.layout)

    @property
    def can_follow_unasked(self) -> bool:
        """`track_mask8` names a layout of its own, and bare positions or samples lie end to end."""
        return self.kind not in ("batch", "positions") and self.agrees_with(Pad(_PLAIN_PADDING))

    def following(self, recipe: Recipe, field: Field) -> "Tracker":
        """The same tracker, for a field that has a recipe of its own."""
        if recipe is self.layout and not self.is_bare:
            return self
        if not isinstance(recipe, Layout):
            raise field.error(
                f"track_{self.kind} cannot follow {recipe!r}. Give it the array itself, or a "
                "field wrapped in pad, chain, pack or keep."
            )
        return replace(self, layout=recipe, is_bare=False)

    def collate_field(self, values: Sequence[Any], field: Field) -> Any:
        return self.of_sizes(self.layout.sizes(values, field), values, field)

    def of_sizes(self, sizes: np.ndarray, values: Sequence[Any], field: Field) -> Any:
        return self.finished(self._of_sizes(sizes, values, field), field)

    def finished(self, tracked: Any, field: Field) -> Any:
        """With its polarity and dtype."""
        if not self.invert and self.dtype is None:
            return tracked
        if isinstance(tracked, PackedSequence):
            return tracked._replace(data=self.finished(tracked.data, field))
        if isinstance(tracked, list):
            return [self.finished(each, field) for each in tracked]
        tracked = ~tracked if self.invert else tracked
        result = tracked.to(self.dtype or tracked.dtype)
        if tracked.dtype != torch.bool and not torch.equal(result.to(tracked.dtype), tracked):
            raise field.error(f"{self.dtype} cannot hold these {self.kind}. Choose a wider dtype.")
        return result

    def _of_sizes(self, sizes: np.ndarray, values: Sequence[Any], field: Field) -> Any:
        if self.kind == "lengths":
            return torch.from_numpy(sizes.copy())  # on the CPU, where packing wants them
        if self.kind == "mask" and isinstance(self.layout, Pad):
            padding = self.layout.padding
            is_nested = sizes.ndim > 1 and padding.is_nested(values)
            mask = padding.nested_mask(values, field) if is_nested else padding.mask(sizes, field)
            return _on_device_of(values, mask)
        if sizes.ndim > 1:
            raise field.error(
                f"track_{self.kind} follows one axis, and this field is padded on "
                f"{sizes.shape[1]}. Use track_mask or track_lengths."
            )
        if self.kind == "offsets":
            offsets = np.append(0, sizes).cumsum(dtype=np.int32)
            return _on_device_of(values, torch.from_numpy(offsets))
        if self.kind == "batch":
            steps, fill = np.fromiter(field.positions, np.int64, len(sizes)).repeat(sizes), -1
        elif self.kind == "positions":
            steps, fill = row_positions(sizes), 0
        else:
            steps, fill = np.ones(sizes.sum(), bool), 0
        flat = Flat(prefer_numpy(_on_device_of(values, torch.from_numpy(steps))), sizes)
        return self.layout.arrange(flat, fill, field)


def _on_device_of(rows: Sequence[Any], tracked: Tensor) -> Tensor:
    row = rows[0]
    if isinstance(row, list) and not row:
        row = max(rows, key=len)
    if isinstance(row, list) and row:
        row = row[0]
    return tracked.to(row.device) if isinstance(row, Tensor) and not row.is_cpu else tracked
