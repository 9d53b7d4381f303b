"""torchvision's Faster R-CNN, and its mean average precision."""

import warnings
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import torchvision
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError, require_count
from lightning_collate.models import base
from lightning_collate.models.box_results import IGNORED_AREA, detected
from lightning_collate.models.images import convolution, load_pretrained, refuse_weights

SMALL_SHORT_SIDE = 240


class Detector(base.ReferenceModel):
    """Detects objects with Faster R-CNN, and scores COCO's mean average precision.

    In evaluation, `forward` takes a list of floats `(3, H, W)` from 0 to 1, and gives for each a
    dict of `boxes` `(N, 4)` as xyxy, `labels` `(N,)` and `scores` `(N,)`.
    `DetectionDataModule.data_info` supplies the first two arguments.

    Args:
        num_classes: The number of classes, with the background as class 0.
        short_side: The data's typical short side, in pixels. `small` scales images to this, within
            64 to 240, unless `min_size` is given.
        architecture: `"small"`, which suits a CPU, or a torchvision `fasterrcnn_*` builder.
        weights: torchvision's name of the pretrained weights to download, such as `"DEFAULT"`.
        min_size: The short side that images are scaled to. The long side is at most twice this.
        dropout: The dropout rate of each region's features.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.002.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50; the config's is 30.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.

    Raises:
        InputError: If an option is out of range or names nothing known.
        TypeError: If an option does not exist. The message suggests the nearest.

    Example:
        >>> [found] = Detector(num_classes=3, min_size=64).eval()([torch.rand(3, 64, 80)])
        >>> sorted(found)
        ['boxes', 'labels', 'scores']
    """

    monitor = "val/map"

    def __init__(
        self,
        *,
        num_classes: int,
        short_side: int = SMALL_SHORT_SIDE,
        architecture: str = "small",
        weights: str | None = None,
        min_size: int | None = None,
        dropout: float = 0.0,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, warmup_steps, decay_epochs)
        require_count(min_size=min_size)
        base.require_number(at_most=1, dropout=dropout)
        if architecture == "small":
            refuse_weights(architecture, weights)
            size = min_size or min(max(short_side, 64), SMALL_SHORT_SIDE)
            self.network = _small_faster_rcnn(num_classes, size)
        else:
            self.network = _from_torchvision(architecture, weights, num_classes, min_size)
        heads = self.network.roi_heads
        heads.box_head = nn.Sequential(heads.box_head, nn.Dropout(dropout))
        # torchvision computes boxes in the dtype of these tensors. In bfloat16, 257 would be 256.
        self.network.rpn.anchor_generator.register_forward_pre_hook(_float32_shapes)
        self.network.rpn.head.register_forward_hook(_widen_outputs)
        heads.box_predictor.register_forward_hook(_widen_outputs)
        self.pretrained = weights is not None
        self._results: list[tuple[int, Any]] = []

    def setup(self, stage: str) -> None:
        """Replaces true half precision, in which torchvision's anchors and NMS would fail."""
        if (precision := self.trainer.precision) in ("bf16-true", "16-true"):
            device = self.trainer.strategy.root_device.type
            mixed: Any = "16-mixed" if precision == "16-true" and device != "cpu" else "bf16-mixed"
            warnings.warn(f"boxes need float32, so {precision} runs as {mixed}", stacklevel=1)
            self.trainer.strategy.precision_plugin = MixedPrecision(mixed, device)

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return self.network(images)

    def training_step(self, batch: Any) -> Tensor:
        if self.pretrained:  # keep BatchNorm's pretrained statistics: these batches are too small
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        images, targets = batch
        loss = torch.stack(list(self.network(images, targets).values())).sum()
        self.log_training_loss(loss, len(images))
        return loss

    def predict_step(self, batch: Any) -> list[dict[str, Tensor]]:
        # One at a time: the network pads a batch, which would let its images affect each other.
        return [self([image])[0] for image in batch[0]]

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        for index, found, target in zip(indices, self.predict_step(batch), batch[1], strict=True):
            truth = {key: target[key] for key in ("boxes", "labels", "iscrowd") if key in target}
            if "difficult" in target:
                difficult = torch.as_tensor(target["difficult"], device=self.device)
                truth["area"] = target["area"].masked_fill(difficult.bool(), IGNORED_AREA)
            self._results.append((index, (index, _on_cpu(found), _on_cpu(truth))))

    def scores(self, split: str) -> dict[str, Any]:
        # The metric's own sync aborts the process when ranks hold different numbers of images.
        images = from_all_ranks(self._results)
        _, found, truths = zip(*images, strict=True)
        self._results = []
        metric = MeanAveragePrecision(
            backend="faster_coco_eval",
            sync_on_compute=False,
            extended_summary=True,
            # COCO's own grids. On torchmetrics' float32 ones, a recall of 0.1 falls short of 0.1.
            iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
            rec_thresholds=np.linspace(0, 1, 101).tolist(),
        )
        metric.update(list(found), list(truths))
        scores = metric.compute()
        self.class_results[split] = detected(images, scores)
        return {"map": scores["map"].item(), "map_50": scores["map_50"].item()}


def _float32_shapes(generator: nn.Module, inputs: Any) -> Any:
    """The anchor generator reads only the shapes, device and dtype of the feature maps."""
    images, maps = inputs
    return images, [base.widened(each.new_empty(())).expand(each.shape) for each in maps]


def _widen_outputs(head: nn.Module, inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return base.widened(outputs)
    return type(outputs)(_widen_outputs(head, inputs, part) for part in outputs)


def _on_cpu(fields: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: torch.as_tensor(value).cpu() for name, value in fields.items()}
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


class _SmallBackbone(nn.Module):
    out_channels = 64

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            convolution(3, 16, 2),
            convolution(16, 32, 2),
            convolution(32, 64, 2),
            convolution(64, 64),
        )
        self.coarse = nn.Sequential(
            convolution(64, 64, 2), convolution(64, 64), convolution(64, 64)
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine = self.fine(images.contiguous(memory_format=torch.channels_last))
        context = nn.functional.interpolate(self.coarse(fine), size=fine.shape[2:])
        return OrderedDict({"0": fine + context})


def _small_faster_rcnn(classes: int, size: int) -> Any:
    anchor_sizes = tuple(round(size * share) for share in (0.09, 0.2, 0.3, 0.5))
    return FasterRCNN(
        _SmallBackbone(),
        min_size=size,
        max_size=2 * size,
        rpn_anchor_generator=AnchorGenerator((anchor_sizes,), ((0.6, 1.0, 1.7),)),
        rpn_pre_nms_top_n_train=600,
        rpn_post_nms_top_n_train=128,
        rpn_pre_nms_top_n_test=600,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=4, sampling_ratio=1),
        box_head=TwoMLPHead(_SmallBackbone.out_channels * 4 * 4, 256),
        box_predictor=FastRCNNPredictor(256, classes),
        box_batch_size_per_image=96,
        box_positive_fraction=0.5,
        size_divisible=16,
    )


def _from_torchvision(name: str, weights: str | None, classes: int, min_size: int | None) -> Any:
    builders = torchvision.models.list_models(include="fasterrcnn_*")
    if name not in builders:
        raise InputError(f"model.architecture must be small or one of {builders}, not {name!r}")
    sizes = {"min_size": min_size, "max_size": 2 * min_size} if min_size else {}
    network = torchvision.models.get_model(
        name, num_classes=classes, weights_backbone=None, **sizes
    )
    if weights is not None:
        load_pretrained(network, name, weights)
    return network
