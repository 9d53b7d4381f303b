"""What a DataModule gives its loaders, so that they need not know it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Handover:
    """What the training loaders of one DataModule pass on, as each call makes a new one.

    Attributes:
        state: A checkpoint's, which the next loader that a Trainer trains on goes on from.
        loader: The one that a Trainer last trained on.
    """

    state: dict[str, Any] | None = None
    loader: Any = None

    def take(self, loader: Any) -> dict[str, Any] | None:
        """Make `loader` the one that is trained on, and return the state that waits for it."""
        state, self.state, self.loader = self.state, None, loader
        return state


@dataclass(frozen=True)
class LoaderContext:
    """
    Attributes:
        data_identity: What must be unchanged for a run to resume. It is empty outside training.
        on_batch: Called with the loader and each of its batches.
        handover: Shared by all loaders of the DataModule.
        info: What a model may need to know of the split, such as its reference texts.
    """

    data_identity: dict[str, Any]
    on_batch: Callable[[Any, Any], None]
    handover: Handover
    info: Mapping[str, Any]
