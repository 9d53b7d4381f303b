"""Draws objects on their images: training samples, and predictions."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from lightning_collate import rle
from lightning_collate.datamodules.detection.targets import as_keypoints

SHOWN_SAMPLES = 6
CONFIDENT = 0.5  # the score from which a predicted object is drawn
LONG_SIDE_INCHES = 8


def draw_annotated(
    figure: Figure, samples: Sequence[Any], names: Sequence[str], classes: Sequence[str]
) -> None:
    for number, ((image, target), name) in enumerate(zip(samples, names, strict=True), start=1):
        axes = figure.add_subplot(2, 3, number)
        axes.set_title(PurePath(name).name[-40:], fontsize=9)
        _draw(axes, image, image.shape[1:], target, classes)


def draw_found(
    figure: Figure, image: Tensor, size: Sequence[int], found: Any, classes: Sequence[str]
) -> None:
    """`found` is in the pixels of an image of `size`, which fills the figure."""
    figure.set_layout_engine("none")
    height, width = (max(0.1, LONG_SIDE_INCHES * side / max(size)) for side in size)
    figure.set_size_inches(width, height)
    _draw(figure.add_axes((0, 0, 1, 1)), image, size, found, classes)
    if not any(score >= CONFIDENT for score in found["scores"]):
        box = {"facecolor": "white", "linewidth": 0}
        figure.text(0.01, 0.01, drawn_summary([found]), size=9, va="bottom", bbox=box)


def drawn_summary(predictions: Iterable[Any]) -> str:
    scores = [float(score) for found in predictions for score in found["scores"]]
    drawn = sum(score >= CONFIDENT for score in scores)
    highest = f"; the highest is {max(scores):.2f}" if scores and not drawn else ""
    return f"{drawn} of {len(scores)} objects have a score of {CONFIDENT} or more{highest}"


def _draw(
    axes: Any, image: Tensor, size: Sequence[int], objects: Any, classes: Sequence[str]
) -> None:
    pixels = (image / 255 if image.dtype == torch.uint8 else image.float()).clamp(0, 1)
    extent = (0, size[1], size[0], 0)  # so that a box's corners are those of pixels
    axes.imshow(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy(), extent=extent)
    overlay = np.zeros((*size, 4), np.float32)
    for row, label in enumerate(objects["labels"].tolist()):
        score = float(objects["scores"][row]) if "scores" in objects else None
        if score is not None and score < CONFIDENT:
            continue
        colour, (left, top, right, bottom) = f"C{(label - 1) % 10}", objects["boxes"][row].tolist()
        frame: Any = {"fill": False, "color": colour, "linewidth": 1.5}
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, **frame))
        name = classes[label - 1][:24] if label <= len(classes) else str(label)
        tag = {"facecolor": colour, "pad": 1, "linewidth": 0}
        text = name if score is None else f"{name} {score:.2f}"
        axes.text(left, top, text, color="white", size=7, va="top", bbox=tag, clip_on=True)
        if len(objects.get("masks", ())) == len(objects["labels"]):
            mask = objects["masks"][row]
            mask = rle.decode([mask], size)[0] if isinstance(mask, dict) else np.asarray(mask)
            overlay[mask > 0] = to_rgba(f"C{row % 10}", 0.5)  # neighbours differ, in one class too
        if "keypoints" in objects:
            points = as_keypoints(objects["keypoints"])[row]
            x, y, _ = points[points[:, 2] > 0].T.numpy()
            axes.scatter(x, y, s=12, color=colour, edgecolors="white", linewidths=0.5)
    if overlay.any():
        axes.imshow(overlay, extent=extent)
    axes.axis(extent)
    axes.set_axis_off()
