"""Numeric series: UEA's `.ts` files, tables with a series or a step a row, and arrays."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.files.lines import placed_lines, suffix_of
from lightning_collate.readers.layout import input_files, listing
from lightning_collate.readers.npz import Arrays, read_npz_inputs
from lightning_collate.readers.records import (
    Columns,
    Dropped,
    LabelledSeries,
    Notes,
    ReadOptions,
    Source,
)
from lightning_collate.readers.refusals import UnknownColumns
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.columns import named_column
from lightning_collate.readers.tables.formats import TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.row_facts import (
    RowFacts,
    group_column,
    id_columns,
    split_column,
    training_facts,
)
from lightning_collate.readers.tables.table import Table

# A timestamp may hold colons, so observations are reduced to their values before splitting.
OBSERVATION = re.compile(r"\([^()]*,([^(),]*)\)")
Lines = Iterator[tuple[str, str]]
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|\?|", re.IGNORECASE)
FEWEST_STEPS = 3


def open_ts(path: Path, options: ReadOptions) -> Source[LabelledSeries]:
    headers = _headers(_lines(path, options.encoding), path)
    if not _is_set(headers, "classlabel"):
        raise InputError(f"{path} has no class labels: its header lacks '@classLabel true'")
    splits = {"train": lambda notes: read_ts(path, options, notes)}
    return Source("ts", [path], splits, list(dict.fromkeys(headers["classlabel"][1:])))


def read_ts(path: Path, options: ReadOptions, notes: Notes) -> Iterator[LabelledSeries]:
    """The series of a file; their labels are blank if it has none."""
    lines = _lines(path, options.encoding)
    headers = _headers(lines, path)
    classes = headers.get("classlabel", [])[1:]
    # The archives' own loaders ignore case, and some of their files rely on it.
    declared = {name.lower(): name for name in classes} | {name: name for name in classes}
    labelled = _is_set(headers, "classlabel") or _is_set(headers, "targetlabel")
    stated = "".join(headers.get("dimensions") or headers.get("dimension") or [])
    channels = int(stated) if stated.isdecimal() else 1 if _is_set(headers, "univariate") else None
    for line, where in lines:
        if _is_set(headers, "timestamps"):
            notes.tell(f"{path}: timestamps are not used; values are taken in order")
            line = OBSERVATION.sub(r"\1", line)
        fields = line.split(":")
        label = fields.pop().strip() if labelled else ""
        if labelled and not (fields and label):
            raise InputError(f"{where}: expected values, then ':' and a label")
        if declared:
            if label not in declared and label.lower() not in declared:
                raise InputError(f"{where}: the label {label[:40]!r} is not in @classLabel")
            label = declared.get(label) or declared[label.lower()]
        channels = channels or len(fields)
        if len(fields) != channels:
            raise InputError(f"{where}: {len(fields)} channels where the file has {channels}")
        values = parse_series(fields, where)
        if np.isnan(values).all():
            notes.drop(Dropped.EMPTY_SERIES, where)
        else:
            yield LabelledSeries(values, label, where)


def _lines(path: Path, encoding: str) -> Lines:
    return (pair for pair in placed_lines(path, encoding) if pair[0][:1] not in ("", "#", "%"))


def _headers(lines: Lines, path: Path) -> dict[str, list[str]]:
    headers: dict[str, list[str]] = {}
    for line, where in lines:
        key, *values = line.split()
        if key.lower() == "@data":
            return headers
        if not key.startswith("@"):
            raise InputError(f"{where}: expected a header that starts with @, or @data")
        headers[key[1:].lower()] = values
    raise InputError(f"{path} has no @data line")


def _is_set(headers: dict[str, list[str]], key: str) -> bool:
    return [value.lower() for value in headers.get(key, [])[:1]] == ["true"]


def parse_series(fields: list[str], where: str) -> np.ndarray:
    """(T, channels). A channel that is shorter than the others is missing at its end."""
    try:
        channels = [
            np.array(field.replace("?", "nan").split(",") if field.strip() else [], np.float64)
            for field in fields
        ]
    except ValueError as error:
        raise InputError(f"{where}: {str(error)[:100]}; a missing value is written ?") from None
    if any((np.abs(channel) > np.finfo(np.float32).max).any() for channel in channels):
        raise InputError(f"{where}: a value is infinite, or too large for float32")
    values = np.full((max(map(len, channels)), len(channels)), np.nan, np.float32)
    for index, channel in enumerate(channels):
        values[: len(channel), index] = channel
    return values


def is_series_table(table: Table) -> bool:
    if any(table.columns) or len(table.columns) <= FEWEST_STEPS:
        return False
    # A few bad cells do not make it text: reading then names them.
    cells = [cell.replace(",", ".") for row in table.head[:20] for cell in row[1:-1]]
    return sum(map(bool, map(NUMBER.fullmatch, cells))) >= 0.9 * len(cells) and any(cells)


def open_series_table(table: Table, options: ReadOptions) -> Source[LabelledSeries]:
    found = label_columns(table, options)
    if len(found) != 1:
        raise UnknownColumns(
            f"{table.name} looks like a series a row, but "
            f"{'both' if found else 'neither of'} its first and last column look like classes",
            [{"label_column": column} for column in found],
            table.columns,
        )
    splits = {"train": lambda notes: read_series_table(table, found[0], notes)}
    return Source("ucr", table.files, splits, columns=Columns(table.columns, "", ""))


def label_columns(table: Table, options: ReadOptions) -> list[int]:
    """The stated column, else whichever of the first and last hold words or whole numbers."""
    if (stated := table.column(options.label_column, "label_column")) is not None:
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
            notes.drop(Dropped.BLANK_LABEL if len(present) else Dropped.EMPTY_SERIES, where)


class StepColumns(NamedTuple):
    """Those of a table with a row for each step of each series."""

    ids: list[int]  # Together they name a series.
    time: int | None
    channels: list[int]
    label: int | None


def step_columns(table: Table, options: ReadOptions, labelled: bool = True) -> StepColumns | None:
    """`None` unless the table has an id that repeats, and nothing but numbers for an input."""
    stated = table.column(options.label_column, "label_column") if labelled else None
    label = named_column(table, "label", []) if stated is None else stated
    time = named_column(table, "time", [label])
    ids = table.stated_columns(options.id_column, "id_column") or id_columns(table, [label, time])
    # Where the table is sorted by time, its head may have each series once.
    repeating = [c for c in ids if len(set(table.values(c))) < len(table.head)]
    group = group_column(table, options)
    taken = {*ids, time, label, group, split_column(table, options)}
    free = [
        c for c, name in enumerate(table.columns) if name and c not in taken and table.values(c)
    ]
    # A few bad cells do not make a channel text: reading then names them.
    shares = {c: np.mean([_reading(cell) is not None for cell in table.values(c)]) for c in free}
    channels = [column for column in free if shares[column] > 0.5]
    others = [column for column in free if column not in channels]
    if label is None and len(others) == 1:
        label = others.pop()
    ids = repeating or (ids if time is not None else [])
    if not (ids and channels) or (labelled and label is None):
        return None
    # Any other column says something of a whole series. A text would change from row to row.
    series = {tuple(row[c] for c in ids) for row in table.head}
    described = {tuple(row[c] for c in (*ids, *others)) for row in table.head}
    is_text = len(described) > len(series) or (others and not repeating)
    return None if is_text else StepColumns(ids, time, channels, label)


def open_step_table(
    table: Table, steps: StepColumns, options: ReadOptions
) -> Source[LabelledSeries]:
    def read(notes: Notes) -> Iterator[LabelledSeries]:
        # Of a subject's id and a recording's, the first is the group.
        own = max(steps.ids, key=lambda column: len(set(table.values(column))))
        facts = training_facts(table, options, [own, *steps.channels], notes)
        for series in read_step_table(table, steps, facts, notes):
            if series.label:
                yield series
            else:
                notes.drop(Dropped.BLANK_LABEL, series.where)

    inputs = " ".join(table.columns[column] for column in steps.channels)
    columns = Columns(table.columns, inputs, table.columns[steps.label or 0])
    return Source(table.format, table.files, {"train": read}, columns=columns)


def read_step_table(
    table: Table, steps: StepColumns, facts: RowFacts, notes: Notes
) -> Iterator[LabelledSeries]:
    """A series' rows may lie anywhere in the table. Its place is that of its first row."""
    named = " and ".join(map(table.describe, steps.ids))
    order = (
        "the table's order" if steps.time is None else f"the order of {table.describe(steps.time)}"
    )
    channels = listing(map(table.describe, steps.channels))
    notes.tell(f"{table.name}: a series for each {named}, with {channels} in {order}")
    wanted = [c for c in (*steps.ids, steps.time, steps.label, *steps.channels) if c is not None]
    found: dict[tuple[Any, ...], tuple[str, str, list[str], array[float]]] = {}
    for cells, where in table.select(wanted + facts.columns, notes):
        if not (place := facts.located(cells[len(wanted) :], where, notes)):
            continue
        row: dict[int | None, str] = dict(zip(wanted, cells, strict=False))
        key, label = (place.stated_split, *(row[c] for c in steps.ids)), row.get(steps.label, "")
        first, known, times, values = found.setdefault(key, (place, label, [], array("d")))
        if label != known and normalize("NFC", label) != normalize("NFC", known):
            raise InputError(
                f"{where}: the label is {label!r}, but the series has {known!r} at {first}"
            )
        times.append(row.get(steps.time, ""))
        for cell in (row[column] for column in steps.channels):
            if (value := _reading(cell)) is None:
                raise InputError(f"{where}: {cell[:40]!r} is not a number such as -1.5, or a blank")
            values.append(value)
    for where, label, times, values in found.values():
        series = np.asarray(values).reshape(len(times), -1)
        if (np.abs(series) > np.finfo(np.float32).max).any():
            raise InputError(f"{where}: a value of this series is too large for float32")
        if steps.time is not None:
            series = series[_in_time_order(times, where)]
        yield LabelledSeries(series.astype(np.float32), label, where)


def _in_time_order(times: list[str], where: str) -> Any:
    """Numbers and ISO dates are sorted. Dates of another form cannot be, and keep their order."""
    if len(set(times)) < len(times):
        raise InputError(
            f"{where}: this series has two rows with one time: {Setting('id_column')} names the "
            "column that tells series apart"
        )
    if all(map(names.is_number, times)):
        return np.argsort([float(_pointed(time)) for time in times])
    is_iso = all(re.match(r"\d{4}-\d\d-\d\d", time) for time in times)
    return np.argsort(times) if is_iso else slice(None)


def _reading(cell: str) -> float | None:
    """A number, NaN where it is missing, or `None` for anything else."""
    if NUMBER.fullmatch(number := _pointed(cell)):
        return float(number.strip("?") or "nan")
    return np.nan if cell.lower() in ("na", "n/a", "#n/a", "null") else None


def _pointed(number: str) -> str:
    return number.replace(",", ".")


def series_rows(arrays: Arrays, notes: Notes) -> Iterator[tuple[int, np.ndarray]]:
    """float32 (T, channels), cut to its length, or else before its closing rows of NaN."""
    x, lengths, name = arrays.x, arrays.lengths, arrays.name
    if x.ndim > 3:
        raise InputError(f"{name} has shape {x.shape}; series are (N, T) or (N, T, channels)")
    x = x[..., None] if x.ndim == 2 else x
    notes.tell(f"{name}: {x.shape} is read as (series, steps, channels)")
    if lengths is not None and not (
        lengths.shape == x.shape[:1] and np.isin(lengths, np.arange(x.shape[1] + 1)).all()
    ):
        raise InputError(f"{name}: lengths must be {len(x)} whole numbers from 0 to {x.shape[1]}")
    for index, row in enumerate(x):
        with np.errstate(over="ignore"):
            values = row[: None if lengths is None else int(lengths[index])].astype(np.float32)
        if np.isinf(values).any():
            raise InputError(f"{name}[{index}]: a value is infinite, or too large for float32")
        present = np.flatnonzero(~np.isnan(values).all(1))
        if len(present):
            yield index, values[: present[-1] + 1] if lengths is None else values
        else:
            notes.drop(Dropped.EMPTY_SERIES, arrays.location(index))


def read_series(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[np.ndarray, str]]:
    """(float32 (T, channels), where) from `.ts` and `.npz` files, and tables of numbers."""
    suffixes = (".ts", ".npz", *TABLE_SUFFIXES)
    for file in input_files(path, lambda f: suffix_of(f) in suffixes, "series files", notes):
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, series_rows, notes)
            continue
        if suffix_of(file) in TABLE_SUFFIXES:
            table = open_table(file, replace(options, format=None))
            if steps := step_columns(table, options, labelled=False):
                facts = RowFacts(table, id=steps.ids[-1])
                found = read_step_table(table, steps._replace(label=None), facts, notes)
            else:
                label = next(iter(label_columns(table, options)), None)
                found = read_series_table(table, label, notes)
        else:
            found = read_ts(file, options, notes)
        yield from ((series.values, series.where) for series in found)
