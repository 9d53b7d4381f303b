"""Writes JSON, CSV and PNG files whole, and so that the user's text stays text."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_collate import files
from lightning_collate.app.messages import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
# A spreadsheet runs nothing for a signed number, or for signs alone.
HARMLESS = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]+", re.ASCII)


def write_json(path: files.AnyPath, value: Any) -> None:
    files.write_text(path, json.dumps(value, indent=2) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A text that would run as a formula gets a leading apostrophe. Every text is quoted."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        writer.writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
    # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    with files.write_whole(path) as file:
        file.write(text.getvalue().encode(encoding, "backslashreplace"))


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and bool(FORMULA.match(cell)) and not HARMLESS.fullmatch(cell)


@contextmanager
def figure_at(path: Path, width: float, height: float) -> Iterator["Figure"]:
    import matplotlib  # It is slow to import, and most of a command needs none of it.
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    # Labels are the user's text: `$a^$` is not a formula, and a script may lack its glyphs.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
        with files.write_whole(path) as file:
            figure.savefig(file, format="png", dpi=100)
