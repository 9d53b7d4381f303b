"""Ends the workers of our loaders when a Trainer's run ends, however it does."""

import weakref
from typing import Any

from lightning.pytorch import Callback, Trainer


class EndWorkers(Callback):
    def __init__(self) -> None:
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]
        for loader in list(self.loaders):
            loader.close()

    on_exception = teardown

    def __reduce__(self) -> tuple[Any, ...]:
        return EndWorkers, ()


def end_with_run(trainer: Trainer, loader: Any) -> None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own = next((each for each in callbacks if isinstance(each, EndWorkers)), None)
    if own is None:
        trainer.callbacks = [*callbacks, own := EndWorkers()]  # type: ignore[attr-defined]
    own.loaders.add(loader)
