"""Memory for large batches, used again once nothing refers to the batch that it held.

The system clears each new page before it hands it over, which takes longer than filling it.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SMALLEST_BYTES = 2**20  # the allocator keeps smaller blocks by itself
_spare: deque[np.ndarray] = deque(maxlen=3)


def recycled(shape: Sequence[int], dtype: type[np.generic]) -> Tensor:
    """An uninitialised CPU tensor."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALLEST_BYTES:
        return torch.from_numpy(np.empty(shape, dtype))
    block = _block_for(size)
    array = block[:size].view(dtype).reshape(shape)
    # The tensor's storage holds `array`, and every view of the tensor holds that storage.
    weakref.finalize(array, _spare.append, block).atexit = False
    return torch.from_numpy(array)


def _block_for(size: int) -> np.ndarray:
    with suppress(IndexError):  # the pinning thread may take the last one
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if size <= len(block) <= 2 * size:
                return block
            _spare.append(block)
    return np.empty(size, np.uint8)
