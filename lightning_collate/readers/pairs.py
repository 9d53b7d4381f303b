"""Recognise sentence pairs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.hugging_face import open_dataset
from lightning_collate.readers.joining import UNLABELLED, leaving, open_by_split
from lightning_collate.readers.lines import most_lines, plain, suffix_of
from lightning_collate.readers.parallel import Corpora, choose_sides, find_corpora, open_parallel
from lightning_collate.readers.records import Notes, Pair, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.columns import source_and_target
from lightning_collate.readers.tables.rows import chosen, read_rows
from lightning_collate.readers.tables.table import Table

FORMATS = (*TABLE_FORMATS, "parallel")


def open_pairs(data: Path | Any, options: ReadOptions) -> Source[Pair]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: _open_table(table, [], options))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    if data.is_dir():
        return _open_folder(layout.unwrap(data), options)
    siblings = [] if suffix_of(data) in TABLE_SUFFIXES else layout.data_entries(data.parent)[0]
    corpora = {k: v for k, v in find_corpora(siblings, options).items() if data in v.values()}
    if corpora := _parallel_only(corpora, options):
        source, target = choose_sides(corpora, options, data)
        [sides] = corpora.values()
        return open_parallel(sides[source], sides[target], options)
    if options.format == "parallel":
        raise InputError(f"{data} has no partner; set datamodule.source= and datamodule.target=")
    return _open_table(open_table(data, options), [data], options)


def _open_table(table: Table, files: list[Path], options: ReadOptions) -> Source[Pair]:
    source, target = source_and_target(table, options)

    def read(notes: Notes) -> Iterator[Pair]:
        roles = {"source": source, "target": target}
        for (left, right), where in read_rows(table, roles, options, notes):
            if left and right:
                yield Pair(left, right, where)
            else:
                notes.drop("blank side", where)

    return Source(table.format, files, {"train": read}, columns=chosen(table, source, target))


def _open_folder(folder: Path, options: ReadOptions) -> Source[Pair]:
    files, folders = layout.data_entries(folder)
    if corpora := _parallel_only(find_corpora(files, options), options):
        source, target = choose_sides(corpora, options, None)
        paired = {s[source]: s[target] for s in corpora.values() if {source, target} <= set(s)}
        if not paired:
            raise InputError(f"{folder} has no {source} file with a {target} file of the same name")
        opened = open_by_split(list(paired), lambda f: open_parallel(f, paired[f], options))
        lone = [f for f in files if f not in paired and source in plain(f).name.split(".")[-2:]]
        return leaving(opened, [f for f in lone if f not in paired.values()], UNLABELLED)
    if splits := [inner for inner in folders if layout.split_of(inner.name)]:
        splits = layout.with_eval_twins(splits, folders)
        return open_by_split(splits, lambda inner: _open_folder(inner, options))
    found = [f for f in files if suffix_of(f) in TABLE_SUFFIXES or is_plain_text(f)]
    found += [f for f in files if layout.split_of(suffix_of(f)) or suffix_of(f) == ".eval"]
    if not any(layout.split_of(file.name) for file in found):
        found = [file for file in found if suffix_of(file) in TABLE_SUFFIXES] or found
    if not found or options.format == "parallel":
        raise Ambiguous(
            f"{folder} holds no table and no parallel files such as train.en with train.fr; for "
            "other suffixes set datamodule.source= and datamodule.target= "
            f"(it has {layout.listing(files + folders) or 'nothing'})",
            [{"path": inner} for inner in folders if layout.walk(inner)],
        )
    return open_by_split(
        found, lambda file: _open_table(open_table(file, options), [file], options)
    )


def _parallel_only(corpora: Corpora, options: ReadOptions) -> Corpora:
    """Drop the corpora whose files are really tables, such as Anki's `fra.txt` and `deu.txt`."""
    if options.format:
        return corpora if options.format == "parallel" else {}

    def is_table(file: Path) -> bool:
        return most_lines(file, options.encoding, lambda line: "\t" in line)

    return {key: sides for key, sides in corpora.items() if not any(map(is_table, sides.values()))}
