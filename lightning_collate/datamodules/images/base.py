"""What the two image DataModules have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from lightning_collate import InputError, Notes, Record, TaskDataModule
from lightning_collate.datamodules.images.albumentations_adapter import seeded
from lightning_collate.datamodules.images.decoded_store import open_decoded
from lightning_collate.datamodules.images.stored import StoredImages
from lightning_collate.errors import require_count
from lightning_collate.options import with_options
from lightning_collate.readers.images import to_pixels
from lightning_collate.readers.labelled_images import read_images
from lightning_collate.training.loader import DataModuleLoader

Transforms = Callable[..., Any] | Sequence[Callable[..., Any]] | None


@with_options
class ImageDataModule(TaskDataModule):
    train_transforms: Transforms = None
    skip_corrupt: bool = False
    normalize_on_device: bool = False
    store_size: int | None = None

    def check_options(self) -> None:
        super().check_options()
        if self.max_tokens is not None:
            raise InputError("images are batched by batch_size: leave max_tokens unset")
        if self.pad_multiple != 1 or self.pad_widths is not None:
            raise InputError("these images are not padded: leave pad_multiple and pad_widths unset")
        require_count(store_size=self.store_size)
        self.train_transform = self._composed("train_transforms")

    def load_datasets(self) -> Mapping[str, Any]:
        datasets = super().load_datasets()
        for split, dataset in datasets.items() if self.store_size else ():
            _require_stored(dataset, split).store_size = self.store_size
        return datasets

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        if stage in (None, "fit") and not self._setup_may_set_datasets:
            self._open_store()  # before the first validation starts its workers

    def train_dataloader(self) -> DataModuleLoader:
        loader = super().train_dataloader()
        self._open_store()
        return loader

    def data_identity(self) -> dict[str, Any]:
        stated = {"store_size": self.store_size} if self.store_size else {}
        return super().data_identity() | stated

    def loading_advice(self) -> list[str]:
        dataset = self.raw_datasets.get("train")
        has_files = isinstance(dataset, StoredImages) and dataset.store.ragged("path").text(0)
        store = ["store_size, to decode each image once"] if has_files else []
        return super().loading_advice() + (store if self.store_size is None else [])

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        for index, image in enumerate([inputs] if isinstance(inputs, Path) else inputs):
            if isinstance(image, str | Path):
                found = read_images(Path(image), self.read_options, notes)
                yield from (Record(each, "", where) for each, where in found)
                continue
            is_pillows = isinstance(image, Image.Image)
            array = to_pixels(image) if is_pillows else np.atleast_3d(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
                raise InputError(f"input {index} must be a path, a PIL image or uint8 (H, W, 3)")
            yield Record(array, "", f"input {index}")

    def _open_store(self) -> None:
        """Only for training: a single pass gets the same pixels sooner from the files."""
        if self.store_size is None or "train" not in self.raw_datasets:
            return
        training = _require_stored(self.raw_datasets["train"], "train")
        if training.decoded is None:
            decoded = open_decoded(training.store, training.channels, self.store_size, self._cache)
            for dataset in self.raw_datasets.values():
                if isinstance(dataset, StoredImages) and dataset.store is training.store:
                    dataset.decoded = decoded

    def _image_name(self, split: str, index: int) -> str:
        path, where = (self.texts_of(name, split, [index]) or [""] for name in ("path", "where"))
        return Path(path[0]).name or where[0] or f"image {index}"

    def _composed(self, option: str) -> Callable[..., Any] | None:
        transforms = getattr(self, option)
        if not transforms or callable(transforms):
            return seeded(transforms) if transforms else None
        if not all(map(callable, transforms)):
            raise InputError(
                f"{option} must be a list of transforms, each in a config like "
                "{_target_: torchvision.transforms.v2.RandomHorizontalFlip}"
            )
        return v2.Compose(list(map(seeded, transforms)))


def _require_stored(dataset: Any, split: str) -> StoredImages:
    if not isinstance(dataset, StoredImages):
        raise InputError(
            f"store_size needs images that we read, and the {split} Dataset loads its own: "
            "give the files as path=, or unset store_size"
        )
    return dataset


def as_image(image: Any) -> Tensor:
    """A plain `(C, H, W)` tensor, of a tensor, a PIL image or an `(H, W, C)` array."""
    tensor = image if isinstance(image, Tensor) else v2.functional.to_image(image)
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return tensor if tensor.ndim > 2 else tensor[None]
