"""Recognise sentence pairs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.hugging_face import as_table, open_dataset
from lightning_collate.readers.lines import first_lines, suffix_of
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
        return open_parallel(sides[source], sides[target], options.encoding)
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
    if corpora := _parallel_only(find_corpora(files, options), options):
        source, target = choose_sides(corpora, options, None)
        complete = [name for name, sides in corpora.items() if {source, target} <= set(sides)]
        if not complete:
            raise InputError(f"{folder} has no {source} file with a {target} file of the same name")
        paired = {corpora[name][side] for name in complete for side in (source, target)}
        return layout.open_by_split(
            complete,
            lambda name: open_parallel(
                corpora[name][source], corpora[name][target], options.encoding
            ),
            [path for path in files + folders if path not in paired],
        )
    if splits := [inner for inner in folders if layout.split_of(inner.name)]:
        others = [path for path in files + folders if path not in splits]
        return layout.open_by_split(splits, lambda f: _open_folder(f, options, tables), others)
    found = [f for f in files if suffix_of(f) in TABLE_SUFFIXES or is_plain_text(f)]
    found += [f for f in files if layout.split_of(suffix_of(f))]
    if not any(layout.split_of(file.name) for file in found):
        found = [file for file in found if suffix_of(file) in TABLE_SUFFIXES] or found
    if not found or options.format == "parallel":
        raise InputError(
            f"{folder} holds no table and no parallel files such as train.en with train.fr; for "
            "other suffixes set datamodule.source= and datamodule.target= "
            f"(it has {layout.listing(files + folders) or 'nothing'})"
        )
    others = [path for path in files + folders if path not in found]
    return layout.open_by_split(found, lambda f: tables.open(open_table(f, options), [f]), others)


def _parallel_only(corpora: Corpora, options: ReadOptions) -> Corpora:
    """Leave out tables that are named like sides, as Anki's `fra.txt` and `deu.txt` are."""
    if options.format:
        return corpora if options.format == "parallel" else {}

    def is_table(file: Path) -> bool:
        lines = first_lines(file, options.encoding)
        return sum("\t" in line.strip() for line in lines) * 2 > len(lines)

    return {
        name: sides for name, sides in corpora.items() if not any(map(is_table, sides.values()))
    }
