"""What the names in a folder say: which files are data, of which split, and why others are not."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.files.lines import plain, suffix_of
from lightning_collate.readers.records import Finding, Location, Notes, ReadOptions, Remark, Unused
from lightning_collate.readers.refusals import offer, offer_prediction

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "devset", "valset", "newsdev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "newstest"], "test"),
}
SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
SYSTEM_NAMES |= {"_success", "_metadata", "_common_metadata"}  # Spark writes these.
NOT_SAMPLES = {"mask", "masks", "labels", "annotations", "segmentations", "thumbnails", "gt"}
DOCUMENT = re.compile(
    r"(read_?me|_about)\b.*|(licen[cs]es?|copying|notice|changelog|citation)(\.txt)?"
    r"|sample_?submission.*"
    r"|dataset_(infos?|dict)\.json|.*\.(md|rst|pdf|html?|py|ipynb|sh|log|bak|cff|docx?)|.*~",
    re.IGNORECASE,
)
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
}
HARMLESS = (Unused.DOCUMENT, Unused.HIDDEN)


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


def eval_counterparts(training: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """The paths that are named like training data, but with `eval` in place of `train`.

    The word alone is too common to state a split: `eval_results.json`, a class `evaluation`.
    """

    def pattern(path: Path, word: str) -> str | None:
        name, count = re.subn(word, "*", re.sub(r"\d+(-[0-9a-f]{6,})?", "", str(path).lower()))
        return re.sub(r"train(ing|set)?|eval(uation)?", "*", name) if count else None

    known = {pattern(path, "train(ing|set)?") for path in training} - {None}
    return [path for path in others if pattern(path, "eval(uation)?") in known]


def with_eval_folders(splits: list[Path], folders: Sequence[Path]) -> list[Path]:
    """Split folders, and the `eval` folder beside a `train` one."""
    training = [folder for folder in splits if split_of(folder.name) == "train"]
    return splits + eval_counterparts(training, (f for f in folders if not split_of(f.name)))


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
        raise InputError(f"{Setting('format', options.format)} is not one of {', '.join(known)}")
    return name


def class_name(file: Path) -> str:
    return plain(file).stem if suffix_of(file) == ".txt" else plain(file).name


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_plain_text(path: Path) -> bool:
    suffix = suffix_of(path)
    is_text = suffix in (".txt", ".text", ".eml") or not re.match(r"\.[a-z]\w{0,7}$", suffix)
    return is_text and not is_document(path)


def listed_splits(paths: Sequence[Path], taken: Sequence[str]) -> dict[str, list[Path]]:
    """Listed paths by the split that their names state. All are used: the rest are training."""
    root = Path(os.path.commonpath(paths))
    groups: dict[str, list[Path]] = {split: [] for split in SPLITS}
    named = {path: split_of_path(path, root) for path in paths}
    if "val" not in named.values():
        unnamed = (path for path, split in named.items() if split is None)
        named |= dict.fromkeys(eval_counterparts(paths, unnamed), "val")
    for path, split in named.items():
        groups[split if split and split not in taken else "train"].append(path)
    if not groups["train"]:
        return {"train": list(paths)}
    return {split: group for split, group in groups.items() if group}


def in_class_folders(
    files: Sequence[Path], root: Path, options: ReadOptions, notes: Notes
) -> list[Location]:
    """The location of each file in the class folders of `root`, with its split for `cat/test/`.

    `fold1/cat/`, `cat/masks/` and a second copy in `pets/cat/` are refused.
    """
    parts = {folder: folder.relative_to(root).parts for folder in {file.parent for file in files}}
    inner: dict[str, set[str]] = {}
    for name, *below in sorted(parts.values()):
        inner.setdefault(name, set()).update(below[:1])
    stated = {name: SPLIT_WORDS.get(name.lower()) for below in inner.values() for name in below}
    places = [Location(str(file)) for file in files]
    if "train" in stated.values() and len(set(stated.values()) - {None}) > 1:
        if options.split_column is not False:
            notes.tell(f"{root}: the folders inside each class folder state the splits")
            for file, place in zip(files, places, strict=True):
                place.stated_split = next(map(stated.get, parts[file.parent][1:]), None)
        inner = {name: {n for n in below if not stated[n]} for name, below in inner.items()}
    if len(inner) < 2 or options.format:
        return places
    shared, as_they_are = set.intersection(*inner.values()), offer([{"format": "class_folders"}])
    if len(shared) > 1 or not NOT_SAMPLES.isdisjoint(map(str.lower, shared)):
        problem = (
            f"each of the folders {listing(inner, 4)} of {root} holds "
            f"{listing(sorted(shared), 4)}. Move out what are no samples. If the inner folders are "
            "the classes, set "
        )
        listed = offer([{"path": [root / name for name in inner]}])
        notes.refuse(Remark(problem, listed, "; if the outer ones are, set ", as_they_are))
    elif copies := [name for name, below in inner.items() if len(below & inner.keys()) > 1]:
        problem = (
            f"{root / copies[0]} holds folders named like the other classes: move it out, or set "
        )
        notes.refuse(Remark(problem, as_they_are))
    return places


def unused_files(
    roots: Iterable[Path], used: Iterable[Path], reasons: Mapping[Path, str]
) -> dict[str, list[str]]:
    """Reason -> the paths beneath `roots` that are not `used`. An unused folder is named whole."""
    files = set(map(os.fspath, used))
    known = {os.fspath(path): reason for path, reason in reasons.items()}
    above: set[str] = set()
    for folder in {os.path.dirname(path) for path in (*files, *known)}:
        above |= {folder, *map(os.fspath, Path(folder).parents)}
    unused: dict[str, list[str]] = {}
    # A root that is itself `used` has all its unused paths among the `reasons`.
    folders = [root for root in roots if root.is_dir() and os.fspath(root) not in files]
    found = [path for root in folders for path in _not_among(root, files, above)]
    for path in dict.fromkeys(found + [p for p in known if p not in files and p not in above]):
        unused.setdefault(known.get(path) or _general_reason(Path(path)), []).append(path)
    return unused


def unused_findings(unused: Mapping[str, list[str]]) -> list[Finding]:
    """One for each of `unused_files`' reasons under which data may have been left out."""
    reasons = (reason for reason in unused if reason not in HARMLESS)
    return [Finding(describe_unused(reason, unused[reason])) for reason in reasons]


def describe_unused(reason: str, paths: list[str]) -> Remark:
    """One line for the user, with the way to use data that has no labels."""
    names = [paths[0], *(os.path.relpath(p, os.path.dirname(paths[0])) for p in paths[1:13])]
    more = f" and {len(paths) - len(names)} more" if len(paths) > len(names) else ""
    line = Remark(f"not reading {', '.join(names)}{more}: ", reason)
    if reason == Unused.UNLABELLED and os.path.exists(paths[0]):
        return Remark(line, ". ", offer_prediction(paths[0] if len(paths) == 1 else paths))
    return line


def _not_among(folder: Path | str, files: set[str], above: set[str]) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if path in above and path not in files:
            yield from _not_among(path, files, above)
        elif path not in files:
            yield path


def _general_reason(path: Path) -> str:
    if is_hidden(path.name):
        return Unused.HIDDEN
    return Unused.DOCUMENT if is_document(path) else Unused.OUTSIDE_LAYOUT


def input_files(
    path: Path, is_input: Callable[[Path], bool], what: str, notes: Notes
) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    every = sorted(walk(path))
    if others := [str(file) for file in every if not is_input(file)]:
        notes.tell(describe_unused(f"only {what} are inputs", others))
    if not any(map(is_input, every)):
        raise InputError(f"{path} holds no {what}")
    return [file for file in every if is_input(file)]
