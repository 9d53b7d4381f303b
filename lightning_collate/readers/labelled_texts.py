"""Labelled texts from a table, and the cleaning that all labelled records share."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_collate.readers.records import Label, LabelledText, Notes, ReadOptions, Source
from lightning_collate.readers.tables.columns import text_and_label
from lightning_collate.readers.tables.rows import chosen, declared_classes, read_rows
from lightning_collate.readers.tables.table import Table


def open_text_table(table: Table, files: list[Path], options: ReadOptions) -> Source[LabelledText]:
    text, label = text_and_label(table, options)

    def read(notes: Notes) -> Iterator[LabelledText]:
        rows = read_rows(table, {"text_column": text, "label_column": label}, options, notes)
        return keep_complete(((t, y, at) for (t, y), at in rows), options.label_separator, notes)

    classes = declared_classes(table, label, options)
    return Source(table.format, files, {"train": read}, classes, columns=chosen(table, text, label))


def keep_complete(
    rows: Iterable[tuple[Any, Label, str]], separator: str | None, notes: Notes, what: str = "text"
) -> Iterator[LabelledText]:
    """Cut each label at `separator`, and drop the (input, label, where) rows that lack either."""
    spellings: dict[str, str] = {}

    def cleaned(label: str) -> str:
        label = label.partition(separator)[0].strip() if separator else label
        label = unicodedata.normalize("NFC", label)  # `é` has two encodings, but is one class
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            notes.tell(f"the labels {other!r} and {label!r} are two classes")
        return label

    for text, label, where in rows:
        label = (
            cleaned(label) if isinstance(label, str) else tuple(dict.fromkeys(map(cleaned, label)))
        )
        if text and label != "":  # with several labels, having none is an answer too
            yield LabelledText(text, label, where)
        else:
            notes.drop("blank label" if text else f"blank {what}", where)
