"""The error that a user can fix, and the checks of options that raise it."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class InputError(ValueError):
    """Bad data or a bad option. The message names the place and the fix, and needs no traceback.

    >>> from lightning_collate import BatchPlan
    >>> BatchPlan([3, 5], batch_size=0)
    Traceback (most recent call last):
    lightning_collate.errors.InputError: batch_size must be a whole number of 1 or more, not 0
    """


def require_count(least: int = 1, **options: object) -> None:
    """Each option is `None` or a whole number of at least `least`."""
    for name, value in options.items():
        is_count = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (is_count and int(value) >= least):  # type: ignore[call-overload]
            raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""
