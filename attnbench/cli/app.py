"""The `attnbench` command: what holds for every subcommand."""

import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from attnbench.errors import InputError
from attnbench.platforms import require_posix
from attnbench.printable import printable


class _PrintableStream:
    """Whatever a command or a library prints, no user's text reaches the terminal as a control character."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write("\n".join(map(printable, text.split("\n"))))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with redirect_stdout(_PrintableStream(sys.stdout)), redirect_stderr(_PrintableStream(sys.stderr)):  # type: ignore[type-var]
        try:
            require_posix()
            from attnbench.cli.commands import app

            app(prog_name="attnbench")
        except (InputError, OSError, MemoryError) as error:
            print(f"attnbench: {_message(error)}", file=sys.stderr)
            sys.exit(2)


def _message(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename is not None:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error)
