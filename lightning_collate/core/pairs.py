"""Taking apart a batch of `(x, y)` samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_collate.core.arrays import describe, first_fraction
from lightning_collate.core.columns import Columns
from lightning_collate.core.errors import Field
from lightning_collate.core.stacking import stack_values


def split_pairs(batch: Sequence[Any], field: Field) -> tuple[Any, Any]:
    """All the xs and all the ys. From `Columns`, these are its two columns."""
    if type(batch) is Columns and len(batch.columns) == 2:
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


def integer_labels(labels: Any, field: Field) -> Tensor:
    """Class numbers -> int64 `(B, *)`."""
    if isinstance(labels, np.ndarray) and labels.dtype == np.int64:
        return torch.from_numpy(labels)
    stacked = stack_values(list(labels), field)
    if not isinstance(stacked, Tensor):
        raise field.error(f"{field.sample(0)} has the label {labels[0]!r}. Number the classes.")
    if (row := first_fraction(stacked)) is not None:
        raise field.error(
            f"{field.sample(row)} has the label {labels[row]}, which is not a class number. For "
            "other targets use collate with (pack(x), y)."
        )
    return stacked.long()
