"""Images with a class each -> `(mixed, (y, y_partner, lam))` in training, `(images, y)` else."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from lightning_collate.core.mixup import MixupCollator
from lightning_collate.datamodules.images.base import (
    ImageDataModule,
    Transforms,
    as_image,
    composed,
)
from lightning_collate.datamodules.images.stored import (
    MOST_IMAGES_TO_FIT,
    ImageCodec,
    image_statistics,
)
from lightning_collate.datamodules.mixup.batches import (
    ImageCollator,
    Normalizer,
    StoredClassifiedImages,
    TransformedImages,
    output_size,
    require_same_scale,
)
from lightning_collate.datamodules.sizes import read_each
from lightning_collate.errors import InputError, require_count
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.readers.classified_images import open_images
from lightning_collate.readers.records import LabelledImage, Notes, Source
from lightning_collate.readers.torchvision_sets import open_torchvision
from lightning_collate.storage.cache import content_digest
from lightning_collate.storage.flat import Store
from lightning_collate.storage.prepare import Codec, Schema, spread

log = logging.getLogger(__name__)


class MixUpDataModule(ImageDataModule):
    """Image classification. Ready Datasets hold `(image, class number)`.

    Images that are uint8 after the transforms are normalised; float ones are left as they are.

    >>> rows = [(torch.rand(3, 8, 8), n % 2) for n in range(4)]
    >>> loader = MixUpDataModule(train_dataset=rows).train_dataloader()
    >>> mixed, (y, y_partner, lam) = next(iter(loader))
    >>> tuple(mixed.shape), tuple(y_partner.shape)
    ((4, 3, 8, 8), (4,))
    """

    _task = "mixup"
    _default_batch_size = 64

    def __init__(
        self,
        path: Any = None,
        *,
        torchvision_dataset: str | None = None,
        torchvision_arguments: Mapping[str, Any] | None = None,
        eval_transforms: Transforms = None,
        image_size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        alpha: float = 0.25,
        cutmix_alpha: float = 0.0,
        cutmix_prob: float = 0.5,
        prob: float = 1.0,
        per_sample: bool = False,
        off_epoch: int | None = None,
        soft_labels: bool = False,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self.torchvision_dataset = torchvision_dataset
        self.torchvision_arguments = dict(torchvision_arguments or {})
        self.eval_transform = composed(eval_transforms, "eval_transforms")
        size = list(image_size) if isinstance(image_size, Sequence) else [image_size] * 2
        for side in size:
            require_count(image_size=side)
        if len(size) != 2:
            raise InputError(f"image_size must be a number or [height, width], not {image_size}")
        stated: dict[str, Any] = {"size": image_size and size, "mean": mean, "std": std}
        self._stated = {k: np.atleast_1d(v).tolist() for k, v in stated.items() if v is not None}
        self._soft_labels = soft_labels
        self._mixing: dict[str, Any] = {
            "alpha": alpha,
            "cutmix_alpha": cutmix_alpha,
            "cutmix_prob": cutmix_prob,
            "prob": prob,
            "per_sample": per_sample,
            "off_epoch": off_epoch,
            "label_smoothing": label_smoothing,
        }

    @property
    def data_info(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "in_channels": self._schema["channels"]}

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        collator = self._collator(split)
        if self.normalize_on_device and self.trainer is not None:
            return collator.stack
        # Unmixed images can cross from a worker as uint8.
        return collator if split == "train" else Staged(collator.stack, collator.finish)

    def sample_labels(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, StoredClassifiedImages):
            return dataset.store.array("labels")[dataset.rows]
        return read_each(dataset, lambda sample: int(sample[1]))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.normalize_on_device or self.trainer is None or self.batch_info is None:
            return batch
        collator = self._collator("train" if self.trainer.training else "val")
        collator.set_epoch(self.batch_info.step.epoch)
        with globals_restored():  # the draws that the worker would have made
            torch.default_generator.manual_seed(self.batch_info.step.seed)
            return self.trainer.precision_plugin.convert_input(collator.finish(batch))

    def _collator(self, split: str) -> ImageCollator:
        normalizer = Normalizer(self._schema["mean"], self._schema["std"])
        if split != "train":
            return ImageCollator(normalizer, None)
        classes = self.num_classes if self._soft_labels else None
        return ImageCollator(normalizer, MixupCollator(**self._mixing, num_classes=classes))

    @cached_property
    def _schema(self) -> Schema:
        schema = super()._schema | self._stated
        if not {len(schema["mean"]), len(schema["std"])} <= {1, schema["channels"]}:
            raise InputError(f"mean and std need {schema['channels']} value(s), one a channel")
        image = as_image(next(iter(self._loaded.values()))[0][0])
        if self._restored_schema is None and len(self._loaded) > 1:
            require_same_scale(self.train_transform, self.eval_transform, image)
        if "size" not in schema:
            schema["size"] = output_size(self.train_transform, image, schema["median_size"])
            log.info("Data: images are %d x %d; image_size= sets another size", *schema["size"])
        return schema

    def _schema_of_ready(self) -> Schema:
        labelled = [split for split in self._loaded if split != "predict"]
        labels = [self.sample_labels(self._loaded[split], split) for split in labelled]
        dataset = self._loaded.get("train") or next(iter(self._loaded.values()))
        some = Subset(dataset, spread(np.arange(len(dataset)), MOST_IMAGES_TO_FIT))
        images = read_each(some, lambda sample: as_image(sample[0]))
        schema = image_statistics(image.permute(1, 2, 0).float().numpy() for image in images)
        if self.train_transform is None and len({image.shape for image in images}) == 1:
            schema["size"] = schema["median_size"]
        return schema | {"classes": [str(n) for n in range(max(map(max, labels), default=0) + 1)]}

    def _transformed(self, dataset: Any, split: str) -> TransformedImages:
        transform = self.train_transform if split == "train" else self.eval_transform
        return TransformedImages(dataset, transform, self._schema["size"])

    def _open(self, data: Any) -> Source[Any]:
        return open_images(data, self._read_options)

    @property
    def _has_training_data(self) -> bool:
        return self.path is not None or self.torchvision_dataset is not None

    def _main_source(self) -> Source[Any]:
        if self.path is not None or self.torchvision_dataset is None:
            return super()._main_source()
        root = self.cache_dir / "torchvision"
        return open_torchvision(self.torchvision_dataset, root, self.torchvision_arguments)

    def _content(self, codec: Codec, source: Source[Any]) -> Any:
        if source.format != "torchvision":
            return super()._content(codec, source)
        files = content_digest(source.files, self.cache_dir)
        return [self.torchvision_dataset, self.torchvision_arguments, files]

    def _codec(self, source: Source[Any]) -> Codec:
        return ImageCodec()

    def _dataset(self, store: Store, split: str) -> StoredClassifiedImages:
        return StoredClassifiedImages(store, split, self._prepared[1]["schema"]["channels"])

    def _unlabelled(self, inputs: Path | list[Any]) -> Source[Any]:
        def read(notes: Notes) -> Any:
            return (LabelledImage(image, "", at) for image, at in self._input_images(inputs, notes))

        return Source("inputs", [], {"predict": read})

    def _example(self, split: str, index: int) -> tuple[str, Any]:
        return self._image_name(split, index), self.classes[int(self._loaded[split][index][1])]
