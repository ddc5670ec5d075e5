"""The arithmetic of the backward tile kernel.

The two products that give S and dP have a query in each lane, as in the forward pass. The three that give dQ, dK and dV
have channels in the lanes and broadcast P or dS, so that their results are rows and nothing is transposed back.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from attnbench.kernels.cpu.backward.steps import finite
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I16,
    I32,
    Pointer,
    Value,
    call,
    fma,
    loop,
    select,
    strips,
)
from attnbench.kernels.cpu.tile_products import Products, multiply_strip, positions, staged_pitch, strip_sizes
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import Part, row_chunks


def _rows(variant: Variant, matrix: Matrix, indices: Pointer, count: int) -> list[Pointer]:
    return [Pointer(matrix.address(indices[i]), variant.stored) for i in range(count)]


def _finite_words(variant: Variant, rows: Sequence[Pointer], part: Part) -> Value:
    """Words that each hold one channel of `pack` rows, with zeros for NaN and infinity."""
    if variant.pack == 1:
        return finite(variant.load_reals(rows[0], part))
    low, high = (row.load(part[0], variant.width, part[1]).convert("zext", I32) for row in rows)
    halves = (low | (high << 16)).view(I16)
    return select((halves & 0x7F80).equals(0x7F80), 0, halves).view(I32)


def stage_rows(variant: Variant, matrix: Matrix, rows: Pointer, count: Value, staged: Pointer) -> None:
    """Copy rows that `add_products` will multiply by P or dS."""
    pitch = staged_pitch(variant, matrix.channels)
    for parts in row_chunks(matrix.channels, variant.width, (4, 1)):
        for word in loop(0, count // variant.pack):
            sources = _rows(variant, matrix, rows + word * variant.pack, variant.pack)
            for part in parts:
                staged[word * pitch + part[0]] = _finite_words(variant, sources, part)


def multiply_keys(
    variant: Variant, columns: Pointer, matrix: Matrix, keys: Pointer, count: Value, staged: Pointer, products: Pointer
) -> None:
    """`products[key][lane]`: Q against K, or the gradient against V. Fetches a strip of `keys` past `count`."""
    width, lanes = variant.width, variant.lanes
    for first, size in strips(count, strip_sizes(variant, lanes // width)):
        later = _rows(variant, matrix, keys + first + size, size)
        for at in loop(0, matrix.channels, CACHE_LINE // variant.stored_bytes):
            for row in later:
                row.prefetch(at, level=1)
        rows = [matrix.address(keys[first + i]) for i in range(size)]
        sums = multiply_strip(variant, columns, rows, matrix.channels, staged)
        for i in range(size):
            for vector, total in enumerate(sums[i]):
                products[(first + i) * lanes + vector * width] = total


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
    width, pitch = variant.width, staged_pitch(variant, sums.channels)
    for parts in row_chunks(sums.channels, width, (4, 2, 1) if variant.cpu.registers == 32 else (2, 1)):
        for first, size in strips(count, strip_sizes(variant, len(parts))):
            rows = [Pointer(sums.address(index(first + i)), variant.real) for i in range(size)]
            for row in rows:
                for at, _ in parts[:: CACHE_LINE // variant.cpu.vector_bytes]:
                    row.prefetch(at, level=1)
            added = Products(variant, size, len(parts))
            for word in positions(variant, depth):
                vectors = [staged.view(variant.word).load(word * pitch + at, width) for at, _ in parts]
                added.add([factor(first + i, word) for i in range(size)], vectors)
            for i, row in enumerate(rows):
                for (at, mask), total in zip(parts, added[i], strict=True):
                    row.store(at, fma(total, scale, row.load(at, width, mask)), mask)
