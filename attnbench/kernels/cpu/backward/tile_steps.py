"""The arithmetic of the backward tile kernel.

The two products that give S and dP have a query in each lane, as in the forward pass. The three that give dQ, dK and dV
have channels in the lanes and broadcast P or dS, so that their results are rows and nothing is transposed back.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from attnbench.kernels.cpu.backward.steps import finite
from attnbench.kernels.cpu.row_steps import Matrix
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
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import Part, row_chunks, transpose


def _pitch(variant: Variant, channels: Value | int) -> Value | int:
    """Of staged rows, in words. An odd number of vectors spreads a column over the cache's sets."""
    return ((channels + variant.width - 1) // variant.width | 1) * variant.width


def _strip_sizes(variant: Variant, vectors: int) -> list[int]:
    """How many rows of `vectors` sums to take at once: as many as the registers hold, then fewer for what is left."""
    most = min(8, (variant.cpu.registers - vectors - 1) // vectors) // 2 * 2
    return [most, *(size for size in (4, 2) if size < most)]


def _rows(variant: Variant, matrix: Matrix, indices: Pointer, count: int) -> list[Pointer]:
    return [Pointer(matrix.address(indices[i]), variant.stored) for i in range(count)]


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


def stage_columns(variant: Variant, matrix: Matrix, rows: Pointer, staged: Pointer) -> None:
    """Transpose the window's rows of Q or of the gradient, so that each is a lane."""
    width, lanes = variant.width, variant.lanes
    for lane in loop(0, lanes, width):
        for (part,) in row_chunks(matrix.channels, width * variant.pack):
            square = [variant.load_words(row, part) for row in _rows(variant, matrix, rows + lane, width)]
            for i, column in enumerate(transpose(square)):
                staged[(part[0] // variant.pack + i) * lanes + lane] = column


def _finite_words(variant: Variant, rows: Sequence[Pointer], part: Part) -> Value:
    """Words that each hold one channel of `pack` rows, with zeros for NaN and infinity."""
    if variant.pack == 1:
        return finite(variant.load_reals(rows[0], part))
    low, high = (row.load(part[0], variant.width, part[1]).convert("zext", I32) for row in rows)
    halves = (low | (high << 16)).view(I16)
    return select((halves & 0x7F80).equals(0x7F80), 0, halves).view(I32)


def stage_rows(variant: Variant, matrix: Matrix, rows: Pointer, count: Value, staged: Pointer) -> None:
    """Copy rows that `add_products` will multiply by P or dS."""
    pitch = _pitch(variant, matrix.channels)
    for parts in row_chunks(matrix.channels, variant.width, (4, 1)):
        for word in loop(0, count // variant.pack):
            sources = _rows(variant, matrix, rows + word * variant.pack, variant.pack)
            for part in parts:
                staged[word * pitch + part[0]] = _finite_words(variant, sources, part)


def _as_words(variant: Variant, sources: list[Pointer], length: Any, staged: Pointer) -> list[Pointer]:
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


def multiply_keys(
    variant: Variant, columns: Pointer, matrix: Matrix, keys: Pointer, count: Value, staged: Pointer, products: Pointer
) -> None:
    """`products[key][lane]`: Q against K, or the gradient against V. Fetches a strip of `keys` past `count`."""
    width, lanes, starts = variant.width, variant.lanes, range(0, variant.lanes, variant.width)
    for first, size in strips(count, _strip_sizes(variant, len(starts))):
        rows = _as_words(variant, _rows(variant, matrix, keys + first, size), matrix.channels, staged)
        later = _rows(variant, matrix, keys + first + size, size)
        for at in loop(0, matrix.channels, CACHE_LINE // variant.stored_bytes):
            for row in later:
                row.prefetch(at, level=1)
        sums = _Products(variant, size, len(starts))
        for word in loop(0, (matrix.channels + variant.pack - 1) // variant.pack, unroll=2):
            vectors = [columns.view(variant.word).load(word * lanes + lane, width) for lane in starts]
            sums.add([row[word] for row in rows], vectors)
        for i in range(size):
            for lane, total in zip(starts, sums[i], strict=True):
                products[(first + i) * lanes + lane] = total


def to_bf16(x: Value) -> Value:
    return call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, x.width), x.ir)


def add_products(
    variant: Variant,
    factor: Callable[[Value, Value], Value],
    staged: Pointer,
    depth: Value,
    scale: Value,
    sums: Matrix,
    index: Callable[[Value], Value],
    count: Value,
) -> None:
    """`sums[index(i)] += scale * sum(factor(i, j) * staged[j])`. Starting from zero keeps long sums accurate."""
    width, pitch = variant.width, _pitch(variant, sums.channels)
    for parts in row_chunks(sums.channels, width, (4, 2, 1) if variant.cpu.registers == 32 else (2, 1)):
        for first, size in strips(count, _strip_sizes(variant, len(parts))):
            rows = [Pointer(sums.address(index(first + i)), variant.real) for i in range(size)]
            for row in rows:
                for at, _ in parts[:: CACHE_LINE // variant.cpu.vector_bytes]:
                    row.prefetch(at, level=1)
            added = _Products(variant, size, len(parts))
            for word in loop(0, depth // variant.pack, unroll=2):
                vectors = [staged.view(variant.word).load(word * pitch + at, width) for at, _ in parts]
                added.add([factor(first + i, word) for i in range(size)], vectors)
            for i, row in enumerate(rows):
                for (at, mask), total in zip(parts, added[i], strict=True):
                    row.store(at, fma(total, scale, row.load(at, width, mask)), mask)
