"""Notices that training has diverged, without waiting for the device at each step."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

# A loss scaler skips a step that overflows float16, and the run often recovers.
SKIPS_ALLOWED = 20


class Divergence:
    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []
        self._in_a_row = 0

    def note(self, outputs: Any) -> None:
        """`outputs` is what a training step returned."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor):
            self._losses.append(_local(loss.detach()))

    def in_losses(self, trainer: Trainer) -> bool:
        """Whether a training loss since the last call was not finite. Waits for the device."""
        allowed = SKIPS_ALLOWED if getattr(trainer.precision_plugin, "scaler", None) else 0
        finite, self._losses = [loss.isfinite().all() for loss in self._losses], []
        for is_finite in torch.stack(finite).tolist() if finite else ():
            self._in_a_row = 0 if is_finite else self._in_a_row + 1
            if self._in_a_row > allowed:
                return True
        return False

    def in_model(self, trainer: Trainer) -> bool:
        """Whether the last step has left a NaN in the weights, or the validation loss."""
        nans = [_local(p.detach()).isnan().any() for p in trainer.lightning_module.parameters()]
        logged = trainer.callback_metrics.items() if trainer.is_global_zero else ()
        losses = [float(value) for name, value in logged if name in ("val/loss", "val_loss")]
        has_nan = bool(nans and torch.stack([nan.to(nans[0].device) for nan in nans]).any())
        return has_nan or not all(map(math.isfinite, losses))


def _local(tensor: Any) -> torch.Tensor:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
