"""Finds the mixture in a DataModule's data, and the source of each training sample."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_collate.errors import InputError, did_you_mean
from lightning_collate.loading.mixture import Mixture
from lightning_collate.readers.files.locate import is_location


def as_mixture(path: Any) -> Mixture | None:
    """A `Mixture`, or the mapping of its arguments that a config gives for one."""
    if isinstance(path, Mixture):
        return path
    if not isinstance(path, Mapping):
        return None
    if "sources" not in path and not any(map(is_location, path.values())):
        return None  # Hugging Face's DatasetDict
    known = inspect.signature(Mixture).parameters
    if unknown := [str(key) for key in path if key not in known]:
        raise InputError(
            f"a mixture has no key {unknown[0]}{did_you_mean(unknown[0], known)}. Write "
            "'datamodule.path={sources:{web:a.jsonl,code:b.jsonl},weights:[3,1]}'"
        )
    arguments: dict[str, Any] = {"sources": None, **path}
    return Mixture(**arguments)


def mixture_in(dataset: Any) -> tuple[Mixture, np.ndarray] | None:
    """The mixture that a Dataset is, or is a Subset of, and the source of each sample."""
    if isinstance(dataset, Mixture):
        return dataset, dataset.source_numbers()
    if isinstance(dataset, Subset):
        found = mixture_in(dataset.dataset)
        return found and (found[0], found[1][np.asarray(dataset.indices, int)])
    inner = getattr(dataset, "datasets", None)
    parts = [*(inner if isinstance(inner, list | tuple) else ()), getattr(dataset, "dataset", None)]
    if any(part is not None and part is not dataset and mixture_in(part) for part in parts):
        raise InputError(
            f"a Mixture inside a {type(dataset).__name__} would lose its shares: wrap its sources"
        )
    return None
