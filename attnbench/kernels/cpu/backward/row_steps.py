"""The SIMD steps of the backward row kernel. Lanes are channels, and then, for the softmax, keys."""

from attnbench.kernels.cpu.backward.steps import base_two, real_zeros, score_gradient
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I1,
    I8,
    I64,
    Pointer,
    Value,
    Variable,
    both_ways,
    constant,
    fma,
    loop,
    when,
)
from attnbench.kernels.cpu.variant import Variant, as_real, step
from attnbench.kernels.cpu.vectors import row_chunks, sum_each


def _chunk_sizes(variant: Variant) -> tuple[int, ...]:
    """Vectors that one pass over a row's keys covers. It holds two registers for each."""
    return (8, 4, 2, 1) if variant.cpu.registers == 32 else (4, 2, 1)


def _address(base: Value, stride: Value, key: Value) -> Value:
    return base + key.convert("sext", I64) * stride


def _prefetch(address: Value, first: Value, count: int, size: int) -> None:
    for offset in range(0, count * size, CACHE_LINE):
        Pointer(address + first * size, I8).prefetch(offset, level=1)


@step
def multiply(
    variant: Variant,
    row: Pointer,
    keys: Pointer,
    count: Value,
    base: Value,
    stride: Value,
    length: Value,
    products: Pointer,
    far: Value,
    sums: Value,
    sums_stride: Value,
) -> None:
    """For each key, a vector whose lanes sum to `row . key`. Meanwhile, fetch the sums of these keys."""
    width, elements = variant.width, variant.width * variant.pack
    for parts in row_chunks(length, elements, _chunk_sizes(variant)):
        words = [variant.load_words(row.view(variant.stored), part) for part in parts]
        for is_first in both_ways(parts[0][0].equals(0)):
            for i in loop(0, count):
                with when(far):
                    _prefetch(
                        _address(sums, sums_stride, keys[i]), parts[0][0], len(parts) * elements, variant.real_bytes
                    )
                key = Pointer(_address(base, stride, keys[i]), variant.stored)
                total = variant.zeros() if is_first else products.load(i * width, width)
                for part, word in zip(parts, words, strict=True):
                    total = variant.multiply_add(total, variant.load_words(key, part), word)
                products[i * width] = total


@step
def add_up(
    variant: Variant, k_products: Pointer, v_products: Pointer, count: Value, scores: Pointer, along_values: Pointer
) -> None:
    width = variant.width
    for first in loop(0, count, width):
        for products, to in ((k_products, scores), (v_products, along_values)):
            to[first] = sum_each([products.load((first + i) * width, width) for i in range(width)])


@step
def differentiate_softmax(
    variant: Variant,
    scores: Pointer,
    along_values: Pointer,
    count: Value,
    scale: Value,
    lse: Pointer,
    delta: Pointer,
    weights: Pointer,
    slopes: Pointer,
) -> None:
    """One segment's P, and its dS times the scale. Writes up to a vector past the last of each."""
    width = variant.width
    for at in loop(0, count, width):
        below_lse = fma(scores.load(at, width), base_two(variant, scale), real_zeros(variant) - lse[0])
        weight, slope = score_gradient(
            variant, below_lse, constant(I1, 1, width), along_values.load(at, width) - delta[0]
        )
        weights[at], slopes[at] = weight, slope * as_real(variant, scale)


def _add(
    variant: Variant,
    factors: Pointer,
    row: Pointer,
    keys: Pointer,
    count: Value,
    length: Value,
    sums: Value,
    sums_stride: Value,
    far: Value,
    later_keys: Pointer,
    base: Value,
    stride: Value,
    row_sums: Pointer | None,
) -> None:
    width = variant.width
    for parts in row_chunks(length, width, _chunk_sizes(variant)):
        channels = [variant.load_reals(row.view(variant.stored), part) for part in parts]
        totals = [Variable(real_zeros(variant)) for _ in parts]
        for i in loop(0, count):
            with when(far):
                _prefetch(_address(base, stride, later_keys[i]), parts[0][0], len(parts) * width, variant.stored_bytes)
            factor, key = factors[i], keys[i]
            to, source = (
                Pointer(_address(sums, sums_stride, key), variant.real),
                Pointer(_address(base, stride, key), variant.stored),
            )
            for part, channel, total in zip(parts, channels, totals, strict=True):
                if row_sums:
                    total.value = fma(factor, variant.load_reals(source, part), total.value)
                to.store(part[0], fma(factor, channel, to.load(part[0], width, part[1])), part[1])
        if row_sums:
            for (at, _), total in zip(parts, totals, strict=True):
                row_sums[at] = row_sums.load(at, width) + total.value


@step
def add_to_keys(
    variant: Variant,
    factors: Pointer,
    row: Pointer,
    keys: Pointer,
    count: Value,
    length: Value,
    sums: Value,
    sums_stride: Value,
    far: Value,
    later_keys: Pointer,
    base: Value,
    stride: Value,
    row_sums: Pointer,
) -> None:
    _add(variant, factors, row, keys, count, length, sums, sums_stride, far, later_keys, base, stride, row_sums)


@step
def add_to_values(
    variant: Variant,
    factors: Pointer,
    row: Pointer,
    keys: Pointer,
    count: Value,
    length: Value,
    sums: Value,
    sums_stride: Value,
    far: Value,
    later_keys: Pointer,
    base: Value,
    stride: Value,
) -> None:
    _add(variant, factors, row, keys, count, length, sums, sums_stride, far, later_keys, base, stride, None)
