"""Open several files as one data set, whose splits are all read alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, shards
from lightning_collate.readers.choices import (
    PATH_OPTIONS,
    Ambiguous,
    Choice,
    UnknownColumns,
    amending_paths,
    offer,
)
from lightning_collate.readers.records import Columns, Item, Notes, Pair, Source
from lightning_collate.readers.tables.names import same_name

UNLABELLED = "it has no labels"
Opener = Callable[[Path], Source[Item]]
Reader = Callable[[Notes], Iterator[Item]]


def open_by_split(
    paths: Sequence[Path],
    open_one: Opener[Item],
    split_of: Callable[[Path], str | None] = lambda path: layout.split_of(path.name),
) -> Source[Item]:
    """Open files or folders as the splits that their names state.

    Raises:
        Ambiguous: If several could be the training data. Files that look like shards but share
            their rows raise it as they are read.
    """
    grouping = shards.group_by_split(paths, split_of)
    unused = dict.fromkeys(paths, "its name states no split")
    for path in [p for p in grouping.chosen.get("val", ())[:1] if not split_of(p)]:
        try:  # something called `eval` need not be data
            open_one(path)
        except InputError as fault:
            unused[path] = f"it is no validation split ({fault})"
            del grouping.chosen["val"]
    if "train" in grouping.chosen and shards.are_named_folds(grouping.chosen):
        folds = grouping.chosen["train"]
        raise Ambiguous(
            f"{folds[0].parent}: {layout.listing(folds)} are folds, not shards of one split",
            [grouping.choice("train", [fold]) for fold in folds],
        )
    for split, chosen in grouping.chosen.items():
        rivals = grouping.rivals[split]
        if split == "train" and not shards.is_plain_choice(chosen, rivals):
            raise _rivals_refusal(grouping, open_one)
        for path in chosen:
            del unused[path]
    source = open_groups(grouping.chosen, open_one, guessed=True)
    for split, chosen in grouping.chosen.items():
        for rival in grouping.rivals[split]:
            reason = f"{chosen[0].name} is the {split} split"
            with suppress(InputError):
                if source.columns:  # a table is quick to try, and may hold only the answers
                    open_one(rival[0])
                reason += f"; to read it instead, set {offer([grouping.choice(split, rival)])}"
            unused |= dict.fromkeys(rival, reason)
    return replace(source, unused=unused | source.unused)


def open_groups(
    groups: Mapping[str, Sequence[Path]], open_one: Opener[Item], *, guessed: bool = False
) -> Source[Item]:
    """Join each split's paths. `guessed` groups must prove to be shards as they are read."""
    grouping = shards.Grouping({split: list(group) for split, group in groups.items()})
    parts: list[Source[Item]] = []
    readers: dict[str, list[tuple[Path, Reader[Item]]]] = {}
    unused: dict[Path, str] = {}
    seen: set[Path] = set()
    for split, group in groups.items():
        for path in group:
            if path in seen:  # the other side of a pair of files
                continue
            amend = partial(_in_context, grouping, split)
            part = open_alike(
                partial(amended, open_one, path, amend), next(iter(parts), None), split
            )
            if part is None:
                unused[path] = UNLABELLED
                continue
            parts.append(part)
            seen.update(part.files)
            for own, read in part.splits.items():  # a source with several splits keeps its own
                readers.setdefault(own if len(part.splits) > 1 else split, []).append((path, read))

    def read_split(split: str, notes: Notes) -> Iterator[Item]:
        paths = [path for path, _ in readers[split]]
        if len(parts) > 1:
            notes.tell(f"{split} split: {layout.listing(paths)}")
        if guessed and (doubt := shards.doubt_about(paths)):
            notes.warn(f"the {split} split: {doubt}")
        overlap = shards.OverlapWatch()
        is_watched = guessed and len(paths) > 1 and not shards.are_counted(paths)
        for path, read in readers[split]:
            yield from overlap.watch(read(notes)) if is_watched else read(notes)
            if overlap.shared:
                refusal = _overlap_refusal(grouping, split, paths, path, overlap.shared)
                if split == "train":
                    raise refusal
                notes.warn(str(refusal))

    splits = {split: partial(read_split, split) for split in layout.SPLITS if split in readers}
    source = merged(parts)
    return replace(source, splits=dict(splits), unused=source.unused | unused)


def merged(parts: Sequence[Source[Item]]) -> Source[Item]:
    """One source with all the parts' files and classes. A later split replaces an earlier."""
    ids = {name: n for part in reversed(parts) for name, n in part.category_ids.items()}
    source = replace(
        parts[0],
        files=list(dict.fromkeys(file for part in parts for file in part.files)),
        splits={split: read for part in parts for split, read in part.splits.items()},
        classes=list(dict.fromkeys(name for part in parts for name in part.classes)),
        category_ids={name: ids[name] for part in parts for name in part.category_ids},
        unused={path: reason for part in parts for path, reason in part.unused.items()},
        version=" ".join(p.version for p in parts) if all(p.version for p in parts) else "",
    )
    return source if len(parts) > 1 else parts[0]


def open_alike(
    open_part: Callable[[], Source[Item]], first: Source[Item] | None, split: str
) -> Source[Item] | None:
    """Open a part so that it agrees with the first one. `None` is a table without its labels."""
    theirs = first.columns if first else None
    try:
        part = open_part()
    except UnknownColumns as error:
        lacks = _lacks_labels(error.header, theirs) if theirs else len(error.header) == 1
        if first and split != "train" and lacks:
            return None
        raise
    ours = part.columns
    if not (theirs and ours and ours.target and theirs.target):
        return part
    if same_name(ours.input, theirs.target) and same_name(ours.target, theirs.input):
        return replace(part, splits={s: partial(_reversed, r) for s, r in part.splits.items()})
    if _has(theirs.header, ours.input) and not same_name(ours.input, theirs.input):
        doubt = (
            f"the inputs are in {theirs.input!r} in the first file, but in {ours.input!r} in the "
            f"{split} data, though the first file has that column too"
        )
        part = telling(part, [], [doubt])
    if same_name(ours.target, theirs.target) or not _has(theirs.header, ours.target):
        return part
    if split != "train" and _lacks_labels(ours.header, theirs):
        return None  # what looked like labels is a column that training does not use
    raise InputError(
        f"the answers are in {theirs.target!r} in the first file, but seem to be in "
        f"{ours.target!r} in the {split} data; name the column with an option"
    )


def amended(
    open_one: Callable[[Any], Source[Item]], data: Any, amend: Callable[[Choice], Choice]
) -> Source[Item]:
    """Open `data`. Paths that a refusal offers, now or in reading, are completed by `amend`."""

    def read(split: str, notes: Notes) -> Iterator[Item]:
        with amending_paths(amend):
            yield from source.splits[split](notes)

    with amending_paths(amend):
        source = open_one(data)
    return replace(source, splits={split: partial(read, split) for split in source.splits})


def telling(
    source: Source[Item], remarks: Sequence[str], doubts: Sequence[str] = ()
) -> Source[Item]:
    """A copy of the source that adds these remarks and warnings to the notes when it is read."""

    def read(split: str, notes: Notes) -> Iterator[Item]:
        for remark in remarks:
            notes.tell(remark)
        for doubt in doubts:
            notes.warn(doubt)
        return source.splits[split](notes)

    return replace(source, splits={split: partial(read, split) for split in source.splits})


def leaving(source: Source[Item], paths: Sequence[Path], reason: str) -> Source[Item]:
    """A copy of the source that gives this reason for not reading these paths."""
    return replace(source, unused=source.unused | dict.fromkeys(paths, reason))


def _has(header: Sequence[str], name: str) -> bool:
    return any(same_name(column, name) for column in header)


def _lacks_labels(header: Sequence[str], theirs: Columns) -> bool:
    if not theirs.target:
        return len(header) < len(theirs.header)
    return _has(header, theirs.input) and not _has(header, theirs.target)


def _reversed(read: Reader[Any], notes: Notes) -> Iterator[Any]:
    notes.tell("a file's source and target are swapped, to match the first file's")
    return (Pair(target, source, where) for source, target, where in read(notes))


def _in_context(grouping: shards.Grouping, split: str, choice: Choice) -> Choice:
    """A choice that was made inside one split's folder, with the other splits beside it."""
    if len(grouping.chosen) == 1:
        return choice
    others = {key: value for key, value in choice.items() if key != "path"}
    return {**grouping.choice(split, []), PATH_OPTIONS[split]: choice["path"], **others}


def _rivals_refusal(grouping: shards.Grouping, open_one: Opener[Item]) -> InputError:
    sets = sorted([grouping.chosen["train"], *grouping.rivals["train"]])
    readable, faults = [], []
    for group in sets:
        try:
            open_one(group[0])
            readable.append(group)
        except InputError as fault:
            faults.append(fault)
    if not readable:
        return faults[0]
    joined = [[path for group in readable for path in group]] * (len(readable) > 1)
    return Ambiguous(
        f"{sets[0][0].parent}: cannot tell which of {layout.listing(g[0] for g in sets)} "
        "holds the training data",
        [grouping.choice("train", group) for group in readable + joined],
    )


def _overlap_refusal(
    grouping: shards.Grouping, split: str, paths: list[Path], path: Path, shared: float
) -> Ambiguous:
    return Ambiguous(
        f"{path.parent}: {layout.listing(paths)} are folds, subsets or versions, not shards of "
        f"one split: {shared:.0%} of the rows of {path.name} or the file before it are in both",
        [grouping.choice(split, [each]) for each in paths],
    )
