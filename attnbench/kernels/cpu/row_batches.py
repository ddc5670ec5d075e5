"""How the row kernel walks its plan, forward or backward.

Windows go through each step in batches, so that the steps' latencies overlap. A long window is taken in segments.

A `blocked` variant takes hundreds of rows in a batch, and walks them once for each block of keys that fits the first
cache. That pays where rows share many keys, but too few of them with any one neighbour to share a window.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.range_copies import RowLists
from attnbench.kernels.cpu.row_steps import BLOCK_BYTES, KEY_GROUP, Matrix, Segment, Walk
from attnbench.kernels.cpu.simd import (
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    broadcast,
    constant,
    first_lanes,
    larger,
    loop,
    loop_while,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant
from attnbench.kernels.cpu.vectors import prefetch_row

BITS_SLACK = 16  # `bits` must be readable this far past its end
MOST_BLOCKS = 64
WINDOWS_AHEAD = 4
_PLAN_AHEAD = 768  # keys
_STREAMED_KEYS = 64  # in a segment, and to close a batch: few enough for the next one's keys to wait in the first cache
STREAMED_AHEAD = 2 * _STREAMED_KEYS  # any less would fetch keys of the longest batch too late
_NOTE = np.dtype([(name, "i8") for name in ("item", "entry", "place", "count", "query", "opens", "closes", "whole")])
_KEYS, _BITS, _SCORES, _NOTES, _CUTS = range(BATCH_BUFFERS := 5)


class Limits(NamedTuple):
    segment_keys: int
    batch_keys: int  # a batch is closed once it has this many keys
    batch_segments: int


def limits_of(variant: Variant) -> Limits:
    return Limits(2048, 32768, 256) if variant.blocked else Limits(128, 256, 32)


def batch_buffers(variant: Variant) -> list[int]:
    """The bytes of the first scratch buffers."""
    limits = limits_of(variant)
    places = limits.batch_keys + limits.segment_keys + (limits.batch_segments + 1) * BITS_SLACK
    cuts = 2 * (MOST_BLOCKS + 1) * limits.batch_segments if variant.blocked else 0
    scores = places * variant.lanes * variant.real_bytes
    return [4 * places, places, scores, limits.batch_segments * _NOTE.itemsize, cuts]


class Batches:
    """Writes the code that lists a job's batches, with a note on each segment. `rows_job` explains the plan."""

    def __init__(self, variant: Variant, args: Fields, task: Any, scratch: Value, buffer_count: int) -> None:
        self.variant, self.args, self.task, self.limits = variant, args, task, limits_of(variant)
        self.buffers = [scratch + Pointer(args.buffers, I64)[which] for which in range(buffer_count)]
        self.item, self.taken = Variable(task.first), Variable(constant(I64, 0))  # the next key to list
        self._lowest, self._blocks, self._block_keys = (Variable(constant(I64, 0)) for _ in range(3))

    def _key_lists(self) -> RowLists:
        pieces = Pointer(self.args.pieces, I64)
        return RowLists(self.task.first, self.task.end, lambda i: (pieces[2 * i], pieces[2 * i + 1]), self.args.keys)

    def _batches(self) -> Iterator[Value]:
        """A compiled loop over the batches, which gives each one's number of segments."""
        for _ in loop_while(lambda: self.item.value < self.task.end):
            count = self._list_batch()
            if self.variant.blocked:
                self._cut_into_blocks(count)
            yield count

    def _note(self, index: Value) -> Fields:
        return Fields(self.buffers[_NOTES] + index * _NOTE.itemsize, _NOTE)

    def _segment(self, place: Value, count: Value) -> Segment:
        keys, bits = Pointer(self.buffers[_KEYS], I32) + place, Pointer(self.buffers[_BITS], I8) + place
        scores = Pointer(self.buffers[_SCORES], self.variant.real) + place * self.variant.lanes
        return Segment(keys, bits, scores, count)

    def _rows(self, item: Value) -> Pointer:
        return Pointer(self.args.rows, I32) + item * self.variant.lanes

    def _rows_ahead(self, item: Value) -> tuple[Pointer, Pointer]:
        """The rows of two later windows of the job, for `fetch_terms`."""
        soon, later = (self._rows(smaller(item + i * WINDOWS_AHEAD, self.task.end - 1)) for i in (1, 2))
        return soon, later

    def _slot(self, item: Value) -> Value:
        return Pointer(self.args.slots, I32)[item].convert("sext", I64)

    def _list_batch(self) -> Value:
        """Returns the number of segments."""
        limits, pieces = self.limits, Pointer(self.args.pieces, I64)
        index, place, batched = (Variable(constant(I64, 0)) for _ in range(3))
        unit = max(KEY_GROUP, self.variant.width // self.variant.lanes)
        segment_keys, batch_keys = (
            select(self.args.streamed > 0, constant(I64, _STREAMED_KEYS), most)
            for most in (limits.segment_keys, limits.batch_keys)
        )

        def has_room() -> Value:
            is_open = (batched.value < batch_keys) & (index.value < limits.batch_segments)
            return is_open & (self.item.value < self.task.end)

        for _ in loop_while(has_room):
            item, taken, note = self.item.value, self.taken.value, self._note(index.value)
            entry, left = pieces[2 * item] + taken, pieces[2 * item + 1] - taken
            length = smaller(left, segment_keys)
            count = self._list_keys(entry, self._segment(place.value, length))
            opens, closes = taken.equals(0), length.equals(left)
            note.set(item=item, entry=entry, place=place.value, count=count, opens=opens, closes=closes)
            note.set(whole=opens & closes & (self._slot(item) < 0))
            self.item.value, self.taken.value = select(closes, item + 1, item), select(closes, 0, taken + length)
            index.value += 1
            batched.value += count
            place.value += (count + unit - 1) & -unit
        return index.value

    def _list_keys(self, entry: Value, into: Segment) -> Value:
        """Copy a segment's keys, without the padded ones. Returns how many are left."""
        variant, count, width = self.variant, Variable(into.length), self.variant.cpu.vector_bytes // 4
        keys, bits = Pointer(self.args.keys, I32) + entry, Pointer(self.args.bits, I8) + entry
        for at in loop(0, into.length, width):
            keys.prefetch(at + _PLAN_AHEAD)  # the CPU's own prefetcher is crowded out by the kernel's
            into.keys[at] = keys.load(at, width, first_lanes(into.length - at, width))
        if variant.lanes > 1:
            for at in loop(0, into.length, BITS_SLACK):
                bits.prefetch(at + _PLAN_AHEAD)
                into.bits[at] = bits.load(at, BITS_SLACK)
        if not variant.edge_bias:
            with when(self.task.padding > 0):
                count.value = constant(I64, 0)
                for at in loop(0, into.length):
                    into.keys[count.value] = key = keys[at]
                    if variant.lanes > 1:
                        into.bits[count.value] = into.bits[at]
                    count.value += 1 - Pointer(self.task.padding, I8)[key.convert("sext", I64)].convert("zext", I64)
        into.keys[count.value] = broadcast(into.keys[larger(count.value - 1, 0)], KEY_GROUP)
        if variant.lanes > 1:
            into.bits[count.value] = constant(I8, 0, 8)
        return count.value

    def _visits(self, count: Value, *read: Matrix) -> Iterator[tuple[Value, Walk]]:
        """Each segment with all its keys or, if blocked, each segment for each block of keys.

        `read` may name the matrix that this walk reads and that which the next does, to fetch each block early.
        """
        if not self.variant.blocked:
            for index in loop(0, count):
                yield index, partial(loop, 0, self._note(index).count)
            return
        blocks, block_keys = self._blocks.value, self._block_keys.value
        pace = (block_keys + count - 1) // count
        for block in loop(0, blocks):
            if read:
                is_last = (block + 1).equals(blocks)
                start, stride = (select(is_last, read[-1][i], read[0][i]) for i in (0, 1))
                start += (self._lowest.value + select(is_last, 0, block + 1) * block_keys) * stride
            for index in loop(0, count):
                if read:
                    for key in loop(index * pace, smaller((index + 1) * pace, block_keys)):
                        prefetch_row(start + key * stride, read[0].channels * self.variant.stored_bytes)
                first, end = (self._cuts(block + i)[index].convert("zext", I64) for i in (0, 1))
                yield index, partial(loop, first, end)

    def _cuts(self, block: Value | int) -> Pointer:
        """For each segment, how many of its keys come before this block."""
        return Pointer(self.buffers[_CUTS], I16) + block * self.limits.batch_segments

    def _cut_into_blocks(self, count: Value) -> None:
        """A group of keys belongs to the block of its second key."""
        lowest, highest = self._lowest, Variable(constant(I64, 0))
        lowest.value = self.args.n
        for index in loop(0, count):
            note = self._note(index)
            with when(note.count > 0):
                keys = self._segment(note.place, note.count).keys
                lowest.value = smaller(keys[0].convert("sext", I64), lowest.value)
                highest.value = larger(keys[note.count - 1].convert("sext", I64), highest.value)
        extent, row_size = larger(highest.value + 1 - lowest.value, 1), larger(self.args.d, self.args.dv)
        blocks = smaller(extent * row_size * self.variant.stored_bytes // BLOCK_BYTES + 1, MOST_BLOCKS)
        self._blocks.value, self._block_keys.value = blocks, (extent + blocks - 1) // blocks
        rate, width = (blocks << 32) // extent, self.variant.cpu.vector_bytes // 2
        for at in loop(0, (blocks + 1) * self.limits.batch_segments, width):
            self._cuts(0)[at] = constant(I16, 0, width)
        for index in loop(0, count):
            note = self._note(index)
            segment = self._segment(note.place, note.count)
            for first in loop(0, segment.length, KEY_GROUP):
                block = (segment.keys[first + 1].convert("sext", I64) - lowest.value) * rate >> 32
                self._cuts(block + 1)[index] = (first + KEY_GROUP).convert("trunc", I16)
        for at in loop(0, blocks * self.limits.batch_segments, width):  # for blocks in which a segment has no keys
            self._cuts(1)[at] = larger(self._cuts(1).load(at, width), self._cuts(0).load(at, width))
