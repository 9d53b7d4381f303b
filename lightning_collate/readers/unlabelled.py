"""Inputs to predict on, with or without their answers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.images import check_images, is_image
from lightning_collate.readers.lines import placed_lines, suffix_of
from lightning_collate.readers.npz import read_npz_inputs
from lightning_collate.readers.npz_rows import image_rows, series_rows
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.tables import TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.columns import text_alone
from lightning_collate.readers.ts import read_ts


def read_texts(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[str, str]]:
    """(text, where) from a table, a text file with an input a line, or a folder of those."""
    for file in _files(path, _holds_text, "text files or tables", notes):
        for text, where in _texts(file, options, notes):
            if not text:
                notes.drop("blank text", where)
            # A blank cell keeps its place, so that the answers can be joined to the table.
            if text or suffix_of(file) in TABLE_SUFFIXES:
                yield text, where


def read_series(path: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[np.ndarray, str]]:
    """(float32 (T, channels), where) from `.ts` and `.npz` files."""
    for file in _files(path, lambda f: suffix_of(f) in (".ts", ".npz"), ".ts or .npz files", notes):
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, series_rows, notes)
        else:
            yield from ((series.values, series.where) for series in read_ts(file, options, notes))


def read_images(
    path: Path, options: ReadOptions, notes: Notes
) -> Iterator[tuple[Path | np.ndarray, str]]:
    """(a file that decodes or uint8 (H, W, C), where) from an image, a folder or an `.npz` file."""
    files = _files(path, lambda f: is_image(f) or suffix_of(f) == ".npz", "images", notes)
    frames = check_images(file for file in files if suffix_of(file) != ".npz")
    for file in files:
        if suffix_of(file) == ".npz":
            yield from read_npz_inputs(file, image_rows, notes)
        else:
            with skippable(file, options, notes):
                next(frames).result()
                yield file, str(file)


def _holds_text(file: Path) -> bool:
    return is_plain_text(file) or suffix_of(file) in TABLE_SUFFIXES


def _texts(file: Path, options: ReadOptions, notes: Notes) -> Iterator[tuple[str, str]]:
    if suffix_of(file) not in TABLE_SUFFIXES:
        return placed_lines(file, options.encoding)
    # A format stated for the training data says nothing about this file.
    table = open_table(file, replace(options, format=None))
    if TABLE_SUFFIXES[suffix_of(file)] == "tsv" and not any(table.columns):
        table = open_table(file, replace(options, format=None, delimiter=options.delimiter or "\t"))
    column = text_alone(table, options)
    notes.tell(f"{file}: text from {table.describe(column)}")
    return ((text, where) for [text], where in table.select([column], notes))


def _files(path: Path, is_input: Callable[[Path], bool], what: str, notes: Notes) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    every = sorted(layout.walk(path))
    for remark in layout.ignoring(file for file in every if not is_input(file)):
        notes.tell(remark)
    if not any(map(is_input, every)):
        raise InputError(f"{path} holds no {what}")
    return [file for file in every if is_input(file)]
