"""Draws training images as the model gets them, each with its classes' shares and its files."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_collate.datamodules.mixup.preprocessing import ImagePreprocessing

ROWS, COLUMNS = 3, 6
SHOWN_SAMPLES = ROWS * COLUMNS
LEAST_SHARE = 0.005  # A smaller one would read as 0%.


def draw_mixed(
    figure: Figure,
    batches: Sequence[Any],
    names: Sequence[Sequence[str]],
    preprocessing: ImagePreprocessing,
    classes: Sequence[str],
) -> None:
    """Shows the first row of each batch of two samples, whose files are its `names`."""
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    if preprocessing.is_float:  # The scale is the user's own, so each channel is stretched.
        values = np.concatenate([x.float().transpose(0, 1).flatten(1) for x, _ in batches], axis=1)
        std = 1 / np.ptp(values, axis=1).clip(1e-6)
        mean = -values.min(axis=1) * std
    for number, ((images, targets), files) in enumerate(zip(batches, names, strict=True), start=1):
        axes = figure.add_subplot(ROWS, COLUMNS, number)
        pixels = (images[0].permute(1, 2, 0).float().numpy() * std + mean).clip(0, 1)
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        shares = sorted(_shares(targets, len(classes)).items(), key=lambda item: -item[1])[:4]
        title = (f"{share:.0%} {classes[n][:24]}" for n, share in shares if share >= LEAST_SHARE)
        axes.set_title("\n".join(title), fontsize=9)
        if isinstance(targets, tuple) and np.ravel(targets[2])[0] < 0.5:
            files = files[::-1]  # The one with the larger share comes first, as in the title.
        shown = (PurePath(file).name[-28:] for file in files[: 2 if _is_mixed(targets) else 1])
        axes.set_xlabel("\n+ ".join(shown), fontsize=7)
        axes.set(xticks=[], yticks=[], frame_on=False)


def _is_mixed(targets: Any) -> bool:
    if isinstance(targets, tuple):
        return float(np.ravel(targets[2])[0]) < 1
    return targets.is_floating_point() and not set(targets[0].tolist()) <= {0, 1}


def _shares(targets: Any, classes: int) -> dict[int, float]:
    """Of the first row. With several labels, each has the share of the images that show it."""
    own, partner, lam = targets if isinstance(targets, tuple) else (targets, targets, 1.0)
    share = float(np.ravel(lam)[0])
    shares = np.zeros(classes)
    for labels, weight in ((own[0], share), (partner[0], 1 - share)):
        if labels.ndim:
            shares += weight * labels.float().numpy()
        else:
            shares[int(labels)] += weight
    return dict(enumerate(shares.tolist()))
