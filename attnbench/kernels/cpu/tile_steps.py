"""The arithmetic of the tile kernel.

Each lane of a vector is one query of the window. Softmax then needs no sums across lanes, K and V are read by
broadcast wherever their rows lie, and a key's mask is one integer. Buffers are indexed [position][lane].
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir

from attnbench.kernels.cpu.partials import TOP, TOTAL, normaliser, row_factor, watch_for_nan
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I1,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    both_ways,
    constant,
    fma,
    larger,
    loop,
    select,
    shuffle,
    strips,
    when,
)
from attnbench.kernels.cpu.tile_products import (
    Products,
    lane_vectors,
    multiply_strip,
    positions,
    stage_columns,
    staged_pitch,
    strip_sizes,
)
from attnbench.kernels.cpu.tile_softmax import BLOCK_TOPS, FACTORS, KEY_MULTIPLE, TOPS, TOTALS
from attnbench.kernels.cpu.variant import Fields, Variant, as_real
from attnbench.kernels.cpu.vectors import row_chunks, transpose


def start_window(
    variant: Variant, args: Fields, q_rows: Pointer, queries: Pointer, sums: Pointer, state: Pointer
) -> None:
    """Transpose the window's queries, and clear its sums."""
    width, lanes, zeros = variant.width, variant.lanes, constant(variant.real, 0, variant.width)
    scale = None if _scales_scores(variant) else as_real(variant, args.score_scale)
    stage_columns(variant, q_rows.__getitem__, args.d, queries, scale)
    for lane in range(0, lanes, width):
        state[TOPS * lanes + lane], state[TOTALS * lanes + lane] = zeros + variant.lowest, zeros
    for at in loop(0, (args.dv + width - 1) // width * width * lanes, width, unroll=4):
        sums[at] = zeros


def _scales_scores(variant: Variant) -> bool:
    """Whether the scale waits for the scores, since Q must stay in its own type."""
    return variant.pack > 1 or variant.dtype == "int8"


def stage_values(variant: Variant, v_rows: Pointer, count: Value, dv: Value, staged: Pointer) -> None:
    """Rewrite a block's values as words, each of one channel of `pack` keys, and point `v_rows` at them."""
    width, pack, pitch = variant.width, variant.pack, staged_pitch(variant, dv)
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


def _drops_any(variant: Variant, bits: Pointer, count: Value) -> Value:
    """With scalars: LLVM 22 aborts on the same test of a vector."""
    every_lane = constant(I64, (1 << variant.lanes) - 1 if variant.lanes < 64 else -1)
    kept_by_all = Variable(every_lane)
    for key in loop(0, count, KEY_MULTIPLE):
        kept_by_all.value &= reduce(operator.and_, (bits[key + i] for i in range(KEY_MULTIPLE)))
    return kept_by_all.value.equals(every_lane) ^ 1


def score(
    variant: Variant,
    args: Fields,
    queries: Pointer,
    k_rows: Pointer,
    bits: Pointer,
    count: Value,
    scores: Pointer,
    state: Pointer,
    staged: Pointer,
    is_raw: Value,
    meanwhile: Callable[[Value, int], None],
) -> None:
    """A block's scores in base 2, and their maximum. `meanwhile` gets each strip's first key and size."""
    width, lanes, tops = variant.width, variant.lanes, state + BLOCK_TOPS * variant.lanes
    d, scale, masked = args.d, args.score_scale, _drops_any(variant, bits, count)
    for lane in range(0, lanes, width):
        tops[lane] = constant(variant.real, variant.lowest, width)
    for first, size in strips(count, strip_sizes(variant, lanes // width)):
        meanwhile(first, size)
        sums = multiply_strip(variant, queries, [k_rows[first + i] for i in range(size)], d, staged, is_raw)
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


def accumulate_values(
    variant: Variant, weights: Pointer, v_rows: Pointer, count: Value, dv: Value, sums: Pointer, state: Pointer
) -> None:
    """Add a block's weighted values. The block is summed from zero, which keeps long rows accurate."""
    width, lanes = variant.width, variant.lanes
    for first, size in strips(dv, strip_sizes(variant, lanes // width, most=16 if lanes == width else 8, least=1)):
        added = Products(variant, size, lanes // width)
        for word in positions(variant, count):
            row, vectors = Pointer(v_rows[word], variant.word) + first, lane_vectors(variant, weights, word)
            row.prefetch(CACHE_LINE // variant.real_bytes, level=1)  # the hardware cannot follow a column of V
            added.add([row[i] for i in range(size)], vectors, are_weights=True)
        factors = [state.load(FACTORS * lanes + lane, width) for lane in range(0, lanes, width)]
        for i in range(size):
            for vector, (new, factor) in enumerate(zip(added[i], factors, strict=True)):
                at = (first + i) * lanes + vector * width
                sums[at] = fma(new, factor, sums.load(at, width)) if variant.pack == 4 else sums.load(at, width) + new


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
    tops, totals, factors = (state + row * lanes for row in (TOPS, TOTALS, FACTORS))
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
