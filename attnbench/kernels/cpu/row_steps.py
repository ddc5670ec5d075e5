"""The arithmetic of the row kernel. Lanes are channels and then, for the softmax, keys and rows."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    F32,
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
    select,
    shuffle,
)
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import Part, across, interleave, row_chunks, sum_each

KEY_GROUP = 4  # keys that are scored at once
BLOCK_BYTES = 40 << 10  # of K or V, for a blocked variant

Walk = Callable[[int], Iterator[Value]]  # a compiled loop over some of a segment's keys, in steps of the given size


class Matrix(NamedTuple):
    """One head's K or V."""

    start: Value
    stride: Value
    channels: Value | int

    def address(self, key: Value) -> Value:
        return self.start + key.convert("sext", I64) * self.stride

    def pitch(self, element_bytes: int) -> Value:
        """The bytes of a copy of a row, in whole cache lines."""
        return constant(I64, CACHE_LINE - 1) + self.channels * element_bytes & -CACHE_LINE


class Segment(NamedTuple):
    """Some keys of one window, in scratch memory. The last key is repeated to fill its group, with no bits."""

    keys: Pointer
    bits: Pointer  # a byte for each key
    scores: Pointer  # indexed [key][lane]; they become weights in place
    length: Value


def score(
    variant: Variant,
    segment: Segment,
    walk: Walk,
    queries: list[Pointer],
    k: Matrix,
    scale: Value,
    meanwhile: Callable[[list[Value]], None],
) -> None:
    """Scores in base 2, for as many keys at a time as the registers hold sums for. `meanwhile` gets their places."""
    elements, at_once = variant.width * variant.pack, min(KEY_GROUP, variant.cpu.registers // 2 // variant.lanes)
    held: dict[Any, list[Value]] = {}
    if isinstance(k.channels, int) and variant.lanes * k.channels <= elements * variant.cpu.registers // 4:
        held = {part[0]: [variant.load_words(x, part) for x in queries] for (part,) in row_chunks(k.channels, elements)}
    for first in walk(at_once):
        keys = [segment.keys[first + i] for i in range(at_once)]
        meanwhile([first + i for i in range(at_once)])
        sums = [[Variable(-variant.zeros()) for _ in queries] for _ in keys]  # a sum from -0 starts as a product
        for (part,) in row_chunks(k.channels, elements):
            words = held[part[0]] if held else [variant.load_words(query, part) for query in queries]
            for key, totals in zip(keys, sums, strict=True):
                key_words = variant.load_key_words(Pointer(k.address(key), variant.stored), part)
                for total, word in zip(totals, words, strict=True):
                    total.value = variant.multiply_add(total.value, key_words, word)
        found = sum_each([total.value for totals in sums for total in totals])
        segment.scores[first * variant.lanes] = variant.as_real(found) * scale


def kept_entries(variant: Variant, segment: Segment, first: Value) -> Value:
    width, lanes = variant.width, variant.lanes
    if lanes == 1:
        return first_lanes(segment.length - first, width)
    bits = segment.bits.load(first, width // lanes)
    lane_bits = constant(bits.kind, [1 << i % lanes for i in range(width)])
    return (shuffle(bits, bits, [i // lanes for i in range(width)]) & lane_bits).equals(lane_bits)


def _masked_scores(variant: Variant, segment: Segment) -> Iterator[tuple[Value, Value]]:
    """A compiled loop over a segment's vectors of scores. Masking them in memory would stall the next load."""
    width, lanes, length = variant.width, variant.lanes, segment.length
    for first in loop(0, length + (-length & KEY_GROUP - 1) if width < KEY_GROUP else length, width // lanes):
        scores = segment.scores.load(first * lanes, width)
        yield first * lanes, select(kept_entries(variant, segment, first), scores, -math.inf)


def top_scores(variant: Variant, segment: Segment) -> Value:
    """Each row's, in all of its lanes."""
    top = Variable(constant(variant.real, variant.lowest, variant.width))
    for _, scores in _masked_scores(variant, segment):
        top.value = larger(scores, top.value)
    return across(top.value, larger, variant.lanes)


def pairs_keys(variant: Variant) -> bool:
    """Whether to weigh two keys at once, by the bf16 dot product. One row would not repay the pairing."""
    return variant.pack == 2 and variant.lanes > 1


def softmax(variant: Variant, segment: Segment, top: Value) -> Value:
    """Turn a segment's scores into weights, in place. Returns each row's total."""
    width, lanes, total = variant.width, variant.lanes, Variable(constant(variant.real, 0, variant.width))
    for at, scores in _masked_scores(variant, segment):
        weights = variant.probability(scores - top)
        if pairs_keys(variant):
            weights = (weights.view(I32) & -0x10000).view(F32)  # the total of truncated weights cancels their bias
            halves = weights.view(I16)
            even, odd = ([2 * i + 1 for i in range(width) if i // lanes % 2 == key] for key in (0, 1))
            segment.scores[at // 2] = interleave(shuffle(halves, halves, even), shuffle(halves, halves, odd)).view(I32)
        else:
            segment.scores[at] = weights
        total.value += weights
    return across(total.value, operator.add, lanes)


def accumulate_values(
    variant: Variant,
    segment: Segment,
    walk: Walk,
    v: Matrix,
    meanwhile: Callable[[Value, list[Part]], None],
    in_pairs: bool = False,
) -> Iterator[tuple[list[Part], list[list[Value]]]]:
    """The weighted sums of V, [lane][part], for as many channels at a time as the registers hold."""
    width, lanes, together = variant.width, variant.lanes, 2 if in_pairs else 1
    most, keys_a_turn = min(8, variant.cpu.registers // 2 // lanes), KEY_GROUP if lanes == 1 else together
    weights = segment.scores.view(I32) if in_pairs else segment.scores

    def read(at: Value, parts: list[Part]) -> list[Value]:
        rows = []
        for i in range(together):
            meanwhile(at + i, parts)
            rows.append(Pointer(v.address(segment.keys[at + i]), variant.stored))
        if in_pairs:
            return [interleave(*(row.load(start, width, mask) for row in rows)).view(I32) for start, mask in parts]
        return [variant.load_reals(rows[0], part) for part in parts]

    for parts in row_chunks(v.channels, width, [size for size in (8, 4, 2, 1) if size <= most]):
        chains = 2 if lanes == 1 and len(parts) <= 4 else 1  # fewer than eight sums would wait for each other
        zeros = constant(variant.real, 0, width)
        sums = [[[Variable(zeros) for _ in range(chains)] for _ in parts] for _ in range(lanes)]
        for first in walk(keys_a_turn):
            for i in range(0, keys_a_turn, together):
                values = read(first + i, parts)
                for lane, of_lane in enumerate(sums):
                    weight = broadcast(weights[(first + i) // together * lanes + lane], width)
                    for value, totals in zip(values, of_lane, strict=True):
                        totals[i % chains].value = variant.weigh(totals[i % chains].value, weight, value)
        yield parts, [[reduce(operator.add, (x.value for x in totals)) for totals in of_lane] for of_lane in sums]
