"""Refusals that offer each plausible reading as overrides that can be pasted into a shell."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_collate.errors import InputError

Choice = Mapping[str, Any]  # option of the DataModule -> value
MOST_SHOWN = 8
PATH_OPTIONS = {"train": "path", "val": "val_path", "test": "test_path"}


class Ambiguous(InputError):
    """The data has no single plausible reading. Each of `choices` settles it."""

    def __init__(self, problem: str, choices: Sequence[Choice] = ()) -> None:
        self.problem, self.choices = problem, list(choices)
        super().__init__(problem)

    def __str__(self) -> str:
        return f"{self.problem}. Set {offer(self.choices)}" if self.choices else self.problem


class UnknownColumns(Ambiguous):
    """The wanted columns were not found among `header`. They may be absent."""

    def __init__(self, problem: str, choices: Sequence[Choice] = (), header: Sequence[str] = ()):
        super().__init__(problem, choices)
        self.header = list(header)


def offer(choices: Sequence[Choice]) -> str:
    """
    >>> offer([{"path": "a.csv"}, {"path": ["a.csv", "b.csv"], "header": False}])
    "`datamodule.path=a.csv`, or `'datamodule.path=[a.csv,b.csv]' datamodule.header=false`"
    """
    shown = choices if len(choices) <= MOST_SHOWN else [*choices[: MOST_SHOWN - 1], choices[-1]]
    lines = (" ".join(override(f"datamodule.{k}", v) for k, v in c.items()) for c in shown)
    return ", or ".join(f"`{line}`" for line in lines)


def override(key: str, value: Any) -> str:
    """`key=value`, quoted for Hydra and then for a POSIX shell."""
    return shlex.quote(f"{key}={_for_hydra(value)}")


@contextmanager
def amending_paths(amend: Callable[[Choice], Choice]) -> Iterator[None]:
    """Complete the offered paths with what only the caller knows, such as the other splits."""
    try:
        yield
    except Ambiguous as error:
        error.choices = [amend(c) if "path" in c else c for c in error.choices]
        raise


def _for_hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if value is None or isinstance(value, bool | int):
        return "null" if value is None else str(value).lower()
    text = str(value)
    is_word = re.fullmatch(r"[A-Za-z_/][\w/.+-]*", text, re.ASCII)
    if is_word and text.lower() not in ("null", "true", "false", "nan", "inf"):
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # else it is an interpolation
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + (m[2] and '\\"'), text) + '"'
