"""Carries a batch out of a worker in one piece.

Each tensor that torch sends costs a file descriptor and about a millisecond. Here small batches
travel as bytes in the pipe, and large ones in a single shared buffer.
"""

import io
import math
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from lightning_collate.loading.torch_internals import pin_memory, shared_bytes

PIPE_BYTES = 256 * 1024  # past this, shared memory is the faster way
SMALL_TENSOR_BYTES = 8 * 1024
ALIGNMENT = 64


class _TensorPickler(ForkingPickler):
    """Pickles the structure and sets plain CPU tensors aside; others go torch's way."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is not torch.Tensor or not _is_plain(obj):
            return None
        if id(obj) not in self._numbers:  # a tensor used twice arrives as one tensor
            self._numbers[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self._numbers[id(obj)]


class Parcel:
    """A batch, packed in a worker. `finish` is applied to it on arrival."""

    def __init__(self, batch: Any, finish: Callable[[Any], Any] | None = None) -> None:
        self._finish = finish
        file = io.BytesIO()
        pickler = _TensorPickler(file)
        pickler.dump(batch)
        self._structure = file.getvalue()
        self._places: list[tuple[int, torch.dtype, tuple[int, ...]]] = []
        size = 0
        for tensor in pickler.tensors:
            self._places.append((size, tensor.dtype, tuple(tensor.shape)))
            size += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        self._buffer: bytearray | torch.Tensor = (
            bytearray(size) if size <= PIPE_BYTES else shared_bytes(size)
        )
        for view, tensor in zip(self._views(), pickler.tensors, strict=True):
            if tensor.dtype == torch.uint8:  # NumPy separates an image's channels twice as fast
                view.numpy()[...] = tensor.numpy()
            else:
                view.copy_(tensor)

    def open(self) -> Any:
        unpickler = _TensorUnpickler(io.BytesIO(self._structure))
        unpickler.tensors = self._views()
        if isinstance(self._buffer, torch.Tensor):
            # Labels that a metric keeps must not hold on to the images and their descriptor.
            unpickler.tensors = [
                view.clone() if view.nbytes <= SMALL_TENSOR_BYTES else view
                for view in unpickler.tensors
            ]
        batch = unpickler.load()
        return self._finish(batch) if self._finish else batch

    def pin_memory(self) -> Any:
        """Called by torch's pinning thread, which so does the unpacking too."""
        return pinned(self.open())

    def _views(self) -> list[torch.Tensor]:
        # Each gets a storage of its own, so that saving one does not save the whole batch.
        buffer = self._buffer.numpy() if isinstance(self._buffer, torch.Tensor) else self._buffer
        views = []
        for offset, dtype, shape in self._places:
            count = math.prod(shape)
            if count:
                flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
                views.append(flat.view(shape))
            else:
                views.append(torch.empty(shape, dtype=dtype))
        return views


class _TensorUnpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, pid: int) -> torch.Tensor:
        return self.tensors[pid]


def pinned(batch: Any) -> Any:
    # Older torch overlooks a NamedTuple's own method, and would pin a shared tensor twice.
    return batch.pin_memory() if hasattr(batch, "pin_memory") else pin_memory(batch)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        # `default_collate` stacks straight into shared memory; a second copy would gain nothing.
        and not (tensor.nbytes > PIPE_BYTES and _fills_shared_storage(tensor))
    )


def _fills_shared_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_shared() and tensor.nbytes == tensor.untyped_storage().nbytes()
