"""torchvision's Faster, Mask and Keypoint R-CNN, and their mean average precision."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torchvision
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from lightning_collate.coco_records import with_encoded_masks
from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.migrations import migrate_detector_keys
from lightning_collate.models import base
from lightning_collate.models.detection_networks import (
    EPSILON,
    FROZEN_LAYERS,
    HEADS,
    NO_EPSILON,
    SMALL_SHORT_SIDE,
    built_from,
    own_blueprint,
    replace_norms,
    start_of,
    torchvision_blueprint,
)
from lightning_collate.models.detection_scores import (
    as_in_file,
    average_precisions,
    detected,
    on_cpu,
    truth_of,
)
from lightning_collate.models.pretrained import TorchvisionModel, find_model, is_path, load_fitting
from lightning_collate.models.vision import VisionModel

SCALE_TOLERANCE = 1.25  # how far evaluation may lie outside the sizes that training saw


class Detector(VisionModel):
    """Detects objects with Faster, Mask or Keypoint R-CNN, and scores COCO's mAP.

    In evaluation, `forward` takes a list of floats `(3, H, W)` from 0 to 1, and gives for each a
    dict of `boxes` `(N, 4)` as xyxy, `labels` `(N,)` and `scores` `(N,)`; with those heads,
    also `masks` `(N, 1, H, W)` or `keypoints` `(N, K, 3)`, which are scored too.
    `network` has the keys of the torchvision model of its name.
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
        sizes = sorted(sizes) if isinstance(sizes, Sequence) else [sizes]
        for size in sizes:
            require_count(min_size=size or 0)
        require_count(0, num_keypoints=num_keypoints)
        self.set_up_backbone(freeze_backbone, backbone_lr)
        base.require_number(at_most=1, dropout=dropout)
        known = torchvision.models.list_models(include=["fasterrcnn_*", "maskrcnn_*", "keypointr*"])
        model = None if architecture == "small" else find_model(architecture, known, "small")
        named = str(weights) if weights else model and model.tag
        origin, tensors = (restored, None) if restored is not None else start_of(model, named)
        pretrained, self.image_preprocessing = origin.get("pretrained"), origin.get("preprocessing")
        outputs: Any = {"num_classes": num_classes, "masks": masks, "num_keypoints": num_keypoints}
        if isinstance(model, TorchvisionModel):
            self.blueprint = torchvision_blueprint(model.name, sizes, **outputs)
        else:
            self.blueprint = own_blueprint(model, pretrained, sizes, short_side, outputs)
        if expected := self.image_preprocessing:
            self.blueprint.arguments.update(image_mean=expected["mean"], image_std=expected["std"])
        self.network = built_from(self.blueprint)
        # A hook, not a layer: the state dict keeps torchvision's keys.
        self.network.roi_heads.box_head.register_forward_hook(partial(_drop_outputs, dropout))
        self.network.register_load_state_dict_pre_hook(migrate_detector_keys)
        self._had_weights = bool(weights)
        self.build_for(pretrained)
        if tensors is not None:
            self._load(tensors, named if named and is_path(named) else architecture)
        elif restored is None:
            self.remember_random_start()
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
        return self.scaled(loss) if self._weighs_samples else loss

    def on_train_epoch_end(self) -> None:
        sides, size = self._trained_sides, self.network.transform.min_size[-1]
        if sides and not min(sides) / SCALE_TOLERANCE <= size <= max(sides) * SCALE_TOLERANCE:
            warnings.warn(
                f"the transforms gave short sides of {min(sides)} to {max(sides)}, but evaluation "
                f"resizes to {size}: set {Setting('min_size', of='model')} within that range",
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

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Without the feature pyramid, which is new on a classifier's weights."""
        return list(getattr(self.network.backbone, "body", self.network.backbone).parameters())

    def build_for(self, pretrained: str | None) -> None:
        self.pretrained = pretrained
        if self.blueprint.library == "torchvision":
            name, body = self.blueprint.architecture, self.network.backbone.body
            if not name.endswith("_v2"):
                epsilon = 0.0 if name in NO_EPSILON and pretrained == "COCO_V1" else EPSILON
                replace_norms(body, FrozenBatchNorm2d if pretrained else nn.BatchNorm2d, epsilon)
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
        raise InputError(f"Detector takes two lists: {Setting('padded', True)} is for other models")
    return batch[0], batch[1] if len(batch) > 1 else None


def _float32_shapes(generator: nn.Module, inputs: Any) -> Any:
    """The anchor generator reads only the shapes, device and dtype of the feature maps."""
    images, maps = inputs
    return images, [base.widened(each.new_empty(())).expand(each.shape) for each in maps]


def _widen_outputs(head: nn.Module, inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return base.widened(outputs)
    return type(outputs)(_widen_outputs(head, inputs, part) for part in outputs)


def _drop_outputs(rate: float, layer: nn.Module, inputs: Any, features: Tensor) -> Tensor:
    return nn.functional.dropout(features, rate, layer.training)
