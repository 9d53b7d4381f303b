"""Labelled texts: the cleaning that all their formats share, and texts from a table."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_collate.readers.records import LabelledText, Notes, ReadOptions, Source
from lightning_collate.readers.tables.columns import text_and_label
from lightning_collate.readers.tables.table import Table


def open_text_table(table: Table, files: list[Path], options: ReadOptions) -> Source[LabelledText]:
    text, label = text_and_label(table, options)

    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(
            f"{table.name}: text from {table.describe(text)}, labels from {table.describe(label)}"
        )
        rows = ((t, y, where) for (t, y), where in table.select([text, label], notes))
        return keep_complete(rows, options.label_separator, notes)

    classes = [] if options.label_separator else table.classes.get(table.columns[label], [])
    return Source(table.format, files, {"train": read}, classes)


def keep_complete(
    rows: Iterable[tuple[str, str, str]], separator: str | None, notes: Notes
) -> Iterator[LabelledText]:
    """Cut each label at `separator`, and drop the (text, label, where) rows that lack either."""
    spellings: dict[str, str] = {}
    for text, label, where in rows:
        label = label.partition(separator)[0].strip() if separator else label
        label = unicodedata.normalize("NFC", label)  # `é` has two encodings, but is one class
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            notes.tell(f"the labels {other!r} and {label!r} are two classes")
        if text and label:
            yield LabelledText(text, label, where)
        else:
            notes.drop("blank label" if text else "blank text", where)
