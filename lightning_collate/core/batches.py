"""The batch types. NamedTuples, since those survive workers, pinning and device moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class PackedBatch(NamedTuple):
    """`(sequences, labels)`; the int64 labels `(B,)` are in the order of the samples."""

    sequences: PackedSequence
    labels: Tensor


class Seq2SeqBatch(NamedTuple):
    """`((X, Y), Y)`: int64, batch first and right-padded. Both Ys are one tensor."""

    inputs: tuple[Tensor, Tensor]
    targets: Tensor

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Seq2SeqBatch":
        """With `move` applied to each tensor, and to Y only once."""
        x, y = map(move, self.inputs)
        return Seq2SeqBatch((x, y), y if self.targets is self.inputs[1] else move(self.targets))

    def pin_memory(self) -> "Seq2SeqBatch":
        return self.moved(lambda tensor: tensor.pin_memory())


class MixedTargets(NamedTuple):
    """`lam` is the share of `y`: a float, or float32 `(B,)` when each sample has its own."""

    y: Tensor
    y_partner: Tensor
    lam: float | Tensor


class MixedBatch(NamedTuple):
    """`(mixed, (y, y_partner, lam))`, or `(mixed, soft targets (B, classes))`."""

    images: Tensor
    targets: MixedTargets | Tensor


class DetectionBatch(NamedTuple):
    """`(list of images, list of target dicts)`, as torchvision's detectors take them."""

    images: list[Tensor]
    targets: list[dict[str, Any]]
