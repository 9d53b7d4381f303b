"""First and second starts on image folders: `python -m benchmarks.image_setup`."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks import photos
from benchmarks.timing import compare
from lightning_collate import MixUpDataModule
from lightning_collate.files import TIMESTAMP_TICK_NS

COUNTS = (5_000, 50_000)
SIZE = (320, 240)  # 50,000 such files take 1.5 GB
MOST_SCANS = 2


def start(path: Path, cache: str) -> None:
    """From nothing in memory to a training loader."""
    transforms = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    datamodule = MixUpDataModule(path, train_transforms=transforms, cache_dir=cache)
    datamodule.setup("fit")
    datamodule.train_dataloader()


def stat_each(path: Path) -> None:
    """The least that notices a changed file."""
    for folder in os.scandir(path):
        descriptor = os.open(folder, os.O_RDONLY)
        for name in os.listdir(descriptor):
            os.stat(name, dir_fd=descriptor)
        os.close(descriptor)


def line(count: int) -> str:
    path = photos.class_folders(count, *SIZE)
    time.sleep(TIMESTAMP_TICK_NS / 1e9)  # a file that was written just now is not yet trusted
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        start(path, cache)
        first = time.perf_counter() - began
        calls = partial(start, path, cache), partial(ImageFolder, path)
        row = compare("", "", *calls, reach=1 / MOST_SCANS, copy=partial(stat_each, path), rounds=9)
    times = " | ".join(
        f"{seconds * 1e3:,.0f} ms" for seconds in (row.ours, row.peer, row.copy or 0)
    )
    ratio = f"{1 / row.speedup:.2f}x ({1 / row.high:.2f} to {1 / row.low:.2f})"
    target = f"{MOST_SCANS}x, {'met' if row.reached else 'missed'}"
    return f"| {count:,} | {first:.1f} s | {times} | {ratio} | {target} |"


if __name__ == "__main__":
    print(
        "| Generated JPEGs | First start | Second start | `ImageFolder` | A `stat` of each file "
        "| Second start over `ImageFolder` (quartiles) | At most |\n|--:|--:|--:|--:|--:|--:|---|"
    )
    for count in map(int, sys.argv[1:] or COUNTS):
        print(line(count), flush=True)
