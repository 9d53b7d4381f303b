"""Imports of the packages that only an extra installs."""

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
