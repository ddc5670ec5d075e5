"""The arithmetic of the row kernel. Lanes are channels and then, for the softmax, keys and rows."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

from attnbench.kernels.cpu.simd import (
    I64,
    Pointer,
    Value,
    Variable,
    broadcast,
    constant,
    first_lanes,
    larger,
    loop,
    select,
    shuffle,
)
from attnbench.kernels.cpu.variant import Variant, step
from attnbench.kernels.cpu.vectors import Part, across, prefetch_row, row_chunks, sum_each

KEY_GROUP = 4  # keys that are scored at once

Walk = Callable[[int], Iterator[Value]]  # a compiled loop over some of a segment's keys, in steps of the given size


class Matrix(NamedTuple):
    """One head's K or V."""

    start: Value
    stride: Value
    channels: Value | int

    def address(self, key: Value) -> Value:
        return self.start + key.convert("sext", I64) * self.stride


class Segment(NamedTuple):
    """Some keys of one window, in scratch memory. The last key is repeated to fill its group, with no bits."""

    keys: Pointer
    bits: Pointer  # a byte for each key
    scores: Pointer  # indexed [key][lane]; they become weights in place
    length: Value


@step
def fetch_row(variant: Variant, address: Value, length: Value) -> None:
    prefetch_row(address, length * variant.stored_bytes)


def score(
    variant: Variant,
    segment: Segment,
    walk: Walk,
    queries: list[Pointer],
    k: Matrix,
    scale: Value,
    meanwhile: Callable[[list[Value]], None],
) -> None:
    """Scores in base 2. Each vector of a key is read once for as many rows as the registers hold sums for."""
    elements, at_once = variant.width * variant.pack, min(variant.lanes, variant.cpu.registers // 8)
    held: dict[tuple[int, Value | int], Value] = {}
    if isinstance(k.channels, int) and variant.lanes * k.channels <= elements * variant.cpu.registers // 4:
        for (part,) in row_chunks(k.channels, elements):
            held |= {(lane, part[0]): variant.load_words(query, part) for lane, query in enumerate(queries)}

    def products(rows: list[Pointer], lanes: range) -> Value:
        sums = [[Variable(variant.zeros()) for _ in lanes] for _ in rows]
        for (part,) in row_chunks(k.channels, elements):
            words = [held[lane, part[0]] if held else variant.load_words(queries[lane], part) for lane in lanes]
            for row, totals in zip(rows, sums, strict=True):
                key = variant.load_key_words(row, part)
                for total, word in zip(totals, words, strict=True):
                    total.value = variant.multiply_add(total.value, key, word)
        return sum_each([total.value for totals in sums for total in totals])

    for first in walk(KEY_GROUP):
        keys = [segment.keys[first + i] for i in range(KEY_GROUP)]
        meanwhile(keys)
        rows = [Pointer(k.address(key), variant.stored) for key in keys]
        found = products(rows, range(at_once))
        if variant.lanes > at_once:
            order = [half * found.width + key * at_once for key in range(KEY_GROUP) for half in (0, 1)]
            others = products(rows, range(at_once, variant.lanes))
            found = shuffle(found, others, [start + lane for start in order for lane in range(at_once)])
        segment.scores[first * variant.lanes] = variant.as_real(found) * scale


def kept_entries(variant: Variant, segment: Segment, first: Value) -> Value:
    width, lanes = variant.width, variant.lanes
    if lanes == 1:
        return first_lanes(segment.length - first, width)
    bits = segment.bits.load(first, width // lanes)
    lane_bits = constant(bits.kind, [1 << i % lanes for i in range(width)])
    return (shuffle(bits, bits, [i // lanes for i in range(width)]) & lane_bits).equals(lane_bits)


def softmax(variant: Variant, segment: Segment) -> tuple[Value, Value]:
    """Turn a segment's scores into weights against its own top scores. Returns each lane's top and total."""
    width, lanes, scores = variant.width, variant.lanes, segment.scores
    end = segment.length + (-segment.length & KEY_GROUP - 1) if width < KEY_GROUP else segment.length
    high, total = (Variable(constant(variant.real, start, width)) for start in (variant.lowest, 0))
    for first in loop(0, end, width // lanes):
        scores[first * lanes] = x = select(
            kept_entries(variant, segment, first), scores.load(first * lanes, width), -math.inf
        )
        high.value = larger(x, high.value)
    top = across(high.value, larger, lanes)
    for at in loop(0, end * lanes, width):
        scores[at] = weights = variant.probability(scores.load(at, width) - top)
        total.value += weights
    return top, across(total.value, operator.add, lanes)


def accumulate_values(
    variant: Variant, segment: Segment, walk: Walk, v: Matrix, meanwhile: Callable[[Value, list[Part]], None]
) -> Iterator[tuple[list[Part], list[list[Value]]]]:
    """The weighted sums of V, [lane][part], for as many channels at a time as the registers hold."""
    width, lanes = variant.width, variant.lanes
    most, keys_a_turn = min(8, variant.cpu.registers // 2 // lanes), KEY_GROUP if lanes == 1 else 1
    for parts in row_chunks(v.channels, width, [size for size in (8, 4, 2, 1) if size <= most]):
        chains = 2 if lanes == 1 and len(parts) <= 4 else 1  # fewer than eight sums would wait for each other
        zeros = constant(variant.real, 0, width)
        sums = [[[Variable(zeros) for _ in range(chains)] for _ in parts] for _ in range(lanes)]
        for first in walk(keys_a_turn):
            for i in range(keys_a_turn):
                meanwhile(first + i, parts)
                row = Pointer(v.address(segment.keys[first + i]), variant.stored)
                values = [variant.load_reals(row, part) for part in parts]
                for lane, of_lane in enumerate(sums):
                    weight = broadcast(segment.scores[(first + i) * lanes + lane], width)
                    for value, totals in zip(values, of_lane, strict=True):
                        totals[i % chains].value = variant.weigh(totals[i % chains].value, weight, value)
        yield parts, [[reduce(operator.add, (x.value for x in totals)) for totals in of_lane] for of_lane in sums]
