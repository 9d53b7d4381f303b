"""Unpack zip and tar files into a cache folder."""

import hashlib
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.files import NO_ROOM_ERRORS, has_settled, stamp_of
from lightning_collate.readers import limits
from lightning_collate.readers.files.cache_folder import (
    entry_draft,
    entry_lock,
    read_memo,
    write_memo,
)
from lightning_collate.readers.files.changes import require_unchanged, stamps_of

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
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


def unpack(archive: Path, cache_dir: Path) -> Path:
    """The folder that holds the archive's files, unpacked now unless an intact copy is there."""
    stamps = stamps_of([archive])
    folder = cache_dir / "unpacked" / _content_key(archive, cache_dir)
    state = folder.with_suffix(".seal")
    if folder.is_dir() and read_memo(state) == _state_of(folder):
        return folder
    with entry_lock(folder):
        if folder.is_dir() and read_memo(state) == _state_of(folder):  # Another job unpacked it.
            return folder
        with entry_draft(folder, folder=True, sync=False) as draft:
            try:
                _extract(archive, draft)
            except (*DAMAGE, RuntimeError) as error:  # zipfile's, for a password or a rare method.
                if getattr(error, "errno", None) in NO_ROOM_ERRORS:
                    raise
                raise InputError(f"{archive} cannot be unpacked: {error}") from None
            finally:  # A change is also the real cause of what looks like damage.
                require_unchanged(stamps)
        write_memo(state, _state_of(folder))
    return folder


def _content_key(archive: Path, cache_dir: Path) -> str:
    """The archive's hash. Hashing is slow, so the result is kept until the file changes."""
    stamp = stamp_of(archive)
    name = hashlib.sha256(ascii((archive.resolve(), *stamp)).encode()).hexdigest()[:32]
    memo, is_settled = cache_dir / "unpacked" / f"{name}.key", has_settled(stamp.changed_ns)
    if re.fullmatch("[0-9a-f]{32}", known := read_memo(memo) or ""):
        return known
    with archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    require_unchanged({archive: stamp})
    if is_settled:
        write_memo(memo, digest)
    return digest


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except DAMAGE:
        return False


def _state_of(folder: Path) -> str:
    """A digest of the files' names, sizes and times, to notice edits of an unpacked copy."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(folder):
        folders.sort()
        inner = os.path.relpath(parent, folder)
        for name in sorted(files):
            status = os.lstat(os.path.join(parent, name))
            digest.update(ascii((inner, name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _extract(archive: Path, folder: Path) -> None:
    allowed = limits.unpacked_limit(archive.stat().st_size)
    is_zip = not archive.name.lower().endswith(TAR_SUFFIXES) and not _is_tar(archive)
    total = 0
    members = (_zip_members if is_zip else _tar_members)(archive)
    for count, member in enumerate(members, 1):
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
