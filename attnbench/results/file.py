"""Files of results: JSON Lines, which grow, and JSON lists."""

import fcntl
import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from attnbench.errors import InputError
from attnbench.results.record import SCHEMA, STATUSES, Result, completed

_BLANK = "\0 \t\r\n"
_START = '{"schema":'  # of every result that attnbench writes


def read_results(path: str | Path) -> Iterator[Result]:
    """The results of a .jsonl or .json file. A line that a killed writer left unfinished is passed over."""
    with open(path, encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            text, place = line.strip(_BLANK), f"{path}, line {number}"
            if text.startswith("["):
                try:
                    listed = json.loads(line + lines.read())
                except json.JSONDecodeError as error:
                    raise InputError(f"{path}: not a JSON list of results: {error}") from None
                yield from (_checked(item, f"{path}, result {index}") for index, item in enumerate(listed, 1))
            elif text:
                try:
                    yield _checked(json.loads(text), place)
                except json.JSONDecodeError:
                    if not _is_cut_off(text):
                        raise InputError(f"{place}: not an attnbench result, which is one line of JSON") from None


def _checked(item: object, place: str) -> Result:
    if not isinstance(item, dict) or "schema" not in item or item.get("status") not in STATUSES:
        raise InputError(f"{place}: not an attnbench result, which has a schema and a status")
    if item["schema"] != SCHEMA:
        raise InputError(f"{place}: a result of schema {item['schema']}, and this attnbench reads schema {SCHEMA}")
    return completed(item)


def _is_cut_off(line: str) -> bool:
    """Whether this is the start of one result, and no more. A crash of the machine may leave NULs in its place."""
    text = line.strip(_BLANK)
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError:
        return _START.startswith(text) or (text.startswith(_START) and text.count('"schema":') == 1)
    return False


@contextmanager
def appending(path: Path) -> Iterator[Callable[[Result], None]]:
    """Yield a function that adds a result to a .jsonl file at once. No result that is there is ever changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        if os.pread(file.fileno(), 64, 0).decode("utf-8-sig", "replace").lstrip(_BLANK).startswith("["):
            raise InputError(f"{path} holds a JSON list, which cannot be added to; name another file")
        next(read_results(path), None)  # refuses a file of any other kind

        def append(line: bytes) -> None:
            try:
                _append(file, line)
            except OSError as error:
                raise InputError(f"{path} cannot be written: {error.strerror}") from None

        append(b"")
        yield lambda result: append(json.dumps(result, allow_nan=False).encode() + b"\n")


def _append(file: FileIO, line: bytes) -> None:
    """First drop a last line that was cut off, or end a whole one, so that every line is JSON."""
    with _locking(file) as locked:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            with open(file.fileno(), "rb", closefd=False) as lines:  # closing another would drop the lock
                lines.seek(0)
                last = deque(lines, 1)[0]
            if locked and _is_cut_off(last.decode(errors="replace")):  # with no lock, its writer may be at work
                file.truncate(size - len(last))
            else:
                line = b"\n" + line
        while line:
            line = line[file.write(line) :]


@contextmanager
def _locking(file: FileIO) -> Iterator[bool]:
    """The shards of a sweep may share a file. Yields False on a filesystem without locks, as Lustre often is."""
    with ExitStack() as stack:
        locked = False
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX)
            stack.callback(fcntl.lockf, file, fcntl.LOCK_UN)
            locked = True
        yield locked
