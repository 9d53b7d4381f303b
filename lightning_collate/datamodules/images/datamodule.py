"""What the two image DataModules have in common: reading, storing and converting images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from attrs import field
from PIL import Image
from torchvision.transforms import v2

from lightning_collate import InputError, Notes, Record, TaskDataModule
from lightning_collate.datamodules.images.albumentations_adapter import seeded
from lightning_collate.datamodules.images.decoding import StoredImages, open_decoded
from lightning_collate.datamodules.options import BATCHES
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.errors import Setting, require_count
from lightning_collate.loading.batch_maker import Staged
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.loading.steps import Step
from lightning_collate.readers.images import to_pixels
from lightning_collate.readers.labelled_images import read_images
from lightning_collate.storage.prepared import Schema
from lightning_collate.training.lightning_internals import datamodule_awaiting_batch

Transforms = Callable[..., Any] | Sequence[Callable[..., Any]] | None
Conversion = Callable[[Any], Any]
TOKEN_OPTIONS = ("max_tokens", "cost", "row_length", "oversized", "pad_multiple", "pad_widths")


@dataclass(frozen=True)
class DeviceStaged(Staged):
    """A collator whose last stage, `convert`, runs on the device wherever a hook will run it there.

    `defer` is offered each batch's conversion. If it declines, the batch is converted at once.
    """

    convert: Conversion
    defer: Callable[[Conversion], bool]
    set_epoch: Callable[[int], None] = lambda epoch: None

    def __call__(self, samples: Any) -> Any:
        return self.convert(super().__call__(samples))

    def deliver(self, batch: Any, step: Step) -> Any:
        convert = partial(self._convert_as_a_worker, step)
        return batch if self.defer(convert) else convert(batch)

    def _convert_as_a_worker(self, step: Step, batch: Any) -> Any:
        self.set_epoch(step.epoch)
        with globals_restored():
            torch.default_generator.manual_seed(step.seed)
            return self.convert(batch)


@with_options(without=(*TOKEN_OPTIONS, "window"))
class ImageDataModule(TaskDataModule):
    """A task whose inputs are images. Its subclasses describe its options."""

    # The schema keeps these, so that a checkpoint's values hold where the options are unset.
    _kept_options: ClassVar[tuple[str, ...]] = ("store_size",)
    _completed_keys: ClassVar[tuple[str, ...]] = ("image_options",)

    train_transforms: Transforms = None
    skip_corrupt: bool = False
    normalize_on_device: bool = field(default=False, metadata=BATCHES)
    store_size: int | None = None
    train_transform: Callable[..., Any] | None = field(default=None, init=False)
    _deferred: Conversion | None = field(default=None, init=False)

    def _check_options(self) -> None:
        super()._check_options()
        require_count(store_size=self.store_size)
        self.train_transform = composed(self.train_transforms, "train_transforms")

    def load_datasets(self) -> Mapping[str, Any]:
        datasets = super().load_datasets()
        for split, dataset in datasets.items():
            if isinstance(dataset, StoredImages):
                dataset.store_size = self._kept_option("store_size")
            elif self.store_size:
                raise _not_stored(split)
        return datasets

    def setup(self, stage: str | None = None) -> None:
        if not (self._setup_may_set_datasets or self._awaits_checkpoint):
            self._before_loading(is_training=stage in (None, "fit"))
        super().setup(stage)

    def train_dataloader(self) -> Any:
        self._before_loading(is_training=False)
        loader = super().train_dataloader()
        self._open_store()  # Only now, as making the loader may have reloaded the data.
        return loader

    def val_dataloader(self) -> Any:
        self._before_loading(is_training=False)
        return super().val_dataloader()

    def test_dataloader(self) -> Any:
        self._before_loading(is_training=False)
        return super().test_dataloader()

    def predict_dataloader(self) -> Any:
        self._before_loading(is_training=False)
        return super().predict_dataloader()

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        convert, self._deferred = self._deferred, None
        if convert is None or self.trainer is None:
            return batch
        return self._cast_images(convert(batch), self.trainer.precision_plugin.convert_input)

    def data_identity(self) -> dict[str, Any]:
        store_size = self._kept_option("store_size")
        return super().data_identity() | ({"store_size": store_size} if store_size else {})

    def loading_advice(self) -> list[str]:
        advice, dataset = super().loading_advice(), self._raw_datasets.get("train")
        if isinstance(dataset, StoredImages) and dataset.has_files and not dataset.store_size:
            return [*advice, f"{Setting('store_size')}, to decode each image once"]
        return advice

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        for index, image in enumerate([inputs] if isinstance(inputs, Path) else inputs):
            if isinstance(image, str | Path):
                found = read_images(Path(image), self._read_options, notes)
                yield from (Record(each, "", where) for each, where in found)
                continue
            is_pil = isinstance(image, Image.Image)
            array = to_pixels(image) if is_pil else np.atleast_3d(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
                raise InputError(f"input {index} must be a path, a PIL image or uint8 (H, W, 3)")
            yield Record(array, "", f"input {index}")

    @property
    def _raw_datasets(self) -> Mapping[str, Any]:
        return self._load().datasets

    def _complete_schema(self, schema: Schema, datasets: Mapping[str, Any]) -> Schema:
        options = {name: self._kept_option(name) for name in self._kept_options}
        kept = {name: np.array(v).tolist() for name, v in options.items() if v is not None}
        return schema | ({"image_options": kept} if kept else {})

    def _kept_option(self, name: str) -> Any:
        """One of `_kept_options`: its value if it is set, else the checkpoint's."""
        own, kept = getattr(self, name), (self._fixed_schema or {}).get("image_options", {})
        return kept.get(name) if own is None else own

    def _before_loading(self, is_training: bool) -> None:
        if is_training:
            self._open_store()  # The first validation starts its workers before training does.

    @property
    def _is_in_a_run(self) -> bool:
        """A Trainer stays attached after its run."""
        return self.trainer is not None and self.trainer.state.status == "running"

    def _defer(self, convert: Conversion) -> bool:
        """Keeps the conversion for `on_after_batch_transfer`, if this batch is on its way there."""
        is_awaited = datamodule_awaiting_batch() is self
        if is_awaited:
            self._deferred = convert
        return is_awaited

    def _cast_images(self, batch: Any, cast: Conversion) -> Any:
        """Lightning cast the batch to its precision while the images were still uint8."""
        return cast(batch)

    def _open_store(self) -> None:
        """Only for training: a single pass gets the same pixels sooner from the files."""
        training = self._raw_datasets.get("train")
        if not isinstance(training, StoredImages):
            if self.store_size and training is not None:
                raise _not_stored("train")
            return
        training.store_size = side = self._kept_option("store_size")
        if side and training.decoded is None:
            cache_dir = self._cache
            decoded = open_decoded(training.store, training.channels, side, cache_dir)
            for dataset in self._raw_datasets.values():
                if isinstance(dataset, StoredImages) and dataset.store is training.store:
                    dataset.store_size, dataset.decoded = side, decoded

    def _image_name(self, split: str, index: int) -> str:
        path, where = (self.texts_of(name, split, [index]) or [""] for name in ("path", "where"))
        return Path(path[0]).name or where[0] or f"image {index}"


def composed(transforms: Transforms, option: str) -> Callable[..., Any] | None:
    """The value of an option that takes a transform or a list of them, as one transform."""
    if not transforms:
        return None
    if callable(transforms):
        return seeded(transforms)
    if not all(map(callable, transforms)):
        raise InputError(
            f"{Setting(option)} must be a list of transforms, each in a config like "
            "{_target_: torchvision.transforms.v2.RandomHorizontalFlip}"
        )
    return v2.Compose(list(map(seeded, transforms)))


def require_numbered_alike(names: Sequence[str], classes: Sequence[str], split: str) -> None:
    """A ready Dataset gives numbers, so its `names` must have those of a checkpoint's `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    for number, name in enumerate(names):
        # A class that is only a number has no name to go by.
        if numbers.get(name, number) != number and not name.isdecimal():
            raise InputError(
                f"the class {name!r} is {numbers[name]} in the checkpoint and {number} in the "
                f"{split} Dataset: give it the same classes, or give its files as "
                f"{Setting('path')}, which matches classes by name"
            )


def _not_stored(split: str) -> InputError:
    return InputError(
        f"store_size needs images that we read, and the {split} Dataset loads its own: give the "
        f"files as {Setting('path')}, or unset {Setting('store_size')}"
    )
