"""Files behind an fsspec URL: listed and read with retries, and with no fault passed over."""

import glob
import io
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from fsspec.core import url_to_fs
from fsspec.utils import glob_translate

from lightning_collate.errors import InputError
from lightning_collate.readers.layout import is_hidden

log = logging.getLogger(__name__)

Result = TypeVar("Result")
RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 16)
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
LASTING_FAULTS = (FileNotFoundError, PermissionError, ValueError, TypeError, NotImplementedError)
# What the file systems call a digest of a file's content, and the time of its last change.
TAG_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "blob_id", "sha", "CRC")
TIME_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created")
MOST_BYTES_WITHOUT_RANGES = 64 * 2**20


class ListedFile(NamedTuple):
    """A file as it was when it was listed."""

    url: str
    path: str  # within its file system
    size: int
    tag: str  # a digest of its content, or ""
    modified: str  # "" if it has a tag, or the file system does not say

    def require_unchanged(self) -> None:
        def look() -> dict[str, Any]:
            system = _system(self.url)[0]
            system.invalidate_cache()
            return system.info(self.path)

        now = _listed(self.url, self.path, retried(look, self.url))
        stamps = zip(self[2:], now[2:], strict=True)
        if any(then != found for then, found in stamps if "" not in (then, found)):
            raise InputError(f"{self.url} has changed since the run listed it")


class RangeReader(io.RawIOBase):
    """Each read is one request of its own, so a dropped connection loses nothing."""

    def __init__(self, file: ListedFile) -> None:
        self.file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self.file.size)
        if stop <= start:
            return 0
        buffer[: stop - start] = retried(lambda: self._fetch(start, stop), self.file.url)
        self._position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        data = _system(self.file.url)[0].cat_file(self.file.path, start=start, end=stop)
        if len(data) == stop - start:
            return data
        if len(data) != self.file.size:
            self.file.require_unchanged()
            raise ConnectionError(f"{len(data)} of {stop - start} bytes came")
        if len(data) > MOST_BYTES_WITHOUT_RANGES:
            raise InputError(f"the server of {self.file.url} cannot send a part of a file")
        return data[start:stop]


def has_protocol(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+_-]+(://|::.*://)", location, re.IGNORECASE))


def is_http(location: str) -> bool:
    return bool(re.match(r"https?://", location, re.IGNORECASE))


def find(location: str) -> dict[str, list[ListedFile]]:
    """The path of each file or folder that a URL or glob names -> the visible files in it."""
    system, path = _system(location)
    system.invalidate_cache()

    def files_in(info: dict[str, Any]) -> list[ListedFile]:
        inner = _walk(system, location, info["name"]) if _is_folder(info) else [info]
        named = ((_url_of(each["name"], location), each) for each in inner if not _is_folder(each))
        return [_listed(url, each["name"], each) for url, each in named]

    if is_http(location) or not glob.has_magic(path):
        info = retried(lambda: system.info(path), location) | {"name": path}
        return {path: files_in(info) if _is_folder(info) else [_listed(location, path, info)]}
    root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    is_deep, pattern = "**" in path, re.compile(glob_translate(path))
    depth = -1 if is_deep else path[len(root) :].strip("/").count("/")
    found = {
        info["name"]: files_in(info)
        for info in _walk(system, location, root, depth)
        if pattern.match(info["name"]) and not (is_deep and _is_folder(info))
    }
    if not found:
        raise InputError(f"{location} does not exist, and matches no file as a pattern")
    return found


def retried(request: Callable[[], Result], url: str) -> Result:
    """Ask again after a fault that may pass. One that stays is an `InputError`."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except InputError:
            raise
        except Exception as error:  # each file system has its own
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            if not _may_pass(error) and isinstance(error, FileNotFoundError):
                raise InputError(f"{url} does not exist") from None
            if not _may_pass(error) or (wait := next(waits, None)) is None:
                raise InputError(f"{url} cannot be read: {reason}") from None
            log.warning("Data: asking for %s again in %g s, after %s", url, wait, reason)
            time.sleep(wait)


def _may_pass(error: BaseException) -> bool:
    # Over HTTP, any fault is raised as FileNotFoundError, with the real one as its cause.
    for each in (error, error.__cause__):
        if isinstance(status := getattr(each, "status", None), int):
            return status in BUSY_STATUSES
    if type(error.__cause__).__module__.startswith("aiohttp"):
        return True
    return not isinstance(error, LASTING_FAULTS) and "Credential" not in type(error).__name__


def _system(url: str) -> tuple[Any, str]:
    """fsspec keeps one file system for each process, so a worker never uses its parent's."""
    try:
        return url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(f"{url} cannot be opened: {error}") from None


def _walk(system: Any, url: str, folder: str, depth: int = -1) -> Iterator[dict[str, Any]]:
    """fsspec's own `find` and `glob` leave out a folder that they fail to list."""
    entries = retried(lambda: system.ls(folder, detail=True), url)
    for info in sorted(entries, key=lambda info: info["name"]):
        name = info["name"].rstrip("/")
        # An object store may list a marker of the folder itself.
        if name != folder.rstrip("/") and not is_hidden(name.rpartition("/")[2]):
            yield info | {"name": name}
            if _is_folder(info) and depth:
                yield from _walk(system, url, name, depth - 1)


def _is_folder(info: dict[str, Any]) -> bool:
    return info["type"] == "directory"


def _url_of(path: str, location: str) -> str:
    """The URL of another path on the file system of `location`, with its host and login."""
    own, chained, rest = location.partition("::")
    own_path = _system(location)[1].lstrip("/")
    if not own.rstrip("/").endswith(own_path):
        return _system(location)[0].unstrip_protocol(path) + chained + rest
    return own.rstrip("/").removesuffix(own_path) + path.lstrip("/") + chained + rest


def _listed(url: str, path: str, info: dict[str, Any]) -> ListedFile:
    if info.get("size") is None:
        raise InputError(f"the server of {url} does not state its size")
    tag, time = (next(filter(None, map(info.get, keys)), "") for keys in (TAG_KEYS, TIME_KEYS))
    time = time.timestamp() if isinstance(time, datetime) else time
    return ListedFile(url, path, int(info["size"]), str(tag).strip('"'), "" if tag else str(time))
