"""The SIMD steps that the backward pass's jobs share."""

import math

from attnbench.kernels.cpu.simd import Pointer, Value, Variable, both_ways, constant, fma, loop, select, smaller
from attnbench.kernels.cpu.variant import Variant, as_real, step
from attnbench.kernels.cpu.vectors import across, row_chunks

LOG2_E = 1 / math.log(2)


def real_zeros(variant: Variant) -> Value:
    return constant(variant.real, 0, variant.width)


def base_two(variant: Variant, scale: Value) -> Value:
    return as_real(variant, scale * LOG2_E)


def score_gradient(variant: Variant, below_lse: Value, kept: Value, along_value: Value) -> tuple[Value, Value]:
    """P and dS, from `score - lse` in base 2 and `grad . v - delta`. Both are zero for a dropped entry, even of NaN."""
    # Rounding can leave a huge score far above its lse.
    weight = select(kept, variant.probability(smaller(0, below_lse)), 0)
    return weight, select(weight.equals(0), 0, weight * along_value)


@step
def read_row_terms(
    variant: Variant, grad: Pointer, out: Pointer, dv: Value, lse: Pointer, lse_to: Pointer, delta_to: Pointer
) -> None:
    """A row's lse in base 2, and its delta, `grad . out`.

    The lse becomes NaN if `grad` is not finite, which takes that fault to dV even where a kernel multiplies by a
    cleaned copy of `grad`.
    """
    delta, fault = Variable(real_zeros(variant)), Variable(real_zeros(variant))
    for (part,) in row_chunks(dv, variant.width):
        gradient, output = (variant.load_reals(row.view(variant.stored), part) for row in (grad, out))
        delta.value, fault.value = fma(gradient, output, delta.value), fma(gradient, 0, fault.value)
    delta_to[0] = across(delta.value, Value.__add__)[0]
    lse_to[0] = fma(lse[0], LOG2_E, across(fault.value, Value.__add__)[0])


@step
def clear_rows(variant: Variant, first: Value, stride: Value, count: Value, length: Value) -> None:
    for row in loop(0, count):
        for parts in row_chunks(length, variant.width, (4, 1)):
            for at, mask in parts:
                Pointer(first + row * stride, variant.real).store(at, real_zeros(variant), mask)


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
