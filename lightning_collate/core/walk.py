"""The walk through the samples' structure, which hands each field to its recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import countOf, is_, length_hint
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_collate.core.arrays import are_leading, is_array, is_nested_array, stack_values
from lightning_collate.core.containers import (
    ANY_KEY,
    FieldsByKey,
    family,
    parts_of,
    rebuild,
    transpose,
)
from lightning_collate.core.errors import MAX_DEPTH, CollateError, Field
from lightning_collate.core.recipes import (
    ArrayRecipe,
    BuiltInRecipe,
    Chain,
    Indices,
    InRows,
    Layout,
    Pad,
    Recipe,
    Tracker,
    Wrapped,
    entry_count,
)
from lightning_collate.core.rows import RowLayout, RowLength, row_layouts

# A key, its recipe if it has one, and each sample's value.
_KeyedValues = tuple[Any, Any, Sequence[Any]]


class Entry(NamedTuple):
    """A field's recipe, and the trackers to add beside the field, by their new keys."""

    recipe: Recipe
    trackers: dict[Any, Tracker]
    is_optional: bool = False


class FoundField(NamedTuple):
    """A field that has a recipe, with each sample's value."""

    recipe: Recipe
    values: Sequence[Any]
    field: Field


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
    walk = Walk(as_samples(batch), {})
    if row_length is None and (batched := collate_flat(walk)) is not None:
        return batched
    return walk.run(row_length)


def as_samples(batch: Sequence[Any]) -> Sequence[Any]:
    return batch if isinstance(batch, (list, tuple)) else list(batch)


def innermost(outer: Recipe | None, inner: Recipe, field: Field) -> Recipe:
    """The inner recipe wins, unless the outer one is there to track it."""
    return outer.following(inner, field) if isinstance(outer, Tracker) else inner


class Walk:
    """One pass over a batch, as if each field that `entries` names by its path had been wrapped.

    In its methods, `recipe` is that of the innermost wrapper so far, if any.
    """

    rows: "SharedRows | None" = None
    # The fields padded or chained so far, with their sizes, which trackers need not measure again.
    measured: tuple[tuple[Recipe, Sequence[Any], np.ndarray], ...] = ()
    chained: dict[str, np.ndarray] = {}  # the lengths by path, if every sample has the field

    def __init__(self, samples: Sequence[Any], entries: dict[str, Entry]) -> None:
        self.samples, self.entries = samples, entries
        self.seen: dict[str, None] = {}

    def run(self, row_length: RowLength | None = None) -> Any:
        if row_length is not None:
            padded = [found for found in self.fields if isinstance(found.recipe, Pad)]
            self.rows = SharedRows(padded, row_length)
        batch = self.visit(self.samples, Field.of(self.samples), None)
        for path in self.entries:
            if path not in self.seen and not self._may_be_missing(path):
                known = ", ".join(repr(seen) for seen in list(self.seen)[1:21]) or "none"
                raise Field(path, ()).error(
                    f"the samples have no such field; theirs are {known}. Correct the path."
                )
        return batch

    @cached_property
    def fields(self) -> list[FoundField]:
        """The fields with a recipe: those of `entries` in that order, then those of the sample."""
        survey = _Survey(self.samples, self.entries)
        survey.run()
        return sorted(survey.found, key=lambda found: path_order(self.entries, found.field.path))

    def visit(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> Any:
        if self.entries:
            self.seen[field.path] = None
            if entry := self.entries.get(field.path):
                recipe = innermost(recipe, entry.recipe, field)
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
            if self.entries and family(type(values[0])) and self.has_entry_inside(field):
                return False
            return not _holds_wrapper(values[0], field.depth)
        for value in values:
            # An empty list may stand for strings or for numbers, so look at the next sample.
            if type(value) is not list or value:
                return is_array(value) or _is_taken_whole(recipe, value)
        return True

    def apply(self, recipe: Recipe, values: Sequence[Any], field: Field) -> Any:
        if isinstance(recipe, Tracker) and recipe.is_bare:
            recipe = self._beside_its_field(recipe, values, field)
        if self.rows is not None:
            recipe = self.rows.recipe_for(recipe, values, field)
        if isinstance(recipe, (Pad, Chain)):
            if type(recipe) is Chain and recipe.offset_keys:
                batched, sizes = recipe.shifted_by(values, self._counts(recipe, field), field)
            else:
                batched, sizes = recipe.with_sizes(values, field)
            if type(recipe) is Chain and len(sizes) == len(self.samples):
                self.chained = self.chained | {field.path: sizes}
            self.measured += ((recipe, values, sizes),)
            return batched
        if isinstance(recipe, Tracker):
            for layout, rows, sizes in self.measured:
                if layout is recipe.layout and _are_the_same(rows, values):
                    return recipe.of_sizes(sizes, values, field)
        if isinstance(recipe, BuiltInRecipe):
            return recipe.collate_field(values, field)
        try:
            return recipe.collate(list(values))
        except Exception as error:
            error.add_note(f"while {recipe!r} collated field '{field.path}'")
            raise

    def stack(self, values: Sequence[Any], field: Field) -> Any:
        return stack_values(values, field)

    def descend(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> Any:
        parts = self.open(values, field, recipe)
        batch = self.visit_parts(parts, recipe)
        if self.entries and not isinstance(recipe, Tracker):
            for part_values, part in parts.values():
                if entry := self.entries.get(part.path):
                    for key, tracker in entry.trackers.items():
                        _check_new_key(key, values[0], batch, part)
                        batch[key] = self.visit(part_values, part, tracker)
        return rebuild(values[0], batch)

    def open(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> FieldsByKey:
        layout = recipe.layout if isinstance(recipe, Tracker) else recipe
        if isinstance(layout, Chain) and layout.allow_missing_keys:
            return transpose(values, field, ANY_KEY)
        return transpose(values, field, self._optional_keys(field) if self.entries else ())

    def _optional_keys(self, field: Field) -> list[str]:
        paths = (path.rpartition(".") for path, entry in self.entries.items() if entry.is_optional)
        return [key for outer, _, key in paths if outer == field.path]

    def _counts(self, recipe: Chain, field: Field) -> np.ndarray:
        """`offset_by` is the key of a field beside this one, or else a whole path."""
        outer, first = field.path.rpartition(".")[0], self.samples[field.positions[0]]
        counts: list[Any] = []
        for key in recipe.offset_keys:
            path = f"{outer}.{key}" if outer and has_path(first, f"{outer}.{key}") else key
            if path in self.chained and len(field.positions) == len(self.samples):
                counts.append(self.chained[path])
                continue
            axis = getattr(self.entries[path].recipe, "axis", 0) if path in self.entries else 0
            samples = map(self.samples.__getitem__, field.positions)
            try:
                counts.append([entry_count(at_path(sample, path), axis) for sample in samples])
            except (LookupError, TypeError):
                raise field.error(
                    f"offset_by is '{key}', which is no array or count of each sample."
                ) from None
        return np.asarray(counts[0] if len(counts) == 1 else np.transpose(counts), np.int64)

    def visit_parts(self, parts: FieldsByKey, recipe: Recipe | None) -> dict[Any, Any]:
        return {key: self.visit(values, field, recipe) for key, (values, field) in parts.items()}

    def has_entry_inside(self, field: Field) -> bool:
        prefix = f"{field.path}." if field.path else ""
        return any(path != field.path and path.startswith(prefix) for path in self.entries)

    def _may_be_missing(self, path: str) -> bool:
        return any(
            (entry.is_optional or getattr(entry.recipe, "allow_missing_keys", False))
            and (not outer or f"{path}.".startswith(f"{outer}."))
            for outer, entry in self.entries.items()
        )

    def _beside_its_field(self, tracker: Tracker, values: Sequence[Any], field: Field) -> Tracker:
        """A tracker of a bare array follows the field that pads that array."""
        for layout, rows, _ in self.measured:
            is_as_assumed = layout is tracker.layout or tracker.agrees_with(layout)
            if is_as_assumed and _are_the_same(rows, values):
                return tracker
        kinds = Pad if tracker.kind == "mask" else Layout
        fields = [found for found in self.fields if isinstance(found.recipe, kinds)]
        own = [found for found in fields if _are_the_same(found.values, values)]
        # A field of equal lengths may hold a copy of the array, or have nothing to do with it.
        fields = own or [found for found in fields if _are_as_long(found.values, values)]
        layouts: list[Any] = [found.recipe for found in fields]
        views = set(map(tracker.view_of, layouts))
        if views <= {tracker.view_of(Chain())} or any(map(tracker.agrees_with, layouts)):
            return tracker
        if own and len(views) == 1 and tracker.can_follow_unasked:
            return tracker.following(layouts[0], field)
        paths = " or ".join(f"'{found.field.path}'" for found in fields)
        raise field.error(
            f"track_{tracker.kind} was given a bare array, so it is unclear whether it is to "
            f"follow the padding of {paths}. Give it the wrapped field: x = pad(array, ...), and "
            f"then x and track_{tracker.kind}(x)."
        )


class _Survey(Walk):
    """Walks as collating would, but only lists the fields that have a recipe."""

    def __init__(self, samples: Sequence[Any], entries: dict[str, Entry]) -> None:
        super().__init__(samples, entries)
        self.found: list[FoundField] = []

    def apply(self, recipe: Recipe, values: Sequence[Any], field: Field) -> None:
        _require_wrapped_alike(values, field)
        self.found.append(FoundField(recipe, values, field))

    def stack(self, values: Sequence[Any], field: Field) -> None:
        return None

    def descend(self, values: Sequence[Any], field: Field, recipe: Recipe | None) -> None:
        is_numbers = type(values[0]) is list and set(map(type, values[0])) <= {int, float}
        if not is_numbers or self.has_entry_inside(field):  # a long list is slow to open
            self.visit_parts(self.open(values, field, recipe), recipe)


def _is_taken_whole(recipe: Recipe, value: Any) -> bool:
    """What is no array, and yet no container to open: indices, or a list of rows to pad."""
    layout = recipe.layout if isinstance(recipe, Tracker) else recipe
    if isinstance(layout, Pad) and type(value) is list and are_leading(layout.padding.axes):
        return is_nested_array(value)
    return type(value) is Indices


def at_path(sample: Any, path: str) -> Any:
    """The field at a `Collator`'s path. It raises a `LookupError` if there is none."""
    for key in path.split(".") if path else ():
        while type(sample) is Wrapped:
            sample = sample.obj
        if type(sample) is dict and key in sample:
            sample = sample[key]
        else:
            parts = parts_of(sample) if family(type(sample)) else {}
            sample = {str(name): part for name, part in parts.items()}[key]
    return sample


def path_order(entries: dict[str, Entry], path: str) -> int:
    named = (i for i, key in enumerate(entries) if f"{path}.".startswith(f"{key}."))
    return next(named, len(entries))


def has_path(sample: Any, path: str) -> bool:
    try:
        return at_path(sample, path) is not None
    except LookupError:
        return False


def _are_as_long(rows: Sequence[Any], others: Sequence[Any]) -> bool:
    return list(map(length_hint, rows)) == list(map(length_hint, others))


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


def _check_new_key(key: Any, container: Any, batch: dict[Any, Any], field: Field) -> None:
    if isinstance(container, (dict, Mapping)):  # the abstract class alone is slow to check
        if key in batch:
            raise field.error(
                f"cannot add the key {key!r}: it is there already. Choose another key, or give "
                "that field a recipe of its own."
            )
    elif type(container) not in (tuple, list):
        raise field.error(f"cannot add {key!r} to a {type(container).__name__}. Use dict samples.")
    elif str(key) != str(len(batch)):
        raise field.error(
            f"cannot add {key!r} to a {type(container).__name__}. Give the next free position, "
            f"{len(batch)}, as the new key."
        )


class SharedRows:
    """The rows of one batch. Each of its padded fields is a side."""

    def __init__(self, fields: list[Any], row_length: RowLength) -> None:
        if not fields:
            raise CollateError("row_length lays padded fields into rows: wrap a field in pad().")
        for recipe, _, field in fields:
            if recipe.padding.left or recipe.padding.axes != (0,) or recipe.padding.repeats_edge:
                raise field.error(
                    "shared rows are padded with a value, on the right of axis 0 only."
                )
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
            return replace(recipe, layout=InRows(recipe.layout.padding, layout), is_bare=False)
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


def collate_flat(walk: Walk) -> Any:
    """A shortcut past the walk for the commonest samples: a dict or tuple of padded fields.

    Other fields than those and their masks go to `walk`, whose entries must all pad plain keys. At
    the first irregular sample it gives `None`, and a whole walk then says what is wrong.
    """
    samples, keyed = walk.samples, walk.entries
    columns = _columns(samples, keyed)
    if columns is None:
        return None
    field = Field("", range(len(samples)))
    batch: dict[Any, Any] = {}
    masks: list[tuple[Pad, Sequence[Any], Tensor]] = []
    others: list[_KeyedValues] = []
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
            mask = _take_mask(masks, recipe, values)
            batch[key] = None if mask is None else recipe.finished(mask, field)
        elif key in keyed:
            return None
        if batch[key] is None:
            others.append((key, recipe, values))
    for key, recipe, values in others:
        batch[key] = walk.visit(values, field.child(key), recipe)
    return batch if type(samples[0]) is dict else list(batch.values())


def _are_the_same(rows: Sequence[Any], others: Sequence[Any]) -> bool:
    return rows is others or (len(rows) == len(others) and all(map(is_, rows, others)))


def _columns(samples: Sequence[Any], keyed: dict[str, Entry]) -> list[_KeyedValues] | None:
    count = len(samples)
    if not count or (kind := type(first := samples[0])) not in (dict, tuple):
        return None
    if not countOf(map(type, samples), kind) == count == countOf(map(len, samples), len(first)):
        return None
    columns: dict[Any, _KeyedValues] = {}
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
            (recipe, trackers, _), rows = keyed[key], columns[key][2]
            columns[key] = key, recipe, rows
            for new_key, tracker in trackers.items():
                if new_key in columns:
                    return None
                columns[new_key] = new_key, tracker, rows
    return list(columns.values())


def _take_mask(masks: list[Any], tracker: Tracker, values: Sequence[Any]) -> Tensor | None:
    """The mask that padding these values has made. Each is taken once, so no two fields share."""
    for i, (recipe, rows, _) in enumerate(masks):
        if recipe is tracker.layout and _are_the_same(rows, values):
            return masks.pop(i)[2]
    return None
