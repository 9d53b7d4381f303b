"""A digest of data held in memory, so that a resume notices when it has changed."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lightning_collate.core.recipes import Wrapped


def fingerprint(dataset: Any) -> str | None:
    """`None` for a Dataset that loads its samples: reading them all could take hours."""
    content = _content(dataset)
    if content is None:
        return None
    digest = hashlib.blake2b(digest_size=16)
    for part in _parts(content):
        digest.update(part)
    return digest.hexdigest()


def input_keys(dataset: Any) -> np.ndarray:
    """A number a sample. In a list of `(input, ...)` tuples, equal inputs get the same."""
    inputs = (Wrapped, torch.Tensor, np.ndarray, list, str)
    if type(dataset) not in (list, tuple):
        return np.arange(len(dataset))
    numbers: dict[Any, int] = {}
    keys = []
    for index, sample in enumerate(dataset):
        comparable = isinstance(sample, tuple) and isinstance(sample[0], inputs)
        keys.append(numbers.setdefault(fingerprint([sample[0]]) if comparable else index, index))
    return np.array(keys)


def _content(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        return _content(dataset.dataset), np.asarray(dataset.indices)
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    return dataset if type(dataset) in (list, tuple) else None


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Wrapped):
        yield from _parts(value.obj)
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        yield str(list(value.shape)).encode()
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield str(list(value.shape)).encode() + value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode() + b","
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _parts(item)
