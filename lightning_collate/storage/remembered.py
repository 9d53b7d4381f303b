"""Remembers how a folder was recognised, so that a later start only looks for changes.

Listing, sorting and naming 50,000 files takes many times as long as asking for their timestamps.
"""

import hashlib
import json
import os
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.accounting import unused_files
from lightning_collate.readers.layout import is_hidden
from lightning_collate.readers.records import Notes, Source
from lightning_collate.storage import cache as stores

STAMP = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size")


def open_remembered(
    path: Path, open_source: Callable[[], Source[Any]], settings: str, cache_dir: Path
) -> Source[Any]:
    """`open_source()`, with a `version`. It is put off for class folders that have not changed."""
    stamp = _tree_stamp(path) if path.is_dir() else None
    key = [stores.CACHE_FORMAT, str(path), os.path.abspath(path), settings]
    memo = cache_dir / "folders" / stores.json_digest(key)
    if stamp and (known := _recalled(memo, stamp)):
        return _put_off(path, cache(open_source), known)
    source = open_source()
    source = replace(source, version=stores.content_digest(source.files, cache_dir))
    # A table may name files outside the folder, whose changes would go unseen.
    if stamp and source.format == "class_folders" and _lie_beneath(source.files, path):
        known = {
            "stamp": stamp,
            "splits": list(source.splits),
            "classes": source.classes,
            "unused": unused_files([path], source.files, source.unused),
            "version": source.version,
        }
        with suppress(InputError), stores.building(memo) as draft:  # the cache may be read-only
            (draft / "memo").write_text(json.dumps([stores.json_digest(known), known]))
            (draft / "memo").replace(memo)
    return source


def _recalled(memo: Path, stamp: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        digest, known = json.loads(memo.read_text())
        if digest == stores.json_digest(known) and known["stamp"] == stamp:
            return known
    return None


def _put_off(path: Path, opened: Callable[[], Source[Any]], known: dict[str, Any]) -> Source[Any]:
    def read(split: str, notes: Notes) -> Iterator[Any]:
        return opened().splits[split](notes)

    readers: Any = {split: partial(read, split) for split in known["splits"]}
    unused = {Path(name): why for why, names in known["unused"].items() for name in names}
    return Source(
        "class_folders", [path], readers, known["classes"], unused=unused, version=known["version"]
    )


def _lie_beneath(files: list[Path], folder: Path) -> bool:
    return all(file.parts[: len(folder.parts)] == folder.parts for file in files)


def _tree_stamp(root: Path) -> str | None:
    """Changes with any visible file beneath `root`. `None` if timestamps cannot vouch for that."""
    digest, newest = hashlib.blake2b(digest_size=16), 0
    waiting, seen = [os.fspath(root)], set()
    try:
        while waiting:
            status = os.stat(folder := waiting.pop())
            if (status.st_dev, status.st_ino) in seen:  # a link, which may lead round a loop
                return None
            seen.add((status.st_dev, status.st_ino))
            names, stamps, inner = _listed(folder)
            waiting += [os.path.join(folder, name) for name in inner if not is_hidden(name)]
            stamps += STAMP(status)  # it moves when a link in the folder is pointed elsewhere
            newest = max(newest, max(stamps[::3]))
            digest.update(os.fsencode("/".join(names) + "\0") + array("q", stamps).tobytes())
    except (OSError, OverflowError):  # a time after the year 2262 overflows
        return None
    # A write within the same tick as the last would leave the timestamps as they are.
    return digest.hexdigest() if time.time_ns() - newest > stores.TIMESTAMP_TICK_NS else None


def _listed(folder: str) -> tuple[list[str], list[int], list[str]]:
    """The names, their stamps end to end, and the names of the folders."""
    names, inner = [], []
    stamps: list[int] = []
    # By descriptor, the system need not look up the whole path for each file.
    descriptor = os.open(folder, os.O_RDONLY) if os.scandir in os.supports_fd else None
    try:
        with os.scandir(folder if descriptor is None else descriptor) as entries:
            for entry in entries:
                names.append(entry.name)
                stamps += STAMP(entry.stat())
                if entry.is_dir():
                    inner.append(entry.name)
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return names, stamps, inner
