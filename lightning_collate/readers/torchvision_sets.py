"""Any classification data set of torchvision's, by its class name."""

import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightning_collate.errors import InputError
from lightning_collate.files import locked
from lightning_collate.readers.images import to_pixels
from lightning_collate.readers.records import LabelledImage, Notes, Source
from lightning_collate.readers.refusals import explained

# `split=` accepts other words in each data set; these are the ones that have labels.
SPLIT_NAMES = {
    "Country211": {"train": "train", "val": "valid", "test": "test"},
    "OxfordIIITPet": {"train": "trainval", "test": "test"},
    "Places365": {"train": "train-standard", "val": "val"},
    **{name: {"train": "train", "val": "val"} for name in ("ImageNet", "Imagenette")},
    **{
        name: {"train": "train", "val": "val", "test": "test"}
        for name in ("DTD", "FGVCAircraft", "Flowers102", "PCAM", "RenderedSST2")
    },
}


def open_torchvision(name: str, root: Path, arguments: dict[str, Any]) -> Source[LabelledImage]:
    """`arguments` go to the data set's constructor. Nothing is downloaded until a split is read."""
    from torchvision import datasets

    known = {key.lower(): kind for key, kind in vars(datasets).items() if inspect.isclass(kind)}
    kind = known.get(name.lower())
    if kind is None:
        raise InputError(f"torchvision has no data set {name!r}; try CIFAR10, SVHN or FashionMNIST")
    accepted = set(inspect.signature(kind).parameters)
    if "kwargs" in accepted:  # EMNIST and QMNIST pass the rest on to MNIST
        accepted |= set(inspect.signature(kind.__mro__[1]).parameters)
    shared = {"root": str(root), "download": True} | dict(arguments)
    shared = {k: v for k, v in shared.items() if k in accepted or k not in ("root", "download")}
    splits: dict[str, dict[str, Any]] = {"train": {}}
    if "train" in accepted and "train" not in arguments:
        splits = {"train": {"train": True}, "test": {"train": False}}
    elif "split" in accepted and "split" not in arguments:
        words = SPLIT_NAMES.get(kind.__name__, {"train": "train", "test": "test"})
        splits = {split: {"split": word} for split, word in words.items()}

    def read(split: str, notes: Notes) -> Iterator[LabelledImage]:
        failure = f"torchvision could not download or open {kind.__name__} in {root}"
        # Each data set fails in its own way.
        with explained(failure, Exception), locked(root / f"{kind.__name__}.lock"):
            return _records(kind(**shared, **splits[split]), f"{kind.__name__}/{split}")

    return Source("torchvision", [], {split: partial(read, split) for split in splits})


def _records(dataset: Any, name: str) -> Iterator[LabelledImage]:
    classes = getattr(dataset, "classes", None) or getattr(dataset, "categories", None) or []
    classes = [entry[0] if isinstance(entry, tuple) else str(entry) for entry in classes]
    if len(set(classes)) < len(classes):  # ImageNet has two classes called crane
        classes = [f"{number} {text}" for number, text in enumerate(classes)]
    for index in range(len(dataset)):
        image, target = dataset[index][:2]
        if not isinstance(image, Image.Image) or not isinstance(target, int | np.integer):
            raise InputError(f"{name} does not give images with one class number each")
        number = int(target)
        label = classes[number] if 0 <= number < len(classes) else str(number)
        yield LabelledImage(to_pixels(image), label, f"{name}[{index}]")
