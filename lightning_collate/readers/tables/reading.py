"""The table reader for a task of one's own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_collate.readers.records import Location, Notes, ReadOptions
from lightning_collate.readers.tables.formats import open_table
from lightning_collate.readers.tables.row_facts import training_facts
from lightning_collate.readers.tables.table import Spread


def read_table(
    path: str | Path,
    columns: Sequence[str | int] | None = None,
    notes: Notes | None = None,
    *,
    format: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    header: bool | None = None,
    sheet: str | int | None = None,
    split_column: str | int | None = None,
    group_column: str | int | None = None,
) -> Iterator[tuple[dict[str | int, Any], Location]]:
    """Each row's cells by column, and its place, such as `a.csv:12`.

    It reads CSV, TSV, JSON, JSON Lines, Parquet, Excel and TMX as the tasks do. A `Record` whose
    `where` is that place follows the table's split column and group column.

    Args:
        path: A file, or a folder of partitioned Parquet.
        columns: Names, in any letter case, or numbers. By default all columns.
        notes: Where to count the empty rows and titles, and say how the table was read.
        format: This and the rest are the options of those names of `TaskDataModule`.

    Yields:
        A dict whose keys are the `columns` as they were given. A cell is stripped text, blank if
        it is missing; a list or bytes is as it is stored.

    Raises:
        InputError: For a missing column or a broken row. The message names the place.

    >>> import tempfile
    >>> file = Path(tempfile.mkdtemp(), "scores.csv")
    >>> _ = file.write_text("Scores\\n\\nText;Stars\\ngood;5\\nbad;1\\n")
    >>> [(row, where.line) for row, where in read_table(file, ["text", "stars"])]
    [({'text': 'good', 'stars': '5'}, 4), ({'text': 'bad', 'stars': '1'}, 5)]
    """
    notes = Notes() if notes is None else notes
    options = ReadOptions(
        format,
        encoding,
        delimiter,
        header,
        text_column=columns,  # A row that holds these names is the header.
        sheet=sheet,
        split_column=split_column,
        group_column=group_column,
    )
    table = open_table(Path(path).expanduser(), options)
    stated = table.stated_columns(columns, "columns")
    facts = training_facts(table, options, stated, notes)
    wanted = stated or list(range(len(table.columns)))
    keys = list(map(table.option, wanted)) if columns is None else list(columns)
    stored = {*table.lists, *table.binary} - set(facts.columns)
    for cells, where in table.select(wanted + facts.columns, notes, stored):
        if place := facts.located(cells[len(wanted) :], where, notes):
            values = (list(cell) if isinstance(cell, Spread) else cell for cell in cells)
            yield dict(zip(keys, values, strict=False)), place
