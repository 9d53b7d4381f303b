"""Local copies of remote files: a download is made once, and a mirror is kept up to date.

No name or file here holds a login or a signature, so a newly signed URL finds the same copy.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote, urlsplit

from tqdm import tqdm

from lightning_collate.errors import InputError, Setting
from lightning_collate.files import HIDDEN, file_digest, hide_secrets, remove, retried
from lightning_collate.readers.files import http
from lightning_collate.readers.files.cache_folder import (
    entry_draft,
    entry_lock,
    read_memo,
    write_memo,
)
from lightning_collate.readers.files.changes import changed
from lightning_collate.readers.files.remote import ListedFile, RangeReader, find, has_protocol
from lightning_collate.readers.refusals import explained

Checksum = tuple[str, str]  # The algorithm, and the digest.
THREADS = 8
REQUEST_BYTES = 16 * 2**20


def download(url: str, cache_dir: Path, checksum: Checksum | None) -> Path:
    """The local copy of an HTTP URL."""
    shown, folder = hide_secrets(url), _download_folder(url, cache_dir)
    with explained(f"{shown} is not a valid URL", ValueError):
        name = re.sub(r"[^\w.+-]", "_", PurePosixPath(unquote(urlsplit(shown).path)).name)
    name = name.lstrip(".")[-100:] or "download"
    with entry_lock(folder):
        if HIDDEN in shown:
            return _download_with_secret(url, folder, name, checksum)
        if not _is_intact(folder / name, checksum):
            _save(url, folder, [name], checksum)
        return folder / name


def needs_download(location: str, cache_dir: Path) -> bool:
    """Whether it is a URL that has not been read with this cache before."""
    if not has_protocol(location) or os.path.exists(_mention_of(location, cache_dir)):
        return False
    return not any(_download_folder(location, cache_dir).glob("[!.]*"))


def remember(names: Sequence[str], cache_dir: Path) -> None:
    """Note that the user has named these URLs, so that a checkpoint may name them too."""
    for url in filter(has_protocol, names):
        if needs_download(url, cache_dir):
            write_memo(_mention_of(url, cache_dir), "")


def checksum_of(file: Path, algorithm: str) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, algorithm).hexdigest()


def mirror(urls: Sequence[str], cache_dir: Path) -> dict[str, list[Path]]:
    """Each URL -> the copies of the files or folders that it names.

    The copies lie as the originals do, since the names of folders may state splits and classes.
    """
    folder = cache_dir / "mirrors" / _digest(hide_secrets(list(urls)))

    def local(url: str, path: str) -> Path:
        url, parts = hide_secrets(url), [part for part in path.split("/") if part]
        if any(".." in PureWindowsPath(part).parts for part in parts):
            raise InputError(f"{url} holds {path}, which would lie outside its folder")
        # Two stores may hold the same path.
        store = _digest([url.partition("://")[0], url.partition("::")[2]])[:8]
        return folder.joinpath("files", store, *(part.replace(":", "_") for part in parts))

    def by_copy(found: dict[str, dict[str, list[ListedFile]]]) -> dict[Path, ListedFile]:
        return {
            local(url, file.path): file
            for url, matches in found.items()
            for files in matches.values()
            for file in files
        }

    found = {url: find(url) for url in urls}
    copies = {
        url: [local(url, path) for path, files in matches.items() if files]
        for url, matches in found.items()
    }
    for url in urls:
        if not copies[url]:
            raise InputError(f"{hide_secrets(url)} holds no files")
    with (
        explained(f"{urls[0]} cannot be copied to {folder}", OSError),
        entry_lock(folder),
    ):
        _update(folder, by_copy(found), lambda: by_copy({url: find(url) for url in urls}))
    remember(urls, cache_dir)
    return copies


def _download_folder(url: str, cache_dir: Path) -> Path:
    return cache_dir / "downloads" / hashlib.sha256(hide_secrets(url).encode()).hexdigest()[:32]


def _mention_of(url: str, cache_dir: Path) -> Path:
    return cache_dir / "named" / _digest(hide_secrets(url))


def _download_with_secret(url: str, folder: Path, name: str, checksum: Checksum | None) -> Path:
    """A token may also select the data. So copies are kept by content, and a new secret gets
    one only if the server states the same ETag, or sends the same bytes.
    """
    index = json.loads(read_memo(folder / "index.json") or "{}")  # A URL or an ETag -> its copy.
    shown, etags = hide_secrets(url), []
    # A slow hash, as a password can be guessed from a quick one.
    own = hashlib.pbkdf2_hmac("sha256", url.encode(), folder.name.encode(), 100_000).hex()

    def copy_under(key: str) -> Path | None:
        path = folder / index.get(key, "none") / name
        return path if _is_intact(path, checksum) else None

    def is_copied(etag: str) -> bool:
        etags.append(etag)
        return copy_under(etag) is not None

    # A stored run knows its URL only without the secret.
    path = copy_under(shown if url == shown or checksum else own)
    if path is None:
        if url == shown:
            raise InputError(f"{url} lacks its login or signature, which is never stored: give it")
        incoming = folder / "incoming" / name
        if _save(url, folder, ["incoming", name], checksum, is_copied):
            path = folder / file_digest(incoming) / name
            if not path.exists() or file_digest(path) != path.parent.name:
                remove(path.parent)
                incoming.parent.rename(path.parent)
            remove(incoming.parent)
        else:
            path = folder / index[etags[-1]] / name
    updated = index | dict.fromkeys([shown, own, *etags[-1:]], path.parent.name)
    if updated != index:
        with entry_draft(folder, "index.json") as draft:
            draft.write_text(json.dumps(updated))
    return path


def _is_intact(file: Path, checksum: Checksum | None) -> bool:
    return file.is_file() and (not checksum or checksum_of(file, checksum[0]) == checksum[1])


def _save(
    url: str,
    entry: Path,
    inner: list[str],
    checksum: Checksum | None,
    is_copied: Callable[[str], bool] = lambda etag: False,
) -> bool:
    """Downloads to a path in the entry. Returns `False` if it need not, given the ETag."""

    def request() -> bool:
        with http.get_uncompressed(url) if http.is_gzip(url) else http.get(url) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            if (etag := response.headers.get("ETag")) and is_copied(f"{etag} {size}"):
                return False
            with entry_draft(entry, *inner) as draft:
                with draft.open("wb") as raw, tqdm.wrapattr(raw, "write", size) as output:
                    for chunk in http.body_of(response, url):
                        output.write(chunk)
                if checksum and (found := checksum_of(draft, checksum[0])) != checksum[1]:
                    raise InputError(
                        f"{hide_secrets(url)} does not match {Setting('checksum')}: it has {found}"
                    )
        return True

    return retried(request, url)


def _update(
    folder: Path, wanted: dict[Path, ListedFile], list_again: Callable[[], dict[Path, ListedFile]]
) -> None:
    for path in sorted((folder / "files").rglob("*"), reverse=True):
        if path.is_file() and path not in wanted:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    record = folder / "copied"
    copied = set((read_memo(record) or "").split())
    stale = {p: f for p, f in wanted.items() if not (p.exists() and _version(p, f) in copied)}
    if not stale:
        return

    def copy(path: Path) -> Path:
        file = stale[path]
        inner = path.relative_to(folder).parts
        with entry_draft(folder, *inner, sync=False) as draft, draft.open("wb") as output:
            shutil.copyfileobj(RangeReader(file), output, min(REQUEST_BYTES, file.size + 1))
        return path

    with entry_draft(folder, "copied", sync=False) as draft:
        draft.write_text("".join(f"{version}\n" for version in copied))
    with ThreadPoolExecutor(THREADS) as pool, open(record, "a") as lines:
        done = pool.map(copy, stale)
        for path in tqdm(done, "Downloading", len(stale), leave=False, delay=2, disable=None):
            if stale[path].tag or stale[path].modified:  # Else a change could not be noticed.
                print(_version(path, stale[path]), file=lines, flush=True)
    # A file that changed after the listing is not the version that its copy is recorded as.
    now = list_again()
    if changes := [path for path, file in stale.items() if now.get(path) != file]:
        remove(*changes)
        raise changed(stale[changes[0]].url)


def _version(copy: Path, file: ListedFile) -> str:
    """The original's time counts beside its tag, as it may have been changed and restored."""
    status = copy.stat()
    listed = [file.url, file.size, file.tag, file.modified]
    return _digest([listed, status.st_size, status.st_mtime_ns])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
