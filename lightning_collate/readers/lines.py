"""The one place where bytes become text."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from lightning_collate.errors import InputError
from lightning_collate.readers import limits

CHUNK_CHARACTERS = 2**18


def plain(path: Path) -> Path:
    """The path without a final `.gz`."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def suffix_of(path: Path) -> str:
    return plain(path).suffix.lower()


def _open(path: Path, encoding: str) -> IO[str]:
    if plain(path) == path:
        return open(path, encoding=encoding, newline="")
    return gzip.open(path, "rt", encoding=encoding, newline="")


@contextmanager
def _explained(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except LookupError:
        raise InputError(f"datamodule.encoding={encoding} is not a known encoding") from None
    except UnicodeError:
        raise _wrong_encoding(path, encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _wrong_encoding(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not {encoding} text; state its encoding, "
        "such as datamodule.encoding=cp1252 or datamodule.encoding=utf-16"
    )


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    with _explained(path, encoding), _open(path, encoding) as file:
        allowed = limits.unpacked_limit(path.stat().st_size) if plain(path) != path else None
        total = 0
        while chunk := file.read(CHUNK_CHARACTERS):
            # UTF-16 without a byte-order mark is often valid UTF-8, with NUL between the letters.
            if not total and chunk.count("\0") * 10 > len(chunk):
                raise _wrong_encoding(path, encoding)
            yield chunk if total else chunk.removeprefix("\ufeff")
            total += len(chunk)
            if allowed is not None and total > allowed:
                raise InputError(f"{path} unpacks past the limit of {allowed:,} bytes")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Every line, without its end. A lone CR ends lines only in a file that has no LF."""
    end, rest, count = "", "", 0
    for chunk in _chunks(path, encoding):
        text = rest + chunk
        end = end or ("\n" if "\n" in text else "\r" if "\r" in text[:-1] else "")
        *lines, rest = text.split(end or "\n")
        if len(lines[0] if lines else rest) > limits.MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}:{count + 1}: the line is longer than the limit of "
                f"{limits.MAX_LINE_CHARACTERS:,} characters"
            )
        count += len(lines)
        yield from ([line.rstrip("\r") for line in lines] if "\r" in text else lines)
    if rest:
        yield rest.rstrip("\r")


def first_lines(path: Path, encoding: str, count: int = 50) -> list[str]:
    """The first lines that are not blank."""
    return list(islice(filter(str.strip, read_lines(path, encoding)), count))


def read_whole(path: Path, encoding: str, limit: int) -> str:
    chunks, size = [], 0
    for chunk in _chunks(path, encoding):
        size += len(chunk)
        if size > limit:
            raise InputError(f"{path} is longer than the limit of {limit:,} characters")
        chunks.append(chunk)
    return "".join(chunks)
