"""What `path=` may be, a file, folder, archive, URL, glob or list of those, as local paths."""

import glob
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from upath import UPath

from lightning_collate.errors import InputError, Setting
from lightning_collate.files import hide_secrets
from lightning_collate.readers import layout
from lightning_collate.readers.files.archives import is_archive, unpack
from lightning_collate.readers.files.changes import again_if_changed
from lightning_collate.readers.files.fetch import Checksum, checksum_of, download, mirror
from lightning_collate.readers.files.remote import has_protocol, is_http
from lightning_collate.readers.layout import data_entries, listing
from lightning_collate.readers.refusals import explained

NAME = (str, os.PathLike, UPath)
ALGORITHMS_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def is_location(data: Any) -> bool:
    """Whether `data` names files, as opposed to being a Dataset."""
    items = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return bool(items) and all(isinstance(item, NAME) for item in items)


def locate(
    data: Any, cache_dir: Path, *, checksum: str | None = None, member: Any = None
) -> list[Path]:
    """The local paths that a location stands for, in order. Each must exist."""
    items = names_in(data)
    urls = distinct_names(list(filter(_is_mirrored, items)))
    copies = again_if_changed(partial(mirror, urls, cache_dir)) if urls else {}
    found = (_data_among(copies[item]) if item in copies else matches(item) for item in items)
    named = list(dict.fromkeys(match for each in found for match in each))
    if checksum is not None and len(named) > 1:
        raise InputError(
            f"{Setting('checksum')} applies to one file, and the path names {len(named)}"
        )
    paths = [fetch(name, cache_dir, checksum=checksum, member=member) for name in named]
    return list({path.resolve(): path for path in paths}.values())


def names_in(location: Any) -> list[str]:
    """The paths, URLs and globs of a location. A `file://` URL is its path."""
    items = [location] if isinstance(location, NAME) else location
    names = (os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items)
    return [name.removeprefix("file://") for name in names]


def distinct_names(location: Any) -> list[str]:
    """`names_in` a location whose files are known by their URLs, which hold no secrets."""
    names = names_in(location)
    if len(set(hide_secrets(names))) < len(set(names)):
        raise InputError(
            f"{hide_secrets(names)} differ only in a login or token: "
            "download them, and give the files"
        )
    return names


def matches(name: str) -> list[str]:
    """What a local glob matches. Any other name stands for itself."""
    pattern = os.path.expanduser(name)
    if is_http(name) or os.path.exists(pattern) or glob.escape(pattern) == pattern:
        return [name]
    found = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:  # it matches folders and also what they hold
        found = [path for path in found if not os.path.isdir(path)]
    if not found:
        raise InputError(f"{hide_secrets(name)} does not exist, and matches no file as a pattern")
    return _data_among([Path(path) for path in found])


def _data_among(paths: list[Path]) -> list[str]:
    data = [p for p in paths if not (layout.is_hidden(p.name) or layout.is_document(p))]
    return list(map(str, data or paths))


def _is_mirrored(name: str) -> bool:
    return has_protocol(name) and not is_http(name)


def fetch(
    location: str | Path,
    cache_dir: Path,
    *,
    checksum: str | None = None,
    member: str | Sequence[str] | None = None,
) -> Path:
    """`member` is a path inside the archive or folder, or several of which the first found wins."""
    expected = None if checksum is None else _parse_checksum(str(checksum))
    with explained(f"{location} cannot be fetched", OSError):
        if is_http(str(location)):
            path = download(str(location), cache_dir, expected)
        else:
            path = _local(location, expected)
        path = _unpacked(path, cache_dir)
        return (
            _unpacked(_member(path, member, hide_secrets(str(location))), cache_dir)
            if member
            else path
        )


def _unpacked(path: Path, cache_dir: Path) -> Path:
    """Unpack an archive, or a folder's only data file if that is an archive."""
    if path.is_dir():
        files, folders = data_entries(path)
        if folders or len(files) != 1 or not is_archive(files[0]):
            return path
        path = files[0]
    return again_if_changed(partial(unpack, path, cache_dir)) if is_archive(path) else path


def _member(path: Path, member: str | Sequence[str], location: str) -> Path:
    for name in [member] if isinstance(member, str | int) else member:
        inner = PurePosixPath(str(name).replace("\\", "/"))
        if not inner.is_absolute() and ".." not in inner.parts and (path / inner).exists():
            return path / inner
    if not path.is_dir():
        raise InputError(f"{Setting('member', member)} needs an archive or folder, not {location}")
    files, folders = data_entries(path)
    raise InputError(
        f"{Setting('member', member)} is not in {location}, which has {listing(folders + files)}"
    )


def _parse_checksum(checksum: str) -> Checksum:
    name, _, digest = checksum.strip().lower().rpartition(":")
    algorithm = ALGORITHMS_BY_LENGTH.get(len(digest))
    if algorithm is None or name not in ("", algorithm) or not re.fullmatch("[0-9a-f]+", digest):
        raise InputError(
            f"{Setting('checksum', checksum)} is not an MD5, SHA-1, SHA-256 or SHA-512 digest"
        )
    return algorithm, digest


def _local(location: str | Path, expected: Checksum | None) -> Path:
    path = Path(location).expanduser().absolute()
    if not str(location).strip() or not path.exists():
        raise InputError(hide_secrets(f"{location} does not exist (looked for {path})"))
    if expected and path.is_dir():
        raise InputError(f"{Setting('checksum')} applies to a file, but {path} is a folder")
    if expected and (digest := checksum_of(path, expected[0])) != expected[1]:
        raise InputError(f"{path} does not match {Setting('checksum')}: it has {digest}")
    return path
