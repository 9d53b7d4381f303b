"""Makes the batch for one step of a plan, in a worker or in the main process."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from lightning_collate.core.collator import NoSamplesError, RowWatch
from lightning_collate.core.errors import naming_samples
from lightning_collate.core.sequences import pad_and_pack, pad_batch
from lightning_collate.errors import InputError
from lightning_collate.loading.datasets import wrapped_datasets
from lightning_collate.loading.seeding import derive_seed, globals_restored, seed_globals
from lightning_collate.loading.steps import Step


@dataclass(frozen=True)
class Staged:
    """A collator in two stages. `finish` runs in the main process, so a compact form travels."""

    collate: Callable[[Any], Any]
    finish: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        return self.finish(self.collate(samples))

    def deliver(self, batch: Any, step: Step) -> Any:
        """Runs last, after any pinning, in the thread that asked for the batch."""
        return batch


class Rearranged(NamedTuple):
    """A batch whose rows are these samples of the Dataset."""

    batch: Any
    indices: list[int]
    is_filler: bool = False


def finished(finish: Callable[[Any], Any], made: Any) -> Any:
    return made._replace(batch=finish(made.batch)) if type(made) is Rearranged else finish(made)


class BatchMaker:
    """A pure function of the step: its result is the same in any process."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.finish: Callable[[Any], Any] | None = None
        if isinstance(collate_fn, Staged):
            self.finish, collate_fn = partial(finished, collate_fn.finish), collate_fn.collate
        self.collate_fn = collate_fn
        function = collate_fn.func if isinstance(collate_fn, partial) else collate_fn
        # Seeding would take longer than making such a batch.
        is_fixed = vars(type(dataset)).get("draws_nothing", False)
        self.may_draw = not is_fixed and type(dataset) not in (list, tuple)
        self._draws_nothing = is_fixed and function in (pad_batch, pad_and_pack)

    def __call__(self, step: Step) -> Any:
        """The batch; or `Rearranged`, if its rows are not the step's samples in their order."""
        if self._draws_nothing:
            with naming_samples(step.indices):
                return self.collate_fn(self.dataset.__getitems__(step.indices))
        with globals_restored():
            try:
                batch, rows = self._collate(step)
            except NoSamplesError:
                return self._filler(step)
        return batch if rows is None else Rearranged(batch, step.indices[rows].tolist())

    def _collate(self, step: Step) -> tuple[Any, list[int] | None]:
        if step.draws is not None and self.may_draw:
            samples = _fetch_one_by_one(self.dataset, step, step.draws)
        else:
            seed_globals(derive_seed(step.seed, "fetch"))
            samples = _fetch(self.dataset, step.indices.tolist(), step)
        torch.default_generator.manual_seed(step.seed)
        with naming_samples(step.indices), RowWatch(samples) as watch:
            return self.collate_fn(samples), watch.rows()

    def _filler(self, step: Step) -> "Rearranged":
        """A rank must have a batch for each step, or the others would wait for it."""
        count, first = len(self.dataset), int(step.indices[0])
        size = min(len(step.indices), 2)  # BatchNorm needs two.
        for start in range(first + 1, first + count + 1, size):
            indices = np.arange(start, start + size) % count
            with suppress(NoSamplesError):
                batch, rows = self._collate(step._replace(indices=indices, draws=None))
                return Rearranged(batch, indices[rows or slice(None)].tolist(), is_filler=True)
        raise InputError("every sample of the Dataset is None")

    def set_epoch(self, epoch: int) -> None:
        for receiver in (*_epoch_receivers(self.dataset), self.collate_fn):
            if hasattr(receiver, "set_epoch"):
                receiver.set_epoch(epoch)


def _epoch_receivers(dataset: Any) -> Iterator[Any]:
    """Looks inside a Subset, ConcatDataset, StackDataset, or a wrapper that is named like them."""
    if hasattr(dataset, "set_epoch"):
        yield dataset
        return
    for part in wrapped_datasets(dataset):
        yield from _epoch_receivers(part)


def _fetch(dataset: Dataset[Any], indices: list[int], step: Step) -> Any:
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        return _fetch(dataset.dataset, [dataset.indices[index] for index in indices], step)
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)  # type: ignore[attr-defined]
    if type(dataset) in (list, tuple):
        return [dataset[index] for index in indices]
    samples = []
    seen: dict[int, int] = {}
    for index in indices:
        seen[index] = seen.get(index, 0) + 1
        # Only torch is seeded for each sample: NumPy and Python cost ten times as much to seed.
        torch.default_generator.manual_seed(derive_seed(step.sample_seed, index, seen[index]))
        samples.append(dataset[index])
    return samples


def _fetch_one_by_one(dataset: Dataset[Any], step: Step, draws: np.ndarray) -> list[Any]:
    """All generators are seeded for each sample, so that its batch mates do not matter."""
    samples = []
    for index, draw in zip(step.indices.tolist(), draws.tolist(), strict=True):
        seed_globals(derive_seed(step.sample_seed, draw))
        samples.append(dataset[index])
    return samples
