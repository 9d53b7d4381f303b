"""Recognise CoNLL files, whose lines would otherwise pass for one-word texts with a class each."""

from itertools import groupby, islice
from pathlib import Path

from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.lines import read_lines


def refuse_tagged_words(path: Path, encoding: str) -> None:
    """Raise if the file has a word and its tags on each line, and blank lines between sentences."""
    lines = [line for line in islice(read_lines(path, encoding), 500) if not line.startswith("# ")]
    rows = [line.split() for line in lines]
    blocks = [list(block) for filled, block in groupby(rows, bool) if filled]
    widths = {len(row) for block in blocks for row in block}
    tags = [{tuple(row[1:]) for row in block} for block in blocks]
    # A list that is grouped by class has blank lines too, but one label in each block.
    is_mixed = sum(len(each) > 1 for each in tags) * 2 > len(blocks)
    is_spaced = len(blocks) >= max(3, len(rows) / 60)
    is_words = all(
        line.count("\t") in (0, len(row) - 1) for line, row in zip(lines, rows, strict=True) if row
    )
    if is_spaced and is_mixed and is_words and len(widths) == 1 and max(widths) > 1:
        delimiter = "tab" if any("\t" in line for line in lines) else " "
        raise Ambiguous(
            f"{path} looks like CoNLL: a word and its tag on each line, and a blank line between "
            "sentences. This task gives one class to a whole text; for tagging see "
            "docs/own-task.md. Each line can be read as a one-word text",
            [{"delimiter": delimiter, "text_column": 0, "label_column": max(widths) - 1}],
        )
