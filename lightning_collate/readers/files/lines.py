"""The one place where bytes become text: lines, whole documents and JSON."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import limits
from lightning_collate.readers.limits import MAX_DOCUMENT_CHARACTERS, MAX_JSON_DEPTH
from lightning_collate.readers.records import Location
from lightning_collate.readers.refusals import explained

CHUNK_CHARACTERS = 2**18
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# Each of these raises if the file ends early.
UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def plain(path: Path) -> Path:
    """The path without a final `.gz`, `.zst` or the like."""
    return path.with_suffix("") if path.suffix.lower() in UNPACKERS else path


def suffix_of(path: Path) -> str:
    return plain(path).suffix.lower()


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    unpack = UNPACKERS.get(path.suffix.lower())
    try:
        with (
            explained(f"{path} cannot be read", *DAMAGE),
            open(path, "rb") as raw,
            io.TextIOWrapper(unpack(raw) if unpack else raw, encoding, newline="") as file,
        ):
            allowed, total = limits.unpacked_limit(path.stat().st_size), 0
            while chunk := file.read(CHUNK_CHARACTERS):
                # UTF-16 with no byte-order mark is often valid UTF-8, with NUL between letters.
                if not total and chunk.count("\0") * 10 > len(chunk):
                    raise UnicodeError
                yield chunk if total else chunk.removeprefix("\ufeff")
                total += len(chunk)
                if unpack and total > allowed:
                    raise InputError(f"{path} unpacks past the limit of {allowed:,} bytes")
    except LookupError:
        raise InputError(f"{Setting('encoding', encoding)} is not a known encoding") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text; state its encoding, "
            f"such as {Setting('encoding', 'cp1252')} or {Setting('encoding', 'utf-16')}"
        ) from None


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


def placed_lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Every line, stripped, with its location, such as `a.txt:12`."""
    file, numbered = str(path), enumerate(read_lines(path, encoding), 1)
    return ((line.strip(), Location(file, number)) for number, line in numbered)


def most_lines(path: Path, encoding: str, test: Callable[[str], object]) -> bool:
    """Whether more than half of the first lines, stripped, pass the test."""
    lines = first_lines(path, encoding)
    return sum(bool(test(line.strip())) for line in lines) * 2 > len(lines)


def first_lines(path: Path, encoding: str, count: int = 50) -> list[str]:
    """The first lines that are not blank."""
    return list(islice(filter(str.strip, read_lines(path, encoding)), count))


def read_whole(path: Path, encoding: str, limit: int) -> str:
    too_long = InputError(f"{path} is longer than the limit of {limit:,} characters")
    if path.is_file() and path.stat().st_size > limit:  # Reading up to the limit would take long.
        raise too_long
    chunks, size = [], 0
    for chunk in _chunks(path, encoding):
        size += len(chunk)
        if size > limit:
            raise too_long
        chunks.append(chunk)
    return "".join(chunks)


def parse_json(text: str, where: str, decoder: json.JSONDecoder) -> Any:
    too_deep = f"{where}: JSON is nested past the limit of {MAX_JSON_DEPTH} levels"
    try:
        value = decoder.decode(text)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{where}: not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _is_too_deep(value):
        raise InputError(too_deep)
    return value


def read_json(path: Path, encoding: str, decoder: json.JSONDecoder) -> Any:
    return parse_json(read_whole(path, encoding, MAX_DOCUMENT_CHARACTERS), str(path), decoder)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in (dict, list)
        ]
    return bool(level)
