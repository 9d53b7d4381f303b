"""What `path=` may be: one file, folder, archive or URL, a glob, or a list of those."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upath import UPath

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.fetch import fetch
from lightning_collate.readers.joining import Opener, open_groups
from lightning_collate.readers.mirror import mirror
from lightning_collate.readers.records import Item, Source
from lightning_collate.readers.remote import has_protocol, is_http

NAME = (str, os.PathLike, UPath)


def is_location(data: Any) -> bool:
    """Whether `data` names files, as opposed to being a Dataset."""
    items = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return bool(items) and all(isinstance(item, NAME) for item in items)


def locate(
    data: Any, cache_dir: Path, *, checksum: str | None = None, member: Any = None
) -> list[Path]:
    """The local paths that a location stands for, in order. Each must exist."""
    items = names_in(data)
    copies = mirror(urls, cache_dir) if (urls := list(filter(_is_mirrored, items))) else {}
    found = (_data_among(copies[item]) if item in copies else matches(item) for item in items)
    named = list(dict.fromkeys(match for each in found for match in each))
    if checksum is not None and len(named) > 1:
        raise InputError(
            f"datamodule.checksum= applies to one file, and the path names {len(named)}"
        )
    paths = [fetch(name, cache_dir, checksum=checksum, member=member) for name in named]
    return list({path.resolve(): path for path in paths}.values())


def names_in(location: Any) -> list[str]:
    """The paths, URLs and globs of a location. A `file://` URL is its path."""
    items = [location] if isinstance(location, NAME) else location
    names = (os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items)
    return [name.removeprefix("file://") for name in names]


def open_paths(paths: Sequence[Path], open_one: Opener[Item], taken: Sequence[str]) -> Source[Item]:
    """Open what a location stands for. `taken` are the splits that are given elsewhere."""
    if len(paths) == 1:
        return open_one(paths[0])
    return open_groups(listed_splits(paths, taken), open_one)


def listed_splits(paths: Sequence[Path], taken: Sequence[str]) -> dict[str, list[Path]]:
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


def matches(name: str) -> list[str]:
    """What a local glob matches. Any other name stands for itself."""
    pattern = os.path.expanduser(name)
    if is_http(name) or os.path.exists(pattern) or glob.escape(pattern) == pattern:
        return [name]
    found = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:  # it matches folders and also what they hold
        found = [path for path in found if not os.path.isdir(path)]
    if not found:
        raise InputError(f"{name} does not exist, and matches no file as a pattern")
    return _data_among([Path(path) for path in found])


def _data_among(paths: list[Path]) -> list[str]:
    data = [p for p in paths if not (layout.is_hidden(p.name) or layout.is_document(p))]
    return list(map(str, data or paths))


def _is_mirrored(name: str) -> bool:
    return has_protocol(name) and not is_http(name)
