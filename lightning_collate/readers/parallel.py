"""Line-aligned parallel files, such as `train.en` with `train.fr`."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.lines import plain, read_lines, suffix_of
from lightning_collate.readers.records import Columns, Notes, Pair, ReadOptions, Source
from lightning_collate.readers.tables import TABLE_SUFFIXES, names

Corpora = dict[Path, dict[str, Path]]  # the name that files share -> side -> file


def find_corpora(files: Sequence[Path], options: ReadOptions) -> Corpora:
    """Group the files whose names differ only in the word that tells the side."""
    stated = {side for side in _stated_sides(options) if side}
    texts = [file for file in files if suffix_of(file) not in TABLE_SUFFIXES]
    return by_side(texts, stated | names.SOURCE | names.TARGET | set(names.LANGUAGES))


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
        role = -1 if side in names.SOURCE else 1 if side in names.TARGET else 0
        place = in_name.index(side) if side in in_name else len(in_name)
        return role, side not in pointed, place, names.LANGUAGES.get(side) != "en"

    free = sorted((side for side in sides if side not in (source, target)), key=precedence)
    if len(free) == [source, target].count(None) and free:
        source, target = source or free[0], target or free[-1]
    if source not in sides or target not in sides or source == target:
        pairs = [(a, b) for a in sides for b in sides if a != b]
        likely = [(a, b) for a, b in pairs if a == source or b == target] or pairs
        raise Ambiguous(
            f"{first.parent}: datamodule.source= and datamodule.target= must be two of the "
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
                notes.drop("blank side", pair.where)

    # The words in which the names differ, so that all splits get one direction.
    ours, theirs = (names.words(plain(file).name) for file in (source, target))
    sides = next((p for p in zip(ours, theirs, strict=False) if p[0] != p[1]), ("", ""))
    return Source(
        "parallel", [source, target], {"train": read}, columns=Columns(list(sides), *sides)
    )


def aligned_lines(source: Path, target: Path, encoding: str) -> Iterator[Pair]:
    lines = zip_longest(read_lines(source, encoding), read_lines(target, encoding))
    prefix = f"{source}:"
    for number, (left, right) in enumerate(lines, 1):
        if left is None or right is None:
            shorter, longer = number - 1, number + sum(1 for _ in lines)
            counts = (shorter, longer) if left is None else (longer, shorter)
            raise InputError(
                f"{source} has {counts[0]} lines but {target} has {counts[1]}; "
                "parallel files must have the same number"
            )
        yield Pair(left.strip(), right.strip(), f"{prefix}{number}")
