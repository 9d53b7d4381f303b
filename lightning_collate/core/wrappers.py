"""The verbs that mark a field of a sample: `pad`, `chain`, `pack`, `keep` and the trackers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, wraps
from numbers import Integral
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch

from lightning_collate.core.arrays import NUMBERS, describe
from lightning_collate.core.kernels import Padding, WidthRule
from lightning_collate.core.recipes import (
    Chain,
    Indices,
    Keep,
    Pack,
    Pad,
    Tracker,
    Wrapped,
    entry_count,
    wrap,
)
from lightning_collate.errors import InputError, require_choice

Side = Literal["left", "right"]
PerAxis = int | Sequence[int]
Verb = TypeVar("Verb", bound=Callable[..., Wrapped])
CHAIN = Chain()
_PACK = Pack()
_KEEP = Keep()


def _quick_without_options(verb: Verb) -> Verb:
    """Filling in ten defaults takes longer than the rest of the call, made for every sample."""

    @wraps(verb)
    def quick(obj: Any, **options: Any) -> Wrapped:
        if options:
            return verb(obj, **options)
        wrapped = Wrapped()  # `wrap`, without its call
        wrapped.obj, wrapped.recipe = obj, PAD
        return wrapped

    return cast(Verb, quick)


@_quick_without_options
def pad(
    obj: Any,
    *,
    value: float | Sequence[float] = 0,
    mode: Literal["constant", "edge"] = "constant",
    side: Side = "right",
    multiple: PerAxis = 1,
    width: PerAxis | None = None,
    widths: Sequence[int] | None = None,
    max_length: PerAxis | None = None,
    truncate: Side | None = None,
    axes: PerAxis = 0,
    batch_first: bool = True,
    dtype: torch.dtype | str | None = None,
) -> Wrapped:
    """Pad to the longest in the batch: `(T, *)` -> `(B, Tmax, *)`.

    Args:
        obj: An array or a list of numbers; or a container, to pad every array in it.
        value: What the padding holds. Or one for each axis, of which the last that makes a cell
            padding counts: `(0, -inf)` masks the keys of an attention bias, and no whole row.
        mode: `edge` repeats the last value in place of `value`.
        side: The end that gets the padding.
        multiple: Round the width up to a multiple of this.
        width: Always pad to this width.
        widths: Pad to the smallest of these that fits, so that a compiler sees few shapes.
        max_length: Cut longer rows to this length, before padding.
        truncate: The end that is cut off, "right" unless given. With no `max_length`, rows are
            cut to the largest allowed width.
        axes: The axes to pad, such as `(1, 2)` for CHW images. `multiple`, `width` and
            `max_length` then take one number, or one for each axis. With `(0, 1)`, a list of lists
            or arrays of any lengths gives `(B, S, L, *)`.
        batch_first: False swaps the first two axes of the result: `(Tmax, B, *)`.
        dtype: Convert to this type, given as `torch.int64` or `"int64"`.

    Raises:
        InputError: An option is out of range, or contradicts another.
        CollateError: On collating: rows differ on an axis that is not padded, a row is longer
            than every allowed width, or the dtype cannot hold `value` or a row's values.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([pad([1, 2, 3]), pad([4, 5])]).tolist()
        [[1, 2, 3], [4, 5, 0]]
        >>> collate([pad(x, side="left", max_length=2) for x in ([1, 2, 3], [4])]).tolist()
        [[1, 2], [0, 4]]
    """
    given = (
        value,
        mode,
        side,
        multiple,
        width,
        widths,
        max_length,
        truncate,
        axes,
        batch_first,
        dtype,
    )
    try:
        recipe = _pad_recipe(*given)
    except (TypeError, ValueError):  # an option is a list or an array, which cannot be hashed
        recipe = None
    return wrap(obj, _pad_recipe(*map(_hashable, given)) if recipe is None else recipe)


def pad8(obj: Any) -> Wrapped:
    """`pad`, with the width rounded up to a multiple of 8: `(T, *)` -> `(B, T8, *)`.

    Args:
        obj: An array or a list of numbers; or a container, to pad every array in it.

    Raises:
        CollateError: On collating: rows differ in more than their length.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([pad8([1, 2, 3]), pad8([4])]).shape
        torch.Size([2, 8])
    """
    return wrap(obj, PAD8)


def pad2d(obj: Any) -> Wrapped:
    """Pad the first two axes: `(N, M, *)` -> `(B, Nmax, Mmax, *)`.

    Args:
        obj: An array; or a container, to pad every array in it.

    Raises:
        CollateError: On collating: an array lacks the two axes, or differs on another.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([pad2d([[1, 2]]), pad2d([[3], [4]])]).tolist()
        [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    """
    return wrap(obj, PAD2D)


def pad2d8(obj: Any) -> Wrapped:
    """`pad2d`, with the second axis rounded up to a multiple of 8: `(B, Nmax, M8, *)`.

    Args:
        obj: An array; or a container, to pad every array in it.

    Raises:
        CollateError: On collating: an array lacks the two axes, or differs on another.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([pad2d8(torch.ones(1, 2)), pad2d8(torch.ones(3, 1))]).shape
        torch.Size([2, 3, 8])
    """
    return wrap(obj, PAD2D8)


def chain(
    obj: Any,
    allow_missing_keys: bool = False,
    *,
    axis: int = 0,
    dtype: torch.dtype | str | None = None,
    offset_by: Any = None,
) -> Wrapped:
    """Concatenate: `(T, *)` -> `(sum of T, *)`.

    Args:
        obj: An array or a list of numbers; or a container, to chain every array in it.
        allow_missing_keys: Chain each key of a dict over the samples that have it.
        axis: The axis to join along, such as 1 for the `(2, E)` edges of a graph.
        dtype: Convert to this type.
        offset_by: The field that these indices point into, or its length; in a `Collator`, its
            key. Each is raised by the entries of the samples before, and a negative one stays. A
            tuple has a field for each row, as for the two ends of a bipartite graph's edges.

    Raises:
        TypeError: `allow_missing_keys` is given with something other than a dict.
        CollateError: On collating: rows differ in more than their length, or an index points
            outside its field.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([chain([1, 2]), chain([3])]).tolist()
        [1, 2, 3]
        >>> nodes, edges = torch.ones(2, 5), torch.tensor([[0], [1]])
        >>> collate([chain(edges, axis=1, offset_by=nodes)] * 2).tolist()
        [[0, 2], [1, 3]]
    """
    if allow_missing_keys and not isinstance(obj, Mapping):
        raise TypeError(f"allow_missing_keys needs a dict, not {describe(obj)}.")
    if offset_by is None:
        is_plain = not (allow_missing_keys or axis or dtype)
        return wrap(
            obj, CHAIN if is_plain else chain_recipe(allow_missing_keys, axis, dtype, False)
        )
    try:
        count = (
            list(map(entry_count, offset_by))
            if type(offset_by) is tuple
            else entry_count(offset_by)
        )
    except TypeError:
        raise InputError(
            f"offset_by must be the field itself or its length, not {offset_by!r:.40}."
        ) from None
    return wrap(Indices(obj, count), chain_recipe(allow_missing_keys, axis, dtype, True))


@lru_cache(maxsize=64)
def chain_recipe(allow_missing_keys: bool, axis: Any, dtype: Any, shifts: bool) -> Chain:
    if not isinstance(axis, Integral):
        raise InputError(f"axis must be an integer, not {axis!r}.")
    return Chain(allow_missing_keys, int(axis), _dtype(dtype), shifts)


def pack(obj: Any) -> Wrapped:
    """Pack for an RNN: rows `(T, *)` in any order -> a `PackedSequence`.

    Args:
        obj: An array or a list of numbers; or a container, to pack every array in it.

    Raises:
        CollateError: On collating: a row is empty, or rows differ in more than their length.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([pack([1]), pack([2, 3])]).data.tolist()
        [2, 1, 3]
    """
    return wrap(obj, _PACK)


def keep(obj: Any) -> Wrapped:
    """Do not batch: the values come out as a list of length B.

    Args:
        obj: Anything, `None` too. Arrays and plain containers in it are copied.

    Raises:
        CollateError: On collating: a container holds itself.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([keep(["a", "b"]), keep(None)])
        [['a', 'b'], None]
    """
    return wrap(obj, _KEEP)


# Cached: it runs for every sample, and the walk compares identical objects fastest.
@lru_cache(maxsize=256)
def _pad_recipe(value: Any, mode: str, *given: Any) -> Pad:
    side, multiple, width, widths, max_length, truncate, axes, batch_first, dtype = given
    values = value if isinstance(value, tuple) else (value,)
    if not values or not all(isinstance(each, NUMBERS) for each in values):
        raise InputError(f"value must be a number, not {value!r}.")
    require_choice(("constant", "edge"), mode=mode)
    for name, end in (("side", side), ("truncate", truncate or "right")):
        if end not in ("left", "right"):
            raise InputError(f"{name} must be 'left' or 'right', not {end!r}.")
    if width is not None and widths is not None:
        raise InputError("give width (one fixed width) or widths (a list to choose from).")
    axes = axes if isinstance(axes, tuple) else (axes,)
    if not axes or not all(isinstance(a, Integral) for a in axes) or len(set(axes)) < len(axes):
        raise InputError(f"axes must be one or more different integers, not {axes!r}.")
    _for_each_axis("value", value, axes)
    rules = tuple(
        _rule(step, widths if fixed is None else fixed, limit, truncate is not None)
        for step, fixed, limit in zip(
            _for_each_axis("multiple", multiple, axes),
            _for_each_axis("width", width, axes),
            _for_each_axis("max_length", max_length, axes),
            strict=True,
        )
    )
    # NaN is always the one object: two would make equal recipes differ.
    *outer, last = (
        np.nan if v != v else v.item() if isinstance(v, np.generic) else v for v in values
    )
    ends = side == "left", rules, axes, truncate == "left"
    return Pad(Padding(last, *ends, batch_first, _dtype(dtype), mode == "edge", tuple(outer)))


def _dtype(given: Any) -> torch.dtype | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise InputError(f"dtype must be a torch dtype or its name, like 'int64', not {given!r}.")
    return dtype


def _rule(multiple: Any, widths: Any, max_length: Any, truncate: bool) -> WidthRule:
    rule = WidthRule.checked(multiple, widths, max_length)
    if not truncate or max_length is not None:
        return rule
    if rule.widths is None:
        raise InputError("truncate needs a length to cut to: add max_length, width or widths.")
    return rule._replace(max_length=rule.widths[-1])


def _for_each_axis(name: str, option: Any, axes: tuple[int, ...]) -> tuple[Any, ...]:
    if not isinstance(option, tuple):
        return (option,) * len(axes)
    if len(option) != len(axes):
        raise InputError(f"{name} takes one number, or one for each of axes {axes}, not {option}.")
    return option


def _hashable(option: Any) -> Any:
    return tuple(option) if isinstance(option, Iterable) and not isinstance(option, str) else option


PAD = cast(Pad, pad(None, value=0).recipe)
PAD8 = cast(Pad, pad(None, multiple=8).recipe)
PAD2D = cast(Pad, pad(None, axes=(0, 1)).recipe)
PAD2D8 = cast(Pad, pad(None, axes=(0, 1), multiple=(1, 8)).recipe)


# Its options are not keyword-only, since Python calls such a function by a slower path.
def track_mask(input: Any, invert: bool = False, dtype: torch.dtype | str | None = None) -> Wrapped:
    """The mask of a padded field: bool `(B, Tmax)`, True on real data.

    Args:
        input: A wrapped field, whose layout it follows. A bare array follows the field of the
            sample that pads that same array, and is otherwise taken as `pad(input)`.
        invert: Make it True on padding instead.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the field is wrapped in a recipe of your own, or it is
            unclear which field a bare array belongs to.

    Examples:
        >>> from lightning_collate import collate, pad
        >>> collate([track_mask(pad(x, side="left")) for x in ([0, 0], [7])]).tolist()
        [[True, True], [False, True]]
    """
    if invert or dtype:
        return wrap(input, with_options(_MASK, invert, dtype))
    wrapped = Wrapped()  # `wrap`, without its call: this runs for every sample
    wrapped.obj, wrapped.recipe = input, _MASK
    return wrapped


def track_mask8(
    input: Any, *, invert: bool = False, dtype: torch.dtype | str | None = None
) -> Wrapped:
    """The mask of `pad8(input)`: bool `(B, T8)`, True on real data.

    Args:
        input: An array `(T, *)`.
        invert: Make it True on padding instead.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the value is `None`.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask8([1, 2, 3])]).int().tolist()
        [[1, 1, 1, 0, 0, 0, 0, 0]]
    """
    return wrap(input, with_options(_MASK8, invert, dtype) if invert or dtype else _MASK8)


def track_mask2d(
    input: Any, *, invert: bool = False, dtype: torch.dtype | str | None = None
) -> Wrapped:
    """The mask of `pad2d(input)`: bool `(B, Nmax, Mmax)`, True on real data.

    Args:
        input: An array `(N, M, *)`.
        invert: Make it True on padding instead.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: an array lacks the two axes.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask2d([[1, 2]]), track_mask2d([[3], [4]])]).int().tolist()
        [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    """
    return wrap(input, with_options(_MASK2D, invert, dtype) if invert or dtype else _MASK2D)


def track_mask2d8(
    input: Any, *, invert: bool = False, dtype: torch.dtype | str | None = None
) -> Wrapped:
    """The mask of `pad2d8(input)`: bool `(B, Nmax, M8)`, True on real data.

    Args:
        input: An array `(N, M, *)`.
        invert: Make it True on padding instead.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: an array lacks the two axes.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_mask2d8([[1, 2]])]).int().tolist()
        [[[1, 1, 0, 0, 0, 0, 0, 0]]]
    """
    return wrap(input, with_options(_MASK2D8, invert, dtype) if invert or dtype else _MASK2D8)


def track_batch(input: Any, *, dtype: torch.dtype | str | None = None) -> Wrapped:
    """Which sample each step belongs to: int64 `(sum of T,)`, or `(B, Tmax)` with -1 on padding.

    Args:
        input: A wrapped field, whose layout it follows. A bare array is taken as `chain(input)`.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_batch([5, 6]), track_batch([]), track_batch([7])]).tolist()
        [0, 0, 2]
    """
    return wrap(
        input, with_options(TRACKERS["batch"], False, dtype) if dtype else TRACKERS["batch"]
    )


def track_lengths(input: Any, *, dtype: torch.dtype | str | None = None) -> Wrapped:
    """The lengths: int64 `(B,)` on the CPU, or `(B, axes)` for a field padded on several axes.

    Args:
        input: An array `(T, *)`, or a wrapped field, whose truncation it follows.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the field is wrapped in a recipe of your own.

    Examples:
        >>> from lightning_collate import collate, pad
        >>> collate([track_lengths(pad(x, max_length=2)) for x in ([1, 2, 3], [4])]).tolist()
        [2, 1]
    """
    return wrap(
        input, with_options(TRACKERS["lengths"], False, dtype) if dtype else TRACKERS["lengths"]
    )


def track_offsets(input: Any, *, dtype: torch.dtype | str | None = None) -> Wrapped:
    """Cumulative lengths from 0: int32 `(B + 1,)`, the `cu_seqlens` of attention kernels.

    Args:
        input: An array `(T, *)`, or a wrapped field, whose truncation it follows.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_offsets([1, 2, 3]), track_offsets([4, 5])]).tolist()
        [0, 3, 5]
    """
    return wrap(
        input, with_options(TRACKERS["offsets"], False, dtype) if dtype else TRACKERS["offsets"]
    )


def track_positions(input: Any, *, dtype: torch.dtype | str | None = None) -> Wrapped:
    """Each step's position in its sample: int64 `(sum of T,)`, or `(B, Tmax)` with 0 on padding.

    Args:
        input: A wrapped field, whose layout it follows. A bare array is taken as `chain(input)`.
        dtype: Convert it to this type.

    Raises:
        CollateError: On collating: the field is padded on several axes, or is wrapped in a recipe
            of your own.

    Examples:
        >>> from lightning_collate import collate
        >>> collate([track_positions([1, 2, 3]), track_positions([4, 5])]).tolist()
        [0, 1, 2, 0, 1]
    """
    return wrap(
        input, with_options(TRACKERS["positions"], False, dtype) if dtype else TRACKERS["positions"]
    )


@lru_cache(maxsize=64)
def with_options(tracker: Tracker, invert: bool = False, dtype: Any = None) -> Tracker:
    if invert and tracker.kind != "mask":
        raise InputError(f"invert is for a mask, not for {tracker.kind}.")
    return replace(tracker, invert=bool(invert), dtype=_dtype(dtype))


_MASK, _MASK8, _MASK2D, _MASK2D8 = (
    Tracker("mask", layout, is_bare=True) for layout in (PAD, PAD8, PAD2D, PAD2D8)
)
_CHAINED = {
    kind: Tracker(kind, CHAIN, is_bare=True)
    for kind in ("batch", "lengths", "offsets", "positions")
}
TRACKERS = {"mask": _MASK, **_CHAINED}
