"""Finding the entries of a bias or an edge bias that a window needs, to read them or to add to their gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from attnbench.kernels.cpu.simd import (
    I8,
    I32,
    I64,
    Pointer,
    Value,
    all_lanes,
    both_ways,
    constant,
    count_lanes,
    first_lanes,
    loop,
    select,
    set_bits,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import by_column, by_row, compress, expand

BIAS, EDGE_BIAS = 0, 1
_FIELD = 512  # bytes: eight for each lane of the tallest window
_FETCH_AHEAD = 64  # keys
_STREAM_AHEAD = 512  # entries of an edge bias that single rows read in order


class TermScratch:
    """The memory in which the terms' steps keep a window's state."""

    def __init__(self, variant: Variant, address: Value) -> None:
        kinds = I64, I64, I64, I32, variant.real, variant.real
        fields = [Pointer(address + i * _FIELD, kind) for i, kind in enumerate(kinds)]
        self.places = fields[:2]  # each lane's row of the bias, and its next entry of the edge bias
        self.key_stride, self.padding = fields[2], fields[2] + 1
        self.positions, self.slopes, self.biases = fields[3:]


class _Stretch(NamedTuple):
    """Some of one lane's entries, which lie side by side."""

    address: Pointer
    mask: Value | None = None  # the first elements, if there is less than a vector
    kept: Value | None = None  # the keys that they belong to, if not to the first ones


class _Entries(NamedTuple):
    """Vectors of a [key][lane] buffer, which once transposed match vectors of a bias."""

    places: list[Value]
    stretches: list[_Stretch]
    length: int  # of each vector


def term_scratch_size(variant: Variant, keys: int) -> int:
    """For blocks of up to this many keys."""
    return 5 * _FIELD + (keys + variant.width) * variant.lanes * variant.real_bytes if variant.has_biases else 0


def _stored_as(variant: Variant, which: int) -> Variant:
    is_wide = which == EDGE_BIAS or variant.bias == variant.real_bytes
    return replace(variant, dtype="fp32") if is_wide and variant.dtype != "fp64" else variant


def gather_biases(variant: Variant, own: TermScratch, keys: Pointer, bits: Pointer, count: Value) -> None:
    """Fill `own.biases` with the sum of both biases. The places of masked entries hold rubbish."""
    if variant.bias:
        _gather(variant, own, BIAS, keys, bits, count)
    if variant.edge_bias:
        _gather(variant, own, EDGE_BIAS, keys, bits, count)
        with when(own.padding[0] > 0):
            for key in loop(0, count):
                with when(Pointer(own.padding[0], I8)[keys[key].convert("sext", I64)] > 0):
                    own.biases[key * variant.lanes] = constant(variant.real, -math.inf, variant.lanes)


def _gather(variant: Variant, own: TermScratch, which: int, keys: Pointer, bits: Pointer, count: Value) -> None:
    stored = _stored_as(variant, which)
    for places, stretches, length in _entries(variant, own, which, keys, bits, count):
        rows = [expand(stored.widen(address.load(0, length, mask)), kept) for address, mask, kept in stretches]
        for at, values in zip(places, by_column(rows), strict=True):
            is_second = which == EDGE_BIAS and variant.bias
            own.biases[at] = values + own.biases.load(at, length) if is_second else values


def add_to_entries(
    variant: Variant, own: TermScratch, which: int, keys: Pointer, bits: Pointer, count: Value, values: Pointer
) -> None:
    """Add a [key][lane] buffer, which is zero where masked, to an array of the summed type that lies as a bias does."""
    for places, stretches, length in _entries(variant, own, which, keys, bits, count):
        rows = by_row([values.load(at, length) for at in places])
        for (address, mask, kept), added in zip(stretches, rows, strict=True):
            address.store(0, address.load(0, length, mask) + compress(added, kept), mask)


def _entries(
    variant: Variant, own: TermScratch, which: int, keys: Pointer, bits: Pointer, count: Value
) -> Iterator[_Entries]:
    """Compiled loops that cover the kept entries, with vectors where they can. Lanes move on through the edge bias."""
    width, lanes, stored, places = variant.width, variant.lanes, _stored_as(variant, which), own.places[which]
    side = min(lanes, width)

    def places_from(first: Value, first_lane: Value) -> list[Value]:
        """The vectors that hold `side` lanes of `width` keys."""
        return [first * lanes + i * max(lanes, width) + first_lane for i in range(side)]

    def one_by_one(first: Value | int, end: Value) -> Iterator[_Entries]:
        key_stride = own.key_stride[0]
        for key in loop(first, end):
            offset = keys[key].convert("sext", I64) * key_stride
            for lane in set_bits(bits[key].convert("zext", I64)) if lanes > 1 else [0]:
                place = places[lane]
                if which == EDGE_BIAS:
                    places[lane] = place + variant.real_bytes
                address = Pointer(place + offset if which == BIAS else place, stored.stored)
                yield _Entries([key * lanes + lane], [_Stretch(address)], 1)

    def as_stretches(first: Value) -> Iterator[_Entries]:
        """Each lane's next `width` entries lie side by side."""
        for first_lane in loop(0, lanes, width):
            rows = []
            for lane in (first_lane + i for i in range(side)):
                if which == BIAS:
                    address = places[lane] + keys[first].convert("sext", I64) * stored.stored_bytes
                else:  # a lane without these keys may be at the array's end
                    is_kept = (bits[first] >> lane & 1) > 0
                    address = select(is_kept, places[lane], own.biases.address)
                    places[lane] += select(is_kept, constant(I64, variant.cpu.vector_bytes), 0)
                rows.append(Pointer(address, stored.stored))
                rows[-1].prefetch(_FETCH_AHEAD)
            yield _Entries(places_from(first, first_lane), [*map(_Stretch, rows)], width)

    def as_expanded(first: Value) -> Iterator[_Entries]:
        """The edge bias of `width` keys: each lane's next entries are spread over the keys that it attends to."""
        by_key = select(first_lanes(count - first, width), bits.load(first, width), 0)
        for first_lane in loop(0, lanes, width):
            flags, stretches = by_key if lanes < width else (by_key >> first_lane).convert("trunc", I32), []
            for i in range(side):
                kept, entries = (flags >> i & 1) > 0, Pointer(places[first_lane + i], variant.real)
                entries.prefetch(2 * width, level=1)
                places[first_lane + i] = (entries + (taken := count_lanes(kept))).address
                stretches.append(_Stretch(entries, first_lanes(taken, width), kept))
            yield _Entries(places_from(first, first_lane), stretches, width)

    expands = which == EDGE_BIAS and variant.cpu.vector_bytes == 64  # it takes AVX-512
    if lanes >= width or which == BIAS:
        for first in loop(0, count, width):
            if which == BIAS:
                is_regular = all_lanes(keys.load(first, width).equals(constant(I32, range(width)) + keys[first]))
                is_regular &= own.key_stride[0] > 0
            else:
                is_regular = all_lanes(bits.load(first, width).equals(bits[first]))
            for is_whole in both_ways(is_regular & (count - first >= width)):
                if is_whole:
                    yield from as_stretches(first)
                else:
                    yield from as_expanded(first) if expands else one_by_one(first, smaller(count, first + width))
    elif lanes == 1:
        entries = Pointer(places[0], variant.real)
        for at in loop(0, count, width):
            entries.prefetch(at + _STREAM_AHEAD)  # the CPU's own prefetcher is crowded out by the kernel's
            yield _Entries([at], [_Stretch(entries + at, first_lanes(count - at, width))], width)
        places[0] = (entries + count).address
    elif expands:
        for first in loop(0, count, width):
            yield from as_expanded(first)
    else:
        yield from one_by_one(0, count)
