"""Recognise labelled texts or numeric series."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.class_texts import is_plain_text, open_class_files, open_text_folders
from lightning_collate.readers.hugging_face import as_table, open_dataset
from lightning_collate.readers.label_first import open_label_first, recognise_label_first
from lightning_collate.readers.labelled_texts import open_text_table
from lightning_collate.readers.lines import most_lines, suffix_of
from lightning_collate.readers.npz import open_npz
from lightning_collate.readers.npz_rows import series_rows
from lightning_collate.readers.records import LabelledSeries, LabelledText, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table
from lightning_collate.readers.ts import open_ts

LABEL_FIRST = ("fasttext", "trec", "label_first")
FORMATS = (*TABLE_FORMATS, *LABEL_FIRST, "class_files", "class_folders", "ts", "npz")
SUFFIXES = {**TABLE_SUFFIXES, ".ts": "ts", ".npz": "npz"}


def open_sequences(
    data: Path | Any, options: ReadOptions
) -> Source[LabelledText] | Source[LabelledSeries]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda d, name: open_text_table(as_table(d, name), [], options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    if data.is_dir():
        return _open_folder(layout.unwrap(data), options)
    return _open_file(data, options)


def _open_file(path: Path, options: ReadOptions) -> Source[Any]:
    kind = options.format or SUFFIXES.get(suffix_of(path))
    kind = kind or recognise_label_first(path, options.encoding)
    if kind == "ts":
        return open_ts(path, options)
    if kind == "npz":
        return open_npz(path, series_rows, LabelledSeries)
    if kind == "class_files":
        return open_class_files([path], options)
    if kind == "class_folders":
        raise InputError(f"{path} is a file, but datamodule.format=class_folders needs a folder")
    if kind in LABEL_FIRST:
        return open_label_first(path, kind, options)
    table = open_table(path, options)
    if len(table.columns) == 1 and kind is None:
        raise InputError(
            f"{path}: found no labels; set datamodule.delimiter= for a table, or datamodule."
            "format=label_first if each line starts with its label, or give a folder of classes"
        )
    return open_text_table(table, [path], options)


def _open_folder(folder: Path, options: ReadOptions, is_split: bool = False) -> Source[Any]:
    files, folders = layout.data_entries(folder)
    every = files + folders
    texts = [file for file in files if is_plain_text(file)]
    # A folder called `train` may be a class. It is one if it holds only documents.
    splits = [f for f in folders if layout.split_of(f.name) and not _holds_documents(f, folders)]
    if splits and not is_split:
        return layout.open_by_split(splits, lambda f: _open_folder(f, options, True), every)
    labelled = _labelled_files(files, options)
    classes = [f for f in folders if f.name != "unsup" and any(map(is_plain_text, layout.walk(f)))]
    if labelled and (len(classes) < 2 or any(layout.split_of(file.name) for file in labelled)):
        return layout.open_by_split(labelled, partial(_open_file, options=options), every)
    if options.format != "class_files" and (len(classes) > 1 or (classes and not texts)):
        source, used = open_text_folders(classes, options), classes
    elif len(texts) > 1 or (texts and is_split):
        used = [file for file in texts if suffix_of(file) == ".txt"] or texts
        source = open_class_files(used, options)
    elif texts:
        source, used = _open_file(texts[0], options), texts
    else:
        raise InputError(
            f"{folder} holds no tables, text files, class folders, .ts or .npz files"
            + (f", only {layout.listing(every)}" if every else "")
        )
    everything = [path for group in layout.entries(folder) for path in group]
    return layout.telling(source, layout.ignoring(p for p in everything if p not in used))


def _holds_documents(folder: Path, siblings: list[Path]) -> bool:
    if all(layout.split_of(sibling.name) for sibling in siblings):
        return False
    files, folders = layout.data_entries(folder)
    has_peer = len({layout.split_of(sibling.name) for sibling in siblings} - {None}) > 1
    return not folders and not has_peer and all(map(is_plain_text, files))


def _labelled_files(files: list[Path], options: ReadOptions) -> list[Path]:
    """The files with a label on each row, as opposed to files that are named after a class."""
    if options.format in ("class_files", "class_folders"):
        return []
    typed = [file for file in files if suffix_of(file) in SUFFIXES]
    if options.format:
        return [file for file in typed if SUFFIXES[suffix_of(file)] == options.format] or files
    # The UEA archive ships each split as .arff and .txt too.
    if series := [file for file in typed if suffix_of(file) == ".ts"]:
        return series
    texts = [f for f in files if is_plain_text(f) or layout.split_of(suffix_of(f))]
    texts += [file for file in files if suffix_of(file) in (".label", ".ft")]
    named = [file for file in texts if layout.split_of(file.name)]
    if any(layout.split_of(file.name) for file in typed) or (typed and len(texts) < 2):
        return typed
    if len(named) > 1 and len(texts) - len(named) < 2:
        return named
    return [file for file in named or texts if _has_labels(file, options)] or (
        typed if len(texts) <= len(typed) else []
    )


def _has_labels(file: Path, options: ReadOptions) -> bool:
    is_table = most_lines(file, options.encoding, lambda line: (options.delimiter or "\t") in line)
    return is_table or recognise_label_first(file, options.encoding) is not None
