"""Recipes by key, for a Dataset that cannot be edited."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collate.core import wrappers
from lightning_collate.core.recipes import Layout, Pad, Recipe, Tracker, Wrapped
from lightning_collate.core.rows import RowLength
from lightning_collate.core.walk import (
    Entry,
    Walk,
    as_samples,
    collate_flat,
)
from lightning_collate.core.wrappers import TRACKERS
from lightning_collate.errors import InputError, did_you_mean

_VERBS = ("pad", "pad8", "pad2d", "pad2d8", "chain", "pack", "keep")


class Collator:
    """`collate`, with the recipes given by field path instead of in the samples.

    Args:
        fields: Maps a path to its recipe. A path joins keys, attribute names and positions with
            dots: `"audio.mel"`, `"0"`. A recipe is a name (`"pad"`), a wrapper (`pad`, or a
            `partial` of it), a `Recipe`, or a mapping with one of those under `recipe` (`pad` if
            left out) and its options. In that mapping, `mask`, `lengths`, `offsets`, `positions`
            and `batch` each name a new key to add beside the field.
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

    def __init__(self, fields: Mapping[Any, Any], *, row_length: RowLength | None = None) -> None:
        if not isinstance(fields, Mapping):
            raise InputError(f"a Collator takes a mapping of paths to recipes, not {fields!r}.")
        self.entries = {str(path): _parse(str(path), spec) for path, spec in fields.items()}
        self.row_length = row_length
        self._only_pads_keys = all(
            path and "." not in path and type(entry.recipe) is Pad
            for path, entry in self.entries.items()
        )

    def __call__(self, batch: Sequence[Any]) -> Any:
        walk = Walk(as_samples(batch), self.entries)
        is_plain = self._only_pads_keys and self.row_length is None
        if is_plain and (batched := collate_flat(walk)) is not None:
            return batched
        return walk.run(self.row_length)

    def __repr__(self) -> str:
        rows = "" if self.row_length is None else f", row_length={self.row_length}"
        return f"Collator({self.entries}{rows})"


def _parse(path: str, spec: Any) -> Entry:
    options = dict(spec) if isinstance(spec, Mapping) else {"recipe": spec}
    keys = {kind: options.pop(kind, None) for kind in TRACKERS}
    trackers = {key: TRACKERS[kind] for kind, key in keys.items() if key is not None}
    try:
        if len(trackers) < sum(key is not None for key in keys.values()):
            raise InputError("two trackers have the same new key. Give each its own.")
        if any(isinstance(key, bool) for key in trackers):
            raise InputError("a tracker takes the name of its new key, such as mask: 'x_mask'.")
        if trackers and not path:
            raise InputError("the whole sample has no container to add a key to.")
        recipe = _recipe(options.pop("recipe", "pad"), options)
        if isinstance(recipe, Layout):
            trackers = {key: Tracker(each.kind, recipe) for key, each in trackers.items()}
        return Entry(recipe, trackers)
    except InputError as error:
        raise InputError(f"field '{path}': {error}") from None


def _recipe(verb: Any, options: dict[str, Any]) -> Recipe:
    if isinstance(verb, str) and verb in _VERBS:
        verb = getattr(wrappers, verb)
    if callable(verb) and not isinstance(verb, type):
        known = [*list(inspect.signature(verb).parameters)[1:], *TRACKERS]
        if unknown := [name for name in options if name not in known]:
            hint = did_you_mean(str(unknown[0]), known) or "."
            raise InputError(f"unknown option {unknown[0]!r}{hint} Choose from {known}.")
        wrapped = verb({}, **options)  # a wrapper only marks its argument, so any will do
        if isinstance(wrapped, Wrapped) and isinstance(wrapped.obj, dict):
            return wrapped.recipe
    raise InputError(f"{verb!r} is not a recipe. Use one of {list(_VERBS)}, or a Recipe instance.")
