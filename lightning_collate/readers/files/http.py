"""Files over HTTP: their size, version and parts, also from a server that compresses."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from lightning_collate import files
from lightning_collate.errors import InputError

MOST_BYTES_WITHOUT_RANGES = 64 * 2**20


def get(url: str, **headers: str) -> Any:
    """The response, whose body has yet to be read. An error status raises."""
    import requests

    response = requests.get(url, headers=headers, stream=True, timeout=files.TIMEOUT_SECONDS)
    if not response.ok:
        response.close()
    response.raise_for_status()
    return response


def get_uncompressed(url: str, **headers: str) -> Any:
    return get(url, **{"Accept-Encoding": "identity"}, **headers)


def body_of(response: Any, url: str) -> Iterator[bytes]:
    """For a `.gz` file, `Content-Encoding` describes the file and not the way that it was sent."""
    return response.raw.stream(2**16, decode_content=not is_gzip(url))


def is_gzip(url: str) -> bool:
    return urlsplit(url).path.lower().endswith((".gz", ".tgz"))


def info(url: str) -> dict[str, Any]:
    """As fsspec's `info` gives it. A signed URL may allow no HEAD request, so this is a GET."""
    with get_uncompressed(url) as response:
        headers, size = response.headers, response.headers.get("Content-Length")
        is_stated = str(size).isdecimal() and not _is_compressed(response, url)
    found = {key: headers.get(key) for key in ("ETag", "Last-Modified")}
    _whole.cache_clear()  # The file may have changed.
    if not is_stated:
        size = len(_whole(url))
    return found | {"name": url, "type": "file", "size": int(size)}


def read_range(url: str, start: int, stop: int) -> bytes:
    with get_uncompressed(url, Range=f"bytes={start}-{stop - 1}") as response:
        if response.status_code == 206 and not _is_compressed(response, url):
            return b"".join(body_of(response, url))
    return _whole(url)[start:stop]


@lru_cache(maxsize=1)
def _whole(url: str) -> bytes:
    content = bytearray()
    with get_uncompressed(url) as response:
        for chunk in body_of(response, url):
            content += chunk
            if len(content) > MOST_BYTES_WITHOUT_RANGES:
                shown = files.hide_secrets(url)
                raise InputError(f"the server of {shown} cannot send a part of a file")
    return bytes(content)


def _is_compressed(response: Any, url: str) -> bool:
    return response.headers.get("Content-Encoding", "identity") != "identity" and not is_gzip(url)
