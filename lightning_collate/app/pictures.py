"""The PNGs that a run leaves: its curves, and what `mode=inspect` saw."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullFormatter

from lightning_collate.app.messages import printable
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.loading.plan.position import Position

REAL, PADDING = "#3b75af", "#f2b880"


def draw_curves(epochs: list[dict[str, float]], path: Path) -> None:
    keys = sorted({key for scores in epochs for key in scores} - {"step"})
    names = list(dict.fromkeys(key.rpartition("/")[2] for key in keys))
    with _figure(path, 4 * max(1, len(names)), 3.2) as figure:
        for number, name in enumerate(names, start=1):
            axes = figure.add_subplot(1, len(names), number, title=name, xlabel="step")
            for key in (key for key in keys if key.rpartition("/")[2] == name):
                points = [(scores["step"], scores[key]) for scores in epochs if key in scores]
                colour = "C0" if key.startswith("train") else "C1"
                axes.plot(*zip(*points, strict=True), marker=".", label=key, color=colour)
            axes.legend()


def draw_data(datamodule: CollateDataModule, path: Path) -> None:
    draw = {"mixup": _mixed_images, "detection": _boxes}.get(getattr(datamodule, "_task", ""))
    with _figure(path, 12, 7 if draw else 3.8) as figure:
        (draw or _lengths)(figure, datamodule)


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    # Labels are the user's text: `$a^$` is not a formula, and a script may lack its glyphs.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=100)


def _lengths(figure: Figure, datamodule: CollateDataModule) -> None:
    histogram, *panels = figure.subplots(1, 3)
    widths = datamodule._plan("train").widths
    edges = np.arange(widths.min(), widths.max() + 2, 1 + np.ptp(widths) // 80)
    for side, name in zip(widths, ("input", "target", *map(str, range(3, 99))), strict=False):
        histogram.hist(
            side, np.append(edges, edges[-1] + np.diff(edges)[-1]), alpha=0.6, label=name
        )
    histogram.set(title="Training lengths", xlabel="length", ylabel="samples", yscale="log")
    # The stock labels of a log axis are formulas, which are off here.
    histogram.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    histogram.legend()
    for axes, title, group in zip(
        panels, ("Planned", "Random"), (datamodule.group, False), strict=True
    ):
        batches = [
            widths[:, s.indices] for s in datamodule._plan("train", group=group).steps(Position())
        ]
        typical = sorted(batches, key=_padded_share)[len(batches) // 2]
        step = 1 + typical.max() // 2000
        real = np.hstack([np.arange(0, side.max(), step) < side[:, None] for side in typical])
        colours = ListedColormap([PADDING, REAL])
        axes.imshow(real, aspect="auto", cmap=colours, vmin=0, vmax=1, interpolation="nearest")
        title = f"{title}: a median batch\n{_padded_share(typical):.0%} padding (orange)"
        axes.set(xlabel="cells, side by side", ylabel="sample")
        axes.set_title(title, fontsize=10)


def _padded_share(widths: np.ndarray) -> float:
    return 1 - widths.sum() / max(1, widths.max(axis=1).sum() * widths.shape[1])


def _mixed_images(figure: Figure, datamodule: Any) -> None:
    batches = list(islice(datamodule.train_dataloader(), 6))  # each has a lambda of its own
    mean, std = (np.array(datamodule._schema[name]) for name in ("mean", "std"))
    shown = [
        (image, _shares(targets, row))
        for images, targets in batches
        for row, image in enumerate(images[: 18 // len(batches)])
    ]
    for number, (image, shares) in enumerate(shown, start=1):
        axes = figure.add_subplot(3, 6, number)
        pixels = (image.permute(1, 2, 0).float().numpy() * std + mean).clip(0, 1)
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        parts = (f"{share:.0%} {_name(datamodule, n)}" for n, share in shares)
        axes.set_title("\n".join(parts), fontsize=9)
        axes.set_axis_off()


def _shares(targets: Any, row: int) -> list[tuple[int, float]]:
    if not isinstance(targets, tuple):
        shares, labels = targets[row].topk(min(2, targets.shape[1]))
        return list(zip(labels.tolist(), shares.tolist(), strict=True))
    y, partner, lam = targets
    share = lam if isinstance(lam, float) else float(lam[row])
    return [(int(y[row]), share), (int(partner[row]), 1 - share)]


def _boxes(figure: Figure, datamodule: Any) -> None:
    samples = (pair for batch in datamodule.train_dataloader() for pair in zip(*batch, strict=True))
    for number, (image, target) in zip(range(1, 7), samples, strict=False):
        axes = figure.add_subplot(2, 3, number)
        axes.imshow(image.permute(1, 2, 0).numpy().clip(0, 1))
        axes.set_axis_off()
        for box, label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True):
            colour, (left, top) = f"C{(label - 1) % 10}", (box[0] - 0.5, box[1] - 0.5)
            size = box[2] - box[0], box[3] - box[1]
            axes.add_patch(Rectangle((left, top), *size, fill=False, color=colour, linewidth=1.5))
            tag = {"facecolor": colour, "pad": 1, "linewidth": 0}
            name = _name(datamodule, label - 1)
            axes.text(left, top, name, color="white", size=7, va="top", bbox=tag, clip_on=True)


def _name(datamodule: Any, label: int) -> str:
    return printable(datamodule.classes[label])[:24]
