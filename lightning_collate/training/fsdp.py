"""Under FSDP, a unit's weights are whole only during its own forward pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

Result = TypeVar("Result")


def keep_in_root_unit(trainer: Trainer, model: nn.Module, parts: Sequence[nn.Module]) -> None:
    """Stops the wrapping policy from making a unit of these parts, or of one with tied weights."""
    if not isinstance(trainer.strategy, FSDPStrategy):
        return
    if not callable(policy := trainer.strategy.kwargs.get("auto_wrap_policy")):
        return
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    tied = (m for m in model.modules() if any(uses[id(p)] > 1 for p in m.parameters(recurse=False)))
    inner = {*parts, *tied}
    kept = {module for module in model.modules() if not inner.isdisjoint(module.modules())}

    def wraps(module: nn.Module, recurse: bool, **sizes: Any) -> bool:
        return (recurse or module not in kept) and policy(module=module, recurse=recurse, **sizes)

    trainer.strategy.kwargs["auto_wrap_policy"] = wraps


def within_forward(trainer: Trainer, work: Callable[[], Result]) -> Result:
    """Runs `work` as the root's forward pass, outside which FSDP has no whole weights."""
    module, root = trainer.lightning_module, trainer.strategy.model
    with trainer.precision_plugin.forward_context():
        if not isinstance(trainer.strategy, FSDPStrategy) or root is None or root is module:
            return work()

        def forward() -> None:
            del module.forward
            results.append(work())

        results: list[Result] = []
        module.forward = forward  # type: ignore[method-assign]
        with torch.no_grad():
            root()
        return results[0]
