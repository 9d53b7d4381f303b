"""A callback that puts the predictions of all ranks back in input order."""

import copy
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from lightning_collate.core.collator import RowWatch
from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError
from lightning_collate.loading.seeding import globals_restored, seed_globals
from lightning_collate.training.link import current_batch_info

PROBED_SAMPLES = 8


class GatherPredictions(Callback):
    """After `Trainer.predict`, `predictions[i]` is sample `i`'s, on the CPU and on every rank.

    `predict_step` returns a tensor, array or list with one entry a sample, or a dict or tuple of
    those. A sample that `skip_none` has left out has `None`.

    Raises:
        InputError: If a step returns another number of entries than it had samples, or a collate
            function sorts its samples where we cannot see it.

    >>> gather = GatherPredictions()  # then Trainer(callbacks=[gather]).predict(model, datamodule)
    >>> gather.predictions
    []
    """

    def __init__(self) -> None:
        self.predictions: list[Any] = []
        self._own: list[tuple[int, Any]] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._own = []
        if len(trainer.num_predict_batches) > 1:
            raise InputError("GatherPredictions takes one loader: predict on each set in turn")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        info = current_batch_info(trainer)
        if info is None:
            raise InputError("GatherPredictions needs one of our DataModules, or a PlannedLoader")
        if not self._own:
            _require_known_order(trainer.predict_dataloaders)
        if not info.is_filler:
            rows = _rows(move_data_to_device(outputs, torch.device("cpu")), len(info.indices))
            self._own += zip(info.indices, rows, strict=True)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        found = dict(from_all_ranks([(index, (index, row)) for index, row in self._own]))
        # A sample that the collator has left out keeps its place.
        count = getattr(
            getattr(_loader_in(trainer.predict_dataloaders), "plan", None), "sample_count", None
        )
        has_gaps = (
            count is not None
            and trainer.limit_predict_batches == 1.0
            and isinstance(trainer.limit_predict_batches, float)
        )
        self.predictions = list(map(found.get, range(count or 0)) if has_gaps else found.values())
        self._own = []


def _loader_in(loaders: Any) -> Any:
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    return loaders[0] if isinstance(loaders, list | tuple) else loaders


def _require_known_order(loaders: Any) -> None:
    """Collates pairs in both orders. A function that gives the same rows for both sorts them."""
    loader = _loader_in(loaders)
    plan = getattr(loader, "plan", None)
    function = getattr(loader, "collate_fn", None) or getattr(plan, "collate_fn", None)
    if plan is None or function is None or not _is_users(function):
        return
    with globals_restored():
        spread = range(0, count := getattr(plan, "sample_count", 0), count // PROBED_SAMPLES + 1)
        samples = getattr(plan, "head", None) or [loader.dataset[index] for index in spread]

        def tensors(pair: list[Any]) -> list[torch.Tensor]:
            seed_globals(0)
            found: list[torch.Tensor] = []
            with RowWatch(given := copy.deepcopy(pair)) as watch:
                apply_to_collection(function(given), torch.Tensor, found.append, allow_frozen=True)
            return found if watch.rows() is None else []

        for a, b in pairwise([each for each in samples[:PROBED_SAMPLES] if each is not None]):
            for one, *others in zip(*map(tensors, ([a, b], [b, a], [a, a], [b, b])), strict=False):
                if 2 in one.shape[:2] and [one.equal(each) for each in others] == [
                    True,
                    False,
                    False,
                ]:
                    raise InputError(
                        "the collate function sorts its samples, so its predictions cannot be put "
                        "in order: sort the list in place, with batch.sort(...), or use "
                        "Collator(..., sort_by=...)"
                    )


def _is_users(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    return not getattr(function, "__module__", "").startswith(("lightning_collate.", "torch."))


def _rows(outputs: Any, count: int) -> list[Any]:
    if isinstance(outputs, Mapping):
        columns = _rows(tuple(outputs.values()), count)
        return [dict(zip(outputs, row, strict=True)) for row in columns]
    if isinstance(outputs, tuple):
        return list(zip(*(_rows(column, count) for column in outputs), strict=True))
    try:
        rows = list(outputs)
    except TypeError:
        rows = []
    if len(rows) != count:
        raise InputError(f"predict_step returned {len(rows)} entries for {count} samples")
    # A view would carry its whole batch to the other ranks.
    return [row.clone() if isinstance(row, torch.Tensor) else row for row in rows]
