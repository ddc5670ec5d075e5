"""The Deep Learning Matrix Collection's format: `rows, cols, nnz`, then row offsets, then zero-based columns."""

import re
from typing import IO, Any, TextIO

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.files.lines import LONGEST_LINE, read_line
from attnbench.masks.mask import ROW_BYTES, Mask, checked_shape
from attnbench.memory import require_memory
from attnbench.stages import stage

_NUMBERS_AT_ONCE = 1 << 16
_WIDEST_NUMBER = 16  # characters, with what follows it


def read_smtx(text: TextIO) -> Mask:
    first = _next_line(text, LONGEST_LINE)
    if not (sizes := re.fullmatch(r"[,\s]+".join(["([0-9]{1,30})"] * 3) + r"[,\s]*", first)):
        raise InputError(f"the first line should be `rows, cols, nnz`, not {first[:60]!r}")
    m, n, count = map(int, sizes.groups())
    require_memory(ROW_BYTES * m + 40 * count, f"a {m:,} x {n:,} matrix of {count:,} entries")
    shape = checked_shape((m, n))
    offsets = _numbers(_next_line(text, _room_for(m + 1)), m + 1, "row offsets")
    columns = text.read(_room_for(count))
    if text.read(1):
        raise InputError(f"it goes on far beyond the {count:,} columns that its first line calls for")
    keys = _numbers(columns.replace("\n", " "), count, "columns")
    if offsets[0] != 0 or offsets[-1] != count:
        raise InputError(f"the row offsets should go from 0 to {count}, not from {offsets[0]} to {offsets[-1]}")
    if len(back := np.flatnonzero(offsets[1:] < offsets[:-1])):
        raise InputError(f"the row offsets go back, from {offsets[back[0]]} to {offsets[back[0] + 1]}")
    if len(outside := keys[(keys < 0) | (keys >= n)]):
        raise InputError(f"column {outside[0]} lies outside the matrix: columns count from 0, and the last is {n - 1}")
    with stage("build"):
        return Mask.from_csr(shape, offsets, keys)


def write_smtx(mask: Mask, file: IO[bytes]) -> None:
    file.write(f"{mask.shape[0]}, {mask.shape[1]}, {mask.nnz}\n".encode())
    for numbers in mask.csr():
        for first in range(0, len(numbers), _NUMBERS_AT_ONCE):
            file.write(f"{' '.join(map(str, numbers[first : first + _NUMBERS_AT_ONCE].tolist()))} ".encode())
        file.write(b"\n")


def _room_for(numbers: int) -> int:
    return LONGEST_LINE + _WIDEST_NUMBER * numbers


def _next_line(text: TextIO, longest: int) -> str:
    """The next that is not blank."""
    return next(filter(None, map(str.strip, iter(lambda: read_line(text, longest), ""))), "")


def _numbers(line: str, count: int, what: str) -> NDArray[Any]:
    line = line.replace(",", " ").strip()
    if line.encode().translate(None, b"0123456789 \t"):
        word = next((word for word in re.split("[ \t]+", line) if not re.fullmatch("[0-9]+", word)), "")
        raise InputError(f"the {what} should be whole numbers from 0 up, not {word[:20]!r}")
    numbers = np.fromstring(line, np.int64, sep=" ")
    if len(numbers) != count:
        cause = "; the file seems to be cut off" if len(numbers) < count else ""
        raise InputError(f"there are {len(numbers):,} {what}, and the first line calls for {count:,}{cause}")
    return numbers
