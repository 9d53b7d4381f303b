"""torchvision's Faster, Mask and Keypoint R-CNN, and their mean average precision."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn

from lightning_collate.coco_records import with_encoded_masks
from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError, require_count
from lightning_collate.models import base
from lightning_collate.models.box_results import as_in_file, detected, on_cpu, truth_of
from lightning_collate.models.coco_scores import average_precisions
from lightning_collate.models.detection_networks import SMALL_SHORT_SIDE, RCNNModel

SCALE_TOLERANCE = 1.25  # how far evaluation may lie outside the sizes that training saw


class Detector(RCNNModel):
    """Detects objects with Faster, Mask or Keypoint R-CNN, and scores COCO's mAP.

    In evaluation, `forward` takes a list of floats `(3, H, W)` from 0 to 1, and gives for each a
    dict of `boxes` `(N, 4)` as xyxy, `labels` `(N,)` and `scores` `(N,)`; with those heads,
    also `masks` `(N, 1, H, W)` or `keypoints` `(N, K, 3)`, which are scored too.
    `DetectionDataModule.data_info` supplies the first four arguments.

    Args:
        num_classes: The number of classes, with the background as class 0.
        short_side: The data's typical short side, in pixels. Unless `min_size` is given, `small`
            scales images to this within 64 to 240, and a timm backbone within 64 to 800.
        masks: Also predict `masks`. `small` and a timm backbone then get a mask head.
        num_keypoints: Also predict this many `keypoints` an object, likewise.
        architecture: `"small"`, which suits a CPU; a torchvision `fasterrcnn_*`, `maskrcnn_*` or
            `keypointrcnn_*` builder; or a timm backbone, such as `"timm/resnet18.a1_in1k"`.
        weights: The name of published weights to download, such as `"DEFAULT"`; or a local file,
            of a whole detector or of a classifier for the backbone.
        freeze_backbone: Train only the feature pyramid and the heads.
        backbone_lr: The backbone's highest learning rate, in place of `lr`.
        min_size: The short side that images are scaled to; the long side is at most twice this.
            Of a list, each training image gets one at random, and evaluation takes the largest.
        dropout: The dropout rate of each region's features.
        lr: AdamW's highest learning rate. The default is 0.001; the config's is 0.002.
        weight_decay: AdamW's weight decay, for all parameters but biases and norms.
        warmup_steps: Steps until the rate reaches `lr`. The default is 50; the config's is 30.
        decay_epochs: Epochs over which the rate falls in a line to 1%. `None` keeps it level.
        restored: A checkpoint supplies it, so that `weights` are not read again.

    Raises:
        InputError: If an option is out of range or names nothing known, or `weights` do not fit.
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
        masks: bool = False,
        num_keypoints: int = 0,
        architecture: str = "small",
        weights: str | Path | None = None,
        freeze_backbone: bool = False,
        backbone_lr: float | None = None,
        min_size: int | Sequence[int] | None = None,
        dropout: float = 0.0,
        lr: float = base.LR,
        weight_decay: float = base.WEIGHT_DECAY,
        warmup_steps: int = base.WARMUP_STEPS,
        decay_epochs: float | None = None,
        restored: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, warmup_steps, decay_epochs)
        sizes: Any = [] if min_size is None else min_size
        sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
        for size in sizes:
            require_count(min_size=size or 0)
        require_count(0, num_keypoints=num_keypoints)
        self.set_up_backbone(freeze_backbone, backbone_lr)
        self.build_network(
            architecture,
            num_classes=num_classes,
            masks=masks,
            num_keypoints=num_keypoints,
            short_side=short_side,
            min_sizes=sorted(sizes),
            weights=weights,
            restored=restored,
            dropout=dropout,
        )
        heads = self.network.roi_heads
        # torchvision computes boxes in the dtype of these tensors. In bfloat16, 257 would be 256.
        self.network.rpn.anchor_generator.register_forward_pre_hook(_float32_shapes)
        self.network.rpn.head.register_forward_hook(_widen_outputs)
        for head in filter(
            None, (heads.box_predictor, heads.mask_predictor, heads.keypoint_predictor)
        ):
            head.register_forward_hook(_widen_outputs)
        self._results: list[tuple[int, Any]] = []
        self._trained_sides: set[int] = set()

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
        images, targets = _lists(batch)
        with self._at_chosen_scale(images, targets):
            loss = torch.stack(list(self.network(images, targets).values())).sum()
        self.log_training_loss(loss, len(images))
        return loss

    def on_train_epoch_end(self) -> None:
        sides, size = self._trained_sides, self.network.transform.min_size[-1]
        if sides and not min(sides) / SCALE_TOLERANCE <= size <= max(sides) * SCALE_TOLERANCE:
            warnings.warn(
                f"the transforms gave short sides of {min(sides)} to {max(sides)}, but evaluation "
                f"resizes to {size}: set model.min_size within that range",
                stacklevel=1,
            )

    def predict_step(self, batch: Any) -> list[dict[str, Any]]:
        """As `forward`, but in the pixels of the image's file, and with masks as COCO's RLE."""
        # One at a time: the network pads a batch, which would let its images affect each other.
        images, targets = _lists(batch)
        pairs = zip(images, targets or [{}] * len(images), strict=True)
        return [as_in_file(self([image])[0], target, image) for image, target in pairs]

    def validation_step(self, batch: Any) -> None:
        super().validation_step(_lists(batch))

    test_step = validation_step

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        for row, (index, found) in enumerate(zip(indices, self.predict_step(batch), strict=True)):
            found = on_cpu(with_encoded_masks(found))
            # Only what the network predicts can be scored.
            unused = {"masks", "original_masks"} if "masks" not in found else set()
            target = {name: value for name, value in batch[1][row].items() if name not in unused}
            truth = truth_of(target, batch[0] and batch[0][row])
            self._results.append((index, (index, found, truth)))

    def scores(self, split: str) -> dict[str, Any]:
        images = from_all_ranks(self._results)
        _, found, truths = zip(*images, strict=True)
        self._results = []
        precisions = average_precisions(found, truths)
        self.class_results[split] = detected(images, precisions)
        return {  # -1 is COCO's score where there is no object
            f"{prefix}m{name}": fmean(by_label.values()) if by_label else -1.0
            for prefix, precision in precisions.items()
            for name, by_label in precision._asdict().items()
        }

    @contextmanager
    def _at_chosen_scale(self, images: list[Tensor], targets: list[Any]) -> Iterator[None]:
        """Skips the network's own resize where the data's transforms have chosen the scale."""
        is_chosen = all("keep_size" in target for target in targets)
        if is_chosen:
            self._trained_sides.update(min(image.shape[1:]) for image in images)
            self.network.transform.resize = lambda image, target: (image, target)
        try:
            yield
        finally:
            if is_chosen:
                del self.network.transform.resize


def _lists(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        raise InputError("Detector takes two lists: datamodule.padded=true is for other models")
    return batch[0], batch[1] if len(batch) > 1 else None


def _float32_shapes(generator: nn.Module, inputs: Any) -> Any:
    """The anchor generator reads only the shapes, device and dtype of the feature maps."""
    images, maps = inputs
    return images, [base.widened(each.new_empty(())).expand(each.shape) for each in maps]


def _widen_outputs(head: nn.Module, inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return base.widened(outputs)
    return type(outputs)(_widen_outputs(head, inputs, part) for part in outputs)
