"""Builds Faster, Mask and Keypoint R-CNN by name, and finds the weights that they start from."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from lightning_collate.errors import InputError, Setting
from lightning_collate.models.networks import build_network
from lightning_collate.models.pretrained import (
    TimmModel,
    TorchvisionModel,
    is_path,
    read_weights,
    warn_of_assumption,
)
from lightning_collate.models.vision import BATCH_NORMS, Blueprint, refuse_weights

SMALL_SHORT_SIDE, USUAL_SHORT_SIDE = 240, 800
FROM_A_FILE = "file"
HEADS = ("roi_heads.box_predictor.", "roi_heads.mask_", "roi_heads.keypoint_")
# What torchvision does to a backbone when it is given weights. A test compares the two.
FROZEN_LAYERS = {"resnet50": 5, "mobilenet": 7}  # the first children of `backbone.body`
NO_EPSILON = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn")
EPSILON = 1e-5


def start_of(model: Any, weights: str | None) -> tuple[dict[str, Any], Mapping[str, Tensor] | None]:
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


def torchvision_blueprint(
    name: str, min_sizes: Sequence[int], num_classes: int, masks: bool, num_keypoints: int
) -> Blueprint:
    for kind, option, is_read in (
        ("mask", "masks", masks),
        ("keypoint", "keypoints", num_keypoints),
    ):
        if name.startswith(kind) and not is_read:
            stated = "masks=True" if kind == "mask" else "num_keypoints="
            raise InputError(
                f"{name} trains on {option}: set {Setting(option, True)}, whose data_info gives "
                f"the model {stated}"
            )
        if is_read and not name.startswith(kind):
            advice = f"{kind}rcnn_resnet50_fpn, small and timm models do"
            warnings.warn(f"{name} does not learn the data's {option}; {advice}", stacklevel=4)
    arguments = {"num_classes": num_classes, "weights_backbone": None} | _scaling(min_sizes)
    if name.startswith("keypoint"):
        arguments["num_keypoints"] = num_keypoints
    return Blueprint("torchvision", name, arguments)


def own_blueprint(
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
        raise InputError(
            f"{Setting('architecture', of='model')}: {model.name} takes one image size, so cannot "
            "detect"
        )
    expected = model.preprocessing(tag)
    arguments |= {"image_mean": expected["mean"], "image_std": expected["std"]}
    return Blueprint("own", "timm_rcnn", {"backbone": model.tagged(tag)} | arguments)


def _scaling(min_sizes: Sequence[int]) -> dict[str, Any]:
    return {"min_size": tuple(min_sizes), "max_size": 2 * min_sizes[-1]} if min_sizes else {}


def built_from(blueprint: Blueprint) -> Any:
    if blueprint.architecture != "timm_rcnn":
        return build_network(*blueprint)
    refusal = InputError(
        f"{Setting('architecture', of='model')}: {blueprint.arguments['backbone']} has no four "
        "stages of falling resolution, as a ResNet, an EfficientNet or a ConvNeXt has"
    )
    try:
        network = build_network(*blueprint)
    except (AssertionError, AttributeError, RuntimeError) as error:  # timm's ways to say so
        raise refusal from error
    if len(set(network.backbone.strides)) < 4:
        raise refusal
    return network


def replace_norms(body: nn.Module, kind: type[nn.Module], epsilon: float) -> None:
    """The new layers are blank: the weights, or a checkpoint, are loaded next."""
    layers: dict[str, Any] = dict(body.named_modules())
    for name, norm in layers.items():
        if isinstance(norm, (*BATCH_NORMS, FrozenBatchNorm2d)):
            new: Any = norm if isinstance(norm, kind) else kind(len(norm.weight))
            new.eps = epsilon
            body.set_submodule(name, new.to(norm.weight.device))
