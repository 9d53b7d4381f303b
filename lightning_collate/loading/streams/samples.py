"""Samples of a stream, with what a plan must know of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

# A sample's index holds its shard above these bits, and its place in the shard in them.
POSITION_BITS = 44
PIECE_BITS = 16  # the lowest of them, where a record can give several samples

# Samples -> their allocated widths `(sides, N)`, their sizes summed `(N,)`, and loss counts `(N,)`.
Measure = Callable[[list[Any]], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Samples:
    """`values`, and a column of `facts` for each: its index, source, units, tokens and widths."""

    values: list[Any]
    facts: np.ndarray

    @staticmethod
    def measured(values: list[Any], indices: Any, source: int, measure: Measure) -> "Samples":
        widths, tokens, units = measure(values)
        facts = np.empty((4 + len(widths), len(values)), np.int64)
        facts[0], facts[1], facts[2], facts[3], facts[4:] = indices, source, units, tokens, widths
        return Samples(values, facts)

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        if not (parts := [part for part in parts if part.values]):
            return NO_SAMPLES
        values = list(chain.from_iterable(part.values for part in parts))
        return Samples(values, np.concatenate([part.facts for part in parts], axis=1))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Samples":
        values = self.values
        chosen = values[rows] if isinstance(rows, slice) else [values[n] for n in rows.tolist()]
        return Samples(chosen, self.facts[:, rows])

    @property
    def indices(self) -> np.ndarray:
        return self.facts[0]

    @property
    def sources(self) -> np.ndarray:
        return self.facts[1]

    @property
    def units(self) -> np.ndarray:
        return self.facts[2]

    @property
    def tokens(self) -> np.ndarray:
        return self.facts[3]

    @property
    def widths(self) -> np.ndarray:
        return self.facts[4:]


NO_SAMPLES = Samples([], np.empty((5, 0), np.int64))
