"""Labelled texts from a table."""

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
        rows = (LabelledText(t, y, where) for (t, y), where in table.select([text, label], notes))
        return keep_complete(rows, options.label_separator, notes)

    return Source(table.format, files, {"train": read})


def keep_complete(
    records: Iterable[LabelledText], separator: str | None, notes: Notes
) -> Iterator[LabelledText]:
    """Cut each label at `separator`, and drop the records that lack a text or a label."""
    spellings: dict[str, str] = {}
    for record in records:
        if separator:
            record = record._replace(label=record.label.partition(separator)[0].strip())
        if not record.label.isascii():  # `é` has two encodings, which would be two classes
            record = record._replace(label=unicodedata.normalize("NFC", record.label))
        other = spellings.setdefault(record.label.casefold(), record.label)
        if other != record.label:
            notes.tell(f"the labels {other!r} and {record.label!r} are two classes")
        if record.text and record.label:
            yield record
        else:
            notes.drop("blank label" if record.text else "blank text", record.where)
