"""Checking that lines of numbers are written plainly, before a fast parser sees them.

SciPy's and NumPy's parsers stop without a word at a character that they do not expect, and so read `1e+05` as 1. A
regular expression takes many times as long as they do, so this uses parallel bit streams: each class of characters is
a row of bits, one a byte, and another row holds a cursor on every line. Adding the two as long integers carries each
cursor past its run of that class.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Column = Literal["index", "value", "nonzero", "other"]
Bits = NDArray[np.uint64]


def scan(content: bytes, columns: Sequence[Column], separator: str = "", may_go_on: bool = False) -> list[Bits] | None:
    """Each column's characters, or None unless each line is empty or has these columns plainly.

    An index is digits, a value is a decimal number with no leading plus, and a nonzero is a value other than zero.
    With no separator, blanks part the columns. The last line ends in a newline.
    """
    lines = _Lines(content, separator)
    words = [lines.pass_column(column, is_first=not index) for index, column in enumerate(columns)]
    if may_go_on:
        lines.require(lines.blank | lines.newline)
    else:
        lines.skip(lines.blank | lines.separator)
        lines.require(lines.newline)
    return words if lines.are_plain() else None


def only_words(content: bytes, words: Bits) -> bytes:
    """The same lines, with a space in place of each character that is not in `words`."""
    codes = np.frombuffer(content, np.uint8)
    kept = np.unpackbits(words.view(np.uint8), count=len(codes), bitorder="little")
    filler = ord(" ") - (codes == ord("\n")) * np.uint8(ord(" ") - ord("\n"))
    return np.maximum(codes * kept, filler).tobytes()


class _Lines:
    """A cursor on each line that is not empty. They all move together."""

    def __init__(self, content: bytes, separator: str) -> None:
        self._content, self._has_separator = content, bool(separator)
        self._codes = np.frombuffer(content, np.uint8)
        self._flags = np.zeros((len(content) // 64 + 1) * 64, bool)  # reused, since fresh pages cost more than the work
        self.newline, self.blank, self.separator = map(self._any_of, (b"\n", b" \t", separator.encode()))
        self.digit = self._where(np.greater_equal, ord("0")) & self._where(np.less_equal, ord("9"))
        self._faults, self._passed = np.zeros((2, len(self.digit)), np.uint64)
        self._cursors = _sum(self.newline, self.newline)
        self._cursors[0] |= np.uint64(1)
        self._cursors[-1] ^= np.uint64(1 << len(content) % 64)  # no line follows the last newline
        self._lines = _count(self._cursors)
        self.skip(self.blank)
        filled = self._cursors & ~self.separator
        if separator:
            self.skip(self.blank | self.separator)  # a spreadsheet's empty row is all separators
        self._lines -= _count(self._cursors & self.newline)
        self._cursors &= ~self.newline
        self.require(filled)

    def pass_column(self, column: Column, is_first: bool) -> Bits:
        """Move past one more column, and return its characters."""
        if not is_first:
            self.require(self.blank | self.separator)
            self.skip(self.blank)
            if self._has_separator:
                self.require(self.separator)
                self._skip_one(self.separator)
                self.skip(self.blank)
        self._passed[:] = 0
        if column == "index":
            self.require(self.digit)
            self.skip(self.digit)
        elif column != "other":
            self._pass_value(may_be_zero=column == "value")
        elif self._has_separator:
            self.skip(~(self.newline | self.separator | self._any_of(b'"')))  # quotes may hide a separator
        else:
            self.require(~self.newline)
            self.skip(~(self.newline | self.blank))
        return self._passed.copy()

    def _pass_value(self, may_be_zero: bool) -> None:
        minus = self._any_of(b"-")
        self._skip_one(minus)
        point, no_digit_yet = self._any_of(b"."), self._cursors & ~self.digit
        if not may_be_zero:
            leading = point | self._any_of(b"0")
            self._faults |= _sum(self._cursors, leading) & ~(leading | self.digit)
        self.skip(self.digit)
        self._faults |= no_digit_yet & ~point | _sum(no_digit_yet, no_digit_yet) & ~self.digit
        self._skip_one(point)
        self.skip(self.digit)
        exponents = self._cursors & self._any_of(b"eE")
        if not exponents.any():
            return
        finished, self._cursors = self._cursors ^ exponents, exponents
        self._skip_one(exponents)
        self._skip_one(minus | self._any_of(b"+"))
        self.require(self.digit)
        self.skip(self.digit)
        self._cursors |= finished

    def require(self, characters: Bits) -> None:
        self._faults |= self._cursors & ~characters

    def skip(self, characters: Bits) -> None:
        self._cursors = _sum(self._cursors, characters)
        untouched = self._cursors & characters
        self._cursors ^= untouched
        self._passed |= characters ^ untouched

    def _skip_one(self, characters: Bits) -> None:
        moving = self._cursors & characters
        if moving.any():
            self.skip(moving)

    def are_plain(self) -> bool:
        return not self._faults.any() and _count(self._cursors) == self._lines

    def _any_of(self, characters: bytes) -> Bits:
        found = np.zeros(len(self._flags) // 64, np.uint64)
        for character in characters:
            if character in self._content:
                found |= self._where(np.equal, character)
        return found

    def _where(self, compare: np.ufunc, character: int) -> Bits:
        compare(self._codes, character, out=self._flags[: len(self._codes)])
        return np.packbits(self._flags, bitorder="little").view("<u8")


def _sum(first: Bits, second: Bits) -> Bits:
    """A carry through a whole word is dropped. That loses a cursor, and so the lines are not taken for plain."""
    total = first + second
    total[1:] += (total < first)[:-1]
    return total


def _count(bits: Bits) -> int:
    return int(np.bitwise_count(bits).sum())
