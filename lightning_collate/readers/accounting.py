"""Every file under a path is read, or is listed with the reason why not."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lightning_collate.readers import layout
from lightning_collate.readers.choices import override
from lightning_collate.readers.joining import UNLABELLED

DOCUMENT = "it is a document, not data"
HIDDEN = "it is hidden"
OTHER = "it is no part of the layout that was recognised"
HARMLESS = (DOCUMENT, HIDDEN)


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
    found = [path for root in folders for path in _others(root, files, above)]
    for path in dict.fromkeys(found + [p for p in known if p not in files and p not in above]):
        unused.setdefault(known.get(path) or _reason(Path(path)), []).append(path)
    return unused


def describe_unused(reason: str, paths: list[str]) -> str:
    """One line for the user, with the way to use data that has no labels."""
    names = [paths[0], *(os.path.relpath(p, os.path.dirname(paths[0])) for p in paths[1:13])]
    more = f" and {len(paths) - len(names)} more" if len(paths) > len(names) else ""
    line = f"not reading {', '.join(names)}{more}: {reason}"
    if reason == UNLABELLED and os.path.exists(paths[0]):
        return f"{line}. {offer_prediction(paths)}"
    return line


def offer_prediction(paths: list[str]) -> str:
    inputs = override("input", paths[0] if len(paths) == 1 else paths)
    return f"To predict on this unlabelled data, use `mode=predict {inputs}`"


def _others(folder: Path | str, files: set[str], above: set[str]) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if path in above and path not in files:
            yield from _others(path, files, above)
        elif path not in files:
            yield path


def _reason(path: Path) -> str:
    if layout.is_hidden(path.name):
        return HIDDEN
    return DOCUMENT if layout.is_document(path) else OTHER
