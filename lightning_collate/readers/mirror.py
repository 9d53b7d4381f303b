"""A local copy of the files behind fsspec URLs, brought up to date at every start."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from filelock import FileLock
from tqdm import tqdm

from lightning_collate.errors import InputError
from lightning_collate.readers.faults import explained
from lightning_collate.readers.remote import ListedFile, RangeReader, find, has_protocol

THREADS = 8
REQUEST_BYTES = 16 * 2**20


def mirror(urls: Sequence[str], cache_dir: Path) -> dict[str, list[Path]]:
    """Each URL -> the copies of the files or folders that it names.

    The copies lie as the originals do, since the names of folders may state splits and classes.
    """
    folder, found = cache_dir / "mirrors" / _digest(list(urls)), {url: find(url) for url in urls}

    def local(url: str, path: str) -> Path:
        parts = [part for part in path.split("/") if part]
        if any(".." in PureWindowsPath(part).parts for part in parts):
            raise InputError(f"{url} holds {path}, which would lie outside its folder")
        # Two stores may hold the same path.
        store = _digest([url.partition("://")[0], url.partition("::")[2]])[:8]
        return folder.joinpath("files", store, *(part.replace(":", "_") for part in parts))

    wanted = {
        local(url, file.path): file
        for url, matches in found.items()
        for files in matches.values()
        for file in files
    }
    copies = {
        url: [local(url, path) for path, files in matches.items() if files]
        for url, matches in found.items()
    }
    for url in (url for url in urls if not copies[url]):
        raise InputError(f"{url} holds no files")
    with explained(f"{urls[0]} cannot be copied to {cache_dir}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            _update(folder, wanted)
    remember(urls, cache_dir)
    return copies


def remember(names: Sequence[str], cache_dir: Path) -> None:
    """Note that the user has named these URLs, so that a checkpoint may name them too."""
    with suppress(OSError):
        for url in filter(has_protocol, names):
            (cache_dir / "named" / _digest(url)).mkdir(parents=True, exist_ok=True)


def is_remembered(url: str, cache_dir: Path) -> bool:
    return (cache_dir / "named" / _digest(url)).exists()


def _update(folder: Path, wanted: dict[Path, ListedFile]) -> None:
    for path in sorted((folder / "files").rglob("*"), reverse=True):
        if path.is_file() and path not in wanted:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    log = folder / "copied"
    copied = set(log.read_text().split()) if log.exists() else set()
    stale = [(p, f) for p, f in wanted.items() if not (p.exists() and _seal(p, f) in copied)]
    if not stale:
        return
    with ThreadPoolExecutor(THREADS) as pool, open(log, "a") as record:
        seals = pool.map(lambda pair: _copy(*pair), stale)
        for seal in tqdm(seals, "Downloading", len(stale), leave=False, delay=2, disable=None):
            print(seal, file=record, flush=True)


def _copy(path: Path, file: ListedFile) -> str:
    """Returns the copy's seal; none if a later change to the original could not be noticed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{_digest(path.name)}")
    with open(draft, "wb") as output:
        shutil.copyfileobj(RangeReader(file), output, min(REQUEST_BYTES, file.size + 1))
    if file.size > REQUEST_BYTES:  # its parts could be of two versions
        file.require_unchanged()
    draft.replace(path)
    return _seal(path, file) if file.tag or file.modified else ""


def _seal(path: Path, file: ListedFile) -> str:
    status = path.stat()
    return _digest([file, status.st_size, status.st_mtime_ns])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
