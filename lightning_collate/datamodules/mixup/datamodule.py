"""Images with a class each -> `(mixed, (y, y_partner, lam))` in training, `(images, y)` else."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import numpy as np
from attrs import field
from torch import Tensor, nn
from torch.utils.data import Subset
from torchvision.transforms import v2

from lightning_collate import InputError, MixupCollator, Notes, PreparedData, Record, Source
from lightning_collate.core.image_preprocessing import differences
from lightning_collate.datamodules.images.albumentations_adapter import warn_if_unseeded
from lightning_collate.datamodules.images.datamodule import (
    DeviceStaged,
    ImageDataModule,
    Transforms,
    composed,
    require_numbered_alike,
)
from lightning_collate.datamodules.images.decoding import StoredImages, image_columns
from lightning_collate.datamodules.images.generated import write_shapes
from lightning_collate.datamodules.images.transforms import as_image
from lightning_collate.datamodules.mixup import ready_datasets
from lightning_collate.datamodules.mixup.collator import ImageCollator, Normalizer
from lightning_collate.datamodules.mixup.dataset import (
    ImagePipeline,
    StoredClassifiedImages,
    TransformedImages,
)
from lightning_collate.datamodules.mixup.preprocessing import (
    Crop,
    ImagePreprocessing,
    PreprocessingOptions,
    ProbedTransforms,
    UserImages,
    crop_steps,
    mismatches,
    resolve_preprocessing,
    restored_crop,
)
from lightning_collate.datamodules.mixup.statistics import fit_statistics, image_statistics
from lightning_collate.datamodules.options import BATCHES
from lightning_collate.datamodules.sample_values import class_labels, read_each, ready_labels
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.errors import Setting
from lightning_collate.loading.batch_maker import BatchMaker, Staged
from lightning_collate.loading.datasets import leaves
from lightning_collate.loading.steps import Position, Step
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.records import Column
from lightning_collate.readers.torchvision_sets import open_torchvision
from lightning_collate.storage.cache import open_remembered
from lightning_collate.storage.labels import RecordLabels
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import Schema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

MOST_IMAGES_TO_FIT = 1000
MOST_READY_FILES_TO_FIT = 32  # no cache keeps the result, so each rank of each run decodes them
MIXING = ("alpha", "cutmix_alpha", "cutmix_prob", "prob", "per_sample", "off_epoch")


class TorchvisionSet(NamedTuple):
    name: str
    arguments: dict[str, Any]


class FollowedModel(NamedTuple):
    """A model's `image_preprocessing`, as we found it and as we left it."""

    expected: dict[str, Any]
    given: dict[str, Any]


@with_options
class MixUpDataModule(ImageDataModule):
    """Image classification: `(mixed (B, C, H, W), (y, y_partner, lam))`, 64 images by default.

    Outside training a batch is `(images, y)`. Ready Datasets hold `(image, class number)`. Images
    that are uint8 after the transforms are normalised; float ones are left as they are. It takes
    the options of `TaskDataModule` and `CollateDataModule` too, but for a token budget's, and
    those of `MixupCollator` from `alpha` to `off_epoch`.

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
        std: The standard deviation, likewise.
        mix: `False` leaves mixing out, and gives `(images, y)` in training too.
        soft_labels: Give training targets as probabilities `(B, classes)`.
        label_smoothing: For `soft_labels`.

    Raises:
        InputError: For a corrupt image, or transforms that scale training and evaluation apart.

    >>> import torch
    >>> rows = [(torch.rand(3, 8, 8), n % 2) for n in range(4)]
    >>> loader = MixUpDataModule(train_dataset=rows).train_dataloader()
    >>> mixed, (y, y_partner, lam) = next(iter(loader))
    >>> tuple(mixed.shape), tuple(y_partner.shape)
    ((4, 3, 8, 8), (4,))
    """

    default_batch_size = 64
    _completed_keys = ("image_options", *ImagePreprocessing.__dataclass_fields__)

    reduced_decoding: bool = True
    eval_transforms: Transforms = None
    image_size: int | Sequence[int] | None = None
    eval_crop: float | bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    image_column: str | int | None = None
    label_column: Column = None
    multi_label: bool | str = False
    delimiter: str | None = None
    header: bool | None = None
    torchvision_dataset: str | None = None
    torchvision_arguments: Mapping[str, Any] | None = None
    mix: bool = field(default=True, metadata=BATCHES)
    alpha: float = field(default=0.25, metadata=BATCHES)
    cutmix_alpha: float = field(default=0.0, metadata=BATCHES)
    cutmix_prob: float = field(default=0.5, metadata=BATCHES)
    prob: float = field(default=1.0, metadata=BATCHES)
    per_sample: bool = field(default=False, metadata=BATCHES)
    off_epoch: int | None = field(default=None, metadata=BATCHES)
    soft_labels: bool = field(default=False, metadata=BATCHES)
    label_smoothing: float = field(default=0.0, metadata=BATCHES)
    eval_transform: Callable[..., Any] | None = field(default=None, init=False)
    _restored: ImagePreprocessing | None = field(default=None, init=False)
    _followed: FollowedModel | None = field(default=None, init=False)
    _wrappers: WeakSet[TransformedImages] = field(factory=WeakSet, init=False)
    _logged_size: list[int] | None = field(default=None, init=False)
    _probed: list[ProbedTransforms] = field(factory=list, init=False)
    _first_image_of: tuple[Any, Tensor] | None = field(default=None, init=False)
    _listed_labels: dict[str, tuple[Any, Any]] = field(factory=dict, init=False)

    def _check_options(self) -> None:
        super()._check_options()
        self.eval_transform = composed(self.eval_transforms, "eval_transforms")
        PreprocessingOptions.checked(self.image_size, self.eval_crop, self.mean, self.std)
        if self.soft_labels and not self.mix:
            raise InputError(f"soft labels come from mixing: for none, set {Setting('prob', 0)}")
        if self.label_smoothing and not self.soft_labels:
            raise InputError(
                f"{Setting('label_smoothing')} needs {Setting('soft_labels', True)}; or set the "
                f"model's {Setting('label_smoothing', of='model')}"
            )
        if self.path is None and self.torchvision_dataset is not None:
            arguments = dict(self.torchvision_arguments or {})
            self.path = TorchvisionSet(self.torchvision_dataset, arguments)

    @property
    def data_info(self) -> dict[str, Any]:
        info = {"num_classes": self.num_classes, "in_channels": self.data_schema["channels"]}
        return info | ({"multi_label": True} if self.multi_label else {})

    @property
    def image_preprocessing(self) -> dict[str, Any]:
        """What is done to an image outside training, as plain values. Unknown ones are `None`."""
        facts = {"channels": self.data_schema["channels"]}
        facts["store_size"] = self._kept_option("store_size")
        return self._preprocessing.described() | facts

    def follow_model(self, model: nn.Module) -> None:
        """Size, crop and normalise as the model's weights expect, but for what you have set.

        Under a Trainer this is called for you. The model's `image_preprocessing` is read, and
        replaced by what it will get, so that its checkpoints hold that.
        """
        holder: Any = next((m for m in model.modules() if hasattr(m, "image_preprocessing")), None)
        if holder is None:
            return
        before = self._followed
        if before and holder.image_preprocessing == before.given:
            expected = before.expected
        else:
            expected = holder.image_preprocessing or {}
            if before and expected:  # A checkpoint holds only for the first model that follows it.
                self._restored = None
            self._followed = FollowedModel(expected, {})
            if self._restored is None and (expected or (before and before.expected)):
                self._settle_again()
        ours = self.image_preprocessing
        given = expected | {name: value for name, value in ours.items() if value is not None}
        holder.image_preprocessing, self._followed = given, FollowedModel(expected, given)
        if self._followed != before and (found := differences(ours, expected)):
            warnings.warn(f"the images differ from what the weights had: {found}", stacklevel=2)

    # From files to a schema

    def write_sample(self, folder: Path) -> Path:
        return write_shapes(folder)

    def read_records(self, path: Any, notes: Notes) -> Source[Any]:
        cache_dir = self._cache
        if isinstance(path, TorchvisionSet):
            source = open_torchvision(path.name, cache_dir / "torchvision", path.arguments)
            arguments = {name: v for name, v in path.arguments.items() if name != "download"}
            return replace(source, version=ascii([path.name, arguments]))
        open_source = partial(open_images, path, self._read_options)
        # A subclass that reads may wrap this source, and needs to be told each of its files.
        is_overridden = type(self).read_records is not MixUpDataModule.read_records
        if is_overridden or not isinstance(path, Path):
            return open_source()
        return open_remembered(path, open_source, ascii(self._read_options), cache_dir)

    def record_labels(self, record: Record) -> RecordLabels:
        return class_labels(record, self.multi_label)

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        return fit_statistics(records)

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        return image_columns(records)

    def make_dataset(self, data: PreparedData, split: str) -> StoredClassifiedImages:
        channels, classes = data.schema["channels"], len(data.schema["classes"])
        return StoredClassifiedImages(data.store, split, channels, classes)

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        dataset = datasets.get("train") or next(iter(datasets.values()))
        is_slow = ready_datasets.reads_files(dataset)
        count = MOST_READY_FILES_TO_FIT if is_slow else MOST_IMAGES_TO_FIT
        some = Subset(dataset, spread(range(len(dataset)), count))
        for leaf in leaves(dataset, []):
            warn_if_unseeded(leaf.dataset)
        images = read_each(some, lambda sample: as_image(sample[0]))
        schema = image_statistics(image.permute(1, 2, 0).float().numpy() for image in images)
        if self.train_transform is None and len({image.shape for image in images}) == 1:
            schema["size"] = schema["median_size"]
        numbers = super().infer_schema(datasets)["classes"]
        return schema | {
            "classes": ready_datasets.class_names(datasets, len(numbers), self._on_fault) or numbers
        }

    def sample_labels(self, dataset: Any, split: str) -> Any:
        labels = super().sample_labels(dataset, split)
        if labels is None and not self.multi_label:
            # Listing them may read samples, and several hooks ask.
            listed = next(
                (each for each in self._listed_labels.values() if each[0] is dataset), None
            )
            self._listed_labels[split] = listed or (dataset, ready_datasets.listed_labels(dataset))
            labels = self._listed_labels[split][1]
        return ready_labels(dataset, self.multi_label) if labels is None else labels

    # From a schema to batches

    def wrap_dataset(self, dataset: Any, split: str) -> TransformedImages:
        if split == "train":
            self._check_training(dataset)
        if split == "val" and self.eval_crop and self._sizes_itself(dataset, self.eval_transform):
            option = Setting("eval_crop", self.eval_crop)
            warnings.warn(f"{option} has no effect: a transform sizes them", stacklevel=2)
        if self._fixed_schema and split != "predict":
            for names in ready_datasets.own_class_names(dataset, self.num_classes):
                require_numbered_alike(names, self.classes, split)
        wrapper = TransformedImages(dataset, split, self._pipeline(dataset, split))
        self._wrappers.add(wrapper)
        return wrapper

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        preprocessing, mixer = self._preprocessing, None
        if split == "train" and self.mix:
            mixing = {name: getattr(self, name) for name in (*MIXING, "label_smoothing")}
            classes = self.num_classes if self.soft_labels else None
            mixer = MixupCollator(**mixing, multi_label=bool(self.multi_label), num_classes=classes)
        collator = ImageCollator(Normalizer(preprocessing.mean, preprocessing.std), mixer)
        if self.normalize_on_device and self._is_in_a_run:
            stages = collator.stack, tuple, collator.finish
            return DeviceStaged(*stages, self._defer, collator.set_epoch)
        # Unmixed images can cross from a worker as uint8.
        return collator if split == "train" else Staged(collator.stack, collator.finish)

    # Checkpoints

    def data_identity(self) -> dict[str, Any]:
        return super().data_identity() | {"reduced_decoding": self.reduced_decoding}

    def _fix_schema(self, schema: Schema) -> None:
        if "size" in schema:
            self._restored, self._followed = ImagePreprocessing.from_schema(schema), None
        super()._fix_schema(schema)

    def _take_schema(self, state: dict[str, Any]) -> None:
        super()._take_schema(state)
        saved = state.get("schema") or state.get("preprocessing")
        restored = ImagePreprocessing.from_schema(saved) if saved else None
        if restored and (self.trainer is None or self.trainer.state.fn == "fit"):
            restored = self._continued(restored)
        self._restored, self._followed = restored, None
        self._settle_again()

    # Showing samples

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        return self._image_name(split, index), super().describe_sample(split, index)[1]

    def draw_samples(self, figure: "Figure") -> None:
        from lightning_collate.datamodules.mixup.drawing import SHOWN_SAMPLES, draw_mixed

        # Each pair is a batch of its own, so that it has a lambda of its own.
        steps = self.make_plan("train").steps(Position())[: 2 * SHOWN_SAMPLES]
        indices = np.concatenate([step.indices for step in steps])[: 2 * SHOWN_SAMPLES]
        pairs = np.stack([indices, np.roll(indices, len(indices) // 2)], axis=1)[:SHOWN_SAMPLES]
        make = BatchMaker(self.datasets["train"], self.make_collator("train"))
        batches = [make(Step(pair, 0, seed, seed)) for seed, pair in enumerate(pairs)]
        batches = [make.finish(batch) for batch in batches] if make.finish else batches
        names = [[self._image_name("train", index) for index in pair] for pair in pairs.tolist()]
        draw_mixed(figure, batches, names, self._preprocessing, self.classes)

    # Settling the preprocessing

    @property
    def _preprocessing(self) -> ImagePreprocessing:
        return ImagePreprocessing.from_schema(self.data_schema)

    def _complete_schema(self, schema: Schema, datasets: Mapping[str, Any]) -> Schema:
        options = PreprocessingOptions.checked(self.image_size, self.eval_crop, self.mean, self.std)
        expected = self._followed.expected if self._followed and not self._restored else {}
        # A checkpoint says all that is needed, and an export has no data to read.
        images = self._user_images({} if self._restored else self._raw_datasets, schema["channels"])
        preprocessing = resolve_preprocessing(options, self._restored, expected, schema, images)
        return super()._complete_schema(schema, datasets) | preprocessing.as_schema()

    def _before_loading(self, is_training: bool) -> None:
        if self.trainer is not None and self._is_in_a_run:
            self.follow_model(self.trainer.lightning_module)
        if self.image_size is None and (size := self._preprocessing.size) != self._logged_size:
            log.info("Data: images are %d x %d; %s sets another size", *size, Setting("image_size"))
            self._logged_size = size
        super()._before_loading(is_training)

    def _loader_info(self, split: str) -> dict[str, Any]:
        return super()._loader_info(split) | {"image_preprocessing": self.image_preprocessing}

    def _settle_again(self) -> None:
        self._complete_schema_again()
        self._update_wrappers()

    def _update_wrappers(self) -> None:
        """In place, since a subclass may hold a Subset of one."""
        for wrapper in list(self._wrappers):
            wrapper.pipeline = self._pipeline(wrapper.dataset, wrapper.split)

    def _continued(self, restored: ImagePreprocessing) -> ImagePreprocessing:
        """A run that goes on may crop to another size, and evaluate with other transforms."""
        images = self._user_images(self._raw_datasets, self.data_schema["channels"])
        if not (images.held_out.steps or restored.is_float):
            restored = replace(restored, evaluation=None)
        size = self._fixed_size(self.train_transform) if self.image_size is None else None
        return restored.with_size(size) if size else restored

    def _pipeline(self, dataset: Any, split: str) -> ImagePipeline:
        preprocessing = self._preprocessing
        transform = self.train_transform if split == "train" else self.eval_transform
        crop = self._crop(dataset, split, transform) if len(dataset) else None
        added = crop_steps(crop, preprocessing.size) if crop else []
        has_three_means = max(len(preprocessing.mean), len(preprocessing.std)) == 3
        if self.data_schema["channels"] == 1 and has_three_means:
            added.append(v2.RGB())
        if added:
            transform = v2.Compose([transform, v2.ToImage(), *added] if transform else added)
        # Test scores and predictions are those of the whole image, as any other program reads it.
        may_reduce = type(dataset) is StoredClassifiedImages and dataset.split in ("train", "val")
        if may_reduce and dataset.store_size is None:
            may_reduce = self.reduced_decoding and dataset.has_files
        return ImagePipeline(transform, preprocessing.size, may_reduce)

    def _crop(self, dataset: Any, split: str, transform: Any) -> Crop | None:
        preprocessing = self._preprocessing
        if self._restored and split != "train" and not transform and self._is_unprepared(dataset):
            return restored_crop(preprocessing)
        if preprocessing.crop is None or self._sizes_itself(dataset, transform):
            return None
        return preprocessing.crop

    def _is_unprepared(self, dataset: Any) -> bool:
        """Whether a Dataset gives its images as a file would."""
        if all(isinstance(leaf.dataset, StoredImages) for leaf in leaves(dataset, [])):
            return True
        if ready_datasets.own_transforms(dataset) or not self._preprocessing.evaluation:
            return False
        image = _read_first_image(dataset)
        return not image.is_floating_point() and list(image.shape[1:]) != self._preprocessing.size

    def _sizes_itself(self, dataset: Any, transform: Any) -> bool:
        channels, own = self.data_schema["channels"], ready_datasets.own_transforms(dataset)
        return self._probe(own, channels).sizes_images or self._fixed_size(transform) is not None

    def _check_training(self, dataset: Any) -> None:
        size = self._preprocessing.size
        if self.store_size and self.store_size < min(size):
            log.info("Data: images are stored at %d, and enlarged to %s", self.store_size, size)
        if len(self._raw_datasets) == 1:
            return
        channels = self.data_schema["channels"]
        images = self._user_images(self._raw_datasets, channels)
        if self.train_transform or self.eval_transform:
            first = self._first_image(self._raw_datasets)
            results = (each.applied_to(first) for each in (images.training, images.evaluation))
            if len({image.is_floating_point() for image in results}) > 1:
                raise InputError(
                    "only one of train_transforms and eval_transforms makes the images float, so "
                    "the two would be normalised differently: convert in both, or in neither and "
                    f"set {Setting('mean')} and {Setting('std')}"
                )
        own = ready_datasets.own_transforms(dataset)[:1]
        for message in mismatches(
            self._probe([*own, self.train_transform], channels), images.held_out
        ):
            self._on_fault(message)
        cropped = self._fixed_size(self.train_transform) if self.image_size is None else None
        if cropped and (other := self._fixed_size(self.eval_transform)) not in (None, cropped):
            log.info(
                "Data: eval_transforms give %s, which is resized to training's %s", other, cropped
            )

    def _user_images(self, datasets: Mapping[str, Any], channels: int) -> UserImages:
        def own_transform(among: list[Any]) -> list[Any]:
            return ready_datasets.own_transforms(among[0])[:1] if among else []

        every = list(datasets.values())
        held_out = [dataset for split, dataset in datasets.items() if split != "train"] or every
        return UserImages(
            first=None if self._restored else self._first_image(datasets),
            dataset=self._probe(own_transform(every), channels),
            training=self._probe([self.train_transform], channels),
            evaluation=self._probe([self.eval_transform], channels),
            held_out=self._probe([*own_transform(held_out), self.eval_transform], channels),
        )

    def _fixed_size(self, transform: Any) -> list[int] | None:
        if transform is None:
            return None
        schema, first = self.data_schema, self._first_image(self._raw_datasets)
        return self._probe([transform], schema["channels"]).fixed_size(first, schema["median_size"])

    def _probe(self, transforms: list[Any], channels: int) -> ProbedTransforms:
        """The same object for the same transforms, so that they are probed once."""
        transforms = [each for each in transforms if each is not None]
        for probed in self._probed:
            is_same = list(map(id, probed.transforms)) == list(map(id, transforms))
            if is_same and probed.channels == channels:
                return probed
        self._probed.append(ProbedTransforms(transforms, channels))
        return self._probed[-1]

    def _first_image(self, datasets: Mapping[str, Any]) -> Tensor:
        dataset = next(iter(datasets.values()))
        if self._first_image_of is None or self._first_image_of[0] is not dataset:
            self._first_image_of = dataset, _read_first_image(dataset)
        return self._first_image_of[1]


def _read_first_image(dataset: Any) -> Tensor:
    return read_each(dataset, lambda sample: as_image(sample[0]), count=1)[0]
