"""Reads one value for each sample of a Dataset: a column, or the result of a function."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Subset

from lightning_collate.core.recipes import Wrapped
from lightning_collate.datamodules.sizes import StreamedSamples, read_each
from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.loading.mixture import Mixture

# A key, an attribute or a position in the sample; or a function of the sample.
Column = str | int | Callable[[Any], Any]
Option = Literal["sizes", "labels", "weights", "loss_counts"]
IGNORED_LABEL = -100  # as in `cross_entropy`


def read_values(dataset: Any, column: Column | Sequence[Column], option: Option) -> np.ndarray:
    """The values of `option`, `(N,)`; for several columns, `(N, columns)`.

    Where a column holds sequences, its `sizes` are their lengths, and its `loss_counts` their
    entries other than -100.
    """
    if callable(column):
        return _as_array(read_each(dataset, column), option)
    if not isinstance(column, str | int):
        return np.stack([read_values(dataset, each, option) for each in column], axis=1)
    if isinstance(dataset, Mixture):
        return np.concatenate([read_values(d, column, option) for d in dataset.sources if len(d)])
    if isinstance(dataset, StreamedSamples) and option == "sizes":
        with suppress(AttributeError, LookupError, TypeError):  # else the long way, which says why
            values = [sample[column] for sample in dataset]
            if set(map(type, values)) <= {list, np.ndarray, torch.Tensor}:
                return np.fromiter(map(len, values), np.int64, len(values))
    if isinstance(dataset, Subset) and _is_arrow_column(dataset.dataset, column, option):
        return _through_arrow(dataset.dataset, str(column), option)[np.asarray(dataset.indices)]
    if _is_arrow_column(dataset, column, option):
        return _through_arrow(dataset, str(column), option)
    return _as_array(read_each(dataset, lambda sample: _value(sample, column, option)), option)


def _as_array(values: list[Any], option: Option) -> np.ndarray:
    missing = next((index for index, value in enumerate(values) if value is None), None)
    if missing is not None:
        raise InputError(f"{option}: sample {missing} has no value")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{option} must give as many numbers for every sample") from None


def _value(sample: Any, column: str | int, option: Option) -> Any:
    try:
        if isinstance(column, str) and not isinstance(sample, Mapping):
            value: Any = getattr(sample, column)
        else:
            value = sample[column]
    except (AttributeError, LookupError, TypeError):
        hint = did_you_mean(str(column), map(str, sample)) if isinstance(sample, Mapping) else ""
        raise InputError(f"{option}={column!r}: the samples have no such column{hint}") from None
    while isinstance(value, Wrapped):
        value = value.obj
    has_axes = getattr(value, "ndim", 0) > 0
    if not (has_axes or isinstance(value, list | tuple)):
        return value.item() if hasattr(value, "item") else value
    if option not in ("sizes", "loss_counts"):
        raise InputError(f"{option}={column!r} holds sequences; give a function that picks a value")
    return len(value) if option == "sizes" else int((np.asarray(value) != IGNORED_LABEL).sum())


def _is_arrow_column(dataset: Any, column: str | int, option: Option) -> bool:
    """Whether a Hugging Face table stores the column as its samples have it."""
    if not hasattr(dataset, "with_format") or column not in dataset.column_names:
        return False
    if dataset.format["type"] != "custom":
        return True
    # A transform may drop a column, which is then read as stored, or change it.
    stored = dataset.with_format(None)
    made = read_each(dataset, lambda sample: sample, count=min(len(dataset), 64))
    return all(
        column not in sample or _value(sample, column, option) == _value(stored[n], column, option)
        for n, sample in enumerate(made)
    )


def _through_arrow(dataset: Any, name: str, option: Option) -> np.ndarray:
    stored = dataset.data.column(name)
    # The rows of a shuffled, filtered or split table. The public way to apply them copies the
    # column row by row, which takes a hundred times as long.
    chosen = dataset._indices  # noqa: SLF001
    rows = np.arange(len(dataset)) if chosen is None else chosen.column(0).to_numpy()
    is_valid = stored.is_valid().to_numpy()
    if not is_valid[rows].all():
        raise InputError(f"{option}={name!r}: sample {is_valid[rows].argmin()} has no value")
    values = np.concatenate([_chunk_values(c.drop_null(), name, option) for c in stored.chunks])
    return values[(is_valid.cumsum() - 1)[rows]]


def _chunk_values(chunk: Any, name: str, option: Option) -> np.ndarray:
    if not hasattr(chunk, "flatten"):
        return chunk.to_numpy(zero_copy_only=False)
    if option not in ("sizes", "loss_counts") or not hasattr(chunk, "value_lengths"):
        raise InputError(f"{option}={name!r} holds {chunk.type}; give a function of the sample")
    lengths = chunk.value_lengths().to_numpy()
    if option == "sizes":
        return lengths
    ignored = np.flatnonzero(chunk.flatten().to_numpy(zero_copy_only=False) == IGNORED_LABEL)
    return lengths - np.diff(ignored.searchsorted(np.append(0, lengths.cumsum())))
