"""Vector routines that the tile and row kernels share."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    FirstLanes,
    Pointer,
    Value,
    bits_of,
    call,
    constant,
    first_lanes,
    fma,
    larger,
    library_function,
    loop,
    select,
    shuffle,
    strips,
    when,
)

Part = tuple[Any, Value | None]  # a vector's offset, and its mask if the row ends inside it


def row_chunks(length: Value | int, width: int, sizes: Sequence[int] = (1,)) -> Iterator[list[Part]]:
    """Cover a row with groups of as many vectors as `sizes` allow, the last of which is 1, and then a masked one.

    If the length is known at compile time, there is no loop, and the groups are as even as can be.
    """
    if isinstance(length, int):
        last = FirstLanes(length % width, width)
        parts: list[Part] = [(at, None if at + width <= length else last) for at in range(0, length, width)]
        groups = -(-len(parts) // sizes[0])
        yield from (parts[len(parts) * i // groups : len(parts) * (i + 1) // groups] for i in range(groups))
        return
    whole = length // width
    for first, size in strips(whole, sizes):
        yield [((first + i) * width, None) for i in range(size)]
    with when(whole * width < length):
        yield [(whole * width, first_lanes(length - whole * width, width))]


def prefetch_row(address: Value, size: Value | int, level: int = 2) -> None:
    if isinstance(size, int):
        for offset in (*range(0, size, CACHE_LINE), size - 1):
            Pointer(address, I8).prefetch(offset, level)
    else:
        for line in loop(address & -CACHE_LINE, address + size, CACHE_LINE):
            Pointer(line, I8).prefetch(0, level)


@cache
def _exp2_coefficients(degree: int, start: float = -0.5) -> list[float]:
    """A near-minimax fit on [start, start + 1], highest power first. It is exactly 1 at 0, so nothing drifts."""
    slope = np.polynomial.Polynomial([math.log(2) ** i / math.factorial(i) for i in range(1, 20)])
    fit = np.polynomial.Chebyshev.interpolate(slope, degree - 1, domain=[start, start + 1])
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]), 1.0]


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """`x - round(x)` and `2**round(x)`, for x <= 0. Underflow and -inf give exactly zero, and NaN stays NaN."""
    fraction_bits, bias, whole = (23, 127, I32) if x.kind == F32 else (52, 1023, I64)
    x = larger(-bias, x)
    magic = 1.5 * 2**fraction_bits + bias  # adding it leaves round(x) + bias in the low bits
    rounded = x + magic
    return x - (rounded - magic), (rounded.view(whole) << fraction_bits).view(x.kind)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    first, second, *others = coefficients
    return reduce(lambda total, c: fma(total, x, c), others, fma(x, first, second))


def exp2_factors(x: Value, degree: int, times: float = 1.0) -> tuple[Value, Value]:
    """Two factors of `times * 2**x`, for x <= 0."""
    rest, scale = _split_exponent(x)
    return _polynomial(rest, [times * c for c in _exp2_coefficients(degree)]), scale


def exp2(x: Value, degree: int | None = None) -> Value:
    """To the type's full precision, unless a lower polynomial `degree` is given."""
    degree = degree or (5 if x.kind == F32 else 10)
    if x.kind == F32 and x.width == 16:  # AVX-512 has `x - floor(x)` and `y * 2**floor(x)`
        unmasked = x.ir, I16(-1), I32(4)
        rest = call("llvm.x86.avx512.mask.reduce.ps.512", x.ir.type, x.ir, I32(9), *unmasked)
        power = _polynomial(rest, _exp2_coefficients(degree, 0))
        return select(x < -126, 0, call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, power.ir, x.ir, *unmasked))
    power, scale = exp2_factors(x, degree)
    return power * scale


def tanh(x: Value, degree: int) -> Value:
    """From `exp(-2|x|) - 1`, which is found without cancellation, so that a small x keeps its relative precision."""
    rest, scale = _split_exponent(abs(x) * (-2 / math.log(2)))
    less_one = fma(rest * _polynomial(rest, _exp2_coefficients(degree)[:-1]), scale, scale - 1)
    return library_function("copysign", less_one / (less_one + 2), x)


def interleave(a: Value, b: Value) -> Value:
    """`a[0], b[0], a[1], b[1]` and so on."""
    return shuffle(a, b, [i // 2 + i % 2 * a.width for i in range(2 * a.width)])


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


def by_column(rows: Sequence[Value]) -> list[Value]:
    """Vectors that hold a matrix column after column, from its rows. These are a power of two, and at most square."""
    width, half = rows[0].width, len(rows) // 2
    if len(rows) == width:
        return transpose(rows)
    for _ in range(half.bit_length()):
        pairs = [interleave(rows[i], rows[i + half]) for i in range(half)]
        rows = [shuffle(pair, pair, range(start, start + width)) for pair in pairs for start in (0, width)]
    return list(rows)


def by_row(columns: Sequence[Value]) -> list[Value]:
    """The inverse of `by_column`."""
    width, half = columns[0].width, len(columns) // 2
    if len(columns) == width:
        return transpose(columns)
    for _ in range(half.bit_length()):
        pairs = list(zip(columns[::2], columns[1::2], strict=True))
        columns = [shuffle(a, b, range(odd, 2 * width, 2)) for odd in (0, 1) for a, b in pairs]
    return list(columns)


def expand(x: Value, kept: Value | None) -> Value:
    """The first lanes of `x`, moved to the `kept` ones. With None they stay. Needs AVX-512."""
    return x if kept is None else _move_lanes("expand", x, kept)


def compress(x: Value, kept: Value | None) -> Value:
    """The inverse of `expand`."""
    return x if kept is None else _move_lanes("compress", x, kept)


def _move_lanes(how: str, x: Value, kept: Value) -> Value:
    name = f"llvm.x86.avx512.mask.{how}.v{x.width}f{bits_of(x.kind)}"
    return call(name, x.ir.type, x.ir, constant(x.kind, 0, x.width).ir, kept.ir)


def _add_pairs(a: Value, b: Value, distance: int) -> Value:
    """Add neighbouring blocks of `distance` lanes: those of `a` into the even blocks, and those of `b` into the odd.

    One of the two shuffles leaves each lane in its place, which more of the CPU's ports can do.
    """
    lanes, width = range(a.width), a.width
    in_place = shuffle(a, b, [i + width if i & distance else i for i in lanes])
    return in_place + shuffle(a, b, [i + width - distance if i & distance else i + distance for i in lanes])


def sum_each(rows: Sequence[Value]) -> Value:
    """Lane i is the sum of vector i, for about three instructions a vector. Their number is a power of two."""
    count = len(rows)
    if count > rows[0].width:
        return shuffle(sum_each(rows[: count // 2]), sum_each(rows[count // 2 :]), range(count))
    vectors = dict(enumerate(rows))
    for distance in sorted((1 << i for i in range(count.bit_length() - 1)), key=lambda d: (d != 2, -d)):
        vectors = {i: _add_pairs(x, vectors[i + distance], distance) for i, x in vectors.items() if not i & distance}
    x = vectors[0]
    while (half := x.width // 2) >= count:
        x = shuffle(x, x, range(half)) + shuffle(x, x, range(half, 2 * half))
    return x


def across(x: Value, join: Callable[[Value, Value], Value], period: int = 1) -> Value:
    """Join the lanes that are a multiple of `period` apart, and leave the result in each."""
    distance = x.width // 2
    while distance >= period:
        x = join(x, shuffle(x, x, [i ^ distance for i in range(x.width)]))
        distance //= 2
    return x
