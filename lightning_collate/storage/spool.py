"""Holds records on disk between reading and encoding them, so that memory stays bounded."""

import pickle
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from lightning_collate.readers.records import Record


@dataclass
class Spool(Sequence[Record]):
    """A list of records in a temporary file. A slice of it is read only when used."""

    file: IO[bytes]
    offsets: "array[int]"
    rows: Any = None

    def append(self, record: Record) -> None:
        self.offsets.append(self.offsets[-1] + self.file.write(pickle.dumps(tuple(record))))

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.rows is None else len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self)) if self.rows is None else self.rows
        if isinstance(index, slice):
            return replace(self, rows=rows[index])
        row = rows[index]
        start = self.file.seek(self.offsets[row])
        return Record(*pickle.loads(self.file.read(self.offsets[row + 1] - start)))
