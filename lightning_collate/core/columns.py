"""A batch of samples whose fields are already concatenated, as flat storage gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch


@dataclass
class Chained:
    """Rows of different lengths, end to end: `values` `(sum(lengths), *)`, `lengths` `(B,)`."""

    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        end = self._ends[row]
        return self.values[end - self.lengths[row] : end]


class Columns(Sequence[Any]):
    """A batch held field by field. Any collator can index it by sample; ours read `columns`."""

    def __init__(self, *columns: Chained | np.ndarray) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[i] for i in range(len(self))[row]]
        return tuple(torch.as_tensor(column[row]) for column in self.columns)
