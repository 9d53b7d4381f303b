"""How wide an axis is padded: the one rule that the kernels and the token budget share."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from lightning_collate.errors import InputError


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


class WidthRule(NamedTuple):
    """Cut to `max_length`, then round up to a `multiple`, or to the next of the `widths`."""

    multiple: int = 1
    widths: tuple[int, ...] | None = None
    max_length: int | None = None

    @classmethod
    def checked(cls, multiple: Any = 1, widths: Any = None, max_length: Any = None) -> "WidthRule":
        multiple = positive_int("multiple", multiple)
        if max_length is not None:
            max_length = positive_int("max_length", max_length)
        if widths is None:
            return cls(multiple, None, max_length)
        given = widths if isinstance(widths, Iterable) else [widths]
        allowed = sorted({positive_int("each width", width) for width in given})
        if not allowed:
            raise InputError("widths is empty. List the allowed widths, or leave it out.")
        if any(width % multiple for width in allowed):
            raise InputError(f"widths {allowed} are not all multiples of {multiple}. Give one.")
        return cls(multiple, tuple(allowed), max_length)

    def cut(self, lengths: Any) -> Any:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def fits(self, lengths: Any) -> Any:
        return self.cut(lengths) <= (np.inf if self.widths is None else self.widths[-1])

    def allocated(self, lengths: Any) -> Any:
        """The width for a raw length, or for each of an array of them."""
        kept = self.cut(lengths)
        if self.widths is None:
            return (kept + self.multiple - 1) // self.multiple * self.multiple
        if not np.all(self.fits(lengths)):
            raise InputError(f"a sample has {self.overflow(np.max(lengths))}")
        return np.asarray(self.widths)[np.searchsorted(self.widths, kept)]

    def overflow(self, length: int) -> str:
        return (
            f"length {length}, beyond the largest allowed width, {max(self.widths or [0])}. "
            "Allow a larger width, or truncate with max_length=."
        )
