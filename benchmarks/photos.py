"""Generated JPEG files that compress as photographs do, kept in `runs/bench/photos`."""

import json
import os
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_collate.storage.cache import written_once

ROOT = Path("runs/bench/photos").absolute()
CLASSES = 10
BOXES_AN_IMAGE = 7
DISTINCT_PICTURES = 8


def class_folders(count: int, width: int, height: int) -> Path:
    def write(folder: Path) -> Path:
        for number, content in enumerate(_jpegs(count, width, height)):
            os.makedirs(inner := folder / f"class{number % CLASSES}", exist_ok=True)
            (inner / f"{number:06}.jpg").write_bytes(content)
        return folder

    return written_once(ROOT / f"classes-{count}-{width}x{height}", write)


def coco(count: int, width: int, height: int) -> Path:
    """A folder with `images` and `instances.json`."""
    write = partial(_write_coco, count=count, width=width, height=height)
    return written_once(ROOT / f"coco-{count}-{width}x{height}", write)


def _write_coco(folder: Path, count: int, width: int, height: int) -> Path:
    rng, images, annotations = np.random.default_rng(0), [], []
    (folder / "images").mkdir()
    for number, content in enumerate(_jpegs(count, width, height)):
        name = f"{number:06}.jpg"
        (folder / "images" / name).write_bytes(content)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for box in rng.integers(16, min(width, height) // 2, (BOXES_AN_IMAGE, 4)).tolist():
            kind = int(rng.integers(CLASSES)) + 1
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": kind}
            annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": n + 1, "name": f"class{n}"} for n in range(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(document))
    return folder


def _jpegs(count: int, width: int, height: int) -> Iterator[bytes]:
    """A few pictures in turn. A comment in each file makes it differ from all others."""
    pictures = [_picture(seed, width, height) for seed in range(DISTINCT_PICTURES)]
    for number, content in enumerate(islice(cycle(pictures), count)):
        yield content[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + content[2:]


def _picture(seed: int, width: int, height: int) -> bytes:
    """Noise whose amplitude falls with its frequency: 2 to 3 bits a pixel, at quality 90."""
    rng = np.random.default_rng(seed)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    planes = []
    for falling, contrast in ((1.35, 50), (1.8, 12), (1.8, 12)):  # brightness, then colour
        phases = np.exp(2j * np.pi * rng.random(frequency.shape))
        plane = np.fft.irfft2(phases / frequency**falling, (height, width))
        planes.append(
            Image.fromarray((128 + contrast * plane / plane.std()).clip(0, 255).astype(np.uint8))
        )
    Image.merge("YCbCr", planes).save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()
