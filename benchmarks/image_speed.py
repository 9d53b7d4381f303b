"""From JPEG files to batches, against torchvision: `python -m benchmarks.image_speed`."""

import json
import tempfile
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import lightning_collate as lc
from benchmarks import photos
from benchmarks.timing import Row, compare, markdown_table

FOLDER_PEER = "`ImageFolder`, `decode_image`, v2 on uint8, one stack"
DETECTION_PEER = "torchvision's reference loader, with `decode_image`"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STORE_SIZE = 256
WHOLE: dict[str, Any] = {"val_fraction": 0, "test_fraction": 0}


def rows() -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*decoding.*deprecated")
            return [
                *folder(256, 640, 480, cache, reach=1.05, stored_reach=7),
                *folder(64, 2048, 1536, cache, reach=1.5, stored_reach=18),
                *detection(256, cache),
            ]
    finally:
        torch.set_num_threads(threads)


def folder(
    count: int, width: int, height: int, cache: str, reach: float, stored_reach: float
) -> Iterator[Row]:
    """Neither side mixes. The plain copy is that of the finished batches."""
    path = photos.class_folders(count, width, height)
    work = f"{count} JPEGs of {width}x{height}, `RandomResizedCrop(224)` and a flip"
    peer = folder_peer(path)
    for store_size, target in ((None, reach), (STORE_SIZE, stored_reach)):
        ours = folder_loader(path, cache, store_size)
        batches = [images for images, _ in ours]
        assert [each.shape for each in batches] == [images.shape for images, _ in peer]
        name = f"the same, from `store_size={store_size}`" if store_size else work
        yield _compare(name, FOLDER_PEER, ours, peer, batches, target)
    _require_same_images(path, cache)


def folder_loader(path: Path, cache: str, store_size: int | None, **options: Any) -> Any:
    options = {"train_transforms": _augmentation(), "alpha": 0, "mean": MEAN, "std": STD} | options
    datamodule = lc.MixUpDataModule(path, store_size=store_size, cache_dir=cache, **WHOLE | options)
    return datamodule.train_dataloader()


def folder_peer(path: Path, transform: Any = None, shuffle: bool = True) -> Any:
    transform = transform or v2.Compose(_augmentation())
    dataset = ImageFolder(path, transform, loader=partial(decode_image, mode="RGB"))
    return DataLoader(dataset, 64, shuffle, collate_fn=_stack_and_normalise)


def _augmentation() -> list[Any]:
    return [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]


def _stack_and_normalise(samples: list[Any]) -> Any:
    """In place, which is twice as fast as `ToDtype` and `Normalize`."""
    images, labels = zip(*samples, strict=True)
    mean, std = (torch.tensor(values)[:, None, None] * 255 for values in (MEAN, STD))
    return torch.stack(images).float().sub_(mean).div_(std), torch.tensor(labels)


def _require_same_images(path: Path, cache: str) -> None:
    """Under a transform that draws nothing, both sides give nearly the same batch."""
    resize = v2.Resize([224, 224])
    expected = torch.cat([images for images, _ in folder_peer(path, resize, shuffle=False)])
    for store_size in (None, STORE_SIZE):
        loader = folder_loader(path, cache, store_size, train_transforms=resize)
        for images, _ in loader:
            assert (images - expected[loader.batch_info.indices]).abs().mean() < 0.03


class CocoFiles(Dataset[Any]):
    """The `hflip` preset of torchvision's detection reference, with its faster decoder."""

    def __init__(self, path: Path, flip: float) -> None:
        document = json.loads((path / "instances.json").read_text())
        self.files = [str(path / "images" / image["file_name"]) for image in document["images"]]
        self.objects = defaultdict(list)
        for annotation in document["annotations"]:
            self.objects[annotation["image_id"]].append(annotation)
        self.transform = v2.Compose([
            v2.RandomHorizontalFlip(flip),
            v2.ToDtype(torch.float32, scale=True),
            v2.ConvertBoundingBoxFormat("XYXY"),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ])  # fmt: skip

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        image, objects = decode_image(self.files[index], "RGB"), self.objects[index]
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.shape[1:]),
            "labels": torch.tensor([each["category_id"] for each in objects]),
        }
        return self.transform(tv_tensors.Image(image), target)


def detection(count: int, cache: str) -> Iterator[Row]:
    path = photos.coco(count, 640, 480)
    ours = detection_loader(path, cache, None, flip=1)
    images, targets = next(iter(ours))
    for index, image, target in zip(ours.batch_info.indices, images, targets, strict=True):
        expected, objects = CocoFiles(path, flip=1)[int(index)]
        assert (image - expected).abs().mean() < 0.005
        assert_close({key: target[key] for key in objects}, objects)

    work = f"detection, {count} JPEGs of 640x480 and a flip, through one worker"
    peer = detection_peer(path)
    for store_size, reach in ((None, 1), (STORE_SIZE, 4)):
        ours = detection_loader(path, cache, store_size)
        outputs = [image for images, _ in ours for image in images]
        name = f"the same, from `store_size={store_size}`" if store_size else work
        yield _compare(name, DETECTION_PEER, ours, peer, outputs, reach)


def detection_loader(path: Path, cache: str, store_size: int | None, flip: float = 0.5) -> Any:
    options = {"train_transforms": [v2.RandomHorizontalFlip(flip)], "store_size": store_size}
    datamodule = lc.DetectionDataModule(
        path, batch_size=8, num_workers=1, cache_dir=cache, **WHOLE | options
    )
    return datamodule.train_dataloader()


def detection_peer(path: Path) -> Any:
    worker: dict[str, Any] = {"num_workers": 1, "persistent_workers": True}
    return DataLoader(CocoFiles(path, flip=0.5), 8, True, collate_fn=_transposed, **worker)


def _transposed(batch: list[Any]) -> Any:
    return tuple(zip(*batch, strict=True))


def _compare(work: str, name: str, ours: Any, peer: Any, outputs: list[Any], reach: float) -> Row:
    copy = partial(_copy, [output.numpy() for output in outputs])
    calls: list[Callable[[], None]] = [partial(_drain, ours), partial(_drain, peer)]
    return compare(work, name, *calls, reach=reach, copy=copy, rounds=7)


def _drain(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def _copy(arrays: list[np.ndarray]) -> None:
    """Into memory that has been written before, so that no page is cleared on the way."""
    for array in arrays:
        np.copyto(_TARGET[: array.size], array.reshape(-1))


_TARGET = np.empty(64 * 3 * 224 * 224, np.float32)

if __name__ == "__main__":
    print(markdown_table(rows()))
