"""Fast, exact batching of variable-size data for PyTorch Lightning."""

# Names load on first use: every Hydra app in the environment imports this package, through its
# search-path plugin, and must not pay for importing torch.

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_collate.app.predicting import predict
    from lightning_collate.core.collator import Collator
    from lightning_collate.core.detection import detection_collate
    from lightning_collate.core.errors import CollateError
    from lightning_collate.core.mixup import MixupCollator
    from lightning_collate.core.mixup_loss import mixup_loss
    from lightning_collate.core.recipes import Recipe
    from lightning_collate.core.sequences import (
        collate_variable_length,
        pack_padded_sequence,
        pad_and_pack,
        pad_batch,
        pad_collate,
    )
    from lightning_collate.core.trackers import (
        track_batch,
        track_lengths,
        track_mask,
        track_mask2d,
        track_mask2d8,
        track_mask8,
        track_offsets,
        track_positions,
    )
    from lightning_collate.core.walk import collate
    from lightning_collate.core.wrappers import chain, keep, pack, pad, pad2d, pad2d8, pad8
    from lightning_collate.datamodules.base import CollateDataModule
    from lightning_collate.datamodules.detection.datamodule import DetectionDataModule
    from lightning_collate.datamodules.mixup.datamodule import MixUpDataModule
    from lightning_collate.datamodules.rnn.datamodule import RNNDataModule
    from lightning_collate.datamodules.seq2seq.datamodule import Seq2SeqDataModule
    from lightning_collate.errors import InputError
    from lightning_collate.loading.loader import PlannedLoader
    from lightning_collate.loading.plan.batch_plan import BatchPlan
    from lightning_collate.models.detection import Detector
    from lightning_collate.models.images import ImageClassifier
    from lightning_collate.models.rnn import RNNClassifier
    from lightning_collate.models.seq2seq import Translator
    from lightning_collate.training.checkpoint import ExactCheckpoint
    from lightning_collate.training.predictions import GatherPredictions

_MODULES = {
    "BatchPlan": "loading.plan.batch_plan",
    "PlannedLoader": "loading.loader",
    "CollateDataModule": "datamodules.base",
    "RNNDataModule": "datamodules.rnn.datamodule",
    "Seq2SeqDataModule": "datamodules.seq2seq.datamodule",
    "MixUpDataModule": "datamodules.mixup.datamodule",
    "DetectionDataModule": "datamodules.detection.datamodule",
    "GatherPredictions": "training.predictions",
    "RNNClassifier": "models.rnn",
    "Translator": "models.seq2seq",
    "ImageClassifier": "models.images",
    "Detector": "models.detection",
    "ExactCheckpoint": "training.checkpoint",
    "predict": "app.predicting",
    "InputError": "errors",
    "Collator": "core.collator",
    "detection_collate": "core.detection",
    "CollateError": "core.errors",
    "MixupCollator": "core.mixup",
    "mixup_loss": "core.mixup_loss",
    "Recipe": "core.recipes",
    "collate_variable_length": "core.sequences",
    "pack_padded_sequence": "core.sequences",
    "pad_and_pack": "core.sequences",
    "pad_batch": "core.sequences",
    "pad_collate": "core.sequences",
    "track_batch": "core.trackers",
    "track_lengths": "core.trackers",
    "track_mask": "core.trackers",
    "track_mask2d": "core.trackers",
    "track_mask2d8": "core.trackers",
    "track_mask8": "core.trackers",
    "track_offsets": "core.trackers",
    "track_positions": "core.trackers",
    "collate": "core.walk",
    "chain": "core.wrappers",
    "keep": "core.wrappers",
    "pack": "core.wrappers",
    "pad": "core.wrappers",
    "pad2d": "core.wrappers",
    "pad2d8": "core.wrappers",
    "pad8": "core.wrappers",
}

__all__ = [
    "BatchPlan",
    "CollateDataModule",
    "CollateError",
    "Collator",
    "DetectionDataModule",
    "Detector",
    "ExactCheckpoint",
    "GatherPredictions",
    "ImageClassifier",
    "InputError",
    "MixUpDataModule",
    "MixupCollator",
    "PlannedLoader",
    "RNNClassifier",
    "RNNDataModule",
    "Recipe",
    "Seq2SeqDataModule",
    "Translator",
    "chain",
    "collate",
    "collate_variable_length",
    "detection_collate",
    "keep",
    "mixup_loss",
    "pack",
    "pack_padded_sequence",
    "pad",
    "pad2d",
    "pad2d8",
    "pad8",
    "pad_and_pack",
    "pad_batch",
    "pad_collate",
    "predict",
    "track_batch",
    "track_lengths",
    "track_mask",
    "track_mask2d",
    "track_mask2d8",
    "track_mask8",
    "track_offsets",
    "track_positions",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
