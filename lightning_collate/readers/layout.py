"""What the names in a folder say: which files are data, and which split each belongs to."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.lines import plain, suffix_of
from lightning_collate.readers.records import ReadOptions

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "devset", "valset", "newsdev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "newstest"], "test"),
}
SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
DOCUMENT = re.compile(
    r"(read_?me|_about)\b.*|(licen[cs]es?|copying|notice|changelog|citation)(\.txt)?"
    r"|sample_?submission.*"
    r"|dataset_(infos?|dict)\.json|.*\.(md|rst|pdf|html?|py|ipynb|sh|log|bak|cff|docx?)|.*~",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def is_document(path: Path) -> bool:
    return bool(DOCUMENT.fullmatch(path.name))


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible files and folders, each sorted by name."""
    found = _listed(folder)
    files = [folder / name for name, is_folder in found if not is_folder]
    return files, [folder / name for name, is_folder in found if is_folder]


def _listed(folder: Path) -> list[tuple[str, bool]]:
    try:
        with os.scandir(folder) as scan:
            return sorted((e.name, e.is_dir()) for e in scan if not is_hidden(e.name))
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}") from None


def data_entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """As `entries`, without licences, read-me files, submission templates and the like."""
    files, folders = entries(folder)
    return [file for file in files if not is_document(file)], folders


def walk(folder: Path) -> list[Path]:
    """Every visible file beneath a folder. Links are followed, but not round a loop."""
    return list(each_file(folder))


def each_file(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`walk`, for a caller that may stop early."""
    real = folder.resolve()
    found = [] if real in _above else _listed(folder)
    yield from (folder / name for name, is_folder in found if not is_folder)
    for inner in (folder / name for name, is_folder in found if is_folder):
        yield from each_file(inner, (*_above, real))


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


def eval_twins(training: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """The paths that are named like training data, but with `eval` in place of `train`.

    The word alone is too common to state a split: `eval_results.json`, a class `evaluation`.
    """

    def pattern(path: Path, word: str) -> str | None:
        name, count = re.subn(word, "*", re.sub(r"\d+(-[0-9a-f]{6,})?", "", str(path).lower()))
        return re.sub(r"train(ing|set)?|eval(uation)?", "*", name) if count else None

    known = {pattern(path, "train(ing|set)?") for path in training} - {None}
    return [path for path in others if pattern(path, "eval(uation)?") in known]


def with_eval_twins(splits: list[Path], folders: Sequence[Path]) -> list[Path]:
    """Split folders, and the `eval` folder beside a `train` one."""
    training = [folder for folder in splits if split_of(folder.name) == "train"]
    return splits + eval_twins(training, (f for f in folders if not split_of(f.name)))


def split_of_path(path: Path, root: Path) -> str | None:
    """The split of the innermost name beneath `root` that states one."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return next(filter(None, map(split_of, reversed(parts))), None)


def listing(items: Iterable[Path | str], most: int = 12) -> str:
    names = [item.name if isinstance(item, Path) else item for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def stated_format(options: ReadOptions, known: Sequence[str]) -> str | None:
    name = options.format.lower() if options.format else None
    if name is not None and name not in known:
        raise InputError(f"datamodule.format={options.format} is not one of {', '.join(known)}")
    return name


def class_name(file: Path) -> str:
    return plain(file).stem if suffix_of(file) == ".txt" else plain(file).name
