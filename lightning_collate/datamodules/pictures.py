"""The default picture of `mode=inspect`: the lengths, and what a batch pads."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.plan.position import Position

REAL, PADDING = "#3b75af", "#f2b880"


def draw_lengths(figure: Figure, planned: BatchPlan, random: BatchPlan) -> None:
    figure.set_size_inches(12, 3.8)
    histogram, *panels = figure.subplots(1, 3)
    widths = planned.widths
    width = 1 + np.ptp(widths) // 80
    edges = np.arange(widths.min(), widths.max() + width + 1, width)
    for side, name in zip(widths, ("input", "target", *map(str, range(3, 99))), strict=False):
        histogram.hist(side, edges, alpha=0.6, label=name)
    histogram.set(title="Training lengths", xlabel="length", ylabel="samples", yscale="log")
    # The stock labels of a log axis are formulas, which are off here.
    histogram.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    histogram.legend()
    for axes, title, plan in zip(panels, ("Planned", "Random"), (planned, random), strict=True):
        batches = [widths[:, step.indices] for step in plan.steps(Position())]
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
