"""JSON with a bound on nesting and errors that name the place."""

import json
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.limits import MAX_DOCUMENT_CHARACTERS, MAX_JSON_DEPTH
from lightning_collate.readers.lines import read_whole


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
