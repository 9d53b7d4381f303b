"""Recognise sentence pairs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.hugging_face import as_table, open_dataset
from lightning_collate.readers.lines import most_lines, suffix_of
from lightning_collate.readers.parallel import Corpora, choose_sides, find_corpora, open_parallel
from lightning_collate.readers.records import Notes, Pair, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_FORMATS, TABLE_SUFFIXES, open_table
from lightning_collate.readers.tables.columns import source_and_target
from lightning_collate.readers.tables.table import Table

FORMATS = (*TABLE_FORMATS, "parallel")


def open_pairs(data: Path | Any, options: ReadOptions) -> Source[Pair]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    tables = _PairTables(options)
    if not isinstance(data, Path):
        return open_dataset(data, lambda dataset, name: tables.open(as_table(dataset, name), []))
    options = replace(options, format=layout.stated_format(options, FORMATS))
    if data.is_dir():
        return _open_folder(layout.unwrap(data), options, tables)
    siblings = [] if suffix_of(data) in TABLE_SUFFIXES else layout.data_entries(data.parent)[0]
    corpora = {k: v for k, v in find_corpora(siblings, options).items() if data in v.values()}
    if corpora := _parallel_only(corpora, options):
        source, target = choose_sides(corpora, options, data)
        [sides] = corpora.values()
        return open_parallel(sides[source], sides[target], options)
    if options.format == "parallel":
        raise InputError(f"{data} has no partner; set datamodule.source= and datamodule.target=")
    return tables.open(open_table(data, options), [data])


class _PairTables:
    """Opens a data set's tables, so that later ones keep the direction of the first."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.names: tuple[str, str] | None = None

    def open(self, table: Table, files: list[Path]) -> Source[Pair]:
        source, target = source_and_target(table, self.options)
        names = (table.columns[source].casefold(), table.columns[target].casefold())
        self.names = self.names or names
        if names != self.names and names[::-1] == self.names:
            source, target = target, source

        def read(notes: Notes) -> Iterator[Pair]:
            notes.tell(
                f"{table.name}: source from {table.describe(source)}, "
                f"target from {table.describe(target)}"
            )
            for (left, right), where in table.select([source, target], notes):
                if left and right:
                    yield Pair(left, right, where)
                else:
                    notes.drop("blank side", where)

        return Source(table.format, files, {"train": read})


def _open_folder(folder: Path, options: ReadOptions, tables: _PairTables) -> Source[Pair]:
    files, folders = layout.data_entries(folder)
    every = files + folders
    if corpora := _parallel_only(find_corpora(files, options), options):
        source, target = choose_sides(corpora, options, None)
        complete = [name for name, sides in corpora.items() if {source, target} <= set(sides)]
        if not complete:
            raise InputError(f"{folder} has no {source} file with a {target} file of the same name")
        paired = {name: (corpora[name][source], corpora[name][target]) for name in complete}
        others = [path for path in every if not any(path in pair for pair in paired.values())]
        return layout.open_by_split(complete, lambda n: open_parallel(*paired[n], options), others)
    if splits := [inner for inner in folders if layout.split_of(inner.name)]:
        return layout.open_by_split(splits, lambda f: _open_folder(f, options, tables), every)
    found = [f for f in files if suffix_of(f) in TABLE_SUFFIXES or is_plain_text(f)]
    found += [f for f in files if layout.split_of(suffix_of(f))]
    if not any(layout.split_of(file.name) for file in found):
        found = [file for file in found if suffix_of(file) in TABLE_SUFFIXES] or found
    if not found or options.format == "parallel":
        raise InputError(
            f"{folder} holds no table and no parallel files such as train.en with train.fr; for "
            "other suffixes set datamodule.source= and datamodule.target= "
            f"(it has {layout.listing(every) or 'nothing'})"
        )
    return layout.open_by_split(found, lambda f: tables.open(open_table(f, options), [f]), every)


def _parallel_only(corpora: Corpora, options: ReadOptions) -> Corpora:
    """Drop the corpora whose files are really tables, such as Anki's `fra.txt` and `deu.txt`."""
    if options.format:
        return corpora if options.format == "parallel" else {}

    def is_table(file: Path) -> bool:
        return most_lines(file, options.encoding, lambda line: "\t" in line)

    return {key: sides for key, sides in corpora.items() if not any(map(is_table, sides.values()))}
