"""The batches of an epoch, held as three arrays."""

from itertools import chain
from typing import NamedTuple

import numpy as np


class Batches(NamedTuple):
    """An epoch's batches: batch `i` holds the samples `order[spans[i, 0] : spans[i, 1]]`.

    Attributes:
        order: Dataset indices `(N,)`.
        widths: The sizes `(sides, N)` of the samples in `order`.
        spans: `(batches, 2)`. After `in_steps`, rank `r` of `n` gets `spans[r::n]`.
        repeats: How many samples at the end of `order` are there for a second time.
    """

    order: np.ndarray
    widths: np.ndarray
    spans: np.ndarray
    repeats: int = 0

    @property
    def first_repeat(self) -> int:
        return len(self.order) - self.repeats

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Each batch's sum of `values`, of which there is one for each place in `order`."""
        return np.diff(np.append(0, values.cumsum())[self.spans])[:, 0]

    def with_members(self, changed: dict[int, list[int]]) -> "Batches":
        """Give some batches other samples, as places in `order`. An emptied batch is removed.

        Those samples are appended to `order`, so the other batches keep their spans.
        """
        if not changed:
            return self
        places = np.fromiter(chain.from_iterable(changed.values()), np.int64)
        counts = np.array([len(members) for members in changed.values()])
        ends, spans = len(self.order) + counts.cumsum(), self.spans.copy()
        spans[list(changed)] = np.stack([ends - counts, ends], axis=1)
        return Batches(
            np.append(self.order, self.order[places]),
            np.append(self.widths, self.widths[:, places], axis=1),
            spans[spans[:, 0] < spans[:, 1]],
        )
