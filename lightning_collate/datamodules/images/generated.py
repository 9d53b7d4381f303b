"""Generated pictures of shapes: one a picture in class folders, or several with COCO boxes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

PICTURES_A_CLASS = 200
SCENES = 160
SHAPES = ("circle", "cross", "square", "triangle")
CATEGORY_IDS = {"circle": 1, "square": 4, "triangle": 9}
KEYPOINTS = ["top", "left", "right"]
Square = tuple[int, int, int]  # left, top, side


def write_shapes(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        (folder / "shapes" / shape).mkdir(parents=True, exist_ok=True)
        for number in range(PICTURES_A_CLASS):
            image = _background(rng, 32, 48)
            shortest = min(image.size)
            _draw(rng, image, shape, _place(rng, image, shortest // 2, shortest * 7 // 8))
            image.save(folder / "shapes" / shape / f"{number:03}.png", compress_level=1)
    return folder / "shapes"


def write_scenes(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    root = folder / "scenes"
    (root / "images").mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, SCENES + 1):
        image = _background(rng, 64, 128)
        for left, top, side in _scatter(rng, image, rng.choice(5, p=[0.05, 0.2, 0.3, 0.25, 0.2])):
            shape = list(CATEGORY_IDS)[rng.integers(len(CATEGORY_IDS))]
            _draw(rng, image, shape, (left, top, side))
            ids = {"id": len(annotations) + 1, "image_id": number}
            box = {"bbox": [left, top, side, side], "area": side * side, "iscrowd": 0}
            box |= _outline_and_keypoints(shape, (left, top, side))
            annotations.append(ids | {"category_id": CATEGORY_IDS[shape]} | box)
        name, (width, height) = f"{number:03}.png", image.size
        image.save(root / "images" / name, compress_level=1)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    categories = [
        {"id": number, "name": name, "keypoints": KEYPOINTS}
        for name, number in CATEGORY_IDS.items()
    ]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "instances.json").write_text(json.dumps(document), encoding="utf-8")
    return root


def _outline_and_keypoints(shape: str, square: Square) -> dict[str, Any]:
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    outlines: dict[str, Any] = {  # in shares of the side
        "circle": (np.c_[np.cos(angles), np.sin(angles)] + 1) / 2,
        "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
        "triangle": [(0.5, 0), (1, 1), (0, 1)],
    }
    widest = 1 if shape == "triangle" else 0.5
    outline, points = (
        (np.multiply(shares, square[2]) + square[:2]).round(2)
        for shares in (outlines[shape], [(0.5, 0), (0, widest), (1, widest)])
    )
    keypoints = np.c_[points, [2] * len(points)].ravel().tolist()
    return {"segmentation": [outline.ravel().tolist()], "keypoints": keypoints, "num_keypoints": 3}


def _background(rng: np.random.Generator, smallest: int, largest: int) -> Image.Image:
    height, width = rng.integers(smallest, largest + 1, 2)
    pixels = rng.integers(0, 70, 3) + rng.integers(0, 24, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def _place(rng: np.random.Generator, image: Image.Image, smallest: int, largest: int) -> Square:
    side = int(rng.integers(smallest, largest + 1))
    left, top = (int(rng.integers(extent - side + 1)) for extent in image.size)
    return left, top, side


def _scatter(rng: np.random.Generator, image: Image.Image, count: int) -> list[Square]:
    """Up to `count` squares that do not touch."""
    placed: list[Square] = []
    for _ in range(20 * count):
        x, y, side = _place(rng, image, 18, 48)
        if len(placed) < count and all(
            x > left + other or left > x + side or y > top + other or top > y + side
            for left, top, other in placed
        ):
            placed.append((x, y, side))
    return placed


def _draw(rng: np.random.Generator, image: Image.Image, shape: str, square: Square) -> None:
    """In a random bright colour, so that only the outline tells the class."""
    left, top, side = square
    right, bottom, third = left + side - 1, top + side - 1, side // 3
    colour = tuple(int(value) for value in rng.integers(130, 256, 3))
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], colour)
    else:
        pen.rectangle((left + third, top, right - third, bottom), colour)
        pen.rectangle((left, top + third, right, bottom - third), colour)
