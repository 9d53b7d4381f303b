"""Builds an image network from its description, with random weights.

An export holds a copy of this file, so it imports only torch, torchvision and, if needed, timm.
"""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool


def load_network(folder: str | Path) -> nn.Module:
    """The trained network of an export, ready to predict."""
    described = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
    network = build_network(*(described[key] for key in ("library", "architecture", "arguments")))
    network.load_state_dict(torch.load(Path(folder, "weights.pt"), weights_only=True))
    return network.eval()


def build_network(library: str, architecture: str, arguments: dict[str, Any]) -> Any:
    """`library` is `torchvision`, `timm`, or `own` for a function of this file."""
    if library == "torchvision":
        return torchvision.models.get_model(architecture, **arguments)
    if library == "timm":
        import timm

        return timm.create_model(architecture, **arguments)
    own: dict[str, Any] = {"small_cnn": small_cnn, "small_rcnn": small_rcnn, "timm_rcnn": timm_rcnn}
    return own[architecture](**arguments)


def small_cnn(num_classes: int, in_channels: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        _convolution(in_channels, width, pool=True),
        _convolution(width, 2 * width),
        _convolution(2 * width, 2 * width, pool=True),
        _convolution(2 * width, 4 * width),
        GridMeans(3),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(4 * width * 3 * 3, num_classes),
    )


def small_rcnn(
    num_classes: int, anchor_scale: int, masks: bool, num_keypoints: int, **scaling: Any
) -> nn.Module:
    """An R-CNN that suits a CPU. Its anchors are shares of `anchor_scale`."""
    anchor_sizes = tuple(round(anchor_scale * share) for share in (0.09, 0.2, 0.3, 0.5))
    network = detection.FasterRCNN(
        SmallBackbone(),
        rpn_anchor_generator=AnchorGenerator((anchor_sizes,), ((0.6, 1.0, 1.7),)),
        rpn_pre_nms_top_n_train=600,
        rpn_post_nms_top_n_train=128,
        rpn_pre_nms_top_n_test=600,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=4, sampling_ratio=1),
        box_head=TwoMLPHead(SmallBackbone.out_channels * 4 * 4, 256),
        box_predictor=FastRCNNPredictor(256, num_classes),
        box_batch_size_per_image=96,
        box_positive_fraction=0.5,
        size_divisible=16,
        **scaling,
    )
    _add_heads(network, num_classes if masks else 0, [32] * 2, num_keypoints, [32] * 2, side=7)
    return network


def timm_rcnn(
    backbone: str, num_classes: int, masks: bool, num_keypoints: int, **scaling: Any
) -> nn.Module:
    """torchvision's R-CNN, on a feature pyramid over a timm model."""
    pyramid = TimmPyramid(backbone)
    strides = [*pyramid.strides, 2 * pyramid.strides[-1]]
    anchors = AnchorGenerator([(8 * stride,) for stride in strides], [(0.5, 1, 2)] * len(strides))
    network = detection.FasterRCNN(pyramid, num_classes, rpn_anchor_generator=anchors, **scaling)
    _add_heads(network, num_classes if masks else 0, [256] * 4, num_keypoints, [512] * 8, side=14)
    return network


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
        # Their Kronecker product, (cells * cells, H * W). ONNX has no `torch.kron`.
        shares = (rows[:, None, :, None] * columns[None, :, None, :]).reshape(self.cells**2, -1)
        means = shares.to(maps.dtype) @ maps.flatten(2).transpose(1, 2)
        return means.transpose(1, 2).unflatten(2, (self.cells, self.cells))

    def _shares(self, size: int, device: torch.device) -> Tensor:
        """`(cells, size)`: each cell averages the places that it overlaps."""
        cell = torch.arange(self.cells, device=device)[:, None]
        place = torch.arange(size, device=device)
        starts_before_end = place * self.cells < (cell + 1) * size
        overlaps = (starts_before_end & ((place + 1) * self.cells > cell * size)).float()
        return overlaps / overlaps.sum(dim=1, keepdim=True)


class SmallBackbone(nn.Module):
    out_channels = 64

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _convolution(3, 16, 2),
            _convolution(16, 32, 2),
            _convolution(32, 64, 2),
            _convolution(64, 64),
        )
        self.coarse = nn.Sequential(
            _convolution(64, 64, 2), _convolution(64, 64), _convolution(64, 64)
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine = self.fine(images.contiguous(memory_format=torch.channels_last))
        context = nn.functional.interpolate(self.coarse(fine), size=fine.shape[2:])
        return OrderedDict({"0": fine + context})


class TimmPyramid(nn.Module):
    """A feature pyramid over the last four stages of a timm model."""

    out_channels = 256

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        body: Any = timm.create_model(name)
        self.body = body
        self.stages = body.prune_intermediate_layers(4, prune_norm=True)
        with torch.no_grad():
            self.eval()
            stages = self.features(torch.zeros(1, 3, 128, 128))
            self.train()
        self.strides = [round(128 / maps.shape[2]) for maps in stages]
        channels = [maps.shape[1] for maps in stages]
        self.fpn = FeaturePyramidNetwork(channels, self.out_channels, LastLevelMaxPool())

    def features(self, images: Tensor) -> list[Tensor]:
        return self.body.forward_intermediates(images, indices=self.stages, intermediates_only=True)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn({str(n): maps for n, maps in enumerate(self.features(images))})


def _convolution(inputs: int, outputs: int, stride: int = 1, pool: bool = False) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        # Pooling first leaves a quarter of the values to normalise.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _add_heads(
    network: Any,
    mask_classes: int,
    mask_widths: list[int],
    keypoints: int,
    keypoint_widths: list[int],
    side: int,
) -> None:
    """Adds the heads by which Mask R-CNN and Keypoint R-CNN differ from Faster R-CNN."""
    heads, channels = network.roi_heads, network.backbone.out_channels
    levels = heads.box_roi_pool.featmap_names
    if mask_classes:
        heads.mask_roi_pool = MultiScaleRoIAlign(levels, side, sampling_ratio=2)
        heads.mask_head = MaskRCNNHeads(channels, mask_widths, dilation=1)
        heads.mask_predictor = MaskRCNNPredictor(mask_widths[-1], mask_widths[-1], mask_classes)
    if keypoints:
        heads.keypoint_roi_pool = MultiScaleRoIAlign(levels, side, sampling_ratio=2)
        heads.keypoint_head = KeypointRCNNHeads(channels, keypoint_widths)
        heads.keypoint_predictor = KeypointRCNNPredictor(keypoint_widths[-1], keypoints)
