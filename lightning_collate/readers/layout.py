"""What the names in a folder say: which files are data, and which split each belongs to."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.lines import plain, suffix_of
from lightning_collate.readers.records import Item, Notes, ReadOptions, Source

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "devset", "valset", "newsdev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "newstest"], "test"),
}
SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
DOCUMENT = re.compile(
    r"(read_?me|_about)\b.*|(licen[cs]es?|copying|notice|changelog|citation)(\.txt)?"
    r"|dataset_(infos?|dict)\.json|.*\.(md|rst|pdf|html?|py|ipynb|sh|log|bak|cff|docx?)|.*~",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def is_document(path: Path) -> bool:
    return bool(DOCUMENT.fullmatch(path.name))


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible files and folders, each sorted by name."""
    try:
        with os.scandir(folder) as scan:
            found = sorted((e.name, e.is_dir()) for e in scan if not is_hidden(e.name))
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}") from None
    files = [folder / name for name, is_folder in found if not is_folder]
    return files, [folder / name for name, is_folder in found if is_folder]


def data_entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """As `entries`, without licences, read-me files and the like."""
    files, folders = entries(folder)
    return [file for file in files if not is_document(file)], folders


def walk(folder: Path, _above: tuple[Path, ...] = ()) -> list[Path]:
    """Every visible file beneath a folder. Links are followed, but not round a loop."""
    real = folder.resolve()
    if real in _above:
        return []
    files, folders = entries(folder)
    return files + [file for inner in folders for file in walk(inner, (*_above, real))]


def unwrap(folder: Path) -> Path:
    """Step through folders that hold one folder and no data, as archives usually do."""
    files, folders = data_entries(folder)
    if files or len(folders) != 1 or folders[0].name.lower() in SPLIT_WORDS:
        return folder
    return folder if folders[0].resolve() == folder.resolve() else unwrap(folders[0])


def split_of(name: str) -> str | None:
    """The split that a file or folder name states.

    >>> [split_of(name) for name in ("Vowels_TRAIN.ts", "val2017", "myDev.csv", "contest.csv")]
    ['train', 'val', 'val', None]
    """
    if name.upper().startswith("TREC_10"):
        return "test"
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    found = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def split_of_path(path: Path, root: Path) -> str | None:
    """The split of the innermost name beneath `root` that states one."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return next(filter(None, map(split_of, reversed(parts))), None)


def group_by_split(
    paths: Sequence[Path], split: Callable[[Path], str | None] = lambda path: split_of(path.name)
) -> dict[str, list[Path]]:
    """Choose each split's paths. Names that differ only in digits are shards of one split."""
    groups: dict[str | None, dict[str, list[Path]]] = {}
    for path in paths:
        shards = groups.setdefault(split(path), {})
        shards.setdefault(re.sub(r"\d+", "0", str(path)), []).append(path)
    unnamed = groups.pop(None, {})
    if unnamed and "train" not in groups:
        if len(unnamed) > 1:
            raise InputError(
                f"{paths[0].parent}: which of {listing(s[0] for s in unnamed.values())} holds the "
                "training data? Point datamodule.path= at it, or name them train, val and test"
            )
        groups["train"] = unnamed
    return {
        name: groups[name][min(groups[name], key=lambda shard: (len(shard), shard))]
        for name in SPLITS
        if name in groups
    }


def listing(items: Iterable[Path | str], most: int = 12) -> str:
    names = [item.name if isinstance(item, Path) else item for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def ignoring(paths: Iterable[Path]) -> list[str]:
    """The remark that these paths are not read, if there are any."""
    unread = list(paths)
    return [f"{unread[0].parent}: not reading {listing(unread)}"] if unread else []


def telling(source: Source[Item], remarks: Sequence[str]) -> Source[Item]:
    """A copy of the source that adds these remarks to the notes whenever a split is read."""

    def read(split: str, notes: Notes) -> Iterator[Item]:
        for remark in remarks:
            notes.tell(remark)
        return source.splits[split](notes)

    return replace(source, splits={split: partial(read, split) for split in source.splits})


def join(parts: dict[str, list[Source[Item]]]) -> Source[Item]:
    """Chain the sources given for each split. A source with several splits keeps its own."""
    readers: dict[str, list[Callable[[Notes], Iterator[Item]]]] = {name: [] for name in SPLITS}
    for split, group in parts.items():
        for part in group:
            for own, records in part.splits.items():
                readers[own if len(part.splits) > 1 else split].append(records)

    def read(split: str, notes: Notes) -> Iterator[Item]:
        for records in readers[split]:
            yield from records(notes)

    every = [part for group in parts.values() for part in group]
    return Source(
        every[0].format,
        [file for part in every for file in part.files],
        {split: partial(read, split) for split in SPLITS if readers[split]},
        list(dict.fromkeys(name for part in every for name in part.classes)),
    )


def open_by_split(
    paths: Sequence[Path], open_one: Callable[[Path], Source[Item]], beside: Sequence[Path]
) -> Source[Item]:
    """Open files or folders as the splits that their names state, and report the rest."""
    groups = group_by_split(paths)
    used = {path for group in groups.values() for path in group}
    remarks = ignoring(path for path in dict.fromkeys([*paths, *beside]) if path not in used)
    if len(used) > 1:
        remarks += [f"{split} split: {listing(group)}" for split, group in groups.items()]
    parts = {split: [open_one(path) for path in group] for split, group in groups.items()}
    return telling(join(parts), remarks)


def stated_format(options: ReadOptions, known: Sequence[str]) -> str | None:
    name = options.format.lower() if options.format else None
    if name is not None and name not in known:
        raise InputError(f"datamodule.format={options.format} is not one of {', '.join(known)}")
    return name


def class_name(file: Path) -> str:
    return plain(file).stem if suffix_of(file) == ".txt" else plain(file).name
