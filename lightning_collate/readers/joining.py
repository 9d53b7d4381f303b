"""Open several files as one data set: shards are joined, and all splits are read alike."""

import re
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.files import TIMESTAMP_TICK_NS
from lightning_collate.readers import layout
from lightning_collate.readers.files.changes import changed, require_unchanged, stamps_of
from lightning_collate.readers.layout import (
    SPLIT_WORDS,
    SPLITS,
    eval_counterparts,
    listed_splits,
)
from lightning_collate.readers.records import (
    Columns,
    Item,
    Location,
    Notes,
    Pair,
    Record,
    Remark,
    Source,
    Unused,
)
from lightning_collate.readers.refusals import (
    PATH_OPTIONS,
    Ambiguous,
    Choice,
    UnknownColumns,
    amending_paths,
    offer,
)
from lightning_collate.readers.tables.formats import as_table
from lightning_collate.readers.tables.names import same_name, words
from lightning_collate.readers.tables.table import Table

Opener = Callable[[Path], Source[Item]]
Reader = Callable[[Notes], Iterator[Item]]
COUNTED = re.compile(r"\d+[-_]of[-_](\d+)(?:[-_][0-9a-f]{6,})?")  # 00003-of-00008-<hash>
# Shards share a row by chance. Training folds share half of theirs or more, and subsets all.
MOST_SHARED_ROWS = 0.25


@dataclass
class Grouping:
    """The paths of each split, and the rival sets of paths that claimed it too."""

    chosen: dict[str, list[Path]] = field(default_factory=dict)
    rivals: dict[str, list[list[Path]]] = field(default_factory=dict)

    def choice(self, split: str, paths: Sequence[Path]) -> Choice:
        """The options that read `paths` as this split, and the other splits as they are."""
        groups = self.chosen | {split: list(paths)}
        if len(paths) == 1:  # a fold goes with the other splits' files of its number
            for name, group in groups.items():
                groups[name] = [p for p in group if _numbers(p) == _numbers(paths[0])] or group
        return {PATH_OPTIONS[s]: g[0] if len(g) == 1 else g for s, g in groups.items()}


def open_paths(paths: Sequence[Path], open_one: Opener[Item], taken: Sequence[str]) -> Source[Item]:
    """Open what a location stands for. `taken` are the splits that are given elsewhere."""
    if len(paths) == 1:
        return open_guarded(open_one, paths[0])
    return open_groups(listed_splits(paths, taken), partial(open_guarded, open_one))


def open_guarded(open_one: Opener[Item], path: Path) -> Source[Item]:
    """`open_one(path)`, with guards against any change to its files from now on."""
    started = time.time_ns()
    source = open_one(path)
    if source.version or not source.files:  # The files do not key the cache.
        return source
    stamps = stamps_of(source.files)
    # A recent file may have changed while its format was recognised. That looks into no image.
    recent = (f for f, at in stamps.items() if at and at.changed_ns > started - TIMESTAMP_TICK_NS)
    if not all(map(layout.is_image, recent)):
        source, first = open_one(path), source
        if source.files != first.files:
            raise changed(path)

    def require_same_listing() -> None:
        if source.format == "records" and path.is_dir() and layout.walk(path) != source.files:
            raise changed(path)  # A task's own generator may have read a file that has been added.

    guards: list[Any] = [partial(require_unchanged, stamps), require_same_listing]
    return replace(source, guards=[*source.guards, *guards])


def guard_against_changes(paths: Iterable[Path]) -> Callable[[], None]:
    """A guard for a source whose records are read from these files or folders."""
    files = (file for path in paths for file in (layout.walk(path) if path.is_dir() else [path]))
    return partial(require_unchanged, stamps_of(files))


def open_dataset(data: Any, open_one: Callable[[Table], Source[Item]]) -> Source[Item]:
    """Open a Dataset, or each split of a DatasetDict, as a table. A `Table` is one already."""
    if isinstance(data, Table):
        return open_one(data)
    datasets = dict(data) if isinstance(data, Mapping) else {"dataset": data}
    if not datasets or not all(hasattr(d, "with_format") for d in datasets.values()):
        raise InputError(f"expected a path or a Hugging Face Dataset, not {type(data).__name__}")
    by_name = {Path(str(name)): dataset for name, dataset in datasets.items()}
    try:
        source = open_by_split(list(by_name), lambda n: open_one(as_table(by_name[n], str(n))))
    except Ambiguous as error:
        if not any("path" in choice for choice in error.choices):
            raise
        raise InputError(
            f"call one of the splits {list(datasets)} train, or pass it alone"
        ) from None
    unused: dict[Path, str] = {
        name: reason if reason is Unused.UNLABELLED else Unused.SURPLUS_SPLIT
        for name, reason in source.unused.items()
    }
    return replace(source, unused=unused)


def open_mixed(
    names: Sequence[str],
    openers: Sequence[Callable[[], Source[Any]]],
    version_of: Callable[[list[Source[Any]]], str],
) -> Source[Record]:
    """Each split is those of the sources, one after another."""
    parts: list[Source[Any]] = []
    for open_part in openers:
        part = open_alike(open_part, next(iter(parts), None), "train")
        assert part is not None  # only evaluation data may lack labels
        [lone, *others] = part.splits.values()
        parts.append(part if others else replace(part, splits={"train": lone}))

    def read(split: str, notes: Notes) -> Iterator[Record]:
        having = [number for number, part in enumerate(parts) if split in part.splits]
        if len(having) < len(parts):
            notes.tell(f"only {', '.join(names[n] for n in having)} of the sources gave {split}")
        for number in having:
            for item in parts[number].splits[split](notes):
                record = Record(*item)
                where = copy(Location.of(record.where))  # Two sources may be the same records.
                where.source = number
                yield record._replace(where=where)

    splits = dict.fromkeys(["train", *(split for part in parts for split in part.splits)])
    readers: dict[str, Any] = {split: partial(read, split) for split in splits}
    return replace(merged(parts), splits=readers, version=version_of(parts))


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
    grouping = group_by_split(paths, split_of)
    unused: dict[Path, str] = dict.fromkeys(paths, Unused.NO_SPLIT)
    for path in [p for p in grouping.chosen.get("val", ())[:1] if not split_of(p)]:
        try:  # something called `eval` need not be data
            open_one(path)
        except InputError as fault:
            unused[path] = f"it is no validation split ({fault})"
            del grouping.chosen["val"]
    if "train" in grouping.chosen and are_named_folds(grouping.chosen):
        folds = grouping.chosen["train"]
        raise Ambiguous(
            f"{folds[0].parent}: {layout.listing(folds)} are folds, not shards of one split",
            [grouping.choice("train", [fold]) for fold in folds],
        )
    for split, chosen in grouping.chosen.items():
        rivals = grouping.rivals[split]
        if split == "train" and not is_plain_choice(chosen, rivals):
            raise _rivals_refusal(grouping, open_one)
        for path in chosen:
            del unused[path]
    source = open_groups(grouping.chosen, open_one, guessed=True)
    for split, chosen in grouping.chosen.items():
        for rival in grouping.rivals[split]:
            reason = Remark(f"{chosen[0].name} is the {split} split")
            with suppress(InputError):
                if source.columns:  # a table is quick to try, and may hold only the answers
                    open_one(rival[0])
                advice = offer([grouping.choice(split, rival)])
                reason = Remark(reason, "; to read it instead, set ", advice)
            unused |= dict.fromkeys(rival, reason)
    return replace(source, unused=unused | source.unused)


def open_groups(
    groups: Mapping[str, Sequence[Path]], open_one: Opener[Item], *, guessed: bool = False
) -> Source[Item]:
    """Join each split's paths. `guessed` groups must prove to be shards as they are read."""
    grouping = Grouping({split: list(group) for split, group in groups.items()})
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
                unused[path] = Unused.UNLABELLED
                continue
            parts.append(part)
            seen.update(part.files)
            for own, read in part.splits.items():  # a source with several splits keeps its own
                readers.setdefault(own if len(part.splits) > 1 else split, []).append((path, read))

    def read_split(split: str, notes: Notes) -> Iterator[Item]:
        paths = [path for path, _ in readers[split]]
        if len(parts) > 1:
            notes.tell(f"{split} split: {layout.listing(paths)}")
        if guessed and (fault := missing_shards(paths)):
            notes.refuse(f"the {split} split: {fault}")
        overlap = OverlapCheck()
        is_watched = guessed and len(paths) > 1 and not are_counted(paths)
        for path, read in readers[split]:
            yield from overlap.watch(read(notes)) if is_watched else read(notes)
            if overlap.shared:
                refusal = _overlap_refusal(grouping, split, paths, path, overlap.shared)
                if split == "train":
                    raise refusal
                notes.refuse(refusal.as_remark())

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
        guards=[guard for part in parts for guard in part.guards],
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
        fault = (
            f"the inputs are in {theirs.input!r} in the first file, but in {ours.input!r} in the "
            f"{split} data, though the first file has that column too: name the column with an "
            "option"
        )
        part = with_notes(part, [], faults=[fault])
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


def with_notes(
    source: Source[Item],
    remarks: Sequence[str],
    warnings: Sequence[str] = (),
    faults: Sequence[str] = (),
) -> Source[Item]:
    """A copy of the source that adds these to the notes when it is read."""

    def read(split: str, notes: Notes) -> Iterator[Item]:
        for remark in remarks:
            notes.tell(remark)
        for warning in warnings:
            notes.warn(warning)
        for fault in faults:
            notes.refuse(fault)
        return source.splits[split](notes)

    return replace(source, splits={split: partial(read, split) for split in source.splits})


def with_unused_files(source: Source[Item], paths: Sequence[Path], reason: str) -> Source[Item]:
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


def _in_context(grouping: Grouping, split: str, choice: Choice) -> Choice:
    """A choice that was made inside one split's folder, with the other splits beside it."""
    if len(grouping.chosen) == 1:
        return choice
    others = {key: value for key, value in choice.items() if key != "path"}
    return {**grouping.choice(split, []), PATH_OPTIONS[split]: choice["path"], **others}


def _rivals_refusal(grouping: Grouping, open_one: Opener[Item]) -> InputError:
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
    if len(readable) > 1:
        readable.append([path for group in readable for path in group])
    return Ambiguous(
        f"{sets[0][0].parent}: cannot tell which of {layout.listing(g[0] for g in sets)} "
        "holds the training data",
        [grouping.choice("train", group) for group in readable],
    )


def _overlap_refusal(
    grouping: Grouping, split: str, paths: list[Path], path: Path, shared: float
) -> Ambiguous:
    return Ambiguous(
        f"{path.parent}: {layout.listing(paths)} are folds, subsets or versions, not shards of "
        f"one split: {shared:.0%} of the rows of {path.name} or the file before it are in both",
        [grouping.choice(split, [each]) for each in paths],
    )


def group_by_split(paths: Sequence[Path], split_of: Callable[[Path], str | None]) -> Grouping:
    """Paths that differ only in numbers form a set. A split takes its shortest-named set."""
    found: dict[str | None, dict[tuple[str, ...], list[Path]]] = {}
    for path in paths:
        pattern = re.sub(r"\d+", "0", COUNTED.sub("0-of-0", str(path)))
        key = (pattern, *COUNTED.findall(path.name))
        found.setdefault(split_of(path), {}).setdefault(key, []).append(path)
    if "train" in found and "val" not in found:
        training = [group[0] for group in found["train"].values()]
        named_eval = {
            k: g for k, g in found.get(None, {}).items() if eval_counterparts(training, g[:1])
        }
        found |= {"val": named_eval} if named_eval else {}
    if "train" not in found and None in found:
        found["train"] = found.pop(None)
    grouping = Grouping()
    for split in filter(found.__contains__, SPLITS):
        sets = found[split]
        order = sorted(sets, key=lambda key: (len(key[0]), key))
        grouping.chosen[split], *grouping.rivals[split] = (sets[key] for key in order)
    return grouping


def is_plain_choice(chosen: Sequence[Path], rivals: Sequence[Sequence[Path]]) -> bool:
    """Whether each rival's name only adds to the chosen one, as `train_small` does to `train`."""
    ours = _name_words(chosen[0])
    states_split = not ours.isdisjoint(SPLIT_WORDS)
    return all(
        ours == _name_words(rival) or (states_split and ours < _name_words(rival))
        for rival, *_ in rivals
    ) and not any(COUNTED.search(r.name) and r.suffix == chosen[0].suffix for r, *_ in rivals)


def are_named_folds(chosen: dict[str, list[Path]]) -> bool:
    """Two folds share no training rows, so only their names give them away."""
    folded = [g for g in chosen.values() if len(g) > 1 and "fold" in _name_words(g[0])]
    return len(folded) > 1 and not any(map(are_counted, folded))


def are_counted(paths: Sequence[Path]) -> bool:
    return all(COUNTED.search(path.name) for path in paths)


def missing_shards(paths: Sequence[Path]) -> str | None:
    """Says so, if their names show that these are not all the shards of a split."""
    total = int(COUNTED.findall(paths[0].name)[-1]) if are_counted(paths) else 0
    return None if len(paths) >= total else f"only {len(paths)} of {total} shards are there"


class OverlapCheck:
    """Compares each file's rows with those of the file before it."""

    def __init__(self) -> None:
        self.shared = 0.0
        self._before = np.zeros(0, np.int64)
        self._repeated = 0.0

    def watch(self, records: Iterable[Any]) -> Iterator[Any]:
        """Pass a file's records on. Then `shared` is the share of rows beyond chance in both."""
        hashes = array("q")
        for record in records:
            hashes.append(hash((_identity(record[0]), _identity(record[1]))))
            yield record
        rows, counts = np.unique(hashes, return_counts=True)
        repeated = counts[counts > 1].sum() / max(len(hashes), 1)
        common = len(np.intersect1d(rows, self._before, assume_unique=True))
        share = common / max(min(len(rows), len(self._before)), 1)
        # Where rows repeat within a file, as many are expected to repeat between files.
        self.shared = share if share > MOST_SHARED_ROWS + max(repeated, self._repeated) else 0
        self._before, self._repeated = rows, repeated


def _identity(value: Any) -> Any:
    if isinstance(value, Path):
        return value.name, value.stat().st_size
    return value.tobytes() if isinstance(value, np.ndarray) else str(value)


def _numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.name)]


def _name_words(path: Path) -> set[str]:
    stem = re.sub(r"(\.(?!train|dev|val|test)\w+){1,2}$", "", path.name)
    return set(words(re.sub(r"\d+", " ", stem)))
