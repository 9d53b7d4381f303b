"""Taking apart a batch of `(x, y)` samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import describe
from lightning_collate.core.columns import Columns
from lightning_collate.core.errors import Field
from lightning_collate.core.stacking import stack_values


def split_pairs(batch: Sequence[Any], field: Field) -> tuple[Any, Any]:
    """All the xs and all the ys. From `Columns`, these are its two columns."""
    if isinstance(batch, Columns) and len(batch.columns) == 2:
        return batch.columns[0], batch.columns[1]
    if not (set(map(type, batch)) <= {tuple, list} and set(map(len, batch)) == {2}):
        for row, sample in enumerate(batch):
            is_sequence = isinstance(sample, (tuple, list))
            if not is_sequence or len(sample) != 2:
                found = f"{len(sample)} items" if is_sequence else describe(sample)
                raise field.error(
                    f"{field.sample(row)} is {found}, not an (x, y) pair. Return pairs from the "
                    "Dataset, or use collate."
                )
    xs, ys = zip(*batch, strict=True)
    return xs, ys


def integer_labels(labels: Any, field: Field) -> Tensor:
    """Class numbers -> int64 `(B, *)`."""
    if isinstance(labels, np.ndarray) and labels.dtype == np.int64:
        return torch.from_numpy(labels)
    stacked = stack_values(list(labels), field)
    if not isinstance(stacked, Tensor):
        raise field.error(f"{field.sample(0)} has the label {labels[0]!r}. Number the classes.")
    integers = stacked.long()
    if stacked.is_floating_point() and (changed := (integers != stacked).nonzero()).numel():
        row = int(changed[0, 0])
        raise field.error(
            f"{field.sample(row)} has the label {labels[row]}, which is not a class number. For "
            "other targets use collate with (pack(x), y)."
        )
    return integers
