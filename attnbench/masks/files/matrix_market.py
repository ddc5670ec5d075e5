"""Matrix Market files. SciPy parses the numbers; the header, the symmetry and the messages are ours."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.arrays import Reading, from_stored
from attnbench.masks.mask import Mask, checked_shape
from attnbench.memory import require_memory
from attnbench.stages import stage

# Each field's numbers an entry. Integers are read as reals, for SciPy would take an integer file's 0.5 for 0.
_FIELDS = {"pattern": 0, "real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_EXAMPLE = "%%MatrixMarket matrix coordinate pattern general"
_BANNER = re.compile(r"(?i)%+\s*MatrixMarket\s+(matrix|vector)\b(.*)")
_LATEST_BANNER_LINE = 1000
_CHUNK = 1 << 18


class _Header(NamedTuple):
    is_array: bool
    values: int  # numbers an entry, after its indices
    symmetry: str
    shape: tuple[int, int]
    entries: int  # lines in the body
    line: int  # the size line's number


def read_matrix_market(text: TextIO, reading: Reading) -> Mask:
    header = _read_header(text)
    parsed = _parse_body(text, header)
    with stage("build"):
        rows, keys, values = _nonzeros(parsed.ravel(), header) if header.is_array else (*parsed.coords, parsed.data)
        del parsed  # the values are its largest part
        if not reading.keep_values or not header.values:
            values = values != 0
        if header.symmetry != "general":
            mirrored = rows != keys
            sign = -1 if header.symmetry == "skew-symmetric" and values.dtype != bool else True
            rows, keys = np.concatenate((rows, keys[mirrored])), np.concatenate((keys, rows[mirrored]))
            values = np.concatenate((values, sign * values[mirrored]))
        return from_stored(header.shape, rows, keys, values, reading)


def _read_header(text: TextIO) -> _Header:
    lines = ((number, line.strip()) for number, line in enumerate(iter(text.readline, ""), 1))
    banner = next(filter(None, (_BANNER.match(line) for _, line in islice(lines, _LATEST_BANNER_LINE))), None)
    if not banner:
        raise InputError(f"it does not begin with a Matrix Market banner, such as `{_EXAMPLE}`")
    if banner[1].lower() == "vector":
        raise InputError("it holds a vector, and a mask is a matrix")
    layout, field, symmetry = [*banner[2].lower().split(), "", "", ""][:3]
    for word, known in ((layout, ("coordinate", "array")), (field, _FIELDS), (symmetry, _SYMMETRIES)):
        if word not in known:
            raise InputError(
                f"the banner has {repr(word) if word else 'nothing'} in place of one of {', '.join(known)}"
            )
    is_array = layout == "array"
    if is_array and field == "pattern":
        raise InputError("the banner says `array pattern`, but an array needs values")

    number, line = next(((number, line) for number, line in lines if line and line[0] != "%"), (0, ""))
    if not number:
        raise InputError("the file is cut off: it ends before its size line")
    sizes = line.partition("%")[0].split()
    if len(sizes) != 3 - is_array or not all(re.fullmatch("[0-9]{1,30}", size) for size in sizes):
        expected = "rows and columns" if is_array else "rows, columns and entries"
        raise InputError(f"line {number} should be the size line, with the counts of {expected}, not {line[:60]!r}")
    m, n, *count = map(int, sizes)
    if symmetry != "general" and m != n:
        raise InputError(f"a {symmetry} matrix is square, but line {number} says {m:,} x {n:,}")
    triangle = n * (n - 1 if symmetry == "skew-symmetric" else n + 1) // 2
    entries = count[0] if count else m * n if symmetry == "general" else triangle
    each = 8 * max(_FIELDS[field], 1) + (4 if is_array else 28 if symmetry == "general" else 56)
    require_memory(24 * m + each * entries, f"a {m:,} x {n:,} matrix of {entries:,} entries (line {number})")
    return _Header(is_array, _FIELDS[field], symmetry, checked_shape((m, n)), entries, number)


class _Feed(io.RawIOBase):
    """The file as `mmread` can take it. A NUL, or a last line with no newline, would kill the process.

    It always reads as a general matrix, since SciPy does not notice a symmetric array that is cut off.
    """

    def __init__(self, text: TextIO, header: _Header) -> None:
        self.failure: BaseException | None = None
        self._chunks = self._tidied(text, header)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        try:
            self._chunk = io.BytesIO(_without_plus_signs(next(self._chunks, "").encode()))
        except BaseException as error:  # it must not unwind through the parser's threads
            self.failure = error
        return self._chunk.readinto(buffer)

    @staticmethod
    def _tidied(text: TextIO, header: _Header) -> Iterator[str]:
        field = ("pattern", "real", "complex")[header.values]
        yield f"%%MatrixMarket matrix {'array' if header.is_array else 'coordinate'} {field} general\n"
        yield "%\n" * (header.line - 2) + (
            f"{header.entries} 1\n" if header.is_array else f"{header.shape[0]} {header.shape[1]} {header.entries}\n"
        )
        while chunk := text.read(_CHUNK) + text.readline():
            if "%" in chunk:
                chunk = re.sub("%.*", "", chunk)
            if "\0" in chunk:
                raise InputError("the file holds NUL bytes: it is damaged, or was not completely written")
            if "," in chunk:  # SciPy would read 0,5 as 0
                raise InputError(
                    "the entries hold a comma: put spaces between numbers, and write decimals with a point"
                )
            yield chunk if chunk.endswith("\n") else chunk + "\n"


def _without_plus_signs(chunk: bytes) -> bytes:
    """SciPy refuses +1.5. It takes 1.5e+02, which is on every line of many files and too slow to remove."""
    if b"+" not in chunk:
        return chunk
    codes = np.frombuffer(b" " + chunk, np.uint8)
    return chunk.replace(b"+", b"") if ((codes[1:] == ord("+")) & (codes[:-1] <= ord(" "))).any() else chunk


def _parse_body(text: TextIO, header: _Header) -> Any:
    from scipy.io import mmread

    if header.is_array and not header.entries:  # 1 x 1 and skew-symmetric; an array of no rows kills mmread
        return np.zeros(0)
    feed = _Feed(text, header)
    try:
        buffered = SimpleNamespace(read=io.BufferedReader(feed, _CHUNK).read)  # it reads 1 kB at a time
        parsed = mmread(buffered, spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise feed.failure or InputError(_explain(str(error), text, header)) from None
    if feed.failure:
        raise feed.failure
    return parsed


def _explain(message: str, text: TextIO, header: _Header) -> str:
    if missing := re.search(r"Expected another (\d+)", message):
        return (
            f"the file is cut off: it has {header.entries - int(missing[1]):,} of the {header.entries:,} entries that "
            f"line {header.line} promises (the format has one entry on each line)"
        )
    if not (place := re.match(r"Line (\d+)", message)) or not text.seekable():
        return message
    if "Too many" in message:
        diagonal = "; a skew-symmetric array has no diagonal" * (
            header.is_array and header.symmetry == "skew-symmetric"
        )
        return f"line {place[1]} is one entry too many: line {header.line} promises {header.entries:,}{diagonal}"
    text.seek(0)
    line = next(islice(text, int(place[1]) - 1, None), "")
    found = f"line {place[1]}, {line.strip()[:60]!r}"
    if "out of" in message:
        if any(re.fullmatch("0+", index) for index in line.split()[:2]):
            return f"{found}: the indices seem to be zero-based, but Matrix Market counts rows and columns from 1"
        return f"{found}: the entry lies outside the {header.shape[0]:,} x {header.shape[1]:,} matrix"
    if not line.endswith("\n"):
        return f"{found}: the file is cut off in the middle of an entry"
    parts = ["whole numbers for the row and the column"] * (not header.is_array)
    parts += ["a value", "an imaginary part"][: header.values]
    return f"{found}: going by the banner, an entry is {', then '.join(parts)}"


def _nonzeros(listed: NDArray[Any], header: _Header) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Their rows, keys and values. An array file lists whole columns, or their parts from the diagonal down."""
    m, n = header.shape
    first_rows = (
        np.arange(n) + (header.symmetry == "skew-symmetric") if header.symmetry != "general" else np.zeros(n, int)
    )
    column_ends, found = np.cumsum(m - first_rows), np.flatnonzero(listed)
    require_memory(80 * len(found), f"a matrix of {len(found):,} non-zeros")
    keys = np.searchsorted(column_ends, found, side="right")
    return m - (column_ends[keys] - found), keys, listed[found]
