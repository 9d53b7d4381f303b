"""From samples to a batch."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Renamed(ModuleType):
    """A module's earlier name, by which a stored `Collator` or wrapped sample is unpickled."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for these
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.{_NOW[self.__name__]}"), name)


_NOW = {
    f"{__name__}.padding": "kernels",
    f"{__name__}.widths": "kernels",
    f"{__name__}.trackers": "wrappers",
}
sys.modules.update({name: _Renamed(name) for name in _NOW})
