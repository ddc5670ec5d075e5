"""The errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A bad mask, option or argument. The message names the cause, and the CLI prints it with no traceback."""


class TooLargeError(InputError):
    """Work that does not fit in memory. The message gives the size that it needs."""


class UnsupportedError(InputError):
    """A kernel found, while preparing, that it cannot compute this problem. In a benchmark that is a skipped row."""


class EmptyMaskError(InputError):
    """A mask that is well formed but has no entries."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Start the message of any InputError from the block with the file or pattern that it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__
