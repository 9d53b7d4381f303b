"""Samples stored flat: values and offsets in arrays that every worker shares."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_collate.core.arrays import as_tensor, is_array
from lightning_collate.core.errors import Field
from lightning_collate.core.kernels import Chained, chain_rows
from lightning_collate.core.kernels import ColumnBatch as Columns
from lightning_collate.errors import InputError


class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, values: np.ndarray, offsets: np.ndarray) -> None:
        self.values = values
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def text(self, row: int) -> str:
        return self[row].tobytes().decode("utf-8", "surrogateescape")

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets[1:].take(rows) - self.offsets.take(rows)

    def gather(self, rows: np.ndarray) -> Chained:
        starts = self.offsets.take(rows)
        lengths = self.offsets[1:].take(rows) - starts
        ends = lengths.cumsum()
        positions = (starts - ends + lengths).repeat(lengths)
        positions += np.arange(len(positions))
        return Chained(self.values.take(positions, axis=0), lengths)


class Store:
    """A folder of raw arrays, memory-mapped on first use. It pickles as its path."""

    def __init__(self, folder: Path, layouts: dict[str, Any]) -> None:
        self.folder = folder
        self.layouts = layouts
        self._open: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.layouts)

    def array(self, name: str) -> np.ndarray:
        if name not in self._open:
            dtype, shape = self.layouts[name]
            if 0 in shape:  # an empty file cannot be mapped
                self._open[name] = np.empty(shape, dtype)
            else:  # a plain view: indexing the memmap subclass is several times slower
                mapped = np.memmap(self.folder / f"{name}.bin", dtype, "r", shape=tuple(shape))
                self._open[name] = mapped.view(np.ndarray)
        return self._open[name]

    def is_ragged(self, name: str) -> bool:
        return f"{name}.offsets" in self.layouts

    def ragged(self, name: str) -> Ragged:
        return Ragged(self.array(name), self.array(f"{name}.offsets"))


class StoreWriter:
    """Appends to the arrays of a store, so that building one takes bounded memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.layouts: dict[str, Any] = {}

    def append(self, name: str, values: np.ndarray) -> None:
        dtype, shape = self.layouts.setdefault(name, [values.dtype.str, [0, *values.shape[1:]]])
        if len(values) and [dtype, shape[1:]] != [values.dtype.str, list(values.shape[1:])]:
            raise InputError(
                f"the column {name!r} began as {np.dtype(dtype)} with rows of shape {shape[1:]}, "
                f"and goes on as {values.dtype} with {list(values.shape[1:])}"
            )
        shape[0] += len(values)
        with open(self.folder / f"{name}.bin", "ab") as file:
            file.write(np.ascontiguousarray(values).data)

    def append_chained(self, name: str, values: np.ndarray, lengths: Any) -> None:
        if name not in self.layouts:
            self.append(name, values[:0])
            self.append(f"{name}.offsets", np.zeros(1, np.int64))
        written = self.layouts[name][1][0]
        self.append(f"{name}.offsets", written + np.cumsum(lengths, dtype=np.int64))
        self.append(name, values)

    def append_texts(self, name: str, texts: Sequence[str]) -> None:
        encoded = [text.encode("utf-8", "surrogateescape") for text in texts]
        values = np.frombuffer(b"".join(encoded), np.uint8)
        self.append_chained(name, values, [len(text) for text in encoded])

    def append_column(self, name: str, column: Any) -> None:
        """Texts; an array or numbers, with one entry a row; or rows of any lengths."""
        if isinstance(column, Chained):
            self.append_chained(name, column.values, column.lengths)
        elif isinstance(column[0], str):
            self.append_texts(name, column)
        elif isinstance(column, list | tuple) and is_array(column[0]):
            values, lengths = chain_rows(column, Field(name, range(len(column))))
            self.append_chained(name, np.asarray(values), lengths)
        else:
            self.append(name, as_tensor(column, Field(name, [0]), 0).numpy())

    def written(self) -> Store:
        return Store(self.folder, self.layouts)


class StoredSplit(Dataset[Any]):
    """One split of a store: sample `i` is the store's row `rows[i]`."""

    def __init__(self, store: Store, split: str) -> None:
        self.store = store
        self.split = split

    @property
    def rows(self) -> np.ndarray:
        return self.store.array(f"rows.{self.split}")

    def __len__(self) -> int:
        return len(self.rows)


class FlatDataset(StoredSplit):
    """Samples are tuples of the named columns. A batch takes one gather for each."""

    draws_nothing = True  # so the loader need not seed it; a subclass must say so again

    def __init__(self, store: Store, split: str, *fields: str) -> None:
        super().__init__(store, split)
        self.fields = fields

    def __getitem__(self, index: int) -> Any:
        sample = self.__getitems__([index])[0]
        return tuple(field if field.is_floating_point() else field.long() for field in sample)

    def __getitems__(self, indices: Any) -> Columns:
        rows = self.rows.take(indices)
        return Columns(*[self._gather(field, rows) for field in self.fields])

    def lengths(self, field: str) -> np.ndarray:
        return self.store.ragged(field).lengths(self.rows)

    def _gather(self, field: str, rows: np.ndarray) -> Chained | np.ndarray:
        if self.store.is_ragged(field):
            return self.store.ragged(field).gather(rows)
        return self.store.array(field).take(rows, axis=0)


class FlaggedDataset(FlatDataset):
    """For samples with any number of classes: `labels` is a float32 0 or 1 for each class."""

    draws_nothing = True

    def __init__(self, store: Store, split: str, classes: int, *fields: str) -> None:
        super().__init__(store, split, *fields)
        self.classes = classes

    def _gather(self, field: str, rows: np.ndarray) -> Chained | np.ndarray:
        if field == "labels":
            return label_flags(self.store, rows, self.classes)
        return super()._gather(field, rows)


def label_flags(store: Store, rows: np.ndarray, classes: int) -> np.ndarray:
    """float32 `(len(rows), classes)`, 1 where a row has the class."""
    labels, flags = store.ragged("labels").gather(rows), np.zeros((len(rows), classes), np.float32)
    flags[np.arange(len(rows)).repeat(labels.lengths), labels.values] = 1
    return flags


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
