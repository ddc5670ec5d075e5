"""The SIMD steps of the row kernel. Lanes are channels, and then, for the softmax, keys."""

from attnbench.kernels.cpu.partials import TOP, TOTAL, as_real, normaliser
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I8,
    I64,
    Pointer,
    Value,
    Variable,
    both_ways,
    constant,
    first_lanes,
    fma,
    larger,
    loop,
    select,
    when,
)
from attnbench.kernels.cpu.variant import Variant, step
from attnbench.kernels.cpu.vectors import Part, across, prefetch_row, row_chunks, sum_each

_CHUNK_SIZES = (8, 4, 2, 1)  # vectors held in registers during one pass over a row's keys


def _row(variant: Variant, base: Value, stride: Value, key: Value) -> Pointer:
    return Pointer(base + key.convert("sext", I64) * stride, variant.stored)


def _prefetch(variant: Variant, row: Pointer, parts: list[Part], elements: int) -> None:
    start = (row + parts[0][0]).view(I8)
    for offset in range(0, len(parts) * elements * variant.stored_bytes, CACHE_LINE):
        start.prefetch(offset, level=1)


@step
def fetch_row(variant: Variant, address: Value, length: Value) -> None:
    prefetch_row(address, length * variant.stored_bytes)


@step
def multiply(
    variant: Variant,
    query: Pointer,
    keys: Pointer,
    count: Value,
    k: Value,
    k_stride: Value,
    d: Value,
    products: Pointer,
    prefetch: Value,
    v: Value,
    v_stride: Value,
) -> None:
    """For each key, a vector whose lanes sum to its score. Meanwhile, fetch the values of these keys."""
    width, elements = variant.width, variant.width * variant.pack
    products = products.view(variant.sum_kind)
    for parts in row_chunks(d, elements, _CHUNK_SIZES):
        query_words = [variant.load_words(query.view(variant.stored), part) for part in parts]
        for is_first in both_ways(parts[0][0].equals(0)):
            for i in loop(0, count):
                with when(prefetch):
                    _prefetch(variant, _row(variant, v, v_stride, keys[i]), parts, elements)
                key = _row(variant, k, k_stride, keys[i])
                total = variant.zeros() if is_first else products.load(i * width, width)
                for part, word in zip(parts, query_words, strict=True):
                    total = variant.multiply_add(total, variant.load_key_words(key, part), word)
                products[i * width] = total


@step
def add_up(variant: Variant, products: Pointer, count: Value, scale: Value, scores: Pointer) -> None:
    """Scores in base 2, for the keys of several rows at once, so that short rows waste no lanes."""
    width = variant.width
    for first in loop(0, count, width):
        square = [products.view(variant.sum_kind).load((first + i) * width, width) for i in range(width)]
        scores[first] = variant.as_real(sum_each(square)) * as_real(variant, scale)


@step
def softmax(variant: Variant, scores: Pointer, count: Value, weights: Pointer, top_out: Pointer) -> None:
    """One segment's weights against its own top score. Writes up to a vector past the last weight."""
    width = variant.width
    high = Variable(constant(variant.real, variant.lowest, width))
    for at in loop(0, count, width):
        high.value = select(first_lanes(count - at, width), larger(scores.load(at, width), high.value), high.value)
    top = across(high.value, larger)
    top_out[0] = top[0]
    for at in loop(0, count, width):
        weights[at] = variant.probability(scores.load(at, width) - top)


@step
def accumulate_values(
    variant: Variant,
    weights: Pointer,
    top: Pointer,
    keys: Pointer,
    count: Value,
    v: Value,
    v_stride: Value,
    dv: Value,
    to: Pointer,
    partial: Value,
    out_scale: Value,
    prefetch: Value,
    later_keys: Pointer,
    k: Value,
    k_stride: Value,
) -> None:
    """One segment's weighted values, as a row of the output or as a partial. Meanwhile, fetch later keys."""
    width = variant.width
    for parts in row_chunks(dv, width, _CHUNK_SIZES):
        total = Variable(constant(variant.real, 0))
        sums = [Variable(constant(variant.real, 0, width)) for _ in parts]
        for i in loop(0, count):
            with when(prefetch):
                _prefetch(variant, _row(variant, k, k_stride, later_keys[i]), parts, width)
            weight, value = weights[i], _row(variant, v, v_stride, keys[i])
            total.value += weight
            for part, running in zip(parts, sums, strict=True):
                running.value = fma(weight, variant.load_reals(value, part), running.value)
        for is_partial in both_ways(partial):
            if is_partial:
                to[TOP], to[TOTAL] = top[0], total.value
                for part, running in zip(parts, sums, strict=True):
                    to[part[0] + width] = running.value
            else:
                factor = normaliser(variant, total.value, out_scale)
                for part, running in zip(parts, sums, strict=True):
                    variant.store_reals(to.view(variant.stored), part, running.value * factor)
