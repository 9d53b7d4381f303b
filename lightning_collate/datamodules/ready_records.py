"""A task's ready Datasets of texts or paths, as records."""

import os
from collections.abc import Iterator
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.loading.loader import require_indexable
from lightning_collate.loading.mixture import Mixture
from lightning_collate.readers.records import Record


def _is_text_or_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def needs_encoding(dataset: Any) -> bool:
    if isinstance(dataset, Mixture):
        return any(map(needs_encoding, dataset.sources))
    if hasattr(dataset, "column_names"):  # Hugging Face's
        return True
    first = dataset[0] if hasattr(dataset, "__len__") and len(dataset) else None
    return isinstance(first, Record) or (
        isinstance(first, tuple | list) and _is_text_or_path(first[0])
    )


def records_in(dataset: Any, split: str) -> Iterator[Record]:
    require_indexable(dataset)
    for index in range(len(dataset)):
        sample, where = dataset[index], f"{split} sample {index}"
        if isinstance(sample, Record):
            yield sample._replace(where=sample.where or where)
            continue
        if len(sample) != 2 or not _is_text_or_path(sample[0]):
            raise InputError(f"{where} is not a pair that starts with a text or a Path")
        if not str(sample[0]).strip():
            raise InputError(f"{where} has an empty text: remove it")
        target = sample[1].tolist() if hasattr(sample[1], "tolist") else sample[1]
        yield Record(sample[0], target, where)
