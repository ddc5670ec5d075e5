"""Clearing and adding up rows of sums, for the kernels and for the jobs around them."""

from attnbench.kernels.cpu.simd import Pointer, Value, Variable, both_ways, constant, loop, select
from attnbench.kernels.cpu.variant import Variant, step
from attnbench.kernels.cpu.vectors import prefetch_row, row_chunks


def real_zeros(variant: Variant) -> Value:
    return constant(variant.real, 0, variant.width)


def finite(x: Value) -> Value:
    """Zero for NaN and infinity, which a dropped entry's zero would not cancel. A kept entry's P or dS is NaN then."""
    return select((x - x).equals(0), x, 0)


@step
def clear_rows(variant: Variant, first: Value, stride: Value, count: Value, length: Value) -> None:
    for row in loop(0, count):
        for parts in row_chunks(length, variant.width, (4, 1)):
            for at, mask in parts:
                Pointer(first + row * stride, variant.real).store(at, real_zeros(variant), mask)


@step
def fetch_row(variant: Variant, address: Value, length: Value) -> None:
    prefetch_row(address, length * variant.stored_bytes)


@step
def write_sum(
    variant: Variant, to: Pointer, as_stored: Value, first: Value, stride: Value, count: Value, length: Value
) -> None:
    """Add up `count` rows of floats in order, and write the sum as floats or in the stored type."""
    for (part,) in row_chunks(length, variant.width):
        total = Variable(Pointer(first, variant.real).load(part[0], variant.width))
        for row in loop(1, count):
            total.value += Pointer(first + row * stride, variant.real).load(part[0], variant.width)
        for is_stored in both_ways(as_stored):
            if is_stored:
                variant.store_reals(to.view(variant.stored), part, total.value)
            else:
                to[part[0]] = total.value
