"""What `path=` may be: one file, folder, archive or URL, a glob, or a list of those."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.fetch import fetch, is_url
from lightning_collate.readers.joining import Opener, open_groups
from lightning_collate.readers.records import Item, Source


def is_location(data: Any) -> bool:
    """Whether `data` names files, as opposed to being a Dataset."""
    items = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def locate(
    data: Any, cache_dir: Path, *, checksum: str | None = None, member: Any = None
) -> list[Path]:
    """The local paths that a location stands for, in order. Each must exist."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    named = list(dict.fromkeys(match for item in items for match in _matches(os.fspath(item))))
    if checksum is not None and len(named) > 1:
        raise InputError(
            f"datamodule.checksum= applies to one file, and the path names {len(named)}"
        )
    paths = [fetch(name, cache_dir, checksum=checksum, member=member) for name in named]
    return list({path.resolve(): path for path in paths}.values())


def open_paths(paths: Sequence[Path], open_one: Opener[Item], taken: Sequence[str]) -> Source[Item]:
    """Open what a location stands for. `taken` are the splits that are given elsewhere."""
    if len(paths) == 1:
        return open_one(paths[0])
    return open_groups(_listed_splits(paths, taken), open_one)


def _listed_splits(paths: Sequence[Path], taken: Sequence[str]) -> dict[str, list[Path]]:
    """Listed paths by the split that their names state. All are used: the rest are training."""
    root = Path(os.path.commonpath(paths))
    groups: dict[str, list[Path]] = {split: [] for split in layout.SPLITS}
    named = {path: layout.split_of_path(path, root) for path in paths}
    if "val" not in named.values():
        unnamed = (path for path, split in named.items() if split is None)
        named |= dict.fromkeys(layout.eval_twins(paths, unnamed), "val")
    for path, split in named.items():
        groups[split if split and split not in taken else "train"].append(path)
    if not groups["train"]:
        return {"train": list(paths)}
    return {split: group for split, group in groups.items() if group}


def _matches(name: str) -> list[str]:
    pattern = os.path.expanduser(name)
    if is_url(name) or os.path.exists(pattern) or glob.escape(pattern) == pattern:
        return [name]
    found = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:  # it matches folders and also what they hold
        found = [path for path in found if not os.path.isdir(path)]
    paths = [Path(path) for path in found]
    data = [p for p in paths if not (layout.is_hidden(p.name) or layout.is_document(p))] or paths
    if not data:
        raise InputError(f"{name} does not exist, and matches no file as a pattern")
    return list(map(str, data))
