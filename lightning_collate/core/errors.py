"""Errors that say which field and which sample."""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from lightning_collate.errors import InputError

MAX_DEPTH = 64

_sample_names: ContextVar[Any] = ContextVar("sample_names", default=None)


class CollateError(InputError):
    """Samples that cannot be batched. The message names the field, the sample and the fix.

    It is an `InputError`, and so a `ValueError`.

    Examples:
        >>> from lightning_collate import collate
        >>> try:
        ...     collate([{"x": 1}, {"x": None}])
        ... except CollateError as error:
        ...     print(error)
        field 'x': sample 1 is None. Give it a value, or wrap the field in keep().
    """


class naming_samples:
    """Inside, errors call the sample at batch position `i` by its dataset index `names[i]`.

    `names` may also be a function from the position to a whole name. This is entered for every
    batch, and a class takes a third of the time of `contextmanager`.
    """

    __slots__ = ("_names", "_token")

    def __init__(self, names: Any) -> None:
        self._names = names

    def __enter__(self) -> None:
        self._token = _sample_names.set(self._names)

    def __exit__(self, *_: object) -> None:
        _sample_names.reset(self._token)


def naming_rows(rows: Sequence[int]) -> naming_samples:
    """Inside, errors name the sample at position `i` as they did the one at `rows[i]`."""
    outer = _sample_names.get()

    def name(position: int) -> str:
        with naming_samples(outer):
            return Field("", rows).sample(position)

    return naming_samples(name)


@dataclass(slots=True)
class Field:
    """Where a list of values comes from: its path, and each value's position in the batch."""

    path: str
    positions: Sequence[int]
    depth: int = 0

    @classmethod
    def of(cls, batch: Sequence[Any]) -> "Field":
        """The whole sample, in a batch that must not be empty."""
        if (count := len(batch)) == 0:
            raise CollateError("the batch is empty. Collating needs at least one sample.")
        return cls("", range(count))

    def child(self, key: object) -> "Field":
        if self.depth >= MAX_DEPTH:
            raise self.too_deep(0)
        path = f"{self.path}.{key}" if self.path else str(key)
        return Field(path, self.positions, self.depth + 1)

    def sample(self, row: int) -> str:
        position = self.positions[row]
        names = _sample_names.get()
        # A user's collate function may pass on more samples than it was given.
        with suppress(IndexError):
            if callable(names):
                return names(position)
            if names is not None:
                return f"sample {names[position]} of the dataset"
        return f"sample {position}"

    def error(self, message: str) -> CollateError:
        path = self.path if len(self.path) < 100 else f"{self.path[:60]}..."
        return CollateError(f"field '{path}': {message}" if path else message)

    def is_none(self, row: int) -> CollateError:
        advice = "Give it a value, or wrap the field in keep()."
        if not self.path:
            advice = "To leave such samples out, use Collator(..., skip_none=True)."
        return self.error(f"{self.sample(row)} is None. {advice}")

    def too_deep(self, row: int) -> CollateError:
        return self.error(
            f"{self.sample(row)} nests deeper than {MAX_DEPTH} levels, or contains itself (a "
            "cycle). Flatten it."
        )
