"""Builds Faster, Mask and Keypoint R-CNN by name, starts them from weights, and exports them."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from lightning_collate.errors import InputError
from lightning_collate.models import base
from lightning_collate.models.networks import build_network
from lightning_collate.models.published import TimmModel, TorchvisionModel, find_model
from lightning_collate.models.vision import BATCH_NORMS, Blueprint, VisionModel, refuse_weights
from lightning_collate.models.weight_files import (
    is_path,
    load_fitting,
    read_weights,
    warn_of_assumption,
)

SMALL_SHORT_SIDE, USUAL_SHORT_SIDE = 240, 800
FROM_A_FILE = "file"
HEADS = ("roi_heads.box_predictor.", "roi_heads.mask_", "roi_heads.keypoint_")
# What torchvision does to a backbone when it is given weights. A test compares the two.
FROZEN_LAYERS = {"resnet50": 5, "mobilenet": 7}  # the first children of `backbone.body`
NO_EPSILON = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn")
EPSILON = 1e-5


class RCNNModel(VisionModel):
    """`network` has the keys of the torchvision model of its name."""

    def build_network(
        self,
        architecture: str,
        *,
        num_classes: int,
        masks: bool,
        num_keypoints: int,
        short_side: int,
        min_sizes: Sequence[int],
        weights: str | Path | None,
        restored: Mapping[str, Any] | None,
        dropout: float,
    ) -> None:
        """`min_sizes` are the short sides to train at, ascending; if empty, the network's own."""
        base.require_number(at_most=1, dropout=dropout)
        known = torchvision.models.list_models(include=["fasterrcnn_*", "maskrcnn_*", "keypointr*"])
        model = None if architecture == "small" else find_model(architecture, known, "small")
        named = str(weights) if weights else model and model.tag
        origin, tensors = (restored, None) if restored is not None else _start(model, named)
        pretrained, self.image_preprocessing = origin.get("pretrained"), origin.get("preprocessing")
        heads: Any = {"num_classes": num_classes, "masks": masks, "num_keypoints": num_keypoints}
        if isinstance(model, TorchvisionModel):
            self.blueprint = _torchvision_blueprint(model.name, min_sizes, **heads)
        else:
            self.blueprint = _own_blueprint(model, pretrained, min_sizes, short_side, heads)
        if expected := self.image_preprocessing:
            self.blueprint.arguments.update(image_mean=expected["mean"], image_std=expected["std"])
        self.network = _built(self.blueprint)
        # A hook, not a layer: the state dict keeps torchvision's keys.
        self.network.roi_heads.box_head.register_forward_hook(partial(_drop_outputs, dropout))
        self.network.register_load_state_dict_pre_hook(_rename_wrapped_box_head)
        self._had_weights = bool(weights)
        self.build_for(pretrained)
        if tensors is not None:
            self._load(tensors, named if named and is_path(named) else architecture)
        elif restored is None:
            self.warn_of_frozen_noise()

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Without the feature pyramid, which is new on a classifier's weights."""
        return list(getattr(self.network.backbone, "body", self.network.backbone).parameters())

    def build_for(self, pretrained: str | None) -> None:
        self.pretrained = pretrained
        if self.blueprint.library == "torchvision":
            name, body = self.blueprint.architecture, self.network.backbone.body
            if not name.endswith("_v2"):
                epsilon = 0.0 if name in NO_EPSILON and pretrained == "COCO_V1" else EPSILON
                _replace_norms(body, FrozenBatchNorm2d if pretrained else nn.BatchNorm2d, epsilon)
            frozen = next((n for part, n in FROZEN_LAYERS.items() if part in name), 0)
            for number, layer in enumerate(body.children()):
                layer.requires_grad_(not pretrained or number >= frozen)
        # Batches of a few images would spoil the pretrained statistics.
        self.finish_network(keep_statistics=bool(pretrained) or self._had_weights)

    def export(self, folder: str | Path, datamodule: Any) -> list[Path]:
        """Writes `weights.pt`, `model.json` and `network.py`, which load without this package.

        Args:
            folder: Where to write them.
            datamodule: The one that the model was trained with. It names the classes.
        """
        transform, schema = self.network.transform, datamodule.data_schema
        scaling = {
            "min_size": transform.min_size[-1],
            "max_size": transform.max_size,
            "image_mean": list(transform.image_mean),
            "image_std": list(transform.image_std),
        }
        facts = {"classes": ["__background__", *datamodule.classes]}
        facts |= {key: schema[key] for key in ("category_ids", "keypoint_names") if key in schema}
        inputs = "a list of float32 RGB (3, H, W) from 0 to 1; the network scales and normalises"
        blueprint = self.blueprint._replace(arguments=self.blueprint.arguments | scaling)
        steps = {name.removeprefix("image_"): value for name, value in scaling.items()}
        steps["store_size"] = getattr(datamodule, "store_size", None)
        preprocessing = {"preprocessing": {"input": inputs} | steps}
        return self.write_export(Path(folder), blueprint, facts | preprocessing)

    def plain_tensors(self, plain: nn.Module) -> dict[str, Tensor]:
        tensors = dict(self.network.state_dict())
        for name, norm in self.network.named_modules():
            # A state dict has no place for epsilon, so the scale makes up for the difference.
            if isinstance(norm, FrozenBatchNorm2d) and norm.eps != EPSILON:
                ratio = (norm.running_var + EPSILON) / (norm.running_var + norm.eps)
                tensors[f"{name}.weight"] = norm.weight * ratio.sqrt()
        return tensors

    def _load(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """A whole detector's tensors, or a classifier's for the backbone."""
        if any(key.startswith("rpn.") for key in tensors) or "body" not in dir(
            self.network.backbone
        ):
            return load_fitting(self.network, tensors, HEADS, source)
        body = self.network.backbone.body
        if self.blueprint.library == "torchvision":
            tensors = {key.removeprefix("features."): value for key, value in tensors.items()}
            return load_fitting(body, tensors, ("fc.", "classifier."), source)
        # timm has removed the layers after the last stage.
        kept = {key.partition(".")[0] for key in body.state_dict()}
        removed = {f"{key.partition('.')[0]}." for key in tensors} - {f"{name}." for name in kept}
        return load_fitting(body, tensors, ("head.", *sorted(removed)), source)


def _start(model: Any, weights: str | None) -> tuple[dict[str, Any], Mapping[str, Tensor] | None]:
    """What a checkpoint keeps as `restored`, and the tensors to start from."""
    if not weights:
        return {}, None
    if not is_path(weights):
        if model is None:
            refuse_weights("small", weights)
        name = model.weights_named(weights)
        return {"pretrained": name}, model.download(name)
    file = read_weights(weights)
    # An export of a torchvision detector has the usual epsilon, whichever weights it began as.
    is_plain = isinstance(model, TorchvisionModel) and file.path.name == "weights.pt"
    name = model and model.weights_in(file.path, None if is_plain else file.pretrained)
    stated = file.preprocessing or {}
    scale = {key: stated[key] for key in ("mean", "std")} if "mean" in stated else None
    if isinstance(model, TimmModel) and not (name or scale):
        warn_of_assumption(file, model.name)
    return {"pretrained": name or FROM_A_FILE, "preprocessing": scale}, file.tensors


def _torchvision_blueprint(
    name: str, min_sizes: Sequence[int], num_classes: int, masks: bool, num_keypoints: int
) -> Blueprint:
    for kind, option, is_read in (
        ("mask", "masks", masks),
        ("keypoint", "keypoints", num_keypoints),
    ):
        if name.startswith(kind) and not is_read:
            stated = "masks=True" if kind == "mask" else "num_keypoints="
            raise InputError(
                f"{name} trains on {option}: set datamodule.{option}=true, whose data_info gives "
                f"the model {stated}"
            )
        if is_read and not name.startswith(kind):
            advice = f"{kind}rcnn_resnet50_fpn, small and timm models do"
            warnings.warn(f"{name} does not learn the data's {option}; {advice}", stacklevel=4)
    arguments = {"num_classes": num_classes, "weights_backbone": None} | _scaling(min_sizes)
    if name.startswith("keypoint"):
        arguments["num_keypoints"] = num_keypoints
    return Blueprint("torchvision", name, arguments)


def _own_blueprint(
    model: TimmModel | None,
    pretrained: str | None,
    min_sizes: Sequence[int],
    short_side: int,
    heads: dict[str, Any],
) -> Blueprint:
    largest = SMALL_SHORT_SIDE if model is None else USUAL_SHORT_SIDE
    min_sizes = min_sizes or [min(max(short_side, 64), largest)]
    arguments = heads | _scaling(min_sizes)
    if model is None:
        return Blueprint("own", "small_rcnn", arguments | {"anchor_scale": min_sizes[-1]})
    tag = None if pretrained == FROM_A_FILE else pretrained
    if model.fixed_size(tag):
        raise InputError(f"model.architecture: {model.name} takes one image size, so cannot detect")
    expected = model.preprocessing(tag)
    arguments |= {"image_mean": expected["mean"], "image_std": expected["std"]}
    return Blueprint("own", "timm_rcnn", {"backbone": model.tagged(tag)} | arguments)


def _scaling(min_sizes: Sequence[int]) -> dict[str, Any]:
    return {"min_size": tuple(min_sizes), "max_size": 2 * min_sizes[-1]} if min_sizes else {}


def _built(blueprint: Blueprint) -> Any:
    if blueprint.architecture != "timm_rcnn":
        return build_network(*blueprint)
    refusal = InputError(
        f"model.architecture: {blueprint.arguments['backbone']} has no four stages of falling "
        "resolution, as a ResNet, an EfficientNet or a ConvNeXt has"
    )
    try:
        network = build_network(*blueprint)
    except (AssertionError, AttributeError, RuntimeError) as error:  # timm's ways to say so
        raise refusal from error
    if len(set(network.backbone.strides)) < 4:
        raise refusal
    return network


def _replace_norms(body: nn.Module, kind: type[nn.Module], epsilon: float) -> None:
    """The new layers are blank: the weights, or a checkpoint, are loaded next."""
    layers: dict[str, Any] = dict(body.named_modules())
    for name, norm in layers.items():
        if isinstance(norm, (*BATCH_NORMS, FrozenBatchNorm2d)):
            new: Any = norm if isinstance(norm, kind) else kind(len(norm.weight))
            new.eps = epsilon
            body.set_submodule(name, new.to(norm.weight.device))


def _drop_outputs(rate: float, layer: nn.Module, inputs: Any, features: Tensor) -> Tensor:
    return nn.functional.dropout(features, rate, layer.training)


def _rename_wrapped_box_head(network: Any, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """In older checkpoints, `box_head` is the first of a Sequential that ends in dropout."""
    head = f"{prefix}roi_heads.box_head."
    for name in network.roi_heads.box_head.state_dict():
        if f"{head}0.{name}" in tensors and head + name not in tensors:
            tensors[head + name] = tensors.pop(f"{head}0.{name}")
