"""A headerless table of numbers with a series a row, as in the UCR archive."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.choices import UnknownColumns
from lightning_collate.readers.records import Columns, LabelledSeries, Notes, ReadOptions, Source
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.columns import stated_column
from lightning_collate.readers.tables.table import Table
from lightning_collate.readers.ts import parse_series

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|\?|", re.IGNORECASE)
FEWEST_STEPS = 3


def is_series_table(table: Table) -> bool:
    if any(table.columns) or len(table.columns) <= FEWEST_STEPS:
        return False
    # A few bad cells do not make it text: reading then names them.
    cells = [cell.replace(",", ".") for row in table.head[:20] for cell in row[1:-1]]
    return sum(map(bool, map(NUMBER.fullmatch, cells))) >= 0.9 * len(cells) and any(cells)


def open_series_table(table: Table, path: Path, options: ReadOptions) -> Source[LabelledSeries]:
    found = label_columns(table, options)
    if len(found) != 1:
        raise UnknownColumns(
            f"{table.name} looks like a series a row, but "
            f"{'both' if found else 'neither of'} its first and last column look like classes",
            [{"label_column": column} for column in found],
            table.columns,
        )
    splits = {"train": lambda notes: read_series_table(table, found[0], notes)}
    return Source("ucr", [path], splits, columns=Columns(table.columns, "", ""))


def label_columns(table: Table, options: ReadOptions) -> list[int]:
    """The stated column, else whichever of the first and last hold words or whole numbers."""
    if (stated := stated_column(table, options.label_column, "label_column")) is not None:
        return [stated]

    def holds_classes(values: list[str]) -> bool:
        is_padding = any(value.lower() in ("nan", "?") for value in values)
        is_whole = len(values) == len(table.head) and not any(map(names.is_fraction, values))
        return is_whole and not is_padding and len(set(values)) <= max(len(values) / 2, 10)

    return [c for c in (0, len(table.columns) - 1) if holds_classes(table.values(c))]


def read_series_table(table: Table, label: int | None, notes: Notes) -> Iterator[LabelledSeries]:
    """Each row ends before its closing blanks or NaNs. Without `label`, labels are blank."""
    told = "no labels" if label is None else f"labels from column {label}"
    notes.tell(f"{table.name}: a series a row, {told}")
    for cells, where in table.select(range(len(table.columns)), notes):
        name = "" if label is None else cells.pop(label)
        if names.is_number(name) and not names.is_fraction(name):
            name = str(int(float(name.replace(",", "."))))  # `np.savetxt` writes 1.0e+00
        if bad := [cell for cell in cells if not NUMBER.fullmatch(cell)]:
            raise InputError(
                f"{where}: {bad[0][:40]!r} is not a number such as -1.5, NaN or a blank"
            )
        values = parse_series([",".join(cell or "?" for cell in cells)], where)
        present = np.flatnonzero(~np.isnan(values))
        if len(present) and (name or label is None):
            yield LabelledSeries(values[: present[-1] + 1], name, where)
        else:
            notes.drop("blank label" if len(present) else "empty series", where)
