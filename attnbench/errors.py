"""The errors that users are meant to read."""


class InputError(ValueError):
    """A bad mask, option or argument. The message names the cause, and the CLI prints it with no traceback."""


class TooLargeError(InputError):
    """Work that does not fit in memory. The message gives the size that it needs."""


class EmptyMaskError(InputError):
    """A mask that is well formed but has no entries."""
