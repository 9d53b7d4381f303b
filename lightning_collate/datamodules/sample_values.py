"""Reads one value for each sample of a Dataset: a column, a function's result, or a class."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tqdm import tqdm

from lightning_collate.core.arrays import Axes, axis_sizes
from lightning_collate.core.collator import skips_none
from lightning_collate.core.errors import Field, naming_samples
from lightning_collate.core.measure import axes_by_key, unwrapped
from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.loading.datasets import by_sample, leaves
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.seeding import globals_restored, seed_globals
from lightning_collate.readers.records import Record
from lightning_collate.storage.labels import RecordLabels

# A key, an attribute or a position in the sample; or a function of the sample.
Column = str | int | Callable[[Any], Any]
Option = Literal["sizes", "labels", "weights", "loss_counts"]
IGNORED_LABEL = -100  # as in `cross_entropy`


class StreamedSamples(list[Any]):
    """Some samples of a stream, which a DataModule's hooks get in place of a Dataset."""


def read_each(dataset: Any, read: Callable[[Any], Any], count: int | None = None) -> list[Any]:
    """`read` of each sample. Seeded, so that ranks agree even where the samples are augmented."""
    if isinstance(dataset, StreamedSamples):
        return list(map(read, dataset[:count]))
    indices = range(len(dataset) if count is None else count)
    with globals_restored():
        seed_globals(0)
        progress = tqdm(indices, "Measuring samples", delay=2, leave=False, disable=None)
        return [read(dataset[index]) for index in progress]


def read_values(
    dataset: Any, column: Column | Sequence[Column], option: Option, collator: Any = None
) -> np.ndarray:
    """The values of `option`, `(N,)`; for several columns or padded axes, `(N, sides)`.

    Where a column holds sequences, its `loss_counts` are their entries other than -100. Its `sizes`
    are their lengths on the axes that its wrapper or `collator` pads, by default the first.
    """
    if callable(column):
        return _read(dataset, column, option, collator)
    if not isinstance(column, str | int):
        return np.column_stack([read_values(dataset, each, option, collator) for each in column])
    if isinstance(dataset, Mixture):
        sources = [source for source in dataset.sources if len(source)]
        return np.concatenate([read_values(each, column, option, collator) for each in sources])
    axes = axes_by_key(collator, str(column)) if option == "sizes" else (0,)
    if axes == (0,) and isinstance(dataset, StreamedSamples) and option == "sizes":
        with suppress(AttributeError, LookupError, TypeError):  # else the long way, which says why
            values = [sample[column] for sample in dataset]
            if set(map(type, values)) <= {list, np.ndarray, torch.Tensor}:
                return np.fromiter(map(len, values), np.int64, len(values))
    elif axes == (0,):
        found = leaves(dataset, unchanged=True)
        if all(_is_arrow_column(leaf.dataset, column, option) for leaf in found):
            return np.asarray(by_sample(found, partial(_through_arrow, name=column, option=option)))
    read = partial(_value, column=column, option=option, axes=axes)
    return _read(dataset, read, option, collator)


def _read(dataset: Any, read: Callable[[Any], Any], option: Option, collator: Any) -> np.ndarray:
    if not skips_none(collator):
        return _as_array(read_each(dataset, read), option)
    values = read_each(dataset, lambda sample: ... if sample is None else read(sample))
    nothing = np.zeros_like(next((value for value in values if value is not ...), 0))
    return _as_array([nothing if value is ... else value for value in values], option)


def _as_array(values: list[Any], option: Option) -> np.ndarray:
    missing = next((index for index, value in enumerate(values) if value is None), None)
    if missing is not None:
        raise InputError(f"{option}: sample {missing} has no value")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{option} must give as many numbers for every sample") from None


def _value(sample: Any, column: str | int, option: Option, axes: Axes = (0,)) -> Any:
    sample, axes = unwrapped(sample, axes)
    try:
        if isinstance(column, str) and not isinstance(sample, Mapping):
            value: Any = getattr(sample, column)
        else:
            value = sample[column]
    except (AttributeError, LookupError, TypeError):
        hint = did_you_mean(str(column), map(str, sample)) if isinstance(sample, Mapping) else ""
        raise InputError(f"{option}={column!r}: the samples have no such column{hint}") from None
    value, axes = unwrapped(value, axes)
    has_axes = getattr(value, "ndim", 0) > 0
    if not (has_axes or isinstance(value, list | tuple)):
        return value.item() if hasattr(value, "item") else value
    if option not in ("sizes", "loss_counts"):
        raise InputError(f"{option}={column!r} holds sequences; give a function that picks a value")
    if option == "loss_counts":
        return int((np.asarray(value) != IGNORED_LABEL).sum())
    if axes == (0,):
        return len(value)
    with naming_samples(lambda _: "a sample"):
        lengths = axis_sizes([value], Field(str(column), [0]), axes)[0].tolist()
    return lengths if len(lengths) > 1 else lengths[0]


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


def _through_arrow(dataset: Any, name: Any, option: Option) -> np.ndarray:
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


def class_labels(record: Record, multi_label: bool | str) -> RecordLabels:
    is_list = isinstance(record.target, list | tuple | set)
    if multi_label:
        return sorted(map(str, record.target)) if is_list else [str(record.target)]
    if is_list and len(record.target) != 1:
        raise InputError(f"{record.where} has a list of labels: set multi_label=True")
    return str(record.target)


def ready_labels(dataset: Any, multi_label: bool | str) -> Sequence[int]:
    """A class for each ready sample, to split and balance by. Of several, the rarest."""
    if not multi_label:
        return read_each(dataset, lambda sample: int(sample[1]))
    flags = np.array(read_each(dataset, lambda sample: _flags(sample[1])))
    counts = np.where(flags, flags.sum(axis=0), len(flags) + 1)
    return np.where(flags.any(axis=1), counts.argmin(axis=1), flags.shape[1]).tolist()


def flagged_classes(datasets: Mapping[str, Any]) -> dict[str, list[str]]:
    """The classes of ready Datasets whose labels are a 0 or 1 for each class."""
    return {"classes": list(map(str, range(len(_flags(next(iter(datasets.values()))[0][1])))))}


def _flags(label: Any) -> np.ndarray:
    if np.ndim(label) != 1 or not (hasattr(label, "shape") and np.isin(label, (0, 1)).all()):
        raise InputError("with multi_label, a ready label is a tensor with a 0 or 1 for each class")
    return np.asarray(label) > 0
