"""Imports of the packages that only an extra installs."""

import importlib
from typing import Any

from lightning_collate.errors import InputError


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "language models need the transformers extra: in the checkout, run "
            "pip install '.[transformers]'"
        ) from error
    return transformers


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the {extra} extra: in the checkout, run pip install '.[{extra}]'"
        ) from error
