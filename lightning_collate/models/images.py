"""An image classifier, for mixed and plain batches alike."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_collate.core.image_preprocessing import differences
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.models import base
from lightning_collate.models.networks import build_network
from lightning_collate.models.pretrained import (
    WeightFile,
    find_model,
    is_path,
    load_fitting,
    read_weights,
    warn_of_assumption,
)
from lightning_collate.models.vision import Blueprint, VisionModel, refuse_weights, write_onnx

SIDE_OUTPUTS = ("aux1.", "aux2.", "AuxLogits.")  # GoogLeNet's and Inception's, which have no loss
WIDTH = 32
LOADERS = {
    "train": "train_dataloader",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
MOST_OUTLIERS = 0.1  # as a share of a batch; noise and random erasing make some


class ImageClassifier(VisionModel, base.Classifier):
    """Classifies images, with a small CNN or a model of torchvision or timm.

    `forward` takes floats `(B, C, H, W)` and gives logits `(B, num_classes)`. It trains on plain or
    mixed targets. `MixUpDataModule.data_info` supplies the first two arguments. That DataModule
    follows `image_preprocessing`: the size, crop, mean and std that the weights expect.

    Args:
        num_classes: The number of classes.
        in_channels: The images' channels. Other networks than `small_cnn` repeat grey three times.
        architecture: `"small_cnn"`; a torchvision classifier, such as `"resnet18"`; or a timm
            model, such as `"timm/resnet18.a1_in1k"`, whose tag also names its weights.
        weights: The name of published weights to download, such as `"DEFAULT"`; or a local file.
        freeze_backbone: Train only the last layer.
        backbone_lr: The highest learning rate of all other layers, in place of `lr`.
        width: The channels of `small_cnn`'s first layer.
        dropout: The dropout rate before the last layer. A network also keeps its own.
        label_smoothing: The share of each training target that is spread over all classes.
        multi_label: Targets are a 0 or 1 for each class. The DataModule's `data_info` supplies it.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.002.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50; the config's is 10.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.
        restored: A checkpoint supplies it, so that `weights` are not read again.

    Raises:
        InputError: If an option is out of range or names nothing known, or `weights` do not fit.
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
        weights: str | Path | None = None,
        freeze_backbone: bool = False,
        backbone_lr: float | None = None,
        width: int = WIDTH,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        multi_label: bool = False,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
        restored: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(label_smoothing, multi_label, lr, weight_decay, warmup_steps, decay_epochs)
        require_count(width=width)
        base.require_number(at_most=1, dropout=dropout)
        self.set_up_backbone(freeze_backbone, backbone_lr)
        self.needs_colour = architecture != "small_cnn"
        self._small_cnn: Any = {"in_channels": in_channels, "width": width, "dropout": dropout}
        self._classes, self._dropout, self._checked = num_classes, dropout, set[Any]()
        self._published: Any = None
        if self.needs_colour:
            known = torchvision.models.list_models(torchvision.models)
            self._published = find_model(architecture, known, "small_cnn")
            base.warn_if_set("width", width, WIDTH, f"on {architecture}")
        named = str(weights) if weights else self._published and self._published.tag
        origin, tensors = (restored, None) if restored is not None else self._start(named)
        self.build_for(origin.get("pretrained"))
        self.image_preprocessing = origin.get("preprocessing")
        if self._fixed_size and not self.image_preprocessing:
            self.image_preprocessing = {"size": self._fixed_size}
        if tensors is not None:
            heads = (*(f"{name}." for name in self._heads()), *SIDE_OUTPUTS)
            source = named if is_path(named) else f"{self._published.name}.{self.pretrained}"
            load_fitting(self.network, tensors, heads, source)
        elif restored is None:
            self.remember_random_start()

    def forward(self, images: Tensor) -> Tensor:
        if self._fixed_size not in (None, size := list(images.shape[2:])):
            raise InputError(
                f"{self._published.name} takes only images of {self._fixed_size}, not {size}: "
                f"unset {Setting('image_size')}, and let the transforms crop to that size"
            )
        if self.needs_colour:
            images = images.expand(-1, 3, -1, -1)
        logits = self.network(images.to(self.dtype, memory_format=torch.channels_last))
        if isinstance(logits, Tensor):
            return logits
        # GoogLeNet and Inception have side outputs, for whose gradients DDP would wait.
        return logits[0] + sum(0 * side.sum() for side in logits[1:] if side is not None)

    def export(self, folder: str | Path, datamodule: Any) -> list[Path]:
        """Writes `weights.pt`, `model.json`, `network.py` and, with the onnx extra, `model.onnx`.

        Args:
            folder: Where to write them.
            datamodule: The one that the model was trained with. It names the classes.
        """
        if hasattr(datamodule, "follow_model"):
            datamodule.follow_model(self)
        preprocessing, onnx = datamodule.image_preprocessing, Path(folder, "model.onnx")
        if "transforms" in preprocessing or preprocessing["mean"] is None:
            message = "model.json only names your own transforms: repeat them where the model runs"
            warnings.warn(message, stacklevel=2)
        channels = 3 if self.needs_colour else self._small_cnn["in_channels"]
        shape = (channels, *preprocessing["size"])
        facts = {"classes": datamodule.classes, "multi_label": self.multi_label}
        facts |= {"input_shape": shape, "preprocessing": preprocessing}
        files = self.write_export(Path(folder), self.blueprint, facts)
        onnx.unlink(missing_ok=True)
        write_onnx(self, shape, onnx)
        return [*files, onnx]

    def backbone_parameters(self) -> list[nn.Parameter]:
        heads = tuple(f"{name}." for name in self._heads())
        return [p for name, p in self.network.named_parameters() if not name.startswith(heads)]

    def build_for(self, pretrained: str | None) -> None:
        self.pretrained = pretrained
        blueprint = Blueprint("own", "small_cnn", {"num_classes": self._classes} | self._small_cnn)
        self._fixed_size = self._published and self._published.fixed_size(pretrained)
        if self._published:
            blueprint = Blueprint(*self._published.blueprint(pretrained, self._classes))
        if blueprint == getattr(self, "blueprint", None):
            return
        self.blueprint, self.network = blueprint, build_network(*blueprint).to(self.device)
        for head in self._heads().values() if self._published else ():
            # A hook, not a layer: the state dict keeps the library's keys.
            head.register_forward_pre_hook(partial(_drop_inputs, self._dropout))
        for name, parameter in self.network.named_parameters() if pretrained else ():
            parameter.requires_grad &= not name.startswith(SIDE_OUTPUTS)  # or DDP would wait for it
        self.finish_network()

    def on_train_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        stage, images = self.trainer.state.stage, batch[0] if isinstance(batch, Sequence) else None
        if self.image_preprocessing and stage not in self._checked and isinstance(images, Tensor):
            self._checked.add(stage)
            _warn_of_other_images(images, self.image_preprocessing, self.trainer)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def _heads(self) -> dict[str, nn.Module]:
        """The last layer, by its name. A distilled timm model has two."""
        if self.blueprint.library == "timm":
            found = self.network.get_classifier()
        else:
            *_, found = (m for m in self.network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        heads = found if isinstance(found, tuple) else (found,)
        return {name: module for name, module in self.network.named_modules() if module in heads}

    def _start(self, weights: str | None) -> tuple[dict[str, Any], Mapping[str, Tensor] | None]:
        """What a checkpoint keeps as `restored`, and the tensors to start from."""
        if not weights:
            return {}, None
        if is_path(weights):
            file = read_weights(weights)
            return _origin_of(file, self._published), file.tensors
        if self._published is None:
            refuse_weights("small_cnn", weights)
        name = self._published.weights_named(weights)
        origin = {"pretrained": name, "preprocessing": self._published.preprocessing(name)}
        return origin, self._published.download(name)


def _origin_of(file: WeightFile, published: Any) -> dict[str, Any]:
    name = published and published.weights_in(file.path, file.pretrained)
    if file.is_ours or file.preprocessing or published is None:
        return {"pretrained": name, "preprocessing": file.preprocessing}
    if name is None:
        name = published.default_weights()
        warn_of_assumption(file, published.name)
    return {"pretrained": name, "preprocessing": published.preprocessing(name)}


def _drop_inputs(rate: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.dropout(inputs[0], rate, layer.training)


def _warn_of_other_images(images: Tensor, expected: Mapping[str, Any], trainer: Trainer) -> None:
    """A DataModule of ours says what it does. Of other loaders, only the batch tells."""
    loaders: list[Any] = []
    used = getattr(trainer, LOADERS.get(trainer.state.stage or "", "val_dataloaders"))
    apply_to_collection(used, DataLoader, loaders.append)
    context = getattr(next(iter(loaders), None), "context", None)
    stated = getattr(context, "info", {}).get("image_preprocessing")
    given = stated or {"size": list(images.shape[2:])}
    if found := differences(given, expected):
        advice = "model.image_preprocessing says what they expect"
        if stated:
            advice = "call datamodule.follow_model(model) before you make the loaders"
        warnings.warn(
            f"the images differ from what the weights had: {found}; {advice}", stacklevel=2
        )
    if given.get("mean") is None and "mean" in expected and _is_off_scale(images, expected):
        warnings.warn(
            f"the images range from {images.min():.2f} to {images.max():.2f}, so they seem not "
            f"to be normalised with the weights' mean {expected['mean']} and std {expected['std']}",
            stacklevel=2,
        )


def _is_off_scale(images: Tensor, expected: Mapping[str, Any]) -> bool:
    mean, std = (torch.tensor(expected[key], dtype=torch.float32) for key in ("mean", "std"))
    black, white = float((-mean / std).min()), float(((1 - mean) / std).max())
    outliers = float(((images < black - 0.1) | (images > white + 0.1)).float().mean())
    low, high = float(images.min()), float(images.max())
    # From 0 to 1, or from -1 to 1, where the weights had a wider range.
    is_narrow = high <= 1.01 and (low >= -0.01 > black or low >= -1.01 and black < -1.5)
    return outliers > MOST_OUTLIERS or is_narrow
