"""The PNGs that a run leaves: its curves, and what `mode=inspect` saw."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from lightning_collate.app.messages import printable


def draw_curves(epochs: list[dict[str, float]], path: Path) -> None:
    keys = sorted({key for scores in epochs for key in scores} - {"step"})
    names = list(dict.fromkeys(key.rpartition("/")[2] for key in keys))
    with figure_at(path, 4 * max(1, len(names)), 3.2) as figure:
        for number, name in enumerate(names, start=1):
            axes = figure.add_subplot(1, len(names), number, title=name, xlabel="step")
            for key in (key for key in keys if key.rpartition("/")[2] == name):
                points = [(scores["step"], scores[key]) for scores in epochs if key in scores]
                colour = "C0" if key.startswith("train") else "C1"
                axes.plot(*zip(*points, strict=True), marker=".", label=key, color=colour)
            axes.legend()


def draw_data(datamodule: Any, path: Path) -> None:
    with figure_at(path, 12, 7) as figure:
        datamodule.draw_samples(figure)


@contextmanager
def figure_at(path: Path, width: float, height: float) -> Iterator[Figure]:
    # Labels are the user's text: `$a^$` is not a formula, and a script may lack its glyphs.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
        figure.savefig(path, dpi=100)
