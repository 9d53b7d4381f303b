"""The UEA and UCR archives' `.ts` format: `@` headers, then a series a line."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.lines import placed_lines
from lightning_collate.readers.records import LabelledSeries, Notes, ReadOptions, Source

# A timestamp may hold colons, so observations are reduced to their values before splitting.
OBSERVATION = re.compile(r"\([^()]*,([^(),]*)\)")
Lines = Iterator[tuple[str, str]]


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
            notes.drop("empty series", where)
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
