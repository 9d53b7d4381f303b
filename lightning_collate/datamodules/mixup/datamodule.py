"""Images with a class each -> `(mixed, (y, y_partner, lam))` in training, `(images, y)` else."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from lightning_collate import InputError, MixupCollator, Notes, PreparedData, Record, Source
from lightning_collate.datamodules.classes import class_labels, ready_labels
from lightning_collate.datamodules.images import stored
from lightning_collate.datamodules.images.albumentations_adapter import warn_if_unseeded
from lightning_collate.datamodules.images.base import as_image
from lightning_collate.datamodules.images.samples import write_shapes
from lightning_collate.datamodules.mixup import batches, ready_datasets
from lightning_collate.datamodules.mixup.pictures import draw_mixed_images
from lightning_collate.datamodules.mixup.preprocessing import PreprocessedImages
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.options import with_options
from lightning_collate.readers.records import Column
from lightning_collate.readers.torchvision_sets import open_torchvision
from lightning_collate.storage.labels import RecordLabels
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema

MOST_IMAGES_TO_FIT = 1000
MOST_READY_FILES_TO_FIT = 32  # no cache keeps the result, so each rank of each run decodes them
MIXING = ("alpha", "cutmix_alpha", "cutmix_prob", "prob", "per_sample", "off_epoch")


@with_options
class MixUpDataModule(PreprocessedImages):
    """Image classification: `(mixed (B, C, H, W), (y, y_partner, lam))`, 64 images by default.

    Outside training a batch is `(images, y)`. Ready Datasets hold `(image, class number)`. Images
    that are uint8 after the transforms are normalised; float ones are left as they are. It takes
    the options of `TaskDataModule` and `CollateDataModule` too, but for those of a token budget.

    Args:
        train_transforms: A torchvision v2 transform, or a list of them.
        eval_transforms: The same outside training.
        skip_corrupt: Drop and count the images that do not decode.
        normalize_on_device: Keep images uint8 until they are on the device, and mix there.
        store_size: Keep decoded images in the cache, their short side at most this.
        reduced_decoding: In training and validation, decode a JPEG at 1/2, 1/4 or 1/8 of its size
            where the first resize needs no more.
        image_column: Of a table that lists or holds the images: its name or number.
        label_column: Its name or number, or a list of columns that each flag a class.
        multi_label: A sample has any number of labels, and its target is a float32 0 or 1 for each
            class. A text is the separator between the labels in a cell.
        delimiter: Of a table, where it is not recognised.
        header: Whether a table has one, where that is not recognised.
        torchvision_dataset: A class in `torchvision.datasets`, read if `path` is unset.
        torchvision_arguments: For that class's constructor.
        image_size: A side, or `[height, width]`. By default what the transforms give, else what
            the model's weights expect, else the median size, at most 128 a side.
        eval_crop: The share of a side that the centre crop keeps; `False` squashes the whole
            image. By default it matches the crop of `train_transforms`, or the weights'.
        mean: From 0 to 1, one or one a channel. By default the weights', else the training split's.
        std: Likewise.
        alpha: This and the options down to `off_epoch` are `MixupCollator`'s.
        soft_labels: Give training targets as probabilities `(B, classes)`.
        label_smoothing: For `soft_labels`.

    Raises:
        InputError: For a corrupt image, or transforms that scale training and evaluation apart.

    >>> rows = [(torch.rand(3, 8, 8), n % 2) for n in range(4)]
    >>> loader = MixUpDataModule(train_dataset=rows).train_dataloader()
    >>> mixed, (y, y_partner, lam) = next(iter(loader))
    >>> tuple(mixed.shape), tuple(y_partner.shape)
    ((4, 3, 8, 8), (4,))
    """

    default_batch_size = 64

    image_column: str | int | None = None
    label_column: Column = None
    multi_label: bool | str = False
    delimiter: str | None = None
    header: bool | None = None
    torchvision_dataset: str | None = None
    torchvision_arguments: Mapping[str, Any] | None = None
    alpha: float = 0.25
    cutmix_alpha: float = 0.0
    cutmix_prob: float = 0.5
    prob: float = 1.0
    per_sample: bool = False
    off_epoch: int | None = None
    soft_labels: bool = False
    label_smoothing: float = 0.0

    def check_options(self) -> None:
        super().check_options()
        if self.label_smoothing and not self.soft_labels:
            raise InputError(
                "datamodule.label_smoothing needs soft_labels=true; or set model.label_smoothing"
            )
        if self.path is None and self.torchvision_dataset is not None:
            arguments = dict(self.torchvision_arguments or {})
            self.path = TorchvisionSet(self.torchvision_dataset, arguments)

    @property
    def data_info(self) -> dict[str, Any]:
        info = {"num_classes": self.num_classes, "in_channels": self.data_schema["channels"]}
        return info | ({"multi_label": True} if self.multi_label else {})

    def write_sample(self, folder: Path) -> Path:
        return write_shapes(folder)

    def read_records(self, path: Any, notes: Notes) -> Source[Any]:
        if not isinstance(path, TorchvisionSet):
            return super().read_records(path, notes)
        root = Path(str(self.cache_dir), "torchvision")
        source = open_torchvision(path.name, root, path.arguments)
        arguments = {name: value for name, value in path.arguments.items() if name != "download"}
        return replace(source, version=ascii([path.name, arguments]))

    def record_labels(self, record: Record) -> RecordLabels:
        return class_labels(record, self.multi_label)

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        return stored.image_columns(records)

    def make_dataset(self, data: PreparedData, split: str) -> batches.StoredClassifiedImages:
        channels, classes = data.schema["channels"], len(data.schema["classes"])
        return batches.StoredClassifiedImages(data.store, split, channels, classes)

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        dataset = datasets.get("train") or next(iter(datasets.values()))
        is_slow = ready_datasets.reads_files(dataset) and not self.is_released_run
        count = MOST_READY_FILES_TO_FIT if is_slow else MOST_IMAGES_TO_FIT
        some = Subset(dataset, spread(range(len(dataset)), count))
        for part in ready_datasets.parts_of(dataset):
            warn_if_unseeded(part)
        images = read_each(some, lambda sample: as_image(sample[0]))
        schema = stored.image_statistics(image.permute(1, 2, 0).float().numpy() for image in images)
        if self.train_transform is None and len({image.shape for image in images}) == 1:
            schema["size"] = schema["median_size"]
        numbers = super().infer_schema(datasets)["classes"]
        return schema | {"classes": ready_datasets.class_names(datasets, len(numbers)) or numbers}

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        collator = self._image_collator(split)
        if self.normalize_on_device and self.trainer is not None:
            return collator.stack
        # Unmixed images can cross from a worker as uint8.
        return collator if split == "train" else Staged(collator.stack, collator.finish)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        labels = super().sample_labels(dataset, split)
        if labels is None and not self.multi_label:
            if id(dataset) not in self._listed_labels:
                self._listed_labels[id(dataset)] = dataset, ready_datasets.listed_labels(dataset)
            labels = self._listed_labels[id(dataset)][1]
        return ready_labels(dataset, self.multi_label) if labels is None else labels

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        return self._image_name(split, index), super().describe_sample(split, index)[1]

    draw_samples = draw_mixed_images

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.normalize_on_device or self.trainer is None or self.batch_info is None:
            return batch
        collator = self._image_collator("train" if self.trainer.training else "val")
        collator.set_epoch(self.batch_info.step.epoch)
        with globals_restored():  # the draws that the worker would have made
            torch.default_generator.manual_seed(self.batch_info.step.seed)
            return self.trainer.precision_plugin.convert_input(collator.finish(batch))

    @cached_property
    def _listed_labels(self) -> dict[int, tuple[Any, Any]]:
        """By a Dataset's id. The entry holds the Dataset, so that no other gets its id."""
        return {}

    def _image_collator(self, split: str) -> batches.ImageCollator:
        normalizer = batches.Normalizer(self.data_schema["mean"], self.data_schema["std"])
        if split != "train":
            return batches.ImageCollator(normalizer, None)
        mixing = {name: getattr(self, name) for name in (*MIXING, "label_smoothing")}
        mixing["multi_label"] = bool(self.multi_label)
        classes = self.num_classes if self.soft_labels else None
        return batches.ImageCollator(normalizer, MixupCollator(**mixing, num_classes=classes))


class TorchvisionSet(NamedTuple):
    name: str
    arguments: dict[str, Any]
