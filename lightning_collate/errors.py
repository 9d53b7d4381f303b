"""The error that a user can fix, and how its message names the option that fixes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral
from typing import Any, NamedTuple


class InputError(ValueError):
    """Bad data or a bad option. The message names the place and the fix, and needs no traceback.

    >>> from lightning_collate import BatchPlan
    >>> BatchPlan([3, 5], batch_size=0)
    Traceback (most recent call last):
    lightning_collate.errors.InputError: batch_size must be a whole number of 1 or more, not 0
    """


class Setting(NamedTuple):
    """An option in a message, with a value to give it if there is one to advise.

    As text it is a Python keyword, unless the command line has said how to spell it.

    >>> f"set {Setting('class_names', ['a', 'b'])}, or raise {Setting('lr', of='model')}"
    "set class_names=['a', 'b'], or raise lr"
    """

    name: str
    value: Any = ...
    of: str = "datamodule"

    def __str__(self) -> str:
        return _spellings[-1](self)


class NoEffectWarning(UserWarning):
    """An option does nothing here. The command line refuses one that the user has typed."""

    def __init__(self, setting: Setting, reason: str) -> None:
        super().__init__(setting, reason)
        self.setting, self.reason = setting, reason

    def __str__(self) -> str:
        return f"{self.setting} has no effect {self.reason}"


class FillerBatchWarning(UserWarning):
    """Some rank gets a filler batch, which a model must leave out of its scores."""


def _as_keyword(setting: Setting) -> str:
    return setting.name if setting.value is ... else f"{setting.name}={setting.value!r}"


_spellings: list[Callable[[Setting], str]] = [_as_keyword]


def spelt_together(settings: Iterable[Setting]) -> str:
    """Options that are to be given at once, as keywords or as a command line."""
    return (", " if _spellings[-1] is _as_keyword else " ").join(map(str, settings))


@contextmanager
def settings_spelt_by(spell: Callable[[Setting], str]) -> Iterator[None]:
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()


def require_count(least: int = 1, **options: object) -> None:
    """Each option is `None` or a whole number of at least `least`."""
    for name, value in options.items():
        is_count = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (is_count and int(value) >= least):  # type: ignore[call-overload]
            raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def require_choice(choices: Sequence[str], **options: object) -> None:
    """Each option is `None` or one of the `choices`."""
    for name, value in options.items():
        if value is not None and value not in choices:
            raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""
