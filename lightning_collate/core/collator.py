"""Recipes by key, for a Dataset that cannot be edited."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from lightning_collate.core import wrappers
from lightning_collate.core.arrays import NUMBERS, row_lengths
from lightning_collate.core.errors import CollateError, Field, naming_rows
from lightning_collate.core.recipes import Layout, Pad, Recipe, Tracker, Wrapped
from lightning_collate.core.rows import RowLength
from lightning_collate.core.walk import (
    Entry,
    Walk,
    as_samples,
    at_path,
    collate_flat,
)
from lightning_collate.core.wrappers import TRACKERS
from lightning_collate.errors import InputError, did_you_mean

_VERBS = ("pad", "pad8", "pad2d", "pad2d8", "chain", "pack", "keep")
_watch: "ContextVar[RowWatch | None]" = ContextVar("row_watch", default=None)


class Collator:
    """`collate`, with the recipes given by field path instead of in the samples.

    In our loaders, `batch_info` and the order of predictions follow the rows that it gives.

    Args:
        fields: Maps a path to its recipe. A path joins keys, attribute names and positions with
            dots: `"audio.mel"`, `"0"`. A recipe is a name (`"pad"`), a wrapper (`pad`, or a
            `partial` of it), a `Recipe`, or a mapping with one of those under `recipe` (`pad` if
            left out) and its options. In that mapping, `mask`, `lengths`, `offsets`, `positions`
            and `batch` each name a new key to add beside the field, or hold that `key` with the
            tracker's options. An `optional` field is collated over the samples that have it.
        before: A function of each sample. `fields` and `sort_by` describe what it returns.
        after: A function of the batch.
        sort_by: The path of the field by which the rows come longest first.
        skip_none: Leave out the samples that are `None`. Our loaders count them, and make a batch
            that has no other a filler.
        row_length: Let the samples share rows, as in `collate`. If there is one length for each
            padded field, those named in `fields` come first.

    Raises:
        InputError: A recipe or one of its options is unknown.
        CollateError: When called: the samples lack a path or already have a new key, or
            `collate` would refuse them.

    Examples:
        >>> collator = Collator({"ids": {"recipe": "pad", "value": -1, "lengths": "n"}})
        >>> batch = collator([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}])
        >>> {key: value.tolist() for key, value in batch.items()}
        {'ids': [[1, 2], [3, -1]], 'y': [0, 1], 'n': [2, 1]}
    """

    def __init__(
        self,
        fields: Mapping[Any, Any],
        *,
        before: Callable[[Any], Any] | None = None,
        after: Callable[[Any], Any] | None = None,
        sort_by: str | int | None = None,
        skip_none: bool = False,
        row_length: RowLength | None = None,
    ) -> None:
        if not isinstance(fields, Mapping):
            raise InputError(f"a Collator takes a mapping of paths to recipes, not {fields!r}.")
        for name, function in (("before", before), ("after", after)):
            if not (function is None or callable(function)):
                raise InputError(f"{name} must be a function, not {function!r}.")
        self.entries = {str(path): _parse(str(path), spec) for path, spec in fields.items()}
        self.before, self.after, self.skip_none, self.row_length = (
            before,
            after,
            skip_none,
            row_length,
        )
        self.sort_by = None if sort_by is None else str(sort_by)
        self._only_pads_keys = all(
            path and "." not in path and type(entry.recipe) is Pad and not entry.is_optional
            for path, entry in self.entries.items()
        )

    def __call__(self, batch: Sequence[Any]) -> Any:
        if not (self.before or self.skip_none or self.sort_by is not None):
            return self._collated(as_samples(batch))
        samples, rows = list(batch), list(range(len(batch)))
        if self.skip_none:
            rows = [row for row in rows if samples[row] is not None]
        for row in rows if self.before else ():
            samples[row] = self.before(samples[row])  # type: ignore[misc]
        if self.skip_none and not (rows := [row for row in rows if samples[row] is not None]):
            raise NoSamplesError(
                "every sample of the batch is None. Our loaders give a filler then."
            )
        if self.sort_by is not None:
            with naming_rows(rows):
                lengths = self._lengths([samples[row] for row in rows], self.sort_by)
            rows = [rows[place] for place in np.argsort(-lengths, kind="stable")]
        if (watch := _watch.get()) is not None:
            watch.note(batch, rows)
        with naming_rows(rows):
            return self._collated([samples[row] for row in rows])

    def __repr__(self) -> str:
        names = ("before", "after", "sort_by", "skip_none", "row_length")
        given = (f", {name}={value!r}" for name in names if (value := getattr(self, name)))
        return f"Collator({self.entries}{''.join(given)})"

    def _collated(self, samples: Sequence[Any]) -> Any:
        walk = Walk(samples, self.entries)
        is_plain = self._only_pads_keys and self.row_length is None
        if not is_plain or (batch := collate_flat(walk)) is None:
            batch = walk.run(self.row_length)
        return self.after(batch) if self.after else batch

    def _lengths(self, samples: list[Any], path: str) -> np.ndarray:
        """Along the axes that the field's recipe pads or chains. A number is its own length."""
        field = Field(path, range(len(samples)))
        if self.row_length is not None:
            raise field.error(
                "sort_by would undo the packing of shared rows. Leave one of them out."
            )
        try:
            values = [at_path(sample, path) for sample in samples]
        except LookupError:
            raise field.error("sort_by names it, and not every sample has it.") from None
        recipe = self.entries[path].recipe if path in self.entries else None
        while type(values[0]) is Wrapped:
            recipe, values = values[0].recipe, [getattr(each, "obj", each) for each in values]
        if isinstance(values[0], str):
            return np.array(list(map(len, values)))
        if isinstance(values[0], NUMBERS) or getattr(values[0], "ndim", 1) == 0:
            return np.array(list(map(float, values)))
        sizes = (
            recipe.sizes(values, field)
            if isinstance(recipe, Layout)
            else row_lengths(values, field)
        )
        return sizes if sizes.ndim == 1 else sizes.prod(axis=1)


class NoSamplesError(CollateError):
    """`skip_none` has left no sample."""


class RowWatch:
    """Learns which of `samples` a collate function makes the rows of, and in what order.

    It sees a `Collator`, also inside another function, and a list that is sorted in place.
    """

    __slots__ = ("_before", "_rows", "_samples", "_token")

    def __init__(self, samples: Any) -> None:
        self._samples, self._rows = samples, None
        self._before = samples.copy() if type(samples) is list else None

    def __enter__(self) -> "RowWatch":
        self._token = _watch.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watch.reset(self._token)

    def note(self, batch: Sequence[Any], rows: Any) -> None:
        if len(batch) == len(self._before or self._samples):
            self._rows = rows

    def rows(self) -> list[int] | None:
        """Each row's place among the samples; `None` if those are the rows."""
        now, before, rows = self._samples, self._before, self._rows
        if before is None or (len(now) == len(before) and all(map(is_, now, before))):
            return rows
        places: dict[int, list[int]] = {}
        for place, sample in enumerate(before):
            places.setdefault(id(sample), []).append(place)
        try:
            moved = [places[id(sample)].pop(0) for sample in now]
        except LookupError:  # The function has put other objects into the list.
            return rows
        return moved if rows is None else [moved[row] for row in rows]


def collator_in(collate_fn: Any) -> Collator | None:
    function = collate_fn.func if isinstance(collate_fn, partial) else collate_fn
    return function if isinstance(function, Collator) else None


def skips_none(collate_fn: Any) -> bool:
    return getattr(collator_in(collate_fn), "skip_none", False)


def _parse(path: str, spec: Any) -> Entry:
    options = dict(spec) if isinstance(spec, Mapping) else {"recipe": spec}
    given = {kind: options.pop(kind, None) for kind in TRACKERS}
    is_optional = bool(options.pop("optional", False) or options.get("allow_missing_keys"))
    try:
        added = [_tracker(kind, each) for kind, each in given.items() if each is not None]
        if len(trackers := dict(added)) < len(added):
            raise InputError("two trackers have the same new key. Give each its own.")
        if trackers and not path:
            raise InputError("the whole sample has no container to add a key to.")
        verb = options.pop("recipe", "pad")
        keys = options.pop("offset_by", None) if verb in ("chain", wrappers.chain) else None
        recipe = _recipe(verb, options)
        if keys is not None:
            names = map(str, [keys] if isinstance(keys, str | int) else keys)
            recipe = replace(recipe, shifts=True, offset_keys=tuple(names))  # type: ignore[type-var]
        if isinstance(recipe, Layout):
            trackers = {
                key: replace(t, layout=recipe, is_bare=False) for key, t in trackers.items()
            }
        return Entry(recipe, trackers, is_optional)
    except InputError as error:
        raise InputError(f"field '{path}': {error}") from None


def _tracker(kind: str, spec: Any) -> tuple[Any, Tracker]:
    """Its new key, and the tracker."""
    options = dict(spec) if isinstance(spec, Mapping) else {"key": spec}
    key = options.pop("key", None)
    if key is None or isinstance(key, bool) or not options.keys() <= {"invert", "dtype"}:
        raise InputError(
            "a tracker takes the name of its new key, such as mask: 'x_mask', or that with its "
            "options, such as mask: {key: 'x_mask', invert: True, dtype: 'uint8'}."
        )
    return key, wrappers.with_options(TRACKERS[kind], **options)


def _recipe(verb: Any, options: dict[str, Any]) -> Recipe:
    if isinstance(verb, str) and verb in _VERBS:
        verb = getattr(wrappers, verb)
    if callable(verb) and not isinstance(verb, type):
        known = [*list(inspect.signature(verb).parameters)[1:], *TRACKERS, "optional"]
        if unknown := [name for name in options if name not in known]:
            hint = did_you_mean(str(unknown[0]), known) or "."
            raise InputError(f"unknown option {unknown[0]!r}{hint} Choose from {known}.")
        wrapped = verb({}, **options)  # a wrapper only marks its argument, so any will do
        if isinstance(wrapped, Wrapped) and isinstance(wrapped.obj, dict):
            return wrapped.recipe
    raise InputError(f"{verb!r} is not a recipe. Use one of {list(_VERBS)}, or a Recipe instance.")
