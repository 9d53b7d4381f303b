"""Labelled texts: tables, class files and folders, label-first lines, and label files.

`open_sequences` also recognises series, which the same task classifies.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout, limits
from lightning_collate.readers.files.lines import (
    first_lines,
    most_lines,
    placed_lines,
    plain,
    read_lines,
    read_whole,
    suffix_of,
)
from lightning_collate.readers.joining import (
    open_by_split,
    open_dataset,
    with_notes,
    with_unused_files,
)
from lightning_collate.readers.layout import (
    class_name,
    in_class_folders,
    input_files,
    is_plain_text,
    walk,
)
from lightning_collate.readers.npz import open_npz
from lightning_collate.readers.pairs import aligned_lines, by_side, find_corpora
from lightning_collate.readers.records import (
    Dropped,
    LabelledSeries,
    LabelledText,
    Notes,
    ReadOptions,
    Remark,
    Skipped,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import Ambiguous, UnknownColumns, offer
from lightning_collate.readers.series import (
    is_series_table,
    open_series_table,
    open_step_table,
    open_ts,
    series_rows,
    step_columns,
)
from lightning_collate.readers.tables.columns import (
    label_beside,
    text_alone,
    text_and_label,
)
from lightning_collate.readers.tables.formats import (
    TABLE_FORMATS,
    TABLE_SUFFIXES,
    is_partitioned,
    open_table,
    without_side_files,
)
from lightning_collate.readers.tables.names import ROLES, same_name
from lightning_collate.readers.tables.row_facts import id_column
from lightning_collate.readers.tables.rows import chosen, declared_classes, keep_complete, read_rows
from lightning_collate.readers.tables.table import Table

LABEL_FIRST = ("fasttext", "trec", "label_first")
FORMATS = (*TABLE_FORMATS, *LABEL_FIRST, "class_files", "class_folders", "ts", "npz", "ucr")
SUFFIXES = {**TABLE_SUFFIXES, ".ts": "ts", ".npz": "npz"}
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: ,(?: |$))?")
TREC_LABEL = re.compile(r"[A-Z]+:[a-z]+\s")
TEXT_SIDES = {"text", "texts", "sentences", "x"}
LABEL_SIDES = {"label", "labels", "y"}
MOST_NUMBERED_CLASSES = 20
ENTITY_TAG = re.compile(r"O|[BILUES]-\S+")
DELIMITED = (".csv", ".tsv")


def open_sequences(
    data: Path | Any, options: ReadOptions
) -> Source[LabelledText] | Source[LabelledSeries]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: _open_table(table, options))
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
        raise InputError(
            f"{path} is a file, but {Setting('format', 'class_folders')} needs a folder"
        )
    if kind in LABEL_FIRST:
        return open_label_first(path, kind, options)
    if kind in (None, "tsv") and options.label_column is None:
        refuse_tagged_words(path, options.encoding)
    table = open_table(path, replace(options, format=None) if kind == "ucr" else options)
    if kind == "ucr":
        return open_series_table(table, options)
    if len(table.columns) == 1 and kind is None:
        raise UnknownColumns(
            f"{path}: found no labels; set {Setting('delimiter')} for a table, or "
            f"{Setting('format', 'label_first')} if each line starts with its label, or "
            f"{Setting('format', 'class_files')} if each file of a folder is a class",
            header=table.columns,
        )
    return _open_table(table, options)


def _open_table(table: Table, options: ReadOptions) -> Source[Any]:
    if options.text_column is None and is_series_table(table):
        return open_series_table(table, options)
    if options.text_column is None and (steps := step_columns(table, options)):
        return open_step_table(table, steps, options)
    return open_text_table(table, options)


def _open_folder(folder: Path, options: ReadOptions, is_split: bool = False) -> Source[Any]:
    if is_partitioned(folder):
        return _open_table(open_table(folder, options), options)
    files, folders = layout.data_entries(folder)
    files = without_side_files(files, options.encoding)
    texts = [file for file in files if is_plain_text(file)]
    # A folder called `train` may be a class. It is one if it holds only documents.
    splits = [f for f in folders if layout.split_of(f.name) and not _holds_documents(f, folders)]
    if splits and not is_split:
        splits = layout.with_eval_folders(splits, folders)
        return open_by_split(splits, lambda f: _open_folder(f, options, True))
    if sides := label_files(files, options):
        return open_by_split(list(sides), lambda f: open_with_labels(f, sides[f], options))
    labelled = _labelled_files(files, options)
    classes = [f for f in folders if f.name != "unsup" and any(map(is_plain_text, layout.walk(f)))]
    if labelled and (len(classes) < 2 or any(layout.split_of(file.name) for file in labelled)):
        return open_by_split(labelled, partial(_open_file, options=options))
    if options.format != "class_files" and (len(classes) > 1 or (classes and not texts)):
        unsupervised = [inner for inner in folders if inner.name == "unsup"]
        return with_unused_files(open_text_folders(classes, options), unsupervised, Unused.NO_CLASS)
    if options.format == "class_folders" and texts:  # one class of a list of folders
        return open_text_folders([folder], options)
    if len(texts) > 1 or (texts and is_split):
        texts = [file for file in texts if suffix_of(file) == ".txt"] or texts
        source = open_class_files(texts, options)
        if not options.format and (other := _other_than_classes(texts, files, options)):
            problem = f"{folder}: {layout.listing(texts, 4)} {other}. If each file is a class, set "
            fault = Remark(problem, offer([{"format": "class_files"}]))
            return with_notes(source, [], faults=[fault])
        return source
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


def _other_than_classes(texts: list[Path], files: list[Path], options: ReadOptions) -> str | None:
    """What these text files plainly are, if not a class each."""
    # `en.txt` and `fr.txt` may be two classes, where `train.en` and `train.fr` are not.
    if any(name.name not in ("*", "*.txt") for name in find_corpora(texts, options)):
        return f"look like parallel text, which {Setting('datamodule', 'seq2seq', of='')} reads"
    others = {file.stem for file in set(files) - set(texts)}
    if all(file.stem in others for file in texts):
        return "each go with another file of their name, as captions or annotations do"
    names = {re.sub(r"\d+", "0", class_name(file).lower()).strip("0_- ") for file in texts}
    is_numbered = len(names) == 1 and not names <= {*ROLES["label"], "cluster"} and len(texts) > 1
    if is_numbered and (any(names) or len(texts) > MOST_NUMBERED_CLASSES):
        return "are numbered like documents or shards, and state no labels"
    return None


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
    named_eval = layout.eval_counterparts(named, texts)
    if any(layout.split_of(file.name) for file in typed) or (typed and len(texts) < 2):
        return typed
    if len(named) > 1 and len(texts) - len(named) < 2:
        return list(dict.fromkeys(named + named_eval))
    return [
        file for file in dict.fromkeys(named + named_eval) or texts if _has_labels(file, options)
    ] or (typed if len(texts) <= len(typed) else [])


def _has_labels(file: Path, options: ReadOptions) -> bool:
    is_table = most_lines(file, options.encoding, lambda line: (options.delimiter or "\t") in line)
    if options.label_column is None:
        refuse_tagged_words(file, options.encoding)
    return is_table or recognise_label_first(file, options.encoding) is not None


def open_text_table(table: Table, options: ReadOptions) -> Source[LabelledText]:
    text, label = text_and_label(table, options)

    def read(notes: Notes) -> Iterator[LabelledText]:
        rows = read_rows(table, {"text_column": text, "label_column": label}, options, notes)
        return keep_complete(((t, y, at) for (t, y), at in rows), options.label_separator, notes)

    classes = declared_classes(table, label, options)
    return Source(
        table.format, table.files, {"train": read}, classes, columns=chosen(table, text, label)
    )


def open_class_files(files: Sequence[Path], options: ReadOptions) -> Source[LabelledText]:
    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"{files[0].parent}: a file a class, a text a line")
        rows = (
            (line, label, where)
            for file, label in zip(files, map(class_name, files), strict=True)
            for line, where in placed_lines(file, options.encoding)
        )
        return keep_complete(rows, options.label_separator, notes)

    return Source("class_files", list(files), {"train": read})


def open_text_folders(folders: Sequence[Path], options: ReadOptions) -> Source[LabelledText]:
    found = [(file, folder.name) for folder in folders for file in walk(folder)]

    def records(notes: Notes) -> Iterator[LabelledText]:
        places = in_class_folders([file for file, _ in found], folders[0].parent, options, notes)
        for (file, label), where in zip(found, places, strict=True):
            if is_plain_text(file):
                text = read_whole(file, options.encoding, limits.MAX_LINE_CHARACTERS)
                yield LabelledText(text.replace("\r\n", "\n").strip(), label, where)
            else:
                notes.drop(Skipped.NOT_TEXT, where)

    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"{folders[0].parent}: a folder a class, a text a file")
        return keep_complete(records(notes), options.label_separator, notes)

    return Source("class_folders", [file for file, _ in found], {"train": read})


def recognise_label_first(path: Path, encoding: str) -> str | None:
    if most_lines(path, encoding, FASTTEXT_LABEL.search):
        return "fasttext"
    if most_lines(path, encoding, TREC_LABEL.match):
        return "trec"
    return "label_first" if suffix_of(path) == ".label" else None


def open_label_first(path: Path, kind: str, options: ReadOptions) -> Source[LabelledText]:
    separator = options.label_separator or (":" if kind == "trec" else None)

    def records(notes: Notes) -> Iterator[LabelledText]:
        if kind == "trec" and not options.label_separator:
            fine = Setting("format", "label_first")
            notes.tell(Remark("TREC's coarse classes; ", fine, " keeps the fine ones"))
        for line, where in placed_lines(path, options.encoding):
            if not line:
                notes.drop(Skipped.EMPTY_ROW, where)
            elif kind == "fasttext":
                yield _fasttext(line, where, options)
            else:
                label, text = [*line.split(maxsplit=1), ""][:2]
                if kind == "trec" and ":" not in label:
                    raise InputError(f"{where}: the line does not start with COARSE:fine")
                yield LabelledText(text.strip(), label, where)

    return Source(kind, [path], {"train": lambda n: keep_complete(records(n), separator, n)})


def _fasttext(line: str, where: str, options: ReadOptions) -> LabelledText:
    labels = tuple(dict.fromkeys(FASTTEXT_LABEL.findall(line)))
    if len(labels) != 1 and not options.multi_label:
        problem = f"{where}: {len(labels)} __label__ words, but a text needs exactly one"
        raise Ambiguous(problem, [{"multi_label": True}])
    text = FASTTEXT_LABEL.sub("", line).strip()
    return LabelledText(text, labels if options.multi_label else labels[0], where)


def label_files(
    files: Sequence[Path], options: ReadOptions, only: Path | None = None
) -> dict[Path, Path]:
    """Each file of texts -> its file of labels. With `only`, just the pair that it belongs to."""
    files = [f for f in files if suffix_of(f) in DELIMITED or suffix_of(f) not in TABLE_SUFFIXES]
    found = {}
    for sides in by_side(files, TEXT_SIDES | LABEL_SIDES).values():
        texts, labels = (
            [sides[s] for s in kind & set(sides)] for kind in (TEXT_SIDES, LABEL_SIDES)
        )
        if len(texts) == len(labels) == 1:
            found[texts[0]] = labels[0]
    for file in files:  # `train.txt` with `train_labels.txt` or `train.labels`
        stem = plain(file).stem
        if suffix_of(file) == ".txt" and stem.lower() in layout.SPLIT_WORDS:
            beside = re.compile(rf"{stem}[._-]labels?(\.txt)?(\.gz)?", re.IGNORECASE)
            found.update((file, other) for other in files if beside.fullmatch(other.name))
    pairs = [pair for pair in found.items() if not options.format and only in (None, *pair)]
    return {texts: labels for texts, labels in pairs if _holds_labels(labels, options)}


def open_with_labels(texts: Path, labels: Path, options: ReadOptions) -> Source[LabelledText]:
    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"text from {texts}, labels from {labels}")
        if suffix_of(texts) in DELIMITED:
            rows = _aligned_rows(texts, labels, options, notes)
        else:
            rows = aligned_lines(texts, labels, options.encoding)
        return keep_complete(rows, options.label_separator, notes)

    return Source("label_file", [texts, labels], {"train": read})


def _holds_labels(file: Path, options: ReadOptions) -> bool:
    """A list of the class names does not, and neither does a table that has the texts too."""
    lines = first_lines(file, options.encoding, 1000)
    if suffix_of(file) in DELIMITED:
        table = open_table(file, options)
        if len(table.columns) > 1 + (
            id_column(table, ReadOptions()) == 0 or table.columns[0] == ""
        ):
            return False
        lines = table.values(len(table.columns) - 1)
    return len(set(lines)) < len(lines) or all(map(str.isdecimal, lines))


def _aligned_rows(
    texts: Path, labels: Path, options: ReadOptions, notes: Notes
) -> Iterator[tuple[str, str, str]]:
    left, right = open_table(texts, options), open_table(labels, options)
    keyed = len(right.columns) > 1  # by an id or a row number, which both files must then share
    key = [0] if keyed else []
    ours = left.select([text_alone(left, options), *key], notes)
    theirs = right.select([label_beside(right, options, key), *key], notes)
    empty = notes.dropped[Skipped.EMPTY_ROW]
    for text, label in zip_longest(ours, theirs):
        # Without ids, an empty row may be a blank cell, and skipping it would shift the labels.
        shifted = not keyed and notes.dropped[Skipped.EMPTY_ROW] > empty
        if text is None or label is None or shifted or text[0][1:] != label[0][1:]:
            raise InputError(
                f"{(text or label)[1]}: the rows of {texts} and {labels} do not line up"
            )
        yield text[0][0], label[0][0], text[1]


def refuse_tagged_words(path: Path, encoding: str) -> None:
    """Raise if the file has a word and its tags on each line, and blank lines between sentences."""
    lines = [line for line in islice(read_lines(path, encoding), 500) if not line.startswith("# ")]
    rows = [line.split() for line in lines]
    blocks = [list(block) for filled, block in groupby(rows, bool) if filled]
    widths = {len(row) for block in blocks for row in block}
    tags = [{tuple(row[1:]) for row in block} for block in blocks]
    # A list that is grouped by class has blank lines too, but one label in each block.
    is_mixed = sum(len(each) > 1 for each in tags) * 2 > len(blocks)
    is_spaced = len(blocks) >= max(3, len(rows) / 60)
    is_words = all(
        line.count("\t") in (0, len(row) - 1) for line, row in zip(lines, rows, strict=True) if row
    )
    last = {row[-1] for block in blocks for row in block}
    is_entities = len(last) > 1 and all(map(ENTITY_TAG.fullmatch, last))
    if is_entities or (
        is_spaced and is_mixed and is_words and len(widths) == 1 and max(widths) > 1
    ):
        delimiter = "tab" if any("\t" in line for line in lines) else " "
        as_texts = {"delimiter": delimiter, "text_column": 0, "label_column": max(widths) - 1}
        raise Ambiguous(
            f"{path} looks like CoNLL: a word and its tag on each line, and a blank line between "
            "sentences. This task gives one class to a whole text; for tagging see docs/own-task.md"
            + ("" if is_entities else ". Each line can be read as a one-word text"),
            [] if is_entities else [as_texts],
        )


def read_texts(
    path: Path, options: ReadOptions, notes: Notes, trained_on: str | None = None
) -> Iterator[tuple[str, str]]:
    """(text, where) from a table, a text file with an input a line, or a folder of those.

    Unless the options name a column, a table that has the one `trained_on` is read by that.
    """
    for file in input_files(path, _holds_text, "text files or tables", notes):
        for text, where in _texts(file, _preferring(trained_on, file, options), notes):
            if not text:
                notes.drop(Dropped.BLANK_TEXT, where)
            # A blank cell keeps its place, so that the answers can be joined to the table.
            if text or suffix_of(file) in TABLE_SUFFIXES:
                yield text, where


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
