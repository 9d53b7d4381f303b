"""Errors about data: refusals that offer each reading, and a library's errors in one line."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_collate.errors import InputError, Setting
from lightning_collate.files import hide_secrets
from lightning_collate.readers.records import Dropped, Notes, ReadOptions, Remark

Choice = Mapping[str, Any]  # option of the DataModule -> value
MOST_SHOWN = 8
PATH_OPTIONS = {"train": "path", "val": "val_path", "test": "test_path"}


class Ambiguous(InputError):
    """The data has no single plausible reading. Each of `choices` settles it."""

    def __init__(self, problem: str, choices: Sequence[Choice] = ()) -> None:
        self.problem, self.choices = problem, list(choices)
        super().__init__(problem)

    def __str__(self) -> str:
        return str(self.as_remark())

    def as_remark(self) -> Remark:
        if not self.choices:
            return Remark(self.problem)
        return Remark(self.problem, ". Set ", offer(self.choices))


class UnknownColumns(Ambiguous):
    """The wanted columns were not found among `header`. They may be absent."""

    def __init__(self, problem: str, choices: Sequence[Choice] = (), header: Sequence[str] = ()):
        super().__init__(problem, choices)
        self.header = list(header)


def offer(choices: Sequence[Choice]) -> Remark:
    """Each choice as options that can be pasted.

    >>> offer([{"path": "a.csv"}, {"header": False}])
    "`path='a.csv'`, or `header=False`"
    """
    shown = choices if len(choices) <= MOST_SHOWN else [*choices[: MOST_SHOWN - 1], choices[-1]]
    parts: list[Any] = []
    for choice in shown:
        settings = [Setting(name, _plain(value)) for name, value in choice.items()]
        parts += [", or `" if parts else "`", settings, "`"]
    return Remark(*parts)


def offer_prediction(inputs: Any) -> Remark:
    settings = [Setting("mode", "predict", of=""), Setting("input", _plain(inputs), of="")]
    return Remark("To predict on this unlabelled data, use `", settings, "`")


def refuse(fault: str) -> None:
    """For what is known to make scores meaningless. With `data_checks=warn`, `warn` is called."""
    raise Ambiguous(f"{fault}. It can run all the same", [{"data_checks": "warn"}])


def warn(fault: str) -> None:
    warnings.warn(fault, stacklevel=2)


@contextmanager
def amending_paths(amend: Callable[[Choice], Choice]) -> Iterator[None]:
    """Complete the offered paths with what only the caller knows, such as the other splits."""
    try:
        yield
    except Ambiguous as error:
        error.choices = [amend(c) if "path" in c else c for c in error.choices]
        raise


@contextmanager
def explained(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise an exception of these kinds as an `InputError`: the message, then its reason."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(hide_secrets(f"{message}: {' '.join(str(error).split())}")) from None


@contextmanager
def skippable(where: object, options: ReadOptions, notes: Notes) -> Iterator[None]:
    """Count an `InputError` as one dropped file if `skip_corrupt` is set, else name that option."""
    try:
        yield
    except InputError as fault:
        if not options.skip_corrupt:
            raise InputError(f"{fault}; {Setting('skip_corrupt', True)} skips such files") from None
        notes.drop(Dropped.CORRUPT_FILE, str(where))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value
