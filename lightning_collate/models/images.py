"""An image classifier, for mixed and plain batches alike."""

from functools import partial

import torch
import torchvision
from torch import Tensor, nn

from lightning_collate.errors import InputError, require_count
from lightning_collate.models import base

WIDTH = 32


class ImageClassifier(base.Classifier):
    """Classifies images, with a small CNN or one of torchvision's classifiers.

    `forward` takes floats `(B, C, H, W)` and gives logits `(B, num_classes)`. It trains on plain or
    mixed targets. `MixUpDataModule.data_info` supplies the first two arguments.

    Args:
        num_classes: The number of classes.
        in_channels: The images' channels. For torchvision's networks, grey is repeated three times.
        architecture: `"small_cnn"`, or the name of a torchvision classifier, such as `"resnet18"`.
        weights: torchvision's name of the pretrained weights to download, such as `"DEFAULT"`.
        width: The channels of `small_cnn`'s first layer.
        dropout: The dropout rate before the last layer. A torchvision network also keeps its own.
        label_smoothing: The share of each training target that is spread over all classes.
        multi_label: Targets are a 0 or 1 for each class. The DataModule's `data_info` supplies it.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.002.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50; the config's is 10.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.

    Raises:
        InputError: If an option is out of range or names nothing known.
        TypeError: If an option does not exist. The message suggests the nearest.

    Example:
        >>> ImageClassifier(num_classes=10, in_channels=1)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        *,
        num_classes: int,
        in_channels: int = 3,
        architecture: str = "small_cnn",
        weights: str | None = None,
        width: int = WIDTH,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        multi_label: bool = False,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
    ) -> None:
        super().__init__(label_smoothing, multi_label, lr, weight_decay, warmup_steps, decay_epochs)
        require_count(width=width)
        base.require_number(at_most=1, dropout=dropout)
        self.needs_colour = architecture != "small_cnn"
        if self.needs_colour:
            self.network = _from_torchvision(architecture, weights, num_classes)
            base.warn_if_set("width", width, WIDTH, f"on {architecture}")
            # A hook, not a layer: the state dict keeps torchvision's keys.
            *_, head = (m for m in self.network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
            head.register_forward_pre_hook(partial(_drop_inputs, dropout))
        else:
            refuse_weights(architecture, weights)
            self.network = _small_cnn(in_channels, width, dropout, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        if self.needs_colour:
            images = images.expand(-1, 3, -1, -1)
        logits = self.network(images.to(self.dtype, memory_format=torch.channels_last))
        return logits if isinstance(logits, Tensor) else logits[0]  # Inception has side outputs


class GridMeans(nn.Module):
    """`nn.AdaptiveAvgPool2d(cells)` as a matrix product.

    On MPS, torch's layer needs sizes that `cells` divides. On CUDA, it is not deterministic.
    """

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, maps: Tensor) -> Tensor:
        """`(B, C, H, W)` -> `(B, C, cells, cells)`."""
        rows, columns = (self._shares(size, maps.device) for size in maps.shape[2:])
        shares = torch.kron(rows, columns).to(maps.dtype)  # (cells * cells, H * W)
        means = shares @ maps.flatten(2).transpose(1, 2)
        return means.transpose(1, 2).unflatten(2, (self.cells, self.cells))

    def _shares(self, size: int, device: torch.device) -> Tensor:
        """`(cells, size)`: each cell averages the places that it overlaps."""
        cell = torch.arange(self.cells, device=device)[:, None]
        place = torch.arange(size, device=device)
        starts_before_end = place * self.cells < (cell + 1) * size
        overlaps = (starts_before_end & ((place + 1) * self.cells > cell * size)).float()
        return overlaps / overlaps.sum(dim=1, keepdim=True)


def refuse_weights(architecture: str, weights: str | None) -> None:
    if weights is not None:
        raise InputError(f"model.weights needs a torchvision architecture: {architecture} has none")


def _drop_inputs(rate: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.dropout(inputs[0], rate, layer.training)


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
        GridMeans(3),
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
    """Copy in each pretrained tensor that fits, which leaves out a head for other classes."""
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
