"""Class folders whose inner folders suggest that the classes lie at another level."""

from collections.abc import Iterable
from pathlib import Path

from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import Notes


def doubt_class_level(files: Iterable[Path], root: Path, notes: Notes) -> None:
    """Warn of `fold1/cat/`, `cat/masks/`, `cat/test/`, and a second copy in `pets/cat/`."""
    inner: dict[str, set[str]] = {}
    for folder in sorted({file.parent for file in files}):
        name, *below = folder.relative_to(root).parts
        inner.setdefault(name, set()).update(below[:1])
    if len(inner) < 2:
        return
    if len(shared := set.intersection(*inner.values())) > 1:
        notes.warn(
            f"the classes are the folders {listing(inner, 4)} of {root}, and each pools its "
            f"folders {listing(sorted(shared), 4)}. If those are the classes, list the outer "
            "folders in datamodule.path; if they are splits or no samples, move them out"
        )
    elif copies := [name for name, below in inner.items() if len(below & inner.keys()) > 1]:
        notes.warn(
            f"{root / copies[0]} is read as a class, but holds folders named like the others"
        )
