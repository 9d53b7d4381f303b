"""Turn a library's exceptions into one-line errors, and skip corrupt files on request."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_collate.errors import InputError
from lightning_collate.readers.records import Notes, ReadOptions


@contextmanager
def explained(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise an exception of these kinds as an `InputError`: the message, then its reason."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{message}: {' '.join(str(error).split())}") from None


@contextmanager
def skippable(where: object, options: ReadOptions, notes: Notes) -> Iterator[None]:
    """Count an `InputError` as one dropped file if `skip_corrupt` is set, else name that option."""
    try:
        yield
    except InputError as fault:
        if not options.skip_corrupt:
            raise InputError(f"{fault}; datamodule.skip_corrupt=true skips such files") from None
        notes.drop("corrupt or missing file", str(where))
