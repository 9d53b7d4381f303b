"""Texts whose labels are in a second file, row for row: `train_text.txt` and `train_labels.txt`."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.labelled_texts import keep_complete
from lightning_collate.readers.lines import first_lines, plain, suffix_of
from lightning_collate.readers.parallel import aligned_lines, by_side
from lightning_collate.readers.records import LabelledText, Notes, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.columns import id_column, label_beside, text_alone

TEXT_SIDES = {"text", "texts", "sentences", "x"}
LABEL_SIDES = {"label", "labels", "y"}
DELIMITED = (".csv", ".tsv")


def label_files(
    files: Sequence[Path], options: ReadOptions, only: Path | None = None
) -> dict[Path, Path]:
    """Each file of texts -> its file of labels. With `only`, just the pair that it belongs to."""
    files = [f for f in files if suffix_of(f) in DELIMITED or suffix_of(f) not in TABLE_SUFFIXES]
    found = {}
    for sides in by_side(files, TEXT_SIDES | LABEL_SIDES).values():
        texts, labels = (
            [sides[s] for s in kind & set(sides)] for kind in (TEXT_SIDES, LABEL_SIDES)
        )
        if len(texts) == len(labels) == 1:
            found[texts[0]] = labels[0]
    for file in files:  # `train.txt` with `train_labels.txt` or `train.labels`
        stem = plain(file).stem
        if suffix_of(file) == ".txt" and stem.lower() in layout.SPLIT_WORDS:
            beside = re.compile(rf"{stem}[._-]labels?(\.txt)?(\.gz)?", re.IGNORECASE)
            found.update((file, other) for other in files if beside.fullmatch(other.name))
    pairs = [pair for pair in found.items() if not options.format and only in (None, *pair)]
    return {texts: labels for texts, labels in pairs if _holds_labels(labels, options)}


def open_with_labels(texts: Path, labels: Path, options: ReadOptions) -> Source[LabelledText]:
    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"text from {texts}, labels from {labels}")
        if suffix_of(texts) in DELIMITED:
            rows = _aligned_rows(texts, labels, options, notes)
        else:
            rows = aligned_lines(texts, labels, options.encoding)
        return keep_complete(rows, options.label_separator, notes)

    return Source("label_file", [texts, labels], {"train": read})


def _holds_labels(file: Path, options: ReadOptions) -> bool:
    """A list of the class names does not, and neither does a table that has the texts too."""
    lines = first_lines(file, options.encoding, 1000)
    if suffix_of(file) in DELIMITED:
        table = open_table(file, options)
        if len(table.columns) > 1 + (
            id_column(table, ReadOptions()) == 0 or table.columns[0] == ""
        ):
            return False
        lines = table.values(len(table.columns) - 1)
    return len(set(lines)) < len(lines) or all(map(str.isdecimal, lines))


def _aligned_rows(
    texts: Path, labels: Path, options: ReadOptions, notes: Notes
) -> Iterator[tuple[str, str, str]]:
    left, right = open_table(texts, options), open_table(labels, options)
    keyed = len(right.columns) > 1  # by an id or a row number, which both files must then share
    ours = left.select([text_alone(left, options)] + [0] * keyed, notes)
    theirs = right.select([label_beside(right, options, [0] * keyed)] + [0] * keyed, notes)
    empty = notes.dropped["empty row"]
    for text, label in zip_longest(ours, theirs):
        # Without ids, an empty row may be a blank cell, and skipping it would shift the labels.
        shifted = not keyed and notes.dropped["empty row"] > empty
        if text is None or label is None or shifted or text[0][1:] != label[0][1:]:
            raise InputError(
                f"{(text or label)[1]}: the rows of {texts} and {labels} do not line up"
            )
        yield text[0][0], label[0][0], text[1]
