"""Which samples belong together: equal content, near-equal text, copies of a photo, a group."""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_collate.core.recipes import Wrapped
from lightning_collate.loading.datasets import leaves
from lightning_collate.readers.layout import SPLIT_WORDS
from lightning_collate.readers.tables.names import BOOKKEEPING, ROLES, words
from lightning_collate.storage.fingerprint import content_bytes, value_digest

AUGMENTED_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{8,}\.\w+")  # as Roboflow names them
NOT_INPUTS = {*BOOKKEEPING, *ROLES["label"]}


def input_key(value: Any) -> bytes:
    """Equal for equal inputs. Case and spacing do not count, and a file counts by its bytes."""
    return _hashed(_folded(value) if isinstance(value, str) else value)


def input_keys(value: Any) -> tuple[bytes, bytes]:
    """The `input_key`, and one that texts share if only punctuation parts them, as do copies.

    >>> [input_keys(text)[1] == input_key("dont go") for text in ("Don't go!", "don't go on")]
    [True, False]
    """
    if not isinstance(value, str):
        key = _hashed(value)
        return key, isinstance(value, Path) and _original_of(value) or key
    text = _folded(value)
    bare = " ".join(_punctuation().sub(" ", text.replace("'", "").replace("’", "")).split())
    key = _hashed(text)
    return key, key if bare in ("", text) else _hashed(bare)


def linked(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """One number for the rows that either array ties together, at any remove: their least key.

    >>> linked(np.array([7, 3, 3, 9]), np.array([0, 0, 1, 2])).tolist()
    [3, 3, 3, 9]
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, key = np.unique(keys, return_inverse=True)
    _, first, other = np.unique(others, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(key), bool), (key, key[first][other])), (len(names),) * 2)
    joined = connected_components(links, directed=False)[1]
    return names[np.unique(joined, return_index=True)[1]][joined[key]]


def dataset_keys(dataset: Any, similar: bool) -> np.ndarray:
    """A number for each sample of a ready Dataset, from its input if that lies in memory.

    Any other sample has its index, since loading them all could take hours. Without `similar`,
    only the first items of a list of tuples are compared, and exactly.
    """
    keys = np.arange(len(dataset), dtype=np.uint64)
    if not similar and type(dataset) not in (list, tuple):
        return keys
    for leaf in leaves(dataset, unchanged=True):
        found = list(map(_sample_key if similar else _tuple_key, _inputs_in(leaf.dataset)))
        for place, index in zip(leaf.places, leaf.indices, strict=True) if found else []:
            if key := found[index]:
                keys[place] = int.from_bytes(key[:8], "little")
    return keys


def _inputs_in(dataset: Any) -> Iterable[Any]:
    if type(dataset) in (list, tuple) or isinstance(dataset, torch.Tensor | np.ndarray):
        return dataset
    if type(dataset) is TensorDataset:
        return dataset.tensors[0]
    if hasattr(dataset, "column_names"):  # Hugging Face's, whose images then stay undecoded.
        tables = dataset.with_format("arrow").iter(1000)
        return (row for table in tables for row in table.to_pylist())
    if hasattr(dataset, "loader") and len(getattr(dataset, "samples", ())) == len(dataset):
        return (Path(file) for file, _ in dataset.samples)  # torchvision's ImageFolder
    return ()


def _tuple_key(sample: Any) -> bytes | None:
    kinds = (Wrapped, torch.Tensor, np.ndarray, list, str)
    is_comparable = isinstance(sample, tuple) and isinstance(sample[0], kinds)
    return value_digest(sample[0]) if is_comparable else None


def _sample_key(sample: Any) -> bytes | None:
    if isinstance(sample, tuple) and sample:
        sample = sample[0]
    if isinstance(sample, Mapping):
        names = [name for name in sample if NOT_INPUTS.isdisjoint(words(str(name))[-1:])]
        parts = [_value_key(sample[name]) for name in names or sample]
        return None if None in parts else _hashed(ascii(sorted(parts)))  # type: ignore[type-var]
    return None if isinstance(sample, int | float) else _value_key(sample)


def _value_key(sample: Any) -> bytes | None:
    if isinstance(sample, str):
        return input_keys(sample)[1]
    if isinstance(sample, PurePath):
        return _original_of(sample) or _hashed(str(sample))
    if type(sample) is list and sample and type(sample[0]) in (int, float):
        return _hashed(ascii(sample))  # Far faster than an item at a time.
    return value_digest(sample)


def _original_of(file: PurePath) -> bytes | None:
    if not (copy := AUGMENTED_COPY.fullmatch(file.name)):
        return None
    # Each class folder may number its photos from 1.
    folder = "" if file.parent.name.lower() in SPLIT_WORDS else file.parent.name
    return _hashed(f"{folder}/{copy[1]}")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hashed(value: Any) -> bytes:
    return hashlib.blake2b(content_bytes(value), digest_size=8).digest()


@functools.cache
def _punctuation() -> re.Pattern[str]:
    """Before a digit it stays, as a sign, a decimal point or an operator."""
    marks = (c for c in map(chr, range(0x10000)) if unicodedata.category(c).startswith("P"))
    return re.compile(rf"[{re.escape(''.join(marks))}](?! ?\d)")
