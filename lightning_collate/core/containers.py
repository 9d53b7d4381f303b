"""Opening the containers that samples are made of, and building others like them."""

import copy
import dataclasses
from collections.abc import Callable, Container, Mapping, MutableMapping, MutableSequence, Sequence
from functools import lru_cache
from operator import countOf
from typing import Any

import numpy as np
from torch import Tensor

from lightning_collate.core.arrays import NUMBERS, describe
from lightning_collate.core.errors import MAX_DEPTH, Field
from lightning_collate.core.kernels import ColumnBatch

# For each key of a container: its values across the samples, and where they come from.
FieldsByKey = dict[Any, tuple[Sequence[Any], Field]]


class _AnyKey:
    def __contains__(self, key: object) -> bool:
        return True


ANY_KEY = _AnyKey()


def _family(kind: type) -> str | None:
    """How values of this type are opened: "mapping", "dataclass", "sequence", or not at all."""
    if issubclass(kind, (Tensor, np.ndarray, int, float, str, bytes)):
        return None
    if issubclass(kind, (dict, Mapping)):
        return "mapping"
    if dataclasses.is_dataclass(kind):
        return "dataclass"
    return "sequence" if issubclass(kind, Sequence) else None


# Cached: checks against abstract base classes are slow.
family: Callable[[type], str | None] = lru_cache(maxsize=256)(_family)


def parts_of(container: Any) -> Mapping[Any, Any]:
    """The parts of one container, by key, attribute name or position."""
    if isinstance(container, Mapping):
        return container
    if dataclasses.is_dataclass(container):
        return {f.name: getattr(container, f.name) for f in dataclasses.fields(container)}
    return dict(zip(_names(container), container, strict=True))


def transpose(containers: Sequence[Any], field: Field, optional: Container[str]) -> FieldsByKey:
    """One container a sample -> one list of values a key. An `optional` one may be missing."""
    first, count = containers[0], len(containers)
    # Plain dicts of one size have equal keys unless a lookup fails. A defaultdict's never does,
    # so other mappings take the slow path.
    if not optional and countOf(map(type, containers), dict) == count == countOf(
        map(len, containers), len(first)
    ):
        try:
            return {key: ([each[key] for each in containers], field.child(key)) for key in first}
        except KeyError:
            pass
    kind = family(type(first))
    if any(family(other) != kind for other in set(map(type, containers))):
        row = next(i for i, other in enumerate(containers) if family(type(other)) != kind)
        if containers[row] is None:
            raise field.is_none(row)
        raise field.error(
            f"{field.sample(0)} is {describe(first)} but {field.sample(row)} is "
            f"{describe(containers[row])}. Give every sample the same structure."
        )
    if kind == "sequence":
        return _transpose_sequences(containers, field)
    if kind == "dataclass":
        return transpose([parts_of(each) for each in containers], field, optional)
    return _transpose_mappings(containers, field, optional)


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of `like`'s type, where `default_collate` would give one; tuples give lists."""
    if type(like) is dict:
        return parts
    if family(type(like)) == "dataclass":
        clone = copy.copy(like)  # not __init__: its checks are written for one sample
        for name, value in parts.items():
            object.__setattr__(clone, name, value)
        return clone
    plain = parts if isinstance(like, Mapping) else list(parts.values())
    if isinstance(like, tuple):
        return type(like)(*plain) if hasattr(like, "_fields") else plain
    try:
        if not isinstance(like, (MutableMapping, MutableSequence)):
            return type(like)(plain)
        clone = copy.copy(like)  # keeps the attributes of a subclass
        if isinstance(clone, MutableMapping):
            clone.update(parts)
        else:
            clone.clear()
            clone.extend(plain)
        return clone
    except TypeError:  # such as range, which cannot be built from items
        return plain


def copied(value: Any, field: Field, row: int) -> Any:
    """`value` with its arrays and plain containers copied, so edits never reach the sample."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return np.array(value)
    if not isinstance(value, (MutableMapping, list, tuple)) and family(type(value)) != "dataclass":
        return value
    parts = parts_of(value)
    if parts and field.depth >= MAX_DEPTH:
        raise field.too_deep(row)
    inner = Field(field.path, field.positions, field.depth + 1)
    clone = rebuild(value, {key: copied(part, inner, row) for key, part in parts.items()})
    return tuple(clone) if isinstance(value, tuple) and isinstance(clone, list) else clone


def _names(sequence: Any) -> Sequence[Any]:
    return getattr(sequence, "_fields", None) or range(len(sequence))


def _transpose_sequences(sequences: Sequence[Any], field: Field) -> FieldsByKey:
    size = len(sequences[0])
    if len(set(map(len, sequences))) > 1:
        row = next(i for i, other in enumerate(sequences) if len(other) != size)
        longer = max(sequences[0], sequences[row], key=len)
        fix = "Wrap the field in keep()"
        if isinstance(longer[0], (*NUMBERS, list)):
            fix = "Wrap the field, as a list, in pad() or chain(), name it in a Collator"
        raise field.error(
            f"{field.sample(0)} has {size} items but {field.sample(row)} has "
            f"{len(sequences[row])}. {fix}, or make them equal."
        )
    columns = zip(_names(sequences[0]), zip(*sequences, strict=True), strict=True)
    return {name: (values, field.child(name)) for name, values in columns}


def _transpose_mappings(
    mappings: Sequence[Any], field: Field, optional: Container[str]
) -> FieldsByKey:
    rows_with: dict[Any, list[int]] = {}
    for row, mapping in enumerate(mappings):
        for key in mapping:
            if optional is ANY_KEY or str(key) not in optional or mapping[key] is not None:
                rows_with.setdefault(key, []).append(row)
    parts: FieldsByKey = {}
    for key, rows in rows_with.items():
        if len(rows) < len(mappings) and str(key) not in optional:
            lacking = min(set(range(len(mappings))) - set(rows))
            raise field.child(key).error(
                f"{field.sample(rows[0])} has this key but {field.sample(lacking)} does not. Add "
                "it to every sample, or give its field `optional: True` in a Collator."
            )
        present = field.child(key)
        present.positions = [field.positions[row] for row in rows]
        parts[key] = [mappings[row][key] for row in rows], present
    return parts


def split_pairs(batch: Sequence[Any], field: Field) -> tuple[Any, Any]:
    """All the xs and all the ys. From `ColumnBatch`, these are its two columns."""
    if type(batch) is ColumnBatch and len(batch.columns) == 2:
        return batch.columns[0], batch.columns[1]
    if set(map(type, batch)) == {tuple}:
        try:
            return [x for x, _ in batch], [y for _, y in batch]
        except ValueError:
            pass
    for row, sample in enumerate(batch):
        is_sequence = isinstance(sample, (tuple, list))
        if not is_sequence or len(sample) != 2:
            found = f"{len(sample)} items" if is_sequence else describe(sample)
            raise field.error(
                f"{field.sample(row)} is {found}, not an (x, y) pair. Return pairs from the "
                "Dataset, or use collate."
            )
    return [x for x, _ in batch], [y for _, y in batch]
