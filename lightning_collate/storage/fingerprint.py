"""Digests of data in memory, to notice that it has changed."""

import dataclasses
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lightning_collate.core.recipes import Wrapped
from lightning_collate.files import file_digest
from lightning_collate.loading.identity import EXTENDED
from lightning_collate.readers.records import Notes, Source


def fingerprint(dataset: Any) -> str | None:
    """`None` for a Dataset that loads its samples: reading them all could take hours."""
    content = _content(dataset)
    if content is None:
        return None
    digest, objects = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
    untouched = objects.digest()

    def add_object(value: Any) -> str:
        objects.update(_object_bytes(value) or b"")
        return ""

    for part in _parts(content, add_object):
        digest.update(part)
    if objects.digest() == untouched:
        return digest.hexdigest()
    return f"{digest.hexdigest()}{EXTENDED}{objects.hexdigest()}"  # Paths, images and objects.


def content_bytes(value: Any) -> bytes:
    """Checkpoints hold digests of these bytes, and splits follow them: they must not change."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, Path):
        return file_digest(value).encode()
    if isinstance(value, np.ndarray | torch.Tensor):
        return np.asarray(value).tobytes()
    if isinstance(value, tuple):
        return b"".join(map(content_bytes, value))
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ascii(value).encode()
    return pickle.dumps(value, 5)


def records_digest(source: Source[Any]) -> str:
    """Of records that lie in no file."""
    digest = hashlib.blake2b(digest_size=16)
    for split, record in source.records(Notes()):
        # The cache keeps a file's path, so a copy of it elsewhere is other data.
        path = os.path.abspath(record.input) if isinstance(record.input, Path) else ""
        for part in (split, record.input, record.target, record.extra, path):
            digest.update(hashlib.blake2b(content_bytes(part), digest_size=8).digest())
    return digest.hexdigest()


def settings_digest(settings: Any) -> str:
    """An object that is not plain data counts by its `repr`."""
    return hashlib.blake2b(b"".join(_parts(settings, ascii)), digest_size=16).hexdigest()


def value_digest(value: Any) -> bytes | None:
    """`None` if it holds an object that cannot be compared: it then counts as unique."""
    objects: list[bytes | None] = []

    def add_object(found: Any) -> str:
        objects.append(_object_bytes(found))
        return ""

    plain = b"".join(_parts(value, add_object))
    if None in objects:
        return None
    return hashlib.blake2b(b"".join([plain, *filter(None, objects)]), digest_size=16).digest()


def _object_bytes(value: Any) -> bytes | None:
    """The content of a value that `_parts` does not know, or `None` if that cannot be told."""
    if value is None:
        return b""
    if isinstance(value, PurePath):
        return ascii(str(value)).encode()
    if hasattr(value, "getexif"):  # a PIL image; one from a file is not decoded for this
        name = getattr(value, "filename", "")
        return ascii((name, value.mode, value.size)).encode() + (b"" if name else value.tobytes())
    return value_digest(value.tolist()) if isinstance(value, np.ndarray) else None


def _content(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        return _content(dataset.dataset), np.asarray(dataset.indices)
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    return dataset if type(dataset) in (list, tuple) else None


def _parts(value: Any, other: Callable[[Any], str] = lambda _: "") -> Iterator[bytes]:
    if isinstance(value, Wrapped):
        yield from _parts(value.obj, other)
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        yield str(list(value.shape)).encode()
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield str(list(value.shape)).encode() + value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode() + b","
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])), other)
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, f.name) for f in dataclasses.fields(value)], other)
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _parts(item, other)
    else:
        yield other(value).encode()
