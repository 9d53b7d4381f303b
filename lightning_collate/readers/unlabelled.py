"""Inputs to predict on, with or without their answers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.accounting import describe_unused
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.image_tables import image_column, image_of
from lightning_collate.readers.images import check_images, decode, is_image
from lightning_collate.readers.lines import placed_lines, suffix_of
from lightning_collate.readers.npz import read_npz_inputs
from lightning_collate.readers.npz_rows import image_rows, series_rows
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.series_tables import label_columns, read_series_table
from lightning_collate.readers.tables import TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.columns import text_alone
from lightning_collate.readers.tables.names import same_name
from lightning_collate.readers.tables.rows import read_rows
from lightning_collate.readers.ts import read_ts


def read_texts(
    path: Path, options: ReadOptions, notes: Notes, trained_on: str | None = None
) -> Iterator[tuple[str, str]]:
    """(text, where) from a table, a text file with an input a line, or a folder of those.

    Unless the options name a column, a table that has the one `trained_on` is read by that.
    """
    for file in _files(path, _holds_text, "text files or tables", notes):
        for text, where in _texts(file, _preferring(trained_on, file, options), notes):
            if not text:
                notes.drop("blank text", where)
            # A blank cell keeps its place, so that the answers can be joined to the table.
            if text or suffix_of(file) in TABLE_SUFFIXES:
                yield text, where


def read_series(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[np.ndarray, str]]:
    """(float32 (T, channels), where) from `.ts` and `.npz` files, and tables of numbers."""
    suffixes = (".ts", ".npz", ".tsv", ".csv")
    for file in _files(path, lambda f: suffix_of(f) in suffixes, "series files", notes):
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, series_rows, notes)
            continue
        if suffix_of(file) in TABLE_SUFFIXES:
            table = open_table(file, replace(options, format=None))
            found = read_series_table(table, next(iter(label_columns(table, options)), None), notes)
        else:
            found = read_ts(file, options, notes)
        yield from ((series.values, series.where) for series in found)


def read_images(
    path: Path, options: ReadOptions, notes: Notes
) -> Iterator[tuple[Path | np.ndarray, str]]:
    """(a file that decodes or uint8 (H, W, C), where) from images, an `.npz` file or a table."""
    if suffix_of(path) in TABLE_SUFFIXES and path.is_file():
        yield from _table_images(path, options, notes)
        return
    files = _files(path, lambda f: is_image(f) or suffix_of(f) == ".npz", "images", notes)
    frames = check_images(file for file in files if suffix_of(file) != ".npz")
    for file in files:
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, image_rows, notes)
        else:
            with skippable(file, options, notes):
                next(frames).result()
                yield file, str(file)


def _table_images(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[Any, str]]:
    options = replace(options, format=None)
    table, index = open_table(path, options), ImageIndex(path)
    column = image_column(table, index, options)
    if column is None:
        raise InputError(f"{path}: no column holds image bytes, or the names of images near it")
    for [cell], where in read_rows(table, {"image_column": column}, options, notes, ids=True):
        with skippable(where, options, notes):
            content = image_of(cell or "", table, index, prefer="test")
            pixels = decode(content, where)
            yield content if isinstance(content, Path) else pixels, where


def _holds_text(file: Path) -> bool:
    return is_plain_text(file) or suffix_of(file) in TABLE_SUFFIXES


def _preferring(column: str | None, file: Path, options: ReadOptions) -> ReadOptions:
    is_stated = options.text_column is not None or options.source is not None
    if column is None or is_stated or suffix_of(file) not in TABLE_SUFFIXES:
        return options
    naming = replace(options, text_column=column)
    header = open_table(file, replace(naming, format=None)).columns
    return naming if any(same_name(name, column) for name in header) else options


def _texts(file: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[str, str]]:
    if suffix_of(file) not in TABLE_SUFFIXES:
        return placed_lines(file, options.encoding)
    # A format stated for the training data says nothing about this file.
    table = open_table(file, replace(options, format=None))
    if TABLE_SUFFIXES[suffix_of(file)] == "tsv" and not any(table.columns):
        table = open_table(file, replace(options, format=None, delimiter=options.delimiter or "\t"))
    column = text_alone(table, options)
    is_source = options.text_column is None and options.source is not None
    roles = {"source" if is_source else "text_column": column}
    return ((text, where) for [text], where in read_rows(table, roles, options, notes, ids=True))


def _files(path: Path, is_input: Callable[[Path], bool], what: str, notes: Notes) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    every = sorted(layout.walk(path))
    if others := [str(file) for file in every if not is_input(file)]:
        notes.tell(describe_unused(f"only {what} are inputs", others))
    if not any(map(is_input, every)):
        raise InputError(f"{path} holds no {what}")
    return [file for file in every if is_input(file)]
