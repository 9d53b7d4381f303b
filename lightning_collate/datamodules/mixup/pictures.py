"""What `mode=inspect` draws of mixed images."""

from itertools import islice
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def draw_mixed_images(datamodule: Any, figure: Figure) -> None:
    batches = list(islice(datamodule.train_dataloader(), 6))  # each has a lambda of its own
    mean, std = (np.array(datamodule.data_schema[name]) for name in ("mean", "std"))
    if datamodule.data_schema.get("is_float"):  # the user's own scale: stretch each channel
        values = np.concatenate([x.float().transpose(0, 1).flatten(1) for x, _ in batches], axis=1)
        std = 1 / np.ptp(values, axis=1).clip(1e-6)
        mean = -values.min(axis=1) * std
    shown = [
        (image, _shares(targets, row))
        for images, targets in batches
        for row, image in enumerate(images[: 18 // len(batches)])
    ]
    for number, (image, shares) in enumerate(shown, start=1):
        axes = figure.add_subplot(3, 6, number)
        pixels = (image.permute(1, 2, 0).float().numpy() * std + mean).clip(0, 1)
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        parts = (f"{share:.0%} {datamodule.classes[n][:24]}" for n, share in shares)
        axes.set_title("\n".join(parts), fontsize=9)
        axes.set_axis_off()


def _shares(targets: Any, row: int) -> list[tuple[int, float]]:
    if not isinstance(targets, tuple):
        shares, labels = targets[row].topk(min(2, targets.shape[1]))
        return list(zip(labels.tolist(), shares.tolist(), strict=True))
    y, partner, lam = targets
    share = lam if isinstance(lam, float) else float(lam[row])
    if y.ndim == 2:  # several labels: each has the share of the images that show it
        mixed = share * y[row] + (1 - share) * partner[row]
        return [(n, float(mixed[n])) for n in mixed.nonzero()[:4, 0].tolist()]
    return [(int(y[row]), share), (int(partner[row]), 1 - share)]
