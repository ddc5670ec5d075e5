"""The matrix products of the tile kernels, forward and backward."""

from collections.abc import Callable, Iterator
from typing import Any

from attnbench.kernels.cpu.simd import Pointer, Value, Variable, broadcast, loop, when
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import row_chunks, transpose


def positions(variant: Variant, depth: Any) -> Iterator[Value]:
    """The innermost loop of a product, over the words of `depth` elements."""
    return loop(0, (depth + variant.pack - 1) // variant.pack, unroll=max(2, variant.lanes // variant.width))


def staged_pitch(variant: Variant, channels: Any) -> Value:
    """Of staged rows, in words. An odd number of vectors spreads a column over the cache's sets."""
    return ((channels + variant.width - 1) // variant.width | 1) * variant.width


def strip_sizes(variant: Variant, vectors: int, most: int = 8, least: int = 2) -> list[int]:
    """How many rows of `vectors` sums to take at once: as many as the registers hold, then fewer for what is left."""
    first = min(most, (variant.cpu.registers - vectors - 1) // vectors) // 2 * 2
    return [first, *(size for size in (4, 2, 1) if least <= size < first)]


class Products:
    """Sums that stay in registers: one for each of `size` factors times each of some vectors."""

    def __init__(self, variant: Variant, size: int, vectors: int) -> None:
        self._variant, self._sums = variant, [[Variable(variant.zeros()) for _ in range(vectors)] for _ in range(size)]

    def add(self, factors: list[Value], vectors: list[Value], are_weights: bool = False) -> None:
        """The factors are words of K or V, or, in the backward pass, of P or dS."""
        variant = self._variant
        for row, factor in zip(self._sums, factors, strict=True):
            everywhere = broadcast(factor, variant.width)
            for total, vector in zip(row, vectors, strict=True):
                if are_weights:
                    total.value = variant.weigh(total.value, vector, everywhere)
                else:
                    total.value = variant.multiply_add(total.value, everywhere, vector)

    def __getitem__(self, factor: int) -> list[Value]:
        return [self._variant.as_real(total.value) for total in self._sums[factor]]


def lane_vectors(variant: Variant, buffer: Pointer, position: Value) -> list[Value]:
    """Of a buffer of words that is indexed [position][lane]."""
    starts = range(0, variant.lanes, variant.width)
    return [buffer.view(variant.word).load(position * variant.lanes + start, variant.width) for start in starts]


def stage_columns(
    variant: Variant, address: Callable[[Value], Value], channels: Any, columns: Pointer, scale: Value | None = None
) -> None:
    """Transpose a window's rows, so that each is a lane."""
    width, lanes = variant.width, variant.lanes
    for lane in loop(0, lanes, width):
        for (part,) in row_chunks(channels, width * variant.pack):
            rows = [variant.load_words(Pointer(address(lane + i), variant.stored), part) for i in range(width)]
            for i, column in enumerate(transpose(rows)):
                columns[(part[0] // variant.pack + i) * lanes + lane] = column if scale is None else column * scale


def _as_words(
    variant: Variant, rows: list[Value], channels: Any, staged: Pointer, is_raw: Value | bool
) -> list[Pointer]:
    """Rows that need rewriting go to a buffer small enough to stay in the first cache."""
    if variant.stored_bytes >= 4:
        return [Pointer(row, variant.word) for row in rows]
    copies, addresses = [staged + staged_pitch(variant, channels) * i for i in range(len(rows))], [*map(Variable, rows)]
    # Pairs of bf16 are words as they lie.
    with when(((channels & 1 if variant.pack == 2 else channels) > 0) & is_raw):
        for (part,) in row_chunks(channels, variant.width * variant.pack):
            for row, copy in zip(rows, copies, strict=True):
                copy[part[0] // variant.pack] = variant.load_key_words(Pointer(row, variant.stored), part)
        for address, copy in zip(addresses, copies, strict=True):
            address.value = copy.address
    return [Pointer(address.value, variant.word) for address in addresses]


def multiply_strip(
    variant: Variant, columns: Pointer, rows: list[Value], channels: Any, staged: Pointer, is_raw: Value | bool = True
) -> Products:
    """Some keys' rows, by address, against the window's columns. Unless `is_raw`, they are words already."""
    words = _as_words(variant, rows, channels, staged, is_raw)
    sums = Products(variant, len(rows), variant.lanes // variant.width)
    for word in positions(variant, channels):
        vectors = lane_vectors(variant, columns, word)
        sums.add([row[word] for row in words], vectors)
    return sums
