"""The data cache: one folder of flat arrays for each data set and settings.

It also remembers how a folder was recognised, so that a later start only looks for changes.
Listing, sorting and naming 50,000 files takes many times as long as asking for their timestamps.
"""

import functools
import hashlib
import json
import os
import shutil
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from lightning_collate.files import Stamp, file_digest, has_settled, stamp_of
from lightning_collate.readers.files.cache_folder import (
    entry_draft,
    entry_lock,
    read_memo,
    write_memo,
)
from lightning_collate.readers.files.changes import changed
from lightning_collate.readers.files.threads import in_threads
from lightning_collate.readers.joining import open_guarded
from lightning_collate.readers.layout import is_hidden, unused_files
from lightning_collate.readers.records import Notes, Remark, Source, Unused
from lightning_collate.readers.refusals import explained
from lightning_collate.storage.flat import Store, StoreWriter

# Raise this when the arrays, or the records that a reader gives, change: it is part of the key.
CACHE_FORMAT = 7
# Up to this size a file is hashed at every start; past it, only once its timestamps have moved.
ALWAYS_HASHED_BYTES = 16 * 2**20
STAMP = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size")  # Quicker than `stamp_of`.
REMARK = "<remark>"


def default_cache_dir() -> Path:
    return Path(os.environ.get("LIGHTNING_COLLATE_CACHE") or user_cache_path("lightning_collate"))


def open_or_build(
    cache_dir: Path, key: Any, build: Callable[[StoreWriter], dict[str, Any]], kind: str = "data"
) -> tuple[Store, dict[str, Any]]:
    """The store for `key` and the facts that `build` returned, built by one process at most."""
    folder = cache_dir / kind / json_digest([CACHE_FORMAT, key])
    manifest = _sound_manifest(folder)
    if manifest is None:
        with entry_lock(folder):
            # Another job may have built it while this one waited.
            manifest = _sound_manifest(folder) or _build(folder, build)
    return Store(folder, manifest["layouts"]), manifest["facts"]


def written_once(folder: Path, write: Callable[[Path], Path]) -> Path:
    """The path that `write(empty folder)` returned, now or on an earlier call."""
    if not os.path.exists(folder):
        with entry_lock(folder):
            if not folder.exists():  # Another job may have written it while this one waited.
                with entry_draft(folder, folder=True, sync=False) as draft:
                    (draft / "data").mkdir()
                    (draft / "entry").write_text(str(write(draft / "data").relative_to(draft)))
    return folder / (folder / "entry").read_text()


def content_digest(files: Iterable[Path], cache_dir: Path) -> str:
    """A digest of the files' names and bytes, remembered for as long as their timestamps stand."""
    with explained("the data cannot be read", OSError):
        stamps = dict(_resolved_stamps(files))
        memo = cache_dir / "digests" / f".{json_digest(stamps)}"
        is_large = sum(stamp.size for stamp in stamps.values()) > ALWAYS_HASHED_BYTES
        if is_large and (known := read_memo(memo)):
            return known  # Were it damaged, the key would only be a new one.
        is_settled = has_settled(max((stamp.changed_ns for stamp in stamps.values()), default=0))
        each = (future.result() for future in in_threads(file_digest, stamps))
        digest = json_digest(dict(zip(stamps, each, strict=True)))
    # A write meanwhile has moved the stamps for good, so no later start will find this memo.
    if is_large and is_settled:
        write_memo(memo, digest)
    return digest


def json_digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def open_remembered(
    path: Path, open_source: Callable[[], Source[Any]], settings: str, cache_dir: Path
) -> Source[Any]:
    """`open_source()`, with a `version`. It is put off for class folders that have not changed."""
    stamp = _tree_stamp(path) if path.is_dir() else None
    key = [CACHE_FORMAT, str(path), os.path.abspath(path), settings]
    memo = cache_dir / "folders" / json_digest(key)
    if stamp and (known := _from_json(read_memo(memo))) and known["stamp"] == stamp:
        return _deferred(path, functools.cache(open_source), known)
    source = open_guarded(lambda _: open_source(), path)
    source = replace(source, version=content_digest(source.files, cache_dir))
    # A table may name files outside the folder, whose changes would go unseen.
    is_within = source.format == "class_folders" and _lie_beneath(source.files, path)
    # Any other reason quotes an error, whose options are spelt for this run.
    is_storable = all(isinstance(reason, Unused | Remark) for reason in source.unused.values())
    if stamp and is_within and is_storable:
        known = {
            "stamp": stamp,
            "splits": list(source.splits),
            "classes": source.classes,
            "unused": list(unused_files([path], source.files, source.unused).items()),
            "version": source.version,
        }
        write_memo(memo, _as_json(known))
    return source


def _build(folder: Path, build: Callable[[StoreWriter], dict[str, Any]]) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    with entry_draft(folder, folder=True) as draft:
        facts = build(writer := StoreWriter(draft))
    # Setting the files' modes has moved their stamps, so the manifest comes last.
    files = {file.name: [stamp_of(file), file_digest(file)] for file in folder.iterdir()}
    text = _as_json({"layouts": writer.layouts, "files": files, "facts": facts})
    with entry_draft(folder, "manifest.json") as draft:
        draft.write_text(text)
    return _from_json(text)  # So a first start sees the same types as a second.


def _sound_manifest(folder: Path) -> dict[str, Any] | None:
    manifest = _from_json(read_memo(folder / "manifest.json"))
    with suppress(OSError):
        if manifest and all(
            _is_sound(folder / n, *known) for n, known in manifest["files"].items()
        ):
            return manifest
    return None


def _as_json(value: Any) -> str:
    """A line with a digest, and then the value. A `Remark` keeps its options as data."""

    def stored(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: stored(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(stored, item))
        return {REMARK: item.as_json()} if isinstance(item, Remark) else item

    text = json.dumps(stored(value))
    return f"{json_digest(text)}\n{text}"


def _from_json(stored: str | None) -> Any:
    """`None` if it is missing or damaged."""

    def restored(item: dict[str, Any]) -> Any:
        return Remark.from_json(item[REMARK]) if REMARK in item else item

    digest, _, text = (stored or "").partition("\n")
    return json.loads(text, object_hook=restored) if digest == json_digest(text) else None


def _resolved_stamps(files: Iterable[Path]) -> Iterator[tuple[str, Stamp]]:
    """`Path.resolve` of each, with each folder resolved only once, and its stamp."""
    real_folder = functools.cache(os.path.realpath)
    for file in map(os.fspath, files):
        status = os.lstat(file)
        if stat.S_ISLNK(status.st_mode):
            yield os.path.realpath(file), stamp_of(file)
        else:
            folder, name = os.path.split(file)
            yield os.path.join(real_folder(folder), name), stamp_of(status)


def _is_sound(file: Path, stamp: list[int], digest: str) -> bool:
    untouched = stamp[0] > ALWAYS_HASHED_BYTES and list(stamp_of(file)) == stamp
    return untouched or file_digest(file) == digest


def _deferred(path: Path, opened: Callable[[], Source[Any]], known: dict[str, Any]) -> Source[Any]:
    def read(split: str, notes: Notes) -> Iterator[Any]:
        return opened().splits[split](notes)

    def require_same_tree() -> None:
        if _tree_stamp(path) != known["stamp"]:
            raise changed(path)

    return Source(
        "class_folders",
        [path],
        {split: partial(read, split) for split in known["splits"]},
        known["classes"],
        unused={Path(name): reason for reason, names in known["unused"] for name in names},
        version=known["version"],
        guards=[require_same_tree],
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
            names, stamps, inner = _stamps_in(folder)
            waiting += [os.path.join(folder, name) for name in inner if not is_hidden(name)]
            stamps += STAMP(status)  # it moves when a link in the folder is pointed elsewhere
            newest = max(newest, max(stamps[::3]))
            digest.update(os.fsencode("/".join(names) + "\0") + array("q", stamps).tobytes())
    except (OSError, OverflowError):  # a time after the year 2262 overflows
        return None
    return digest.hexdigest() if has_settled(newest) else None


def _stamps_in(folder: str) -> tuple[list[str], list[int], list[str]]:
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
