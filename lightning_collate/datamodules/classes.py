"""What the DataModules that classify have in common: one class a sample, or any number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_collate.datamodules.sizes import read_each
from lightning_collate.errors import InputError
from lightning_collate.readers.records import Record
from lightning_collate.storage.labels import RecordLabels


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
