"""The SIMD steps of the tile kernel.

Each lane of a vector is one query of the window. Softmax then needs no sums across lanes, K and V are read by
broadcast wherever their rows lie, and a key's mask is one integer. Buffers are indexed [position][lane].
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir

from attnbench.kernels.cpu.arguments import row_address
from attnbench.kernels.cpu.partials import TOP, TOTAL, normaliser, row_factor, watch_for_nan
from attnbench.kernels.cpu.simd import (
    I1,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    all_lanes,
    both_ways,
    broadcast,
    constant,
    fma,
    larger,
    library_function,
    loop,
    select,
    shuffle,
    strips,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import exp2, prefetch_row, row_chunks, transpose

KEY_MULTIPLE = 4  # a block's key count is padded to this
# The running softmax of a window: one value a lane for each of these.
_TOP, _TOTAL, _BLOCK_TOP, _OLD_WEIGHT, _BLOCK_WEIGHT = range(STATE_ROWS := 5)
_LEAST_PRECISE = 8  # of 255 steps; a smaller weight can be rounded by more than 6%
_HEAVY_KEYS = 4  # as many sinks as a block may hold


def _strip_sizes(variant: Variant, most: int, least: int) -> list[int]:
    """How many keys or channels to take at once: as many sums as the registers hold, then fewer for what is left."""
    vectors = variant.lanes // variant.width
    first = min(most, (variant.cpu.registers - vectors - 1) // vectors) // 2 * 2
    return [first, *(size for size in (4, 2, 1) if least <= size < first)]


def _products(
    variant: Variant, lanes: Pointer, depth: Value, factors: Callable[[Value], list[Value]], size: int, weighs: bool
) -> list[list[Value]]:
    """sums[i][vector] over `depth` positions of `factors(position)[i] * lanes[position]`: the innermost loop."""
    width, starts = variant.width, range(0, variant.lanes, variant.width)
    sums = [[Variable(variant.zeros()) for _ in starts] for _ in range(size)]
    for position in loop(0, depth, unroll=2):
        vectors = [lanes.view(variant.word).load(position * variant.lanes + start, width) for start in starts]
        for row, factor in zip(sums, factors(position), strict=True):
            everywhere = broadcast(factor, width)
            for total, vector in zip(row, vectors, strict=True):
                if weighs:
                    total.value = variant.weigh(total.value, vector, everywhere)
                else:
                    total.value = variant.multiply_add(total.value, everywhere, vector)
    return [[variant.as_real(total.value) for total in row] for row in sums]


@step
def address_rows(
    variant: Variant, args: Fields, task: Any, rows: Pointer, of_output: Value, unused: Value, into: Pointer
) -> None:
    """Where the output, or else Q, has each of a window's rows."""
    for is_output in both_ways(of_output):
        for lane in loop(0, variant.lanes):
            into[lane] = select(
                rows[lane] < 0, unused, row_address(args, task, "out" if is_output else "q", rows[lane])
            )


@step
def start_window(
    variant: Variant,
    q_rows: Pointer,
    d: Value,
    scale: Value,
    queries: Pointer,
    sums: Pointer,
    dv: Value,
    state: Pointer,
) -> None:
    """Transpose the window's queries, and clear its sums."""
    width, lanes, zeros = variant.width, variant.lanes, constant(variant.real, 0, variant.width)
    for lane in loop(0, lanes, width):
        for (part,) in row_chunks(d, width * variant.pack):
            rows = [variant.load_words(Pointer(q_rows[lane + i], variant.stored), part) for i in range(width)]
            for i, column in enumerate(transpose(rows)):
                scaled = column if _scales_scores(variant) else column * as_real(variant, scale)
                queries[(part[0] // variant.pack + i) * lanes + lane] = scaled
        state[_TOP * lanes + lane], state[_TOTAL * lanes + lane] = zeros + variant.lowest, zeros
    for at in loop(0, (dv + width - 1) // width * width * lanes, width, unroll=4):
        sums[at] = zeros


def _scales_scores(variant: Variant) -> bool:
    """Whether the scale waits for the scores, since Q must stay in its own type."""
    return variant.pack > 1 or variant.dtype == "int8"


def _key_words(variant: Variant, k_rows: Pointer, count: int, d: Value, staged: Pointer) -> list[Pointer]:
    """A strip's keys as words. Those that need rewriting go to a buffer small enough to stay in the first cache."""
    sources = [Pointer(k_rows[i], variant.stored) for i in range(count)]
    if variant.stored_bytes >= 4:
        return sources
    per_vector = variant.width * variant.pack
    copies = [staged + (d + per_vector - 1) // per_vector * variant.width * i for i in range(count)]
    addresses = [Variable(source.address) for source in sources]
    # Pairs of bf16 are words as they lie.
    with when((d & 1 if variant.pack == 2 else d) > 0):
        for (part,) in row_chunks(d, per_vector):
            for source, copy in zip(sources, copies, strict=True):
                copy[part[0] // variant.pack] = variant.load_key_words(source, part)
        for address, copy in zip(addresses, copies, strict=True):
            address.value = copy.address
    return [Pointer(address.value, variant.word) for address in addresses]


@step
def stage_values(variant: Variant, v_rows: Pointer, count: Value, dv: Value, staged: Pointer) -> None:
    """Rewrite a block's values as words, each of one channel of `pack` keys, and point `v_rows` at them."""
    width, pack = variant.width, variant.pack
    pitch = ((dv + width - 1) // width | 1) * width  # an odd pitch spreads a column over the cache's sets
    for word in loop(0, count // pack):
        sources = [Pointer(v_rows[word * pack + i], variant.stored) for i in range(pack)]
        copy = staged + word * pitch
        for parts in row_chunks(dv, width, (4, 1)):
            for at, mask in parts:
                if pack == 1:
                    copy[at] = variant.load_reals(sources[0], (at, mask))
                else:
                    fields = (source.load(at, width, mask).convert("zext", I32) for source in sources)
                    copy[at] = reduce(operator.or_, (field << 32 // pack * i for i, field in enumerate(fields)))
        v_rows[word] = copy.address


@step
def score(
    variant: Variant,
    queries: Pointer,
    k_rows: Pointer,
    count: Value,
    d: Value,
    scale: Value,
    bits: Pointer,
    masked: Value,
    scores: Pointer,
    state: Pointer,
    staged: Pointer,
    wanted_rows: Pointer,
    wanted_count: Value,
) -> None:
    """A block's scores in base 2, and their maximum. Meanwhile, fetch the wanted rows at an even pace."""
    width, lanes = variant.width, variant.lanes
    tops, pace = state + _BLOCK_TOP * lanes, (wanted_count << 16) // count
    for lane in range(0, lanes, width):
        tops[lane] = constant(variant.real, variant.lowest, width)
    for first, size in strips(count, _strip_sizes(variant, most=8, least=2)):
        for row in loop(first * pace >> 16, (first + size) * pace >> 16):
            prefetch_row(wanted_rows[row], d * variant.stored_bytes)
        keys = _key_words(variant, k_rows + first, size, d, staged)

        def channel(word: Value, keys: list[Pointer] = keys) -> list[Value]:
            return [key[word] for key in keys]

        sums = _products(variant, queries, (d + variant.pack - 1) // variant.pack, channel, size, weighs=False)
        for is_masked in both_ways(masked):
            for vector, lane in enumerate(range(0, lanes, width)):
                top = tops.load(lane, width)
                for i in range(size):
                    x = sums[i][vector] * as_real(variant, scale) if _scales_scores(variant) else sums[i][vector]
                    if is_masked:
                        x = select(lane_mask(bits + (first + i), lane, width), x, -math.inf)
                    scores[(first + i) * lanes + lane], top = x, larger(x, top)
                tops[lane] = top


def lane_mask(bits: Pointer, lane: int, width: int) -> Value:
    size = max(width, 8)
    flags = bits.view(ir.IntType(size))[lane // size].view(I1)
    return shuffle(flags, flags, range(lane % size, lane % size + width))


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


@step
def softmax(
    variant: Variant, scores: Pointer, count: Value, weights: Pointer, state: Pointer, may_split: Value
) -> Value:
    """Turn scores into words of weights, and advance the running softmax. Returns whether to go round again."""
    width, lanes, again = variant.width, variant.lanes, Variable(constant(I1, 0))
    for lane in loop(0, lanes, width):
        own, own_scores = state + lane, scores + lane
        old_top, block_top = own.load(_TOP * lanes, width), own.load(_BLOCK_TOP * lanes, width)
        if variant.has_biases or variant.softcap:
            block_top = _highest(variant, own_scores, count)
        top = larger(old_top, block_top)
        if variant.pack == 4:
            added, has_split = _write_bytes(
                variant, own_scores, count, weights + lane, own + _BLOCK_TOP * lanes, may_split
            )
            own[_BLOCK_WEIGHT * lanes] = block_weight = exp2(block_top - top)
            added, again.value = added * block_weight, again.value | has_split
        else:

            def below_top(at: Value, scores: Pointer = own_scores, top: Value = top) -> Value:
                return scores.load(at, width) - top

            added, _ = _write_weights(variant, below_top, count, weights + lane)
        own[_OLD_WEIGHT * lanes] = old_weight = exp2(old_top - top)
        own[_TOTAL * lanes] = fma(own.load(_TOTAL * lanes, width), old_weight, added)
        own[_TOP * lanes] = top
    return again.value.convert("zext", I64)


@step
def accumulate_values(
    variant: Variant, weights: Pointer, v_rows: Pointer, count: Value, dv: Value, sums: Pointer, state: Pointer
) -> None:
    """Add a block's weighted values. The block is summed from zero, which keeps long rows accurate."""
    width, lanes = variant.width, variant.lanes
    for first, size in strips(dv, _strip_sizes(variant, most=16 if lanes == width else 8, least=1)):

        def channels(word: Value, first: Value = first, size: int = size) -> list[Value]:
            row = Pointer(v_rows[word], variant.word) + first
            return [row[i] for i in range(size)]

        added = _products(variant, weights, count // variant.pack, channels, size, weighs=True)
        for vector, lane in enumerate(range(0, lanes, width)):
            old_weight, block_weight = (state.load(row * lanes + lane, width) for row in (_OLD_WEIGHT, _BLOCK_WEIGHT))
            for i in range(size):
                at, new = (first + i) * lanes + lane, added[i][vector]
                sums[at] = fma(sums.load(at, width), old_weight, new * block_weight if variant.pack == 4 else new)


@step
def finish_window(
    variant: Variant,
    args: Fields,
    task: Any,
    plan_rows: Pointer,
    sums: Pointer,
    state: Pointer,
    out_rows: Pointer,
    partial: Value,
) -> None:
    """Transpose the sums into rows of the output, or into partials."""
    width, lanes = variant.width, variant.lanes
    tops, totals, factors = (state + row * lanes for row in (_TOP, _TOTAL, _OLD_WEIGHT))
    if variant.closes_rows:
        with when(partial ^ 1):
            for lane in loop(0, lanes):
                factors[lane] = row_factor(variant, args, task, plan_rows[lane], tops[lane], totals[lane])
    for lane in loop(0, lanes, width):
        whole = (
            factors.load(lane, width) if variant.closes_rows else normaliser(variant, args, totals.load(lane, width))
        )
        factor = select(partial, 1, whole)
        for (part,) in row_chunks(args.dv, width):
            columns = [sums.load((part[0] + i) * lanes + lane, width) for i in range(width)]
            watch_for_nan(variant, args, columns)
            rows = transpose([column * factor for column in columns])
            for is_partial in both_ways(partial):
                for i, row in enumerate(rows):
                    if is_partial:
                        Pointer(out_rows[lane + i], variant.real)[part[0] + width] = row
                    else:
                        variant.store_reals(Pointer(out_rows[lane + i], variant.stored), part, row)
    with when(partial):
        for lane in loop(0, lanes):
            header = Pointer(out_rows[lane], variant.real)
            header[TOP], header[TOTAL] = tops[lane], totals[lane]
