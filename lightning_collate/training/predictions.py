"""A callback that puts the predictions of all ranks back in input order."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError
from lightning_collate.training.link import current_batch_info


class GatherPredictions(Callback):
    """After `Trainer.predict`, `predictions[i]` is sample `i`'s, on the CPU and on every rank.

    `predict_step` returns a tensor, array or list with one entry a sample, or a dict or tuple of
    those.

    Raises:
        InputError: If a step returns another number of entries than it had samples.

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
        if not info.is_filler:
            rows = _rows(move_data_to_device(outputs, torch.device("cpu")), len(info.indices))
            self._own += zip(info.indices, rows, strict=True)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.predictions = from_all_ranks(self._own)
        self._own = []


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
