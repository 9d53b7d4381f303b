"""The data cache: one folder of flat arrays for each data set and settings."""

import functools
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lightning_collate.errors import InputError
from lightning_collate.readers.threads import in_threads
from lightning_collate.storage.flat import Store, StoreWriter

log = logging.getLogger(__name__)

# Raise this when the arrays, or the records that a reader gives, change: it is part of the key.
CACHE_FORMAT = 5
# Up to this size a file is hashed at every start; past it, only once its timestamps have moved.
ALWAYS_HASHED_BYTES = 16 * 2**20
TIMESTAMP_TICK_NS = 2 * 10**9  # the coarsest of common file systems
SILENT_WAIT_SECONDS = 5


def default_cache_dir() -> Path:
    return Path(os.environ.get("LIGHTNING_COLLATE_CACHE") or user_cache_path("lightning_collate"))


def open_or_build(
    cache_dir: Path, key: Any, build: Callable[[StoreWriter], dict[str, Any]], kind: str = "data"
) -> tuple[Store, dict[str, Any]]:
    """The store for `key` and the facts that `build` returned, built by one process at most."""
    folder = cache_dir / kind / json_digest([CACHE_FORMAT, key])
    manifest = _sound_manifest(folder)
    if manifest is None:
        with building(folder) as draft:
            manifest = _sound_manifest(folder)  # another job may have built it while we waited
            if manifest is None:
                shutil.rmtree(folder, ignore_errors=True)
                manifest = _write(draft, build)
                draft.rename(folder)
    return Store(folder, manifest["layouts"]), manifest["facts"]


def written_once(folder: Path, write: Callable[[Path], Path]) -> Path:
    """The path that `write(empty folder)` returned, now or on an earlier call."""
    if not folder.exists():
        with building(folder) as draft:
            if not folder.exists():  # another job may have written it while we waited
                (draft / "data").mkdir()
                (draft / "entry").write_text(str(write(draft / "data").relative_to(draft)))
                draft.rename(folder)
    return folder / (folder / "entry").read_text()


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Hold the lock on `folder`, and give an empty sibling to fill and rename."""
    draft = folder.with_name(f"{folder.name}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"cannot build the data cache in {folder.parent}: {error}; "
            "datamodule.cache_dir= moves it"
        ) from error


def content_digest(files: Iterable[Path], cache_dir: Path) -> str:
    """A digest of the files' names and bytes, remembered for as long as their timestamps stand."""
    stamps = {name: _stamp(name) for name in _resolved(files)}
    memo = cache_dir / "digests" / json_digest(stamps)
    large = sum(size for size, _, _ in stamps.values()) > ALWAYS_HASHED_BYTES
    if large and memo.is_file():
        return memo.read_bytes().hex()  # were it damaged, the key would only be a new one
    # A write within the same tick as the last would leave the timestamps as they are.
    settled = all(time.time_ns() - changed > TIMESTAMP_TICK_NS for _, _, changed in stamps.values())
    each = (future.result() for future in in_threads(file_digest, stamps))
    digest = json_digest(dict(zip(stamps, each, strict=True)))
    if large and settled:
        with building(memo) as draft:
            (draft / "digest").write_bytes(bytes.fromhex(digest))
            (draft / "digest").replace(memo)
    return digest


def file_digest(file: Path | str) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "blake2b").hexdigest()[:32]


def json_digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _locked(folder: Path) -> AbstractContextManager[Any]:
    lock = FileLock(folder.with_name(f"{folder.name}.lock"))
    try:
        return lock.acquire(SILENT_WAIT_SECONDS)
    except Timeout:
        log.info("Data: waiting for another process, which is building %s", folder)
        return lock.acquire()


def _write(draft: Path, build: Callable[[StoreWriter], dict[str, Any]]) -> dict[str, Any]:
    writer = StoreWriter(draft)
    facts = build(writer)
    files = {}
    for file in draft.iterdir():
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())
        files[file.name] = [_stamp(file), file_digest(file)]
    # Read back, so that a first start sees the same types as a second.
    manifest = json.loads(json.dumps({"layouts": writer.layouts, "files": files, "facts": facts}))
    (draft / "manifest.json").write_text(json.dumps([json_digest(manifest), manifest]))
    return manifest


def _sound_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        digest, manifest = json.loads((folder / "manifest.json").read_text())
        sound = digest == json_digest(manifest) and all(
            _is_sound(folder / name, *record) for name, record in manifest["files"].items()
        )
    except (OSError, ValueError, TypeError):
        return None
    return manifest if sound else None


def _is_sound(file: Path, stamp: list[int], digest: str) -> bool:
    untouched = stamp[0] > ALWAYS_HASHED_BYTES and _stamp(file) == stamp
    return untouched or file_digest(file) == digest


def _resolved(files: Iterable[Path]) -> Iterator[str]:
    """`Path.resolve` of each, with each folder resolved only once."""
    real_folder = functools.cache(os.path.realpath)
    for file in map(os.fspath, files):
        folder, name = os.path.split(file)
        is_link = os.path.islink(file)
        yield os.path.realpath(file) if is_link else os.path.join(real_folder(folder), name)


def _stamp(file: Path | str) -> list[int]:
    status = os.stat(file)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
