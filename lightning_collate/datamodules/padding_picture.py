"""The default picture of `mode=inspect`: the lengths, and what a batch pads."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from lightning_collate.core.rows import row_layouts
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.plan.cost import Cost
from lightning_collate.loading.steps import Position

REAL, PADDING = ("#3b75af", "#6d9dca"), "#f2b880"  # neighbouring samples differ in shade
MOST_BATCHES = 101


def draw_lengths(figure: Figure, planned: BatchPlan, random: BatchPlan) -> None:
    figure.set_size_inches(12, 3.8)
    histogram, *panels = figure.subplots(1, 3)
    widths = planned.widths if planned.real_widths is None else planned.real_widths
    width = 1 + np.ptp(widths) // 80
    edges = np.arange(widths.min(), widths.max() + width + 1, width)
    for side, name in zip(widths, ("input", "target", *map(str, range(3, 99))), strict=False):
        histogram.hist(side, edges, alpha=0.6, label=name)
    histogram.set(title="Training lengths", xlabel="length", ylabel="samples", yscale="log")
    # The stock labels of a log axis are formulas, which are off here.
    histogram.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    histogram.legend()
    for axes, title, plan in zip(panels, ("Planned", "Random"), (planned, random), strict=True):
        steps = plan.steps(Position())[:MOST_BATCHES]
        batches = sorted((_sample_of_each_cell(plan, step.indices) for step in steps), key=_padding)
        typical = batches[len(batches) // 2]
        cells = np.where(typical < 0, 0, 1 + typical % 2)[:, :: 1 + typical.shape[1] // 2000]
        colours = ListedColormap([PADDING, *REAL])
        axes.imshow(cells, aspect="auto", cmap=colours, vmin=0, vmax=2, interpolation="nearest")
        title = f"{title}: a median batch\n{_padding(typical):.0%} padding (orange)"
        axes.set(xlabel="cells, side by side", ylabel="row")
        axes.set_title(title, fontsize=10)


def _sample_of_each_cell(plan: BatchPlan, indices: np.ndarray) -> np.ndarray:
    """`(rows, cells of all sides)`: the sample's place in the batch, and -1 on padding."""
    sizes = plan.widths if plan.real_widths is None else plan.real_widths
    lengths, (rows, widths) = sizes[:, indices], plan.shape_of(indices)
    if type(plan.cost) is not Cost:
        return np.hstack([side.segments for side in row_layouts(lengths, [w or 1 for w in widths])])
    real = np.hstack(
        [np.arange(w) < side[:, None] for side, w in zip(lengths, widths, strict=True)]
    )
    return np.where(real, np.arange(rows)[:, None], -1)


def _padding(cells: np.ndarray) -> float:
    return float((cells < 0).sum() / max(1, cells.size))
