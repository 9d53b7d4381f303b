"""An image classifier, for mixed and plain batches alike."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from lightning_collate.errors import InputError
from lightning_collate.models.base import Classifier


class ImageClassifier(Classifier):
    """`architecture` is `small_cnn` or a torchvision classifier; `weights` names its weights."""

    def __init__(
        self,
        *,
        num_classes: int,
        in_channels: int = 3,
        architecture: str = "small_cnn",
        weights: str | None = None,
        width: int = 32,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        **optimizer: Any,
    ) -> None:
        super().__init__(num_classes, label_smoothing, **optimizer)
        self.needs_colour = architecture != "small_cnn"
        if self.needs_colour:
            self.network = _from_torchvision(architecture, weights, num_classes)
        else:
            self.network = _small_cnn(in_channels, width, dropout, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        if self.needs_colour:
            images = images.expand(-1, 3, -1, -1)
        logits = self.network(images.to(memory_format=torch.channels_last))
        return logits if isinstance(logits, Tensor) else logits[0]  # Inception has side outputs


def convolution(inputs: int, outputs: int, stride: int = 1, pool: bool = False) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        # Pooling first leaves a quarter of the values to normalise.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _small_cnn(channels: int, width: int, dropout: float, classes: int) -> nn.Module:
    return nn.Sequential(
        convolution(channels, width, pool=True),
        convolution(width, 2 * width),
        convolution(2 * width, 2 * width, pool=True),
        convolution(2 * width, 4 * width),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(4 * width * 3 * 3, classes),
    )


def _from_torchvision(name: str, weights: str | None, classes: int) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise InputError(
            f"model.architecture must be small_cnn or a torchvision classifier such as resnet18, "
            f"not {name!r}"
        )
    network = torchvision.models.get_model(name, num_classes=classes)
    if weights is not None:
        load_pretrained(network, name, weights)
    return network


def load_pretrained(network: nn.Module, architecture: str, weights: str) -> None:
    """Load all but the head, into a network that is built alike with or without `weights`."""
    known = torchvision.models.get_model_weights(architecture).__members__
    if weights not in known:
        raise InputError(f"model.weights must be one of {', '.join(known)}, not {weights!r}")
    try:
        pretrained = torchvision.models.get_model(architecture, weights=weights).state_dict()
    except OSError as error:
        raise InputError(f"cannot download the weights of {architecture}: {error}") from error
    own = network.state_dict()
    fitting = {k: v for k, v in pretrained.items() if k in own and v.shape == own[k].shape}
    network.load_state_dict(fitting, strict=False)
