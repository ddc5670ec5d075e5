"""Files of results: JSON Lines, which grow, and JSON lists."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from attnbench.errors import InputError
from attnbench.results.record import FIELDS, SCHEMA, STATUSES, Result

_OPENING = b'{"schema": '


def read_results(path: str | Path) -> Iterator[Result]:
    """The results of a .jsonl or .json file. A line that a killed writer left unfinished is passed over."""
    with open(path, encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            text, place = line.strip("\0 \t\r\n"), f"{path}, line {number}"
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
                    if not _OPENING.startswith(text.encode()[: len(_OPENING)]):
                        raise InputError(f"{place}: not an attnbench result, which is one line of JSON") from None


def _checked(item: object, place: str) -> Result:
    if not isinstance(item, dict) or "schema" not in item or item.get("status") not in STATUSES:
        raise InputError(f"{place}: not an attnbench result, which has a schema and a status")
    if item["schema"] != SCHEMA:
        raise InputError(f"{place}: a result of schema {item['schema']}, and this attnbench reads schema {SCHEMA}")
    return dict.fromkeys(FIELDS) | item


@contextmanager
def appending(path: Path) -> Iterator[Callable[[Result], None]]:
    """Yield a function that adds a result to a .jsonl file at once. Nothing that is there is ever changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        if os.pread(file.fileno(), 1, 0) == b"[":
            raise InputError(f"{path} holds a JSON list, which cannot be added to; name another file")

        def append(result: Result) -> None:
            line = json.dumps(result, allow_nan=False).encode() + b"\n"
            fcntl.lockf(file, fcntl.LOCK_EX)  # the shards of a sweep may share a file
            try:
                size = os.fstat(file.fileno()).st_size
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    line = b"\n" + line
                while line:
                    line = line[file.write(line) :]
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN)

        yield append
