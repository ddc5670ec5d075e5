"""Vector routines that the tile and row kernels share."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce

import numpy as np

from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    first_lanes,
    fma,
    larger,
    loop,
    shuffle,
    strips,
    when,
)

Part = tuple[Value, Value | None]  # a vector's offset, and its mask if the row ends inside it


def row_chunks(length: Value, width: int, sizes: Sequence[int] = (1,)) -> Iterator[list[Part]]:
    """Cover a row with groups of as many vectors as `sizes` allow, the last of which is 1, and then a masked one."""
    whole = length // width
    for first, size in strips(whole, sizes):
        yield [((first + i) * width, None) for i in range(size)]
    with when(whole * width < length):
        yield [(whole * width, first_lanes(length - whole * width, width))]


def prefetch_row(address: Value, size: Value) -> None:
    for line in loop(address & -CACHE_LINE, address + size, CACHE_LINE):
        Pointer(line, I8).prefetch(0)


@cache
def _exp2_coefficients(degree: int) -> list[float]:
    """A near-minimax fit on [-0.5, 0.5], highest power first. It is exactly 1 at 0, so rescaling cannot drift."""
    slope = np.polynomial.Polynomial([math.log(2) ** i / math.factorial(i) for i in range(1, 20)])
    fit = np.polynomial.Chebyshev.interpolate(slope, degree - 1, domain=[-0.5, 0.5])
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]), 1.0]


def exp2_factors(x: Value, degree: int, times: float = 1.0) -> tuple[Value, Value]:
    """Two factors of `times * 2**x`, for x <= 0. Underflow and -inf give exactly zero, and NaN stays NaN."""
    fraction_bits, bias, whole = (23, 127, I32) if x.kind == F32 else (52, 1023, I64)
    x = larger(-bias, x)
    magic = 1.5 * 2**fraction_bits + bias  # adding it leaves round(x) + bias in the low bits
    rounded = x + magic
    rest = x - (rounded - magic)
    first, second, *others = (times * c for c in _exp2_coefficients(degree))
    power = reduce(lambda total, c: fma(total, rest, c), others, fma(rest, first, second))
    return power, (rounded.view(whole) << fraction_bits).view(x.kind)


def exp2(x: Value, degree: int | None = None) -> Value:
    """To the type's full precision, unless a lower polynomial `degree` is given."""
    power, scale = exp2_factors(x, degree or (5 if x.kind == F32 else 10))
    return power * scale


def _exchange(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swap the odd blocks of `a` with the even blocks of `b`; a block has `distance` lanes."""
    lanes, width = range(a.width), a.width
    low = shuffle(a, b, [i + width - distance if i & distance else i for i in lanes])
    return low, shuffle(a, b, [i + width if i & distance else i + distance for i in lanes])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square: as many vectors as each has lanes."""
    rows, distance = list(rows), 1
    while distance < len(rows):
        for i in range(len(rows)):
            if not i & distance:
                rows[i], rows[i + distance] = _exchange(rows[i], rows[i + distance], distance)
        distance *= 2
    return rows


def sum_each(rows: Sequence[Value]) -> Value:
    """Lane i is the sum of vector i of a square, for about three instructions a vector."""
    while len(rows) > 1:
        half = len(rows) // 2
        rows = [low + high for low, high in (_exchange(rows[i], rows[i + half], half) for i in range(half))]
    return rows[0]


def across(x: Value, join: Callable[[Value, Value], Value]) -> Value:
    """Join all the lanes, and leave the result in each."""
    distance = x.width // 2
    while distance:
        x = join(x, shuffle(x, x, [i ^ distance for i in range(x.width)]))
        distance //= 2
    return x
