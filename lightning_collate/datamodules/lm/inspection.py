"""What `mode=inspect` shows of a batch: its rows, and the tokens that count."""

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lightning_collate.datamodules.lm.collators import IGNORED

COLOURS = {"padding": "#f2b880", "context": "#c9d3dd", "counts for the loss": "#3b75af"}
MOST_CHARACTERS = 600


def first_row(batch: dict[str, Any], tokenizer: Any) -> list[list[tuple[str, bool]]]:
    """For each sample of the first row, its stretches of text and whether each counts."""
    real, starts = (each[0] for each in _real_and_starts(batch))
    ids, counts = batch["input_ids"][0].numpy(), batch["labels"][0].numpy() != IGNORED
    return [
        [
            (tokenizer.decode(ids[list(stretch)].tolist()), bool(is_counted))
            for is_counted, stretch in groupby(cells, counts.__getitem__)
        ]
        for cells in np.split(np.flatnonzero(real), np.flatnonzero(starts)[1:])
    ]


def row_lines(row: list[list[tuple[str, bool]]]) -> list[str]:
    lines = [f"The first row, with {len(row)} sample(s). The tokens in «» count for the loss:"]
    for sample in row:
        parts = (f"«{_brief(text)}»" if counts else _brief(text) for text, counts in sample)
        lines.append(f"  {''.join(parts)}")
    return lines


def draw_batch(figure: Figure, batch: dict[str, Any], lengths: np.ndarray) -> None:
    figure.set_size_inches(12, 3.8)
    histogram, rows = figure.subplots(1, 2, width_ratios=[1, 3])
    histogram.hist(lengths, bins=min(40, 1 + np.ptp(lengths)))
    histogram.set(title="Training lengths", xlabel="tokens", ylabel="samples")
    real, starts = _real_and_starts(batch)
    kinds = real.astype(int) + (batch["labels"].numpy() != IGNORED)
    colours = ListedColormap(list(COLOURS.values()))
    rows.imshow(kinds, aspect="auto", cmap=colours, vmin=0, vmax=2, interpolation="nearest")
    row, cell = np.nonzero(starts)
    rows.vlines(cell - 0.5, row - 0.5, row + 0.5, color="black", linewidth=1)
    rows.set(title="The first batch; a line starts a sample", xlabel="position", ylabel="row")
    patches = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower right", ncols=3, frameon=False)


def _real_and_starts(batch: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if "attention_mask" in batch:
        real = batch["attention_mask"].numpy() > 0
        return real, real & (np.arange(real.shape[1]) == 0)
    positions = batch["position_ids"].numpy()
    starts = np.roll(positions, -1, axis=1) == 1  # every sample has at least two tokens
    return (positions > 0) | starts, starts


def _brief(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
