"""Files behind an fsspec URL: listed and read with retries, and with no fault passed over."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.utils import glob_translate

from lightning_collate.errors import InputError
from lightning_collate.files import hide_secrets, http_status, retried
from lightning_collate.readers.files import http
from lightning_collate.readers.files.changes import FileChanged
from lightning_collate.readers.layout import is_hidden
from lightning_collate.readers.refusals import explained

# What the file systems call a digest of a file's content, and the time of its last change.
TAG_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "blob_id", "sha", "CRC")
TIME_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created")


@dataclass(frozen=True)
class ListedFile:
    """A file as it was when it was listed. Only `access` holds a login or a signature."""

    url: str
    path: str  # Within its file system.
    size: int
    tag: str  # A digest of its content, or "".
    modified: str  # "" if the file system does not say.
    access: tuple[str, str] = field(default=("", ""), repr=False, compare=False)  # URL and path

    def require_unchanged(self) -> None:
        url, path = self.access
        now = _listed(url, path, retried(lambda: _info(url, path), url))
        # A listing and a look at one file may give the time with different precision.
        pair = (self.tag, now.tag) if self.tag or now.tag else (self.modified, now.modified)
        if self.size != now.size or (all(pair) and pair[0] != pair[1]):
            raise FileChanged(f"{self.url} has changed since the run listed it")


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
        url, path = self.file.access
        if is_http(url):
            data = http.read_range(url, start, stop)
        else:
            data = _system(url)[0].cat_file(path, start=start, end=stop)
        if len(data) == stop - start:
            return data
        if len(data) != self.file.size:
            self.file.require_unchanged()
            raise ConnectionError(f"{len(data)} of {stop - start} bytes came")
        if len(data) > http.MOST_BYTES_WITHOUT_RANGES:
            raise InputError(f"the server of {self.file.url} cannot send a part of a file")
        return data[start:stop]


def has_protocol(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+_-]+(://|::.*://)", location, re.IGNORECASE))


def is_http(location: str) -> bool:
    return bool(re.match(r"https?://", location, re.IGNORECASE))


def find(location: str) -> dict[str, list[ListedFile]]:
    """The path of each file or folder that a URL or glob names -> the visible files in it."""
    if is_http(location):
        info = _listing(lambda: http.info(location), location)
        return {hide_secrets(location): [_listed(location, location, info)]}
    system, path = _system(location)
    system.invalidate_cache()

    def files_in(info: dict[str, Any]) -> list[ListedFile]:
        inner = _walk(system, location, info["name"]) if _is_folder(info) else [info]
        named = ((_url_of(each["name"], location), each) for each in inner if not _is_folder(each))
        return [_listed(url, each["name"], each) for url, each in named]

    if not glob.has_magic(path):
        info = _listing(lambda: system.info(path), location) | {"name": path}
        return {
            hide_secrets(path): files_in(info)
            if _is_folder(info)
            else [_listed(location, path, info)]
        }
    root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    is_deep, pattern = "**" in path, re.compile(glob_translate(path))
    depth = -1 if is_deep else path[len(root) :].strip("/").count("/")
    found = {
        hide_secrets(info["name"]): files_in(info)
        for info in _walk(system, location, root, depth)
        if pattern.match(info["name"]) and not (is_deep and _is_folder(info))
    }
    if not found:
        raise InputError(
            f"{hide_secrets(location)} does not exist, and matches no file as a pattern"
        )
    return found


def _listing(request: Callable[[], Any], url: str) -> Any:
    try:
        return retried(request, url)
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError) or http_status(error.__cause__) == 404:
            raise InputError(f"{hide_secrets(url)} does not exist") from None
        raise


def _info(url: str, path: str) -> dict[str, Any]:
    if is_http(url):
        return http.info(url)
    system = _system(url)[0]
    system.invalidate_cache()
    return system.info(path)


def _system(url: str) -> tuple[Any, str]:
    """fsspec keeps one file system for each process, so a worker never uses its parent's."""
    try:
        return url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(hide_secrets(f"{url} cannot be opened: {error}")) from None


def _walk(system: Any, url: str, folder: str, depth: int = -1) -> Iterator[dict[str, Any]]:
    """fsspec's own `find` and `glob` leave out a folder that they fail to list."""
    entries = _listing(lambda: system.ls(folder, detail=True), url)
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
        raise InputError(f"the server of {hide_secrets(url)} does not state its size")
    tag, time = (next(filter(None, map(info.get, keys)), "") for keys in (TAG_KEYS, TIME_KEYS))
    time = time.timestamp() if isinstance(time, datetime) else time
    stamp = int(info["size"]), str(tag).strip('"'), str(time)
    return ListedFile(hide_secrets(url), hide_secrets(path), *stamp, access=(url, path))


def open_bytes(file: ListedFile, request_bytes: int) -> IO[bytes]:
    """The file as it was listed. A remote one is fetched `request_bytes` at a time."""
    if has_protocol(file.url):
        file.require_unchanged()
        return io.BufferedReader(RangeReader(file), request_bytes)
    if local_file(Path(file.path)) != file:
        raise FileChanged(f"{file.url} has changed since the run listed it")
    return open(file.path, "rb")


def local_file(path: Path) -> ListedFile:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    with explained(f"{path} cannot be read", OSError):
        status = path.stat()
    return ListedFile(str(path), str(path), status.st_size, "", str(status.st_mtime_ns))


def name_of(path: str) -> Path:
    """A `ListedFile.path` without the query that it has over HTTP, so that its suffix shows."""
    return Path(path.partition("?")[0] if is_http(path) else path)
