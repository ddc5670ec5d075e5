"""The SIMD steps of the backward tile kernel.

The two products that give S and dP have a query in each lane, as in the forward pass. The three that give dQ, dK and dV
have channels in the lanes and broadcast P or dS, so that their results are rows and nothing is transposed back.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from attnbench.kernels.cpu.backward.steps import base_two, real_zeros, score_gradient
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I16,
    I32,
    Pointer,
    Value,
    Variable,
    broadcast,
    call,
    fma,
    loop,
    select,
    strips,
    when,
)
from attnbench.kernels.cpu.tile_steps import lane_mask
from attnbench.kernels.cpu.variant import Variant, as_real, step
from attnbench.kernels.cpu.vectors import Part, row_chunks, transpose


def _pitch(variant: Variant, length: Value) -> Value:
    """Of staged rows, in words. An odd number of vectors spreads a column over the cache's sets."""
    return ((length + variant.width - 1) // variant.width | 1) * variant.width


def _strip_sizes(variant: Variant, vectors: int) -> list[int]:
    """How many rows of `vectors` sums to take at once: as many as the registers hold, then fewer for what is left."""
    most = min(8, (variant.cpu.registers - vectors - 1) // vectors) // 2 * 2
    return [most, *(size for size in (4, 2) if size < most)]


def _row(variant: Variant, base: Value, stride: Value, index: Value) -> Pointer:
    return Pointer(base + index * stride, variant.stored)


class _Products:
    """Sums that stay in registers: one for each of `size` factors times each of some vectors."""

    def __init__(self, variant: Variant, size: int, vectors: int) -> None:
        self._variant, self._sums = variant, [[Variable(variant.zeros()) for _ in range(vectors)] for _ in range(size)]

    def add(self, factors: list[Value], vectors: list[Value]) -> None:
        for row, factor in zip(self._sums, factors, strict=True):
            everywhere = broadcast(factor, self._variant.width)
            for total, vector in zip(row, vectors, strict=True):
                total.value = self._variant.multiply_add(total.value, everywhere, vector)

    def __getitem__(self, factor: int) -> list[Value]:
        return [total.value for total in self._sums[factor]]


@step
def stage_columns(variant: Variant, base: Value, stride: Value, rows: Pointer, length: Value, staged: Pointer) -> None:
    """Transpose the window's rows of Q or of the gradient, so that each is a lane."""
    width, lanes = variant.width, variant.lanes
    for lane in loop(0, lanes, width):
        for (part,) in row_chunks(length, width * variant.pack):
            square = [variant.load_words(_row(variant, base, stride, rows[lane + i]), part) for i in range(width)]
            for i, column in enumerate(transpose(square)):
                staged[(part[0] // variant.pack + i) * lanes + lane] = column


def _finite_words(variant: Variant, rows: Sequence[Pointer], part: Part) -> Value:
    """Words that each hold one channel of `pack` rows, with zeros for NaN and infinity."""
    if variant.pack == 1:
        x = variant.load_reals(rows[0], part)
        return select((x - x).equals(0), x, 0)
    low, high = (row.load(part[0], variant.width, part[1]).convert("zext", I32) for row in rows)
    halves = (low | (high << 16)).view(I16)
    return select((halves & 0x7F80).equals(0x7F80), 0, halves).view(I32)


@step
def stage_rows(
    variant: Variant, base: Value, stride: Value, rows: Pointer, count: Value, length: Value, staged: Pointer
) -> None:
    """Copy rows that a product will multiply by P or dS.

    The copies are finite, since a dropped entry's zero would not cancel a NaN. A kept entry's own P or dS is NaN then.
    """
    pack, pitch = variant.pack, _pitch(variant, length)
    for word in loop(0, count // pack):
        sources = [_row(variant, base, stride, rows[word * pack + i]) for i in range(pack)]
        for parts in row_chunks(length, variant.width, (4, 1)):
            for part in parts:
                staged[word * pitch + part[0]] = _finite_words(variant, sources, part)


def _as_words(variant: Variant, sources: list[Pointer], length: Value, staged: Pointer) -> list[Pointer]:
    if variant.stored_bytes >= 4:
        return sources
    copies = [staged + _pitch(variant, length) * i for i in range(len(sources))]
    addresses = [Variable(source.address) for source in sources]
    with when((length & 1 if variant.pack == 2 else length) > 0):
        for (part,) in row_chunks(length, variant.width * variant.pack):
            for source, copy in zip(sources, copies, strict=True):
                copy[part[0] // variant.pack] = variant.load_words(source, part)
        for address, copy in zip(addresses, copies, strict=True):
            address.value = copy.address
    return [Pointer(address.value, variant.word) for address in addresses]


@step
def multiply_keys(
    variant: Variant,
    columns: Pointer,
    base: Value,
    stride: Value,
    keys: Pointer,
    count: Value,
    length: Value,
    staged: Pointer,
    products: Pointer,
) -> None:
    """`products[key][lane]`: Q against K, or the gradient against V."""
    width, lanes, starts = variant.width, variant.lanes, range(0, variant.lanes, variant.width)
    for first, size in strips(count, _strip_sizes(variant, len(starts))):
        rows = _as_words(variant, [_row(variant, base, stride, keys[first + i]) for i in range(size)], length, staged)
        sums = _Products(variant, size, len(starts))
        later = [_row(variant, base, stride, keys[first + size + i]) for i in range(size)]
        for at in loop(0, length, CACHE_LINE // variant.stored_bytes):
            for row in later:
                row.prefetch(at, level=1)
        for word in loop(0, (length + variant.pack - 1) // variant.pack, unroll=2):
            vectors = [columns.view(variant.word).load(word * lanes + lane, width) for lane in starts]
            sums.add([row[word] for row in rows], vectors)
        for i in range(size):
            for lane, total in zip(starts, sums[i], strict=True):
                products[(first + i) * lanes + lane] = total


def _narrow(x: Value) -> Value:
    return call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, x.width), x.ir)


@step
def differentiate_softmax(
    variant: Variant,
    scores: Pointer,
    along_values: Pointer,
    bits: Pointer,
    count: Value,
    scale: Value,
    lses: Pointer,
    deltas: Pointer,
    weights: Pointer,
    slopes: Pointer,
    slopes_by_key: Pointer,
) -> None:
    """P and dS as words of adjacent lanes. Where a word is a pair, also dS as words of adjacent keys."""
    width, lanes, factor = variant.width, variant.lanes, base_two(variant, scale)
    for lane in range(0, lanes, width):
        lse, delta = lses.load(lane, width), deltas.load(lane, width)
        for key in loop(0, count, 2):
            pair = []
            for i in range(2):
                at = (key + i) * lanes + lane
                below_lse = fma(scores.load(at, width), factor, real_zeros(variant) - lse)
                kept = lane_mask(bits + (key + i), lane, width)
                weight, slope = score_gradient(variant, below_lse, kept, along_values.load(at, width) - delta)
                if variant.pack == 1:
                    weights[at], slopes[at] = weight, slope
                else:
                    pair.append(_narrow(slope))
                    weights.view(I16)[at], slopes.view(I16)[at] = _narrow(weight), pair[-1]
            if pair:
                low, high = (x.convert("zext", I32) for x in pair)
                slopes_by_key[key // 2 * lanes + lane] = low | (high << 16)


def _add_products(
    variant: Variant,
    factor: Callable[[Value, Value], Value],
    staged: Pointer,
    depth: Value,
    length: Value,
    scale: Value,
    row: Callable[[Value], Pointer],
    count: Value,
) -> None:
    """`row(i) += scale * sum(factor(i, j) * staged[j])`. Each sum starts from zero, which keeps long ones accurate."""
    width, pitch, times = variant.width, _pitch(variant, length), as_real(variant, scale)
    for parts in row_chunks(length, width, (4, 2, 1) if variant.cpu.registers == 32 else (2, 1)):
        for first, size in strips(count, _strip_sizes(variant, len(parts))):
            sums = _Products(variant, size, len(parts))
            for i in range(size):
                for at, _ in parts[:: CACHE_LINE // variant.cpu.vector_bytes]:
                    row(first + i).prefetch(at, level=1)
            for word in loop(0, depth // variant.pack, unroll=2):
                vectors = [staged.view(variant.word).load(word * pitch + at, width) for at, _ in parts]
                sums.add([factor(first + i, word) for i in range(size)], vectors)
            for i in range(size):
                to = row(first + i)
                for (at, mask), total in zip(parts, sums[i], strict=True):
                    to.store(at, fma(total, times, to.load(at, width, mask)), mask)


@step
def add_to_keys(
    variant: Variant,
    factors: Pointer,
    staged: Pointer,
    row_count: Value,
    length: Value,
    scale: Value,
    sums: Value,
    stride: Value,
    keys: Pointer,
    count: Value,
) -> None:
    """dS times Q into dK, or P times the gradient into dV."""
    words, pitch = factors.view(variant.word), variant.lanes // variant.pack

    def row(i: Value) -> Pointer:
        return Pointer(sums + keys[i] * stride, variant.real)

    _add_products(variant, lambda key, word: words[key * pitch + word], staged, row_count, length, scale, row, count)


@step
def add_to_queries(
    variant: Variant,
    slopes_by_key: Pointer,
    staged: Pointer,
    count: Value,
    d: Value,
    scale: Value,
    sums: Value,
    stride: Value,
    row_count: Value,
) -> None:
    """dS times K into dQ."""
    words, lanes = slopes_by_key.view(variant.word), variant.lanes

    def row(lane: Value) -> Pointer:
        return Pointer(sums + lane * stride, variant.real)

    _add_products(variant, lambda lane, word: words[word * lanes + lane], staged, count, d, scale, row, row_count)
