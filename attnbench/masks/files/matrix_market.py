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
from attnbench.masks.files import lines
from attnbench.masks.files.lines import Chunk
from attnbench.masks.files.scan import Column, scan
from attnbench.masks.mask import ROW_BYTES, Mask, checked_shape
from attnbench.memory import require_memory
from attnbench.stages import stage

# Each field's numbers an entry. Integers are read as reals, for SciPy would take an integer file's 0.5 for 0.
_FIELDS = {"pattern": 0, "real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian", "unsymmetric")
_EXAMPLE = "%%MatrixMarket matrix coordinate pattern general"
_BANNER = re.compile(r"(?i)%+\s*MatrixMarket\s+(matrix|vector)\b(.*)")
_LATEST_BANNER_LINE = 1000
_COMMENT = re.compile(rb"%.*")


class _Header(NamedTuple):
    is_array: bool
    values: int  # numbers an entry, after its indices
    symmetry: str
    shape: tuple[int, int]
    entries: int  # lines in the body
    line: int  # the size line's number

    @property
    def columns(self) -> list[Column]:
        indices: list[Column] = [] if self.is_array else ["index", "index"]
        return indices + ["value"] * self.values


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
    stripped = ((number, line.strip()) for number, line in lines.numbered_lines(text))
    banner = next(filter(None, (_BANNER.match(line) for _, line in islice(stripped, _LATEST_BANNER_LINE))), None)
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
    is_array, symmetry = layout == "array", "general" if symmetry == "unsymmetric" else symmetry
    if is_array and field == "pattern":
        raise InputError("the banner says `array pattern`, but an array needs values")

    number, line = next(((number, line) for number, line in stripped if line and line[0] != "%"), (0, ""))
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
    require_memory(ROW_BYTES * m + each * entries, f"a {m:,} x {n:,} matrix of {entries:,} entries (line {number})")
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
            self._chunk = io.BytesIO(next(self._chunks, b""))
        except BaseException as error:  # it must not unwind through the parser's threads
            self.failure = error
        return self._chunk.readinto(buffer)

    @staticmethod
    def _tidied(text: TextIO, header: _Header) -> Iterator[bytes]:
        field, (m, n) = ("pattern", "real", "complex")[header.values], header.shape
        layout, sizes = (
            ("array", f"{header.entries} 1") if header.is_array else ("coordinate", f"{m} {n} {header.entries}")
        )
        yield f"%%MatrixMarket matrix {layout} {field} general\n{sizes}\n".encode()
        for chunk in lines.chunks(text, header.line + 1, _COMMENT, b"%"):
            yield _plain(chunk, header)


def _plain(chunk: Chunk, header: _Header) -> bytes:
    """The same lines, with their numbers written so that SciPy reads all of each."""
    if scan(chunk.content, header.columns, may_go_on=True):
        return chunk.content
    readers = [lines.read_index if column == "index" else lines.read_value for column in header.columns]
    plain = []
    for number, line in chunk.numbered_lines():
        words = line.split()[: len(readers)]
        try:
            if 0 < len(words) < len(readers):
                raise InputError("a number is missing")
            plain.append(" ".join([str(read(word)) for read, word in zip(readers, words, strict=False)]) + "\n")
        except InputError as error:
            parts = [] if header.is_array else ["whole numbers for the row and the column"]
            parts += ["a value", "an imaginary part"][: header.values]
            cause = f"{error}; going by the banner, an entry is {', then '.join(parts)}"
            if "," in line:
                cause = "the entry holds a comma: put spaces between numbers, and write decimals with a point"
            elif chunk.ends_file_midline and len(plain) == chunk.content.count(b"\n") - 1:
                cause = f"the file is cut off in the middle of an entry, or {cause}"
            raise InputError(f"line {number}, {line.strip()[:60]!r}: {cause}") from None
    return "".join(plain).encode()


def _parse_body(text: TextIO, header: _Header) -> Any:
    from scipy.io import mmread

    if header.is_array and not header.entries:  # 1 x 1 and skew-symmetric; an array of no rows kills mmread
        return np.zeros(0)
    feed = _Feed(text, header)
    try:
        buffered = SimpleNamespace(read=io.BufferedReader(feed, 1 << 18).read)  # it reads 1 kB at a time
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
    if not (place := re.match(r"Line (\d+).*(Too many|out of)", message)):
        return message
    number = int(place[1]) - 2 + header.line  # the feed's size line is its second
    if "Too many" in message:
        cause = f"line {number} is one entry too many: line {header.line} promises {header.entries:,}"
        is_skew_array = header.is_array and header.symmetry == "skew-symmetric"
        return f"{cause}; a skew-symmetric array has no diagonal" if is_skew_array else cause
    line = ""
    if text.seekable():
        text.seek(0)
        line = next(islice(text, number - 1, None), "")
    found = f"line {number}, {line.strip()[:60]!r}" if line else f"line {number}"
    if any(lines.is_number(index) and not lines.read_value(index) for index in line.split()[:2]):
        return f"{found}: the indices seem to be zero-based, but Matrix Market counts rows and columns from 1"
    return f"{found}: the entry lies outside the {header.shape[0]:,} x {header.shape[1]:,} matrix"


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
