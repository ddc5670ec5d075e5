"""The tile kernel's running softmax, and its weights as floats, pairs of bf16 or bytes."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from attnbench.kernels.cpu.simd import (
    I1,
    I8,
    I32,
    Pointer,
    Value,
    Variable,
    all_lanes,
    constant,
    larger,
    library_function,
    loop,
    select,
    when,
)
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import exp2

KEY_MULTIPLE = 4  # a block's key count is padded to this
# The running softmax of a window: one value a lane for each of these.
TOPS, TOTALS, BLOCK_TOPS, FACTORS = range(STATE_ROWS := 4)
_HEADROOM = 6  # in base 2
_LEAST_PRECISE = 8  # of 255 steps; a smaller weight can be rounded by more than 6%
_HEAVY_KEYS = 4  # as many sinks as a block may hold


def _highest(variant: Variant, scores: Pointer, count: Value) -> Value:
    tops = [Variable(constant(variant.real, variant.lowest, variant.width)) for _ in range(KEY_MULTIPLE)]
    for key in loop(0, count, KEY_MULTIPLE):
        for i, top in enumerate(tops):
            top.value = larger(scores.load((key + i) * variant.lanes, variant.width), top.value)
    return reduce(larger, (top.value for top in tops))


def _write_weights(
    variant: Variant, below_top: Callable[[Value], Value], count: Value, weights: Pointer
) -> tuple[Value, Value]:
    """For one vector of lanes. Returns the weights' sum and, for bytes, the sum of them cut to `_LEAST_PRECISE`."""
    lanes, pack, cut_total = variant.lanes, variant.pack, Variable(variant.zeros())
    totals = [Variable(variant.zeros()) for _ in range(KEY_MULTIPLE // pack)]
    for key in loop(0, count, KEY_MULTIPLE):
        below = [below_top((key + i) * lanes) for i in range(KEY_MULTIPLE)]
        for i, total in enumerate(totals):
            weights[(key // pack + i) * lanes] = word = variant.probability_word(below[i * pack : (i + 1) * pack])
            total.value = variant.add_probabilities(total.value, word)
            if pack == 4:
                cut = library_function("umin", word.view(I8), constant(I8, _LEAST_PRECISE, 4 * variant.width))
                cut_total.value = variant.add_probabilities(cut_total.value, cut.view(I32))
    return variant.as_real(reduce(operator.add, (total.value for total in totals))), cut_total.value


def _write_bytes(
    variant: Variant, scores: Pointer, count: Value, weights: Pointer, block_top: Pointer, may_split: Value
) -> tuple[Value, Value]:
    """8-bit weights against the block's own top score. Returns their sum, and whether keys were left for later.

    Where a few keys dwarf the rest, as a sink does, bytes would round the rest away, though the output may consist of
    little else. Such a lane takes only its heavy keys now, and leaves the others in `scores`, with a top of their own.
    """
    width, base = variant.width, block_top.load(0, variant.width)
    block_top[0] = constant(variant.real, variant.lowest, width)
    total, cut_total = _write_weights(variant, lambda at: scores.load(at, width) - base, count, weights)
    added, has_split = Variable(total), Variable(constant(I1, 0))

    def is_precise(kept: Value) -> Value:
        shortfall = kept * _LEAST_PRECISE - cut_total
        return (larger(kept - _HEAVY_KEYS, 1) * (_LEAST_PRECISE // 2) >= shortfall) | base.equals(variant.lowest)

    with when(may_split & (all_lanes(is_precise(count.convert("trunc", I32))) ^ 1)):
        kept = Variable(variant.zeros())
        for key in loop(0, count, unroll=KEY_MULTIPLE):
            kept.value += (scores.load(key * variant.lanes, width) > -math.inf).convert("zext", I32)
        has_split.value = all_lanes(precise := is_precise(kept.value)) ^ 1
        with when(has_split.value):
            least = select(precise, -math.inf, base + math.log2(_LEAST_PRECISE / 255))

            def take_heavy(at: Value) -> Value:
                score = scores.load(at, width)
                scores[at] = select(score < least, score, -math.inf)
                return select(score < least, -math.inf, score - base)

            added.value, _ = _write_weights(variant, take_heavy, count, weights)
            block_top[0] = _highest(variant, scores, count)
    return added.value, has_split.value


def _raise_tops(variant: Variant, state: Pointer, block_top: Value, sums: Pointer, dv: Value) -> Value:
    """For one vector of lanes. A top is raised only once it is `_HEADROOM` too low, so the sums are seldom rescaled."""
    width, lanes = variant.width, variant.lanes
    old_top, total = state.load(TOPS * lanes, width), state.load(TOTALS * lanes, width)
    stays = (block_top - old_top > _HEADROOM) ^ 1
    state[TOPS * lanes] = top = select(stays, old_top, block_top)
    with when(all_lanes(stays | total.equals(0)) ^ 1):
        factor = exp2(old_top - top)
        state[TOTALS * lanes] = total * factor
        for at in loop(0, dv * lanes, lanes, unroll=4):
            sums[at] = sums.load(at, width) * factor
    return top


def softmax(
    variant: Variant,
    scores: Pointer,
    count: Value,
    weights: Pointer,
    state: Pointer,
    sums: Pointer,
    dv: Value,
    may_split: Value,
) -> Value:
    """Turn scores into words of weights, and advance the running softmax. Returns whether to go round again."""
    width, lanes, again = variant.width, variant.lanes, Variable(constant(I1, 0))
    for lane in loop(0, lanes, width):
        own, own_scores = state + lane, scores + lane
        block_top = own.load(BLOCK_TOPS * lanes, width)
        if variant.has_biases or variant.softcap:
            block_top = _highest(variant, own_scores, count)
        top = _raise_tops(variant, own, block_top, sums + lane, dv)
        if variant.pack == 4:
            added, has_split = _write_bytes(
                variant, own_scores, count, weights + lane, own + BLOCK_TOPS * lanes, may_split
            )
            own[FACTORS * lanes] = block_weight = exp2(block_top - top)
            added, again.value = added * block_weight, again.value | has_split
        else:

            def below_top(at: Value, scores: Pointer = own_scores, top: Value = top) -> Value:
                return scores.load(at, width) - top

            added, _ = _write_weights(variant, below_top, count, weights + lane)
        own[TOTALS * lanes] = own.load(TOTALS * lanes, width) + added
    return again.value
