"""Text files of numbers, read in bounded memory whatever the length of their lines."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from decimal import Decimal
from typing import NamedTuple, TextIO, TypeVar

import numpy as np

from attnbench.cores import default_threads
from attnbench.errors import InputError

T = TypeVar("T")
LONGEST_LINE = 1 << 20
_CHUNK = 1 << 19
_MOST_THREADS = 4  # more would only wait for the GIL
_NUMBER = re.compile(r"(?i)[-+]?((\d+(\.\d*)?|\.\d+)([ed][-+]?\d{1,9})?|inf(inity)?|nan)", re.ASCII)


class Chunk(NamedTuple):
    content: bytes  # whole lines
    first_line: int
    ends_file_midline: bool  # the last newline is ours

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.content.decode().split("\n")[:-1], self.first_line)


def read_line(text: TextIO, longest: int = LONGEST_LINE) -> str:
    line = text.readline(longest + 1)
    if len(line) > longest:
        raise InputError(f"it has a line of over {longest:,} characters, starting {line[:20]!r}")
    return line


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    return enumerate(iter(lambda: read_line(text), ""), 1)


def chunks(text: TextIO, first_line: int, comment: re.Pattern[bytes], marks: bytes, start: str = "") -> Iterator[Chunk]:
    """`start` and the rest of the text, without comments. A comment holds one of the characters of `marks`."""
    while content := (start + text.read(_CHUNK) + read_line(text)).encode():
        if b"\0" in content:
            raise InputError("the file holds NUL bytes: it is damaged, or was not completely written")
        if any(mark in content for mark in marks):
            content = comment.sub(b"", content)
        is_cut = not content.endswith(b"\n")
        yield Chunk(content + b"\n" if is_cut else content, first_line, is_cut)
        first_line += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        start = ""


def in_threads(work: Callable[[Chunk], T], chunks: Iterator[Chunk]) -> Iterator[T]:
    """`map`, which works on the next few chunks meanwhile."""
    threads = min(default_threads(), _MOST_THREADS)
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            running.append(pool.submit(work, chunk))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def read_value(word: str) -> float:
    """Fortran writes D for an exponent's E."""
    if not is_number(word):
        raise InputError(f"{word[:30]!r} is not a number")
    return float(word.lower().replace("d", "e"))


def read_index(word: str) -> int:
    """A whole number, however it is written: R writes 100000 as 1e+05, and numpy.savetxt 2 as 2.000e+00."""
    if len(word) < 30 and word.isascii() and word.isdigit():
        return int(word)
    number = Decimal(word.lower().replace("d", "e")) if is_number(word) else Decimal("nan")
    if not number.is_finite() or number != number.to_integral_value() or number < 0:
        raise InputError(f"{word[:30]!r} is not a whole number from 0 up")
    if number >= 10**30:
        raise InputError(f"{word[:30]!r} is too large")
    _, digits, exponent = number.as_tuple()
    if int(exponent) > 0 and len(digits) > 2:  # as %g writes 1234567
        raise InputError(f"{word!r} may have lost its last digits: write the file again with whole numbers")
    return int(number)
