"""The terms of the scores and of the softmax, for every Numba kernel, forward or backward.

Scores are in base 2, in a buffer indexed [key][lane] with `variant.lanes` lanes, and -inf marks a dropped entry. A
kernel calls `open_terms` for each window, then `cap_scores` and `add_biases` for each block of its keys, in order.
A step emits nothing for a term that its variant lacks.
"""

import math
import struct

import numpy as np

from attnbench.kernels.cpu.arguments import LOG2_E, address_of
from attnbench.kernels.cpu.biases import BIAS, EDGE_BIAS, TermScratch, gather_biases
from attnbench.kernels.cpu.simd import (
    I32,
    I64,
    Pointer,
    Value,
    constant,
    fma,
    larger,
    library_function,
    loop,
    select,
    shuffle,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import tanh
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_ADDRESSES = ["bias", "edge_bias", "edge_offsets", "slopes", "sinks", "lse", "padding"]
_STRIDES = ["bias_batch", "bias_head", "bias_row", "bias_key", "edge_head"]  # in bytes; 0 along an axis of size 1
TERMS = np.dtype([*((name, "i8") for name in [*_ADDRESSES, *_STRIDES, "heads", "m", "n", "fold"]), ("softcap", "f8")])
_pack = struct.Struct(f"{TERMS.itemsize // 8 - 1}qd").pack
_TANH_DEGREE = {"fp64": 11, "fp32": 6, "fp16": 5, "bf16": 4}  # its error is multiplied by the score
_SQUEEZE = 0.25  # what stands for LOG2_E, as a slope, near the ends of the type
_CAP_RANGE = 1e-30, 1e30  # beyond these a cap changes nothing more, and its inverse would not fit a float


def term_fields(problem: Problem, tensors: Tensors, fold: int = 0) -> bytes:
    """A TERMS record. `fold` is as in the block of arguments."""
    bias, edge_bias, offsets = tensors.bias, tensors.edge_bias, problem.edge_bias and problem.edge_bias.offsets
    arrays = bias, edge_bias, offsets, tensors.slopes, tensors.sinks, tensors.lse, problem.key_padding
    strides = [0] * 4 if bias is None else [x if size > 1 else 0 for x, size in zip(bias.strides, bias.shape)]  # noqa: B905
    strides.append(edge_bias.strides[0] if edge_bias is not None and len(edge_bias) > 1 else 0)
    softcap = min(max(problem.softcap or 0, _CAP_RANGE[0]), _CAP_RANGE[1]) * LOG2_E
    return _pack(*map(address_of, arrays), *strides, problem.heads, problem.m, problem.n, fold, softcap)


def add_in_base_2(variant: Variant, natural: Value, score: Value | float = 0) -> Value:
    """A natural exponent added to a score. Models mask with the type's lowest number, which would overflow in base 2.

    So under a bias the largest are squeezed. They keep their order, which is all that counts at that size.
    """
    exact = fma(natural, LOG2_E, score)
    if not (variant.bias or variant.edge_bias):
        return exact
    squeezed, offset = fma(natural, _SQUEEZE, score * (_SQUEEZE / LOG2_E)), _SQUEEZE * variant.lowest
    return smaller(squeezed - offset, larger(squeezed + offset, exact))


def _natural(variant: Variant, exponent: Value) -> Value:
    """The inverse of `add_in_base_2`."""
    exact = exponent * (1 / LOG2_E)
    if not (variant.bias or variant.edge_bias):
        return exact
    low, high = ((exponent - sign * _SQUEEZE * variant.lowest) * (1 / _SQUEEZE) for sign in (1, -1))
    most = float(np.finfo(DTYPES[variant.dtype].summed).max)
    return smaller(most, larger(-most, larger(high, smaller(low, exact))))


def _head_and_row(record: Fields, first_head: Value, plan_row: Value) -> tuple[Value, Value]:
    """An unused lane stands for row 0, which can always be read."""
    folded = larger(plan_row.convert("sext", I64), 0)
    row = folded >> record.fold
    return first_head + folded - (row << record.fold), row


@step
def open_terms(
    variant: Variant, terms: Value, item: Value, head: Value, rows: Pointer, ranks: Value, scratch: Value
) -> None:
    """Find each lane's terms. `ranks` is 0, or the address of how many of each row's keys earlier pieces took."""
    if not variant.has_biases:
        return
    record, own = Fields(terms, TERMS), TermScratch(variant, scratch)
    own.key_stride[0] = record.bias_key
    own.padding[0] = select(record.padding.equals(0), 0, record.padding + item * record.n)
    for lane in loop(0, variant.lanes):
        lane_head, row = _head_and_row(record, head, rows[lane])
        if variant.bias:
            offset = item * record.bias_batch + lane_head * record.bias_head + row * record.bias_row
            own.places[BIAS][lane] = record.bias + offset
        if variant.edge_bias:
            entry = Pointer(record.edge_offsets, I64)[row]
            own.places[EDGE_BIAS][lane] = record.edge_bias + lane_head * record.edge_head + entry * variant.real_bytes
            with when(ranks > 0):
                own.places[EDGE_BIAS][lane] += Pointer(ranks, I32)[lane].convert("sext", I64) * variant.real_bytes
        if variant.alibi:
            own.positions[lane] = (row + record.n - record.m).convert("trunc", I32)
            own.slopes[lane] = Pointer(record.slopes, variant.real)[lane_head] * -LOG2_E


def fetch_terms(variant: Variant, terms: Value, head: Value, soon: Pointer, later: Pointer) -> None:
    """For short windows, whose rows may be out of order: fetch one's edge bias, and the offsets of a later one's."""
    if not variant.edge_bias or variant.lanes == 1:
        return
    record = Fields(terms, TERMS)
    offsets = Pointer(record.edge_offsets, I64)
    for lane in range(variant.lanes):
        offsets.prefetch(_head_and_row(record, head, later[lane])[1], level=1)
        lane_head, row = _head_and_row(record, head, soon[lane])
        entries = Pointer(record.edge_bias + lane_head * record.edge_head, variant.real)
        for entry in (offsets[row], offsets[row + 1] - 1):
            entries.prefetch(entry, level=1)


@step
def cap_scores(variant: Variant, terms: Value, scores: Pointer, count: Value) -> None:
    if not variant.softcap:
        return
    cap = as_real(variant, Fields(terms, TERMS).softcap)
    inverse = constant(variant.real, 1) / cap
    for at in loop(0, count * variant.lanes, variant.width):
        score = scores.load(at, variant.width)
        scores[at] = select(score.equals(-math.inf), score, tanh(score * inverse, _TANH_DEGREE[variant.dtype]) * cap)


@step
def add_biases(variant: Variant, keys: Pointer, bits: Pointer, count: Value, scores: Pointer, scratch: Value) -> None:
    """The bias, the edge bias and ALiBi. `bits` has each key's lanes, and is not read if there is one lane.

    Under an edge bias, the keys must be all those of the mask: this is where the padded ones are dropped.
    """
    if not variant.has_biases:
        return
    own, width, lanes = TermScratch(variant, scratch), variant.width, variant.lanes
    gather_biases(variant, own, keys, bits, count)
    side = min(lanes, width)  # a vector holds this many lanes of each of its keys
    for lane in range(0, lanes, width):
        if variant.alibi:
            by_lane = (x.load(lane, side) for x in (own.positions, own.slopes))
            positions, slopes = (shuffle(x, x, [i % side for i in range(width)]) for x in by_lane)
        for key in loop(0, count, width // side):
            at = key * lanes + lane
            score = scores.load(at, width)
            if variant.alibi:
                by_key = keys.load(key, width // side)
                distance = shuffle(by_key, by_key, [i // side for i in range(width)]) - positions
                score = fma(abs(distance.convert("sitofp", variant.real)), slopes, score)
            if variant.bias or variant.edge_bias:
                bias = own.biases.load(at, width)
                dropped = score.equals(-math.inf) | bias.equals(-math.inf)
                score = select(dropped, -math.inf, add_in_base_2(variant, bias, score))
            scores[at] = score


def closing_factor(
    variant: Variant, terms: Value, item: Value, head: Value, plan_row: Value, top: Value, total: Value
) -> Value:
    """What turns one row's sums into its output, given its sink. It also writes the row's `lse`."""
    record, kept = Fields(terms, TERMS), constant(variant.real, 1)
    head, row = _head_and_row(record, head, plan_row)
    if variant.sinks:
        sink = add_in_base_2(variant, Pointer(record.sinks, variant.real)[head])
        lesser = library_function("exp2", -abs(top - sink))
        kept = select(sink > top, lesser, 1)
        top, total = larger(sink, top), fma(total, kept, select(sink > top, 1, lesser))
    if variant.lse:
        with when(plan_row >= 0):
            at = (item * record.heads + head) * record.m + row
            Pointer(record.lse, variant.real)[at] = _natural(variant, top) + library_function("log", total)
    return select(total.equals(0), 0, kept / total)
