"""CSV files whose texts a spreadsheet shows as they are."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A text that would run as a formula gets a leading apostrophe. Every text is quoted."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        writer.writerow(f"'{c}" if isinstance(c, str) and FORMULA.match(c) else c for c in row)
    # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    path.write_text(text.getvalue(), encoding, "backslashreplace", newline="")
