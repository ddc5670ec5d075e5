"""Partial results, for a row whose keys are shared between pieces or kernels.

A partial is a vector whose first two lanes are the top score and the total weight, then the weighted sum of V.
"""

from typing import Any

import numpy as np

from attnbench.kernels.cpu.arguments import arguments_at, assignment_of, out_row_at
from attnbench.kernels.cpu.simd import Pointer, Value, broadcast, fma, larger, loop, select
from attnbench.kernels.cpu.variant import Variant, pointer, step
from attnbench.kernels.cpu.vectors import exp2, row_chunks

TOP, TOTAL = 0, 1


def partial_size(variant: Variant, dv: int) -> int:
    return (1 + -(-dv // variant.width)) * variant.cpu.vector_bytes


def as_real(variant: Variant, number: Value) -> Value:
    """A float64 argument in the variant's precision."""
    return number.convert("fptrunc", variant.real)


def normaliser(variant: Variant, total: Value, out_scale: Value) -> Value:
    """What turns a row's sums into its output: zero for a row with no keys."""
    return select(total.equals(0), 0, as_real(variant, out_scale) / total)


@step
def absorb(variant: Variant, into: Pointer, other: Pointer, dv: Value) -> None:
    width, top = variant.width, larger(into[TOP], other[TOP])
    own_weight, other_weight = (exp2(broadcast(partial[TOP] - top, width)) for partial in (into, other))
    into[TOP], into[TOTAL] = top, fma(into[TOTAL], own_weight[0], other[TOTAL] * other_weight[0])
    for at in loop(width, dv + width, width):
        into[at] = fma(into.load(at, width), own_weight, other.load(at, width) * other_weight)


@step
def finish(variant: Variant, partial: Pointer, out: Pointer, dv: Value, out_scale: Value) -> None:
    factor = normaliser(variant, partial[TOTAL], out_scale)
    for (part,) in row_chunks(dv, variant.width):
        sums = partial.load(part[0] + variant.width, variant.width)
        variant.store_reals(out.view(variant.stored), part, sums * factor)


def merge_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is row `rows[i]`, whose partials are `slots[offsets[i]:offsets[i + 1]]`, always joined in that order."""
    args = arguments_at(address)
    task = assignment_of(args, job)
    rows, slots, offsets = pointer(args.rows, np.int32), pointer(args.slots, np.int32), pointer(args.offsets, np.int64)
    for item in range(task.first, task.end):
        joined = task.partials + slots[offsets[item]] * args.partial_size
        for other in range(offsets[item] + 1, offsets[item + 1]):
            absorb(variant, joined, task.partials + slots[other] * args.partial_size, args.dv)
        finish(variant, joined, out_row_at(args, task, rows[item]), args.dv, args.out_scale)
