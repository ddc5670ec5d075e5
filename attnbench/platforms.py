"""Where attnbench runs."""

import sys

from attnbench.errors import InputError


def require_posix() -> None:
    """Call this before any import that Windows would fail on."""
    if sys.platform == "win32":
        raise InputError("this needs Linux or macOS. On Windows, install attnbench inside WSL (`wsl --install`)")
