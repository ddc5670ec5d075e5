"""Each thread's own copy of the range of rows that a job gathers from two matrices, such as K and V.

Rows that lie a large power of two apart, as in the bshd layout, fall into few of the cache's sets. That halves the
speed of a kernel that counts on finding them cached. The row kernels have no time to look each row up, as the tile
kernel does in `key_copies`, so they copy a whole range. The copy lasts until a job needs other rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.pool import KEPT_BYTES
from attnbench.kernels.cpu.row_steps import BLOCK_BYTES, Matrix
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    larger,
    loop,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant
from attnbench.kernels.cpu.vectors import prefetch_row, row_chunks

_SECOND_CACHE = 512 << 10  # the bytes of one matrix that it can be trusted to hold
_LEAST_USES = 3  # of each row of the range, by one job
_SAMPLED_LISTS = 4
_ROWS_AHEAD = 16
# The end of the kept bytes. The last address is negated, so that the tile kernel never takes these copies for its own.
_HELD = np.dtype([(name, "i8") for name in ("first", "end", "address", "minus_address")])


class RowLists(NamedTuple):
    """The sorted lists of rows that a job gathers, as stretches of `rows`, which has `pitch` int32 an entry."""

    first: Value
    end: Value
    entry_and_count: Callable[[Value], tuple[Value, Value]]
    rows: Value
    pitch: int = 1

    def extent(self, index: Value) -> tuple[Value, Value, Value]:
        """A list's lowest row, the row after its highest, and its length. An empty list widens no range."""
        (entry, count), rows = self.entry_and_count(index), Pointer(self.rows, I32)
        lowest, end = Variable(constant(I64, 1 << 31)), Variable(constant(I64, 0))
        with when(count > 0):
            lowest.value = rows[entry * self.pitch].convert("sext", I64)
            end.value = rows[(entry + count - 1) * self.pitch].convert("sext", I64) + 1
        return lowest.value, end.value, count


def cacheable(variant: Variant, originals: Sequence[Matrix], lists: RowLists, scratch: Value) -> list[Matrix]:
    """Writes code that gives the two matrices themselves, or copies where those repay the copying."""
    held, (one, other) = Fields(scratch - _HELD.itemsize, _HELD), originals
    pitches = [x.pitch(variant.stored_bytes) for x in originals]
    starts, strides = [Variable(x.start) for x in originals], [Variable(x.stride) for x in originals]
    with when(_overflows_cache(variant, one.stride, pitches[0], lists)):
        first, end, uses = _range_of(lists)
        is_same_head = held.address.equals(one.start) & held.minus_address.equals(-other.start)
        is_held = is_same_head & (first >= held.first) & (held.end >= end)
        fits = (end - first) * (pitches[0] + pitches[1]) < KEPT_BYTES - CACHE_LINE
        copies = (is_held ^ 1) & fits & (uses >= _LEAST_USES * (end - first))
        with when(copies):
            held.set(first=first, end=end, address=one.start, minus_address=-other.start)
        with when(copies | is_held):
            place = scratch - CACHE_LINE
            for start, stride, pitch in zip(starts, strides, pitches, strict=True):
                place -= (held.end - held.first) * pitch
                start.value, stride.value = place - held.first * pitch, pitch
        for row in loop(first, select(copies, end, 0)):
            for original, start, pitch in zip(originals, starts, pitches, strict=True):
                _copy_row(variant, original, row, start.value + row * pitch)
    return [Matrix(a.value, b.value, x.channels) for a, b, x in zip(starts, strides, originals, strict=True)]


def wastes_cache(stride: Any, row_bytes: Any) -> Any:
    """For numbers or `simd` values. A row takes as much of a cache as the largest power of two in its stride."""
    return stride & -stride >= 2 * row_bytes


def _overflows_cache(variant: Variant, stride: Value, row_bytes: Value, lists: RowLists) -> Value:
    """Whether the stride wastes the cache, and the rows within one list's reach are then too many for it."""
    is_wasteful, reach = wastes_cache(stride, row_bytes) & (lists.first < lists.end), Variable(constant(I64, 0))
    for sample in loop(0, select(is_wasteful, constant(I64, _SAMPLED_LISTS), 0)):
        lowest, end, _ = lists.extent(lists.first + (lists.end - lists.first) * sample // _SAMPLED_LISTS)
        reach.value = larger(end - lowest, reach.value)
    return reach.value * (stride & -stride) > (BLOCK_BYTES if variant.blocked else _SECOND_CACHE)


def _range_of(lists: RowLists) -> tuple[Value, Value, Value]:
    """As `RowLists.extent`, of all the lists together."""
    first, end, uses = (Variable(constant(I64, start)) for start in (1 << 31, 0, 0))
    for index in loop(lists.first, lists.end):
        lowest, stop, count = lists.extent(index)
        first.value, end.value, uses.value = smaller(lowest, first.value), larger(stop, end.value), uses.value + count
    return first.value, end.value, uses.value


def _copy_row(variant: Variant, matrix: Matrix, row: Value, address: Value) -> None:
    size, width = matrix.channels * variant.stored_bytes, variant.cpu.vector_bytes
    prefetch_row(matrix.address(row + _ROWS_AHEAD), size)
    original, copy = Pointer(matrix.address(row), I8), Pointer(address, I8)
    for ((at, mask),) in row_chunks(size, width):
        copy[at] = original.load(at, width, mask)
