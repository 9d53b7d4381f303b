"""Fast, exact batching of variable-size data for PyTorch Lightning."""

import lazy_loader

from lightning_collate import console

# The names in __init__.pyi load on first use: every Hydra app in the environment imports this
# package, through its search-path plugin, and must not pay for importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

console.show_log()
