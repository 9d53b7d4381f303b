"""Recognise labelled texts or numeric series."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.choices import Ambiguous, UnknownColumns
from lightning_collate.readers.class_texts import is_plain_text, open_class_files, open_text_folders
from lightning_collate.readers.hugging_face import open_dataset
from lightning_collate.readers.joining import leaving, open_by_split
from lightning_collate.readers.label_files import label_files, open_with_labels
from lightning_collate.readers.label_first import open_label_first, recognise_label_first
from lightning_collate.readers.labelled_texts import open_text_table
from lightning_collate.readers.lines import most_lines, suffix_of
from lightning_collate.readers.npz import open_npz
from lightning_collate.readers.npz_rows import series_rows
from lightning_collate.readers.records import (
    LabelledSeries,
    LabelledText,
    ReadOptions,
    Source,
)
from lightning_collate.readers.series_tables import is_series_table, open_series_table
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table
from lightning_collate.readers.tagged_words import refuse_tagged_words
from lightning_collate.readers.ts import open_ts

LABEL_FIRST = ("fasttext", "trec", "label_first")
FORMATS = (*TABLE_FORMATS, *LABEL_FIRST, "class_files", "class_folders", "ts", "npz", "ucr")
SUFFIXES = {**TABLE_SUFFIXES, ".ts": "ts", ".npz": "npz"}


def open_sequences(
    data: Path | Any, options: ReadOptions
) -> Source[LabelledText] | Source[LabelledSeries]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: open_text_table(table, [], options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    if data.is_dir():
        return _open_folder(layout.unwrap(data), options)
    for texts, labels in label_files(layout.data_entries(data.parent)[0], options, data).items():
        return open_with_labels(texts, labels, options)
    return _open_file(data, options)


def _open_file(path: Path, options: ReadOptions) -> Source[Any]:
    kind = options.format or SUFFIXES.get(suffix_of(path))
    kind = kind or recognise_label_first(path, options.encoding)
    if kind == "ts":
        return open_ts(path, options)
    if kind == "npz":
        return open_npz(path, series_rows, LabelledSeries, options)
    if kind == "class_files":
        return open_class_files([path], options)
    if kind == "class_folders":
        raise InputError(f"{path} is a file, but datamodule.format=class_folders needs a folder")
    if kind in LABEL_FIRST:
        return open_label_first(path, kind, options)
    if kind in (None, "tsv") and options.label_column is None:
        refuse_tagged_words(path, options.encoding)
    table = open_table(path, replace(options, format=None) if kind == "ucr" else options)
    if kind == "ucr" or (options.text_column is None and is_series_table(table)):
        return open_series_table(table, path, options)
    if len(table.columns) == 1 and kind is None:
        raise UnknownColumns(
            f"{path}: found no labels; set datamodule.delimiter= for a table, or datamodule."
            "format=label_first if each line starts with its label, or format=class_files if "
            "each file of a folder is a class",
            header=table.columns,
        )
    return open_text_table(table, [path], options)


def _open_folder(folder: Path, options: ReadOptions, is_split: bool = False) -> Source[Any]:
    files, folders = layout.data_entries(folder)
    texts = [file for file in files if is_plain_text(file)]
    # A folder called `train` may be a class. It is one if it holds only documents.
    splits = [f for f in folders if layout.split_of(f.name) and not _holds_documents(f, folders)]
    if splits and not is_split:
        splits = layout.with_eval_twins(splits, folders)
        return open_by_split(splits, lambda f: _open_folder(f, options, True))
    if sides := label_files(files, options):
        return open_by_split(list(sides), lambda f: open_with_labels(f, sides[f], options))
    labelled = _labelled_files(files, options)
    classes = [f for f in folders if f.name != "unsup" and any(map(is_plain_text, layout.walk(f)))]
    if labelled and (len(classes) < 2 or any(layout.split_of(file.name) for file in labelled)):
        return open_by_split(labelled, partial(_open_file, options=options))
    if options.format != "class_files" and (len(classes) > 1 or (classes and not texts)):
        unsupervised = [inner for inner in folders if inner.name == "unsup"]
        return leaving(open_text_folders(classes, options), unsupervised, "it names no class")
    if options.format == "class_folders" and texts:  # one class of a list of folders
        return open_text_folders([folder], options)
    if len(texts) > 1 or (texts and is_split):
        return open_class_files([f for f in texts if suffix_of(f) == ".txt"] or texts, options)
    if texts:
        return _open_file(texts[0], options)
    raise Ambiguous(
        f"{folder} holds no tables, text files, class folders, .ts or .npz files"
        + (f", only {layout.listing(files + folders)}" if files or folders else ""),
        [
            {"path": f}
            for f in folders
            if any(suffix_of(each) in SUFFIXES for each in layout.walk(f))
        ],
    )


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
    texts = [f for f in files if is_plain_text(f) or layout.split_of(suffix_of(f))]
    texts += [file for file in files if suffix_of(file) in (".label", ".ft", ".conll", ".conllu")]
    named = [file for file in texts if layout.split_of(file.name)]
    twins = layout.eval_twins(named, texts)
    if any(layout.split_of(file.name) for file in typed) or (typed and len(texts) < 2):
        return typed
    if len(named) > 1 and len(texts) - len(named) < 2:
        return list(dict.fromkeys(named + twins))
    return [
        file for file in dict.fromkeys(named + twins) or texts if _has_labels(file, options)
    ] or (typed if len(texts) <= len(typed) else [])


def _has_labels(file: Path, options: ReadOptions) -> bool:
    is_table = most_lines(file, options.encoding, lambda line: (options.delimiter or "\t") in line)
    if options.label_column is None:
        refuse_tagged_words(file, options.encoding)
    return is_table or recognise_label_first(file, options.encoding) is not None
