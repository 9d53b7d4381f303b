"""A store that lies in memory, for data that is to leave no copy on disk."""

from collections import defaultdict
from typing import Any

import numpy as np

from lightning_collate.storage.flat import Store, StoreWriter


class MemoryStore(Store):
    def __init__(self, arrays: dict[str, np.ndarray], layouts: dict[str, Any]) -> None:
        self.arrays, self.layouts = arrays, layouts

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.arrays, self.layouts)

    def array(self, name: str) -> np.ndarray:
        return self.arrays[name]


class MemoryWriter(StoreWriter):
    def __init__(self) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self._chunks: dict[str, list[np.ndarray]] = defaultdict(list)

    def append(self, name: str, values: np.ndarray) -> None:
        _, shape = self.layouts.setdefault(name, [values.dtype.str, [0, *values.shape[1:]]])
        shape[0] += len(values)
        self._chunks[name].append(values)

    def written(self) -> Store:
        arrays = {name: np.concatenate(chunks) for name, chunks in self._chunks.items()}
        return MemoryStore(arrays, self.layouts)
