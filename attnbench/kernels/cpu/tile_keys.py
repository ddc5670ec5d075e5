"""Listing a window's keys from its spans, for the tile kernels, forward and backward."""

from typing import Any, NamedTuple

from attnbench.kernels.cpu.simd import (
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    broadcast,
    constant,
    loop,
    loop_while,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant

AT_ONCE = 8  # keys that are written together, so a list needs this much room past its end


class KeyList(NamedTuple):
    keys: Pointer  # int32
    bits: Pointer  # int64: the lanes that attend to each key


class KeyCursor:
    """Writes the code that walks one item's keys. `plan.starts` must be readable one past the last span."""

    def __init__(self, variant: Variant, plan: Fields, padding: Value) -> None:
        self.variant, self.plan, self.padding = variant, plan, padding
        self.span, self.key, self.left = (Variable(constant(I64, 0)) for _ in range(3))

    def open(self, item: Value) -> None:
        self.span.value, self.key.value, self.left.value = (self.piece(item)[i] for i in range(3))

    def piece(self, item: Value) -> Pointer:
        return Pointer(self.plan.pieces, I64) + 3 * item

    @property
    def stop(self) -> Value:
        """Of the current span."""
        return Pointer(self.plan.stops, I32)[self.span.value].convert("sext", I64)

    def take(self, into: KeyList, first: Value, most: Value, limit: Any = 1 << 31, each_run: Any = None) -> Value:
        """Write the next keys below `limit` from place `first` on, without the padded ones. Returns the new end.

        `each_run(span, key, length)` sees the keys as they are found.
        """
        starts, span_bits = Pointer(self.plan.starts, I32), Pointer(self.plan.bits, I64)
        at, end = Variable(first), first + smaller(most, self.left.value)
        for _ in loop_while(lambda: (at.value < end) & (self.key.value < limit)):
            span, key, stop = self.span.value, self.key.value, self.stop
            length = smaller(smaller(stop, limit) - key, end - at.value)
            write_run(into.keys + at.value, key, length)
            for i in loop(0, length, AT_ONCE):
                into.bits[at.value + i] = broadcast(span_bits[span], AT_ONCE)
            if each_run:
                each_run(span, key, length)
            at.value, self.key.value = at.value + length, key + length
            with when(self.key.value.equals(stop)):
                self.span.value, self.key.value = span + 1, starts[span + 1].convert("sext", I64)
        self.left.value -= at.value - first
        if not self.variant.edge_bias:  # which must see every key, and drops the padded ones itself
            with when(self.padding > 0):
                listed, at.value = at.value, first
                for place in loop(first, listed):
                    key = into.keys[place]
                    into.keys[at.value], into.bits[at.value] = key, into.bits[place]
                    at.value += 1 - Pointer(self.padding, I8)[key.convert("sext", I64)].convert("zext", I64)
        return at.value


def write_run(keys: Pointer, first: Value, length: Value) -> None:
    for i in loop(0, length, AT_ONCE):
        keys[i] = (first + i).convert("trunc", I32) + constant(I32, range(AT_ONCE))


def round_up(listed: KeyList, count: Value, multiple: int) -> Value:
    """Fill a list up with its last key, for no lane: any other key might hold NaN. Returns the new count."""
    with when(count > 0):
        listed.keys[count], listed.bits[count] = broadcast(listed.keys[count - 1], multiple), constant(I64, 0, multiple)
    return count + multiple - 1 & -multiple
