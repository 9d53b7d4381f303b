"""A path or URL -> a local file or folder, downloaded and unpacked at most once."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from tqdm import tqdm

from lightning_collate.errors import InputError
from lightning_collate.readers.archives import is_archive, unpack
from lightning_collate.readers.faults import explained
from lightning_collate.readers.layout import data_entries, listing
from lightning_collate.readers.mirror import is_remembered
from lightning_collate.readers.remote import BUSY_STATUSES, has_protocol, is_http

ALGORITHMS_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}
TIMEOUT_SECONDS = 60
RETRIES = 3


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
            path = _download(str(location), _download_folder(str(location), cache_dir), expected)
        else:
            path = _local(location, expected)
        path = _unpacked(path, cache_dir)
        return _unpacked(_member(path, member, location), cache_dir) if member else path


def needs_download(location: str, cache_dir: Path) -> bool:
    """Whether it is a URL that has not been read with this cache before."""
    if not has_protocol(location) or is_remembered(location, cache_dir):
        return False
    return not any(_download_folder(location, cache_dir).glob("*"))


def _download_folder(url: str, cache_dir: Path) -> Path:
    return cache_dir / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:32]


def _unpacked(path: Path, cache_dir: Path) -> Path:
    """Unpack an archive, or a folder's only data file if that is an archive."""
    if path.is_dir():
        files, folders = data_entries(path)
        if folders or len(files) != 1 or not is_archive(files[0]):
            return path
        path = files[0]
    return unpack(path, cache_dir / "unpacked") if is_archive(path) else path


def _member(path: Path, member: str | Sequence[str], location: str | Path) -> Path:
    for name in [member] if isinstance(member, str | int) else member:
        inner = PurePosixPath(str(name).replace("\\", "/"))
        if not inner.is_absolute() and ".." not in inner.parts and (path / inner).exists():
            return path / inner
    if not path.is_dir():
        raise InputError(f"datamodule.member={member} needs an archive or folder, not {location}")
    files, folders = data_entries(path)
    raise InputError(
        f"datamodule.member={member} is not in {location}, which has {listing(folders + files)}"
    )


def _parse_checksum(checksum: str) -> tuple[str, str]:
    name, _, digest = checksum.strip().lower().rpartition(":")
    algorithm = ALGORITHMS_BY_LENGTH.get(len(digest))
    if algorithm is None or name not in ("", algorithm) or not re.fullmatch("[0-9a-f]+", digest):
        raise InputError(
            f"datamodule.checksum={checksum} is not an MD5, SHA-1, SHA-256 or SHA-512 digest"
        )
    return algorithm, digest


def _local(location: str | Path, expected: tuple[str, str] | None) -> Path:
    path = Path(location).expanduser().absolute()
    if not str(location).strip() or not path.exists():
        raise InputError(f"{location} does not exist (looked for {path})")
    if expected and path.is_dir():
        raise InputError(f"datamodule.checksum= applies to a file, but {path} is a folder")
    if expected:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, expected[0]).hexdigest()
        if digest != expected[1]:
            raise InputError(f"{path} does not match datamodule.checksum: it has {digest}")
    return path


def _download(url: str, folder: Path, expected: tuple[str, str] | None) -> Path:
    import pooch

    with explained(f"{url} is not a valid URL", ValueError):
        name = re.sub(r"[^\w.+-]", "_", PurePosixPath(unquote(urlsplit(url).path)).name)
    name = name.lstrip(".")[-100:] or "download"
    folder.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    known_hash = ":".join(expected) if expected else None
    downloader: Any = partial(_save, is_gzip=name.lower().endswith((".gz", ".tgz")))
    mismatch = f"{url} does not match datamodule.checksum"
    with FileLock(folder.with_suffix(".lock")), explained(mismatch, ValueError):
        if (
            name.lower().endswith(".gz")
            and (folder / name).exists()
            and not _is_gzip(folder / name)
        ):
            (folder / name).unlink()  # an earlier version stored it unpacked
        try:
            return Path(pooch.retrieve(url, known_hash, name, folder, downloader=downloader))
        except OSError as error:  # the errors of `requests` are among these
            raise InputError(
                f"{url} could not be downloaded ({error}); set datamodule.path= to a local copy"
            ) from None


def _save(url: str, file: str, _: object, *, is_gzip: bool) -> None:
    """pooch's own downloader neither retries a busy server nor keeps a `.gz` file packed."""
    import requests
    from urllib3 import Retry, exceptions

    retry = Retry(RETRIES, connect=1, backoff_factor=0.5, status_forcelist=BUSY_STATUSES)
    retry.respect_retry_after_header = False  # a server may ask for hours
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        # Asked for no compression, a server that states `Content-Encoding` describes the file.
        headers = {"Accept-Encoding": "identity"} if is_gzip else {}
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0)) or None
        try:
            with open(file, "wb") as raw, tqdm.wrapattr(raw, "write", size) as output:
                for chunk in response.raw.stream(2**16, decode_content=not is_gzip):
                    output.write(chunk)
        except exceptions.HTTPError as error:
            raise OSError(error) from None


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"
