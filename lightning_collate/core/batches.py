"""The batch types. NamedTuples, since those survive workers, pinning and device moves."""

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
