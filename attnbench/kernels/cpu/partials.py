"""Turning a row's sums into its output, and partial results for a row whose keys are shared between pieces or kernels.

A partial is a vector whose first two lanes are the top score and the total weight, then the weighted sum of V.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from attnbench.kernels.cpu.arguments import arguments_at, assignment_of, row_address
from attnbench.kernels.cpu.simd import (
    I32,
    I64,
    Pointer,
    Value,
    all_lanes,
    broadcast,
    constant,
    fma,
    larger,
    loop,
    select,
    when,
)
from attnbench.kernels.cpu.terms import closing_factor
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import exp2, row_chunks

TOP, TOTAL = 0, 1


def partial_size(variant: Variant, dv: int) -> int:
    return (1 + -(-dv // variant.width)) * variant.cpu.vector_bytes


def normaliser(variant: Variant, args: Fields, total: Value) -> Value:
    """What turns rows' sums into their output where there is no sink: zero for a row with no keys."""
    return select(total.equals(0), 0, as_real(variant, args.out_scale) / total)


def row_factor(variant: Variant, args: Fields, task: Any, row: Value, top: Value, total: Value) -> Value:
    """The same for one row, with any sink and `lse`."""
    if variant.closes_rows:
        return closing_factor(variant, args.terms, task.batch_item, task.head, row, top, total)
    return normaliser(variant, args, total)


def watch_for_nan(variant: Variant, args: Fields, sums: Iterable[Value]) -> None:
    """A dropped key weighs zero, but zero times NaN or infinity is NaN. If that may have happened, say so."""
    if variant.weighs_dropped_keys and not variant.careful:
        probe = reduce(operator.add, sums)
        with when(all_lanes((probe - probe).equals(0)) ^ 1):
            args.address_of("spoiled")[0] = constant(I64, 1)


def absorb(variant: Variant, into: Pointer, other: Pointer, dv: Value | int) -> None:
    width, top = variant.width, larger(into[TOP], other[TOP])
    own_weight, other_weight = (exp2(broadcast(partial[TOP] - top, width)) for partial in (into, other))
    into[TOP], into[TOTAL] = top, fma(into[TOTAL], own_weight[0], other[TOTAL] * other_weight[0])
    for at in loop(width, dv + width, width):
        into[at] = fma(into.load(at, width), own_weight, other.load(at, width) * other_weight)


def finish(variant: Variant, args: Fields, task: Any, partial: Pointer, row: Value, dv: Value | int) -> None:
    factor = row_factor(variant, args, task, row, partial[TOP], partial[TOTAL])
    out = Pointer(row_address(args, task, "out", row), variant.stored)
    for (part,) in row_chunks(dv, variant.width):
        variant.store_reals(out, part, partial.load(part[0] + variant.width, variant.width) * factor)


@step
def _merge(variant: Variant, args: Fields, task: Any) -> None:
    rows, slots, offsets = Pointer(args.rows, I32), Pointer(args.slots, I32), Pointer(args.offsets, I64)

    def partial(at: Value) -> Pointer:
        return Pointer(task.partials + slots[at].convert("sext", I64) * args.partial_size, variant.real)

    for item in loop(task.first, task.end):
        joined = partial(offsets[item])
        for other in loop(offsets[item] + 1, offsets[item + 1]):
            absorb(variant, joined, partial(other), args.dv)
        finish(variant, args, task, joined, rows[item], args.dv)


def merge_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is row `rows[i]`, whose partials are `slots[offsets[i]:offsets[i + 1]]`, always joined in that order."""
    args = arguments_at(address)
    _merge(variant, args, assignment_of(args, job))
