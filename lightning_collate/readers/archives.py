"""Unpack zip and tar files into a cache folder."""

import hashlib
import lzma
import os
import re
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from filelock import FileLock

from lightning_collate.errors import InputError
from lightning_collate.readers import limits
from lightning_collate.readers.faults import explained

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
SETTLED_SECONDS = 5
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)


class Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes]


def is_archive(path: Path) -> bool:
    if path.name.lower().endswith((".zip", *TAR_SUFFIXES)):
        return True
    # A download link need not end in a file name.
    return not path.suffix and (zipfile.is_zipfile(path) or _is_tar(path))


def unpack(archive: Path, cache: Path) -> Path:
    """The folder that holds the archive's files, unpacked now unless an intact copy is there."""
    cache.mkdir(parents=True, exist_ok=True)
    key = _content_key(archive, cache)
    folder, seal, partial = cache / key, cache / f"{key}.seal", cache / f"{key}.partial"
    with FileLock(cache / f"{key}.lock"):
        if folder.is_dir() and seal.is_file() and seal.read_bytes() == _fingerprint(folder):
            return folder
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            # zipfile raises RuntimeError for a password or an unsupported method.
            with explained(f"{archive} cannot be unpacked", *DAMAGE, RuntimeError):
                partial.mkdir()
                _extract(archive, partial)
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        seal.write_bytes(_fingerprint(folder))
    return folder


def _content_key(archive: Path, cache: Path) -> str:
    """The archive's hash. Hashing is slow, so the result is kept until the file changes."""
    status = archive.stat()
    state = (archive.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = cache / f"{hashlib.sha256(ascii(state).encode()).hexdigest()[:32]}.key"
    if memo.is_file() and re.fullmatch(b"[0-9a-f]{32}", key := memo.read_bytes()):
        return key.decode()
    with archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    # A file that has just changed may change again within one tick of the file system's clock.
    if time.time() - status.st_ctime > SETTLED_SECONDS:
        memo.write_text(digest)
    return digest


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except DAMAGE:
        return False


def _fingerprint(folder: Path) -> bytes:
    """A digest of the files' names, sizes and times, to notice edits of an unpacked copy."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(folder):
        folders.sort()
        inner = os.path.relpath(parent, folder)
        for name in sorted(files):
            status = os.lstat(os.path.join(parent, name))
            digest.update(ascii((inner, name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest().encode()


def _extract(archive: Path, folder: Path) -> None:
    allowed = limits.unpacked_limit(archive.stat().st_size)
    is_zip = not archive.name.lower().endswith(TAR_SUFFIXES) and not _is_tar(archive)
    total = 0
    for count, member in enumerate((_zip_members if is_zip else _tar_members)(archive), 1):
        total += member.size  # both libraries stop reading at a member's declared size
        if total > allowed or count > limits.MAX_ARCHIVE_MEMBERS:
            raise InputError(
                f"{archive} unpacks past the limit of {allowed:,} bytes or "
                f"{limits.MAX_ARCHIVE_MEMBERS:,} files; if you trust it, unpack it yourself"
            )
        inner = PurePosixPath(member.name.replace("\\", "/"))
        if inner.is_absolute() or ".." in inner.parts or PureWindowsPath(member.name).drive:
            raise InputError(f"{archive}: the member {member.name!r} lies outside the archive")
        (folder / inner).parent.mkdir(parents=True, exist_ok=True)
        with member.content, (folder / inner).open("wb") as file:
            shutil.copyfileobj(member.content, file)


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if stat.S_ISLNK(info.external_attr >> 16):
                raise _not_a_file(path, info.filename)
            if not info.filename.endswith(("/", "\\")):
                yield Member(info.filename, info.file_size, archive.open(info))


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isdir():
                continue
            try:  # a link to another member becomes a copy of it, so no link is ever made
                content = archive.extractfile(info)
            except (KeyError, RecursionError):
                content = None
            if content is None:
                raise _not_a_file(path, info.name)
            size = info.size if info.isfile() else content.seek(0, os.SEEK_END)
            content.seek(0)
            yield Member(info.name, size, content)


def _not_a_file(path: Path, name: str) -> InputError:
    return InputError(f"{path}: the member {name!r} is a link or device; unpack it yourself")
