"""Sentence pairs: a table, or line-aligned files such as `train.en` with `train.fr`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout
from lightning_collate.readers.files.lines import most_lines, plain, read_lines, suffix_of
from lightning_collate.readers.joining import (
    open_by_split,
    open_dataset,
    with_unused_files,
)
from lightning_collate.readers.layout import is_plain_text
from lightning_collate.readers.records import (
    Columns,
    Dropped,
    Location,
    Notes,
    Pair,
    ReadOptions,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.columns import source_and_target
from lightning_collate.readers.tables.formats import (
    TABLE_FORMATS,
    TABLE_SUFFIXES,
    is_partitioned,
    open_table,
    without_side_files,
)
from lightning_collate.readers.tables.rows import chosen, read_rows
from lightning_collate.readers.tables.table import Table

FORMATS = (*TABLE_FORMATS, "parallel")
Corpora = dict[Path, dict[str, Path]]  # the name that files share -> side -> file


def open_pairs(data: Path | Any, options: ReadOptions) -> Source[Pair]:
    """A file, a folder, or a Hugging Face Dataset or DatasetDict."""
    if not isinstance(data, Path):
        return open_dataset(data, lambda table: _open_table(table, options))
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
        raise InputError(f"{data} has no partner; set {Setting('source')} and {Setting('target')}")
    return _open_table(open_table(data, options), options)


def _open_table(table: Table, options: ReadOptions) -> Source[Pair]:
    source, target = source_and_target(table, options)

    def read(notes: Notes) -> Iterator[Pair]:
        roles = {"source": source, "target": target}
        for (left, right), where in read_rows(table, roles, options, notes):
            if left and right:
                yield Pair(left, right, where)
            else:
                notes.drop(Dropped.BLANK_SIDE, where)

    return Source(table.format, table.files, {"train": read}, columns=chosen(table, source, target))


def _open_folder(folder: Path, options: ReadOptions) -> Source[Pair]:
    if is_partitioned(folder):
        return _open_table(open_table(folder, options), options)
    files, folders = layout.data_entries(folder)
    files = without_side_files(files, options.encoding)
    if corpora := _parallel_only(find_corpora(files, options), options):
        source, target = choose_sides(corpora, options, None)
        paired = {s[source]: s[target] for s in corpora.values() if {source, target} <= set(s)}
        if not paired:
            raise InputError(f"{folder} has no {source} file with a {target} file of the same name")
        opened = open_by_split(list(paired), lambda f: open_parallel(f, paired[f], options))
        lone = [f for f in files if f not in paired and source in plain(f).name.split(".")[-2:]]
        return with_unused_files(
            opened, [f for f in lone if f not in paired.values()], Unused.UNLABELLED
        )
    if splits := [inner for inner in folders if layout.split_of(inner.name)]:
        splits = layout.with_eval_folders(splits, folders)
        return open_by_split(splits, lambda inner: _open_folder(inner, options))
    found = [f for f in files if suffix_of(f) in TABLE_SUFFIXES or is_plain_text(f)]
    found += [f for f in files if layout.split_of(suffix_of(f)) or suffix_of(f) == ".eval"]
    if not any(layout.split_of(file.name) for file in found):
        found = [file for file in found if suffix_of(file) in TABLE_SUFFIXES] or found
    if not found or options.format == "parallel":
        raise Ambiguous(
            f"{folder} holds no table and no parallel files such as train.en with train.fr; for "
            f"other suffixes set {Setting('source')} and {Setting('target')} "
            f"(it has {layout.listing(files + folders) or 'nothing'})",
            [{"path": inner} for inner in folders if layout.walk(inner)],
        )
    return open_by_split(found, lambda file: _open_table(open_table(file, options), options))


def _parallel_only(corpora: Corpora, options: ReadOptions) -> Corpora:
    """Drop the corpora whose files are really tables, such as Anki's `fra.txt` and `deu.txt`."""
    if options.format:
        return corpora if options.format == "parallel" else {}

    def is_table(file: Path) -> bool:
        return most_lines(file, options.encoding, lambda line: "\t" in line)

    return {key: sides for key, sides in corpora.items() if not any(map(is_table, sides.values()))}


def find_corpora(files: Sequence[Path], options: ReadOptions) -> Corpora:
    """Group the files whose names differ only in the word that tells the side."""
    stated = {side for side in _stated_sides(options) if side}
    texts = [file for file in files if suffix_of(file) not in TABLE_SUFFIXES]
    return by_side(
        texts, {*stated, *names.ROLES["source"], *names.ROLES["target"], *names.LANGUAGES}
    )


def by_side(files: Sequence[Path], known: set[str]) -> Corpora:
    """Group the files whose names differ only in one of the `known` words, or in a language."""
    corpora: Corpora = {}
    for file in files:
        name = plain(file).name
        parts = [*re.finditer(r"[^.]+", name), *re.finditer(r"[^._-]+", name)]
        sides = [part for part in parts if part[0].lower() in known]
        sides += re.finditer(r"(?<=\.)[a-z]{2}([_-][A-Za-z]{2,4})?(?=(\.txt)?$)", name)
        if sides:
            side = max(sides, key=lambda part: (part.end(), len(part[0])))
            shared = file.with_name(f"{name[: side.start()]}*{name[side.end() :]}")
            corpora.setdefault(shared, {}).setdefault(side[0].lower(), file)
    return {shared: sides for shared, sides in corpora.items() if len(sides) > 1}


def choose_sides(corpora: Corpora, options: ReadOptions, given: Path | None) -> tuple[str, str]:
    """The source and target sides. `given` is the one file that the user pointed at, if any."""
    sides = sorted({side for corpus in corpora.values() for side in corpus})
    first = next(iter(corpora))
    source, target = _stated_sides(options)
    pointed = [side for side, file in corpora[first].items() if file == given]
    in_name = re.findall(r"[a-z]+", first.name.lower())

    def precedence(side: str) -> tuple[int, bool, int, bool]:
        role = -1 if side in names.ROLES["source"] else 1 if side in names.ROLES["target"] else 0
        place = in_name.index(side) if side in in_name else len(in_name)
        return role, side not in pointed, place, names.LANGUAGES.get(side) != "en"

    free = sorted((side for side in sides if side not in (source, target)), key=precedence)
    if len(free) == [source, target].count(None) and free:
        source, target = source or free[0], target or free[-1]
    if source not in sides or target not in sides or source == target:
        pairs = [(a, b) for a in sides for b in sides if a != b]
        likely = [(a, b) for a, b in pairs if a == source or b == target] or pairs
        raise Ambiguous(
            f"{first.parent}: {Setting('source')} and {Setting('target')} must be two of the "
            f"parallel files' sides: {layout.listing(sides)}",
            [{"source": a, "target": b} for a, b in likely],
        )
    return str(source), str(target)


def _stated_sides(options: ReadOptions) -> list[str | None]:
    stated = (options.source, options.target)
    return [None if side is None else str(side).lower().lstrip(".") for side in stated]


def open_parallel(source: Path, target: Path, options: ReadOptions) -> Source[Pair]:
    def read(notes: Notes) -> Iterator[Pair]:
        notes.tell(f"source from {source}, target from {target}")
        for pair in aligned_lines(source, target, options.encoding):
            if pair.source and pair.target:
                yield pair
            else:
                notes.drop(Dropped.BLANK_SIDE, pair.where)

    # The words in which the names differ, so that all splits get one direction.
    ours, theirs = (names.words(plain(file).name) for file in (source, target))
    sides = next((p for p in zip(ours, theirs, strict=False) if p[0] != p[1]), ("", ""))
    return Source(
        "parallel", [source, target], {"train": read}, columns=Columns(list(sides), *sides)
    )


def aligned_lines(source: Path, target: Path, encoding: str) -> Iterator[Pair]:
    lines = zip_longest(read_lines(source, encoding), read_lines(target, encoding))
    file = str(source)
    for number, (left, right) in enumerate(lines, 1):
        if left is None or right is None:
            shorter, longer = number - 1, number + sum(1 for _ in lines)
            counts = (shorter, longer) if left is None else (longer, shorter)
            raise InputError(
                f"{source} has {counts[0]} lines but {target} has {counts[1]}; "
                "parallel files must have the same number"
            )
        yield Pair(left.strip(), right.strip(), Location(file, number))
