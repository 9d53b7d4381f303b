"""Draws docs/layouts.png from real batches: `python docs/build/layouts.py`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import lightning_collate as lc

LENGTHS = [5, 2, 8, 3, 1, 4]
STEP = [3, 9, 2, 4, 5, 3, 2, 10, 4, 3, 5, 2]


def draw(axes: Any, title: str, cells: Any, width: int) -> None:
    """Each cell holds its sample's number from 1. Padding is 0, and -1 leaves a gap."""
    cells = np.atleast_2d(cells)
    colours = np.vstack([[0.92, 0.92, 0.92, 1], colormaps["Paired"](range(12)), [1, 1, 1, 1]])
    axes.pcolormesh(colours[cells], edgecolors="white", linewidth=1)
    axes.set(xlim=(0, width), ylim=(len(cells), 0), aspect="equal", anchor="NW")
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_axis_off()


def step_on_ranks() -> np.ndarray:
    samples, cells = [lc.pad([n] * size) for n, size in enumerate(STEP, 1)], np.full((6, 24), -1)
    left = 0
    for rank in range(3):
        options = {"global_batch_size": 12, "batch_size": 4, "rank": rank, "world_size": 3}
        [indices] = lc.BatchPlan(STEP, **options)
        batch = lc.collate([samples[index] for index in indices]).numpy()
        cells = np.vstack([cells, np.full((max(0, len(batch) - len(cells)), 24), -1)])
        cells[: len(batch), left : left + batch.shape[1]] = batch
        left += batch.shape[1] + 1
    return cells


def main() -> None:
    rows = [[n] * size for n, size in enumerate(LENGTHS, 1)]
    in_rows = lc.collate([lc.pad(rows[n]) for n in (2, 0, 3, 5, 1, 4)], row_length=8)
    panels = {
        "a": ("Padded: pad(x)", lc.collate(list(map(lc.pad, rows)))),
        "b": ("A random step, cut by size over 3 ranks: global_batch_size=12", step_on_ranks()),
        "c": ("Chained: chain(x)", lc.collate(list(map(lc.chain, rows)))),
        "d": ("Packed, step by step: pack(x)", lc.collate(list(map(lc.pack, rows))).data),
        "e": ("Shared rows: row_length=8", in_rows),
    }
    figure = Figure((7.6, 3.2), layout="constrained")
    places = figure.subplot_mosaic("ab;ec;ed", height_ratios=[6, 1, 1], width_ratios=[10, 24])
    for place, (title, cells) in panels.items():
        draw(places[place], title, cells, 10 if place in "ae" else 24)
    figure.supxlabel("A colour is a sample, and grey is padding.", fontsize=9)
    figure.savefig(Path(__file__).parents[1] / "layouts.png", dpi=100)


if __name__ == "__main__":
    main()
