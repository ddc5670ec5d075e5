"""The tile kernel: a window of rows against blocks of its keys, with an online softmax."""

from typing import Any

import numpy as np

from attnbench.kernels.cpu import tile_steps as steps
from attnbench.kernels.cpu.arguments import arguments_at, share_of
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.tile_steps import KEY_MULTIPLE
from attnbench.kernels.cpu.variant import Variant, pointer

_LISTED = 1536  # keys listed at a time
BLOCK = 64
_MOST_BLOCK = 128
_ALIASING_STRIDE = 1024  # rows this far apart share a few of the cache's sets, and evict each other
_QUERIES, _SUMS, _SCORES, _STATE, _LANE_ROWS, _K_ROWS, _V_ROWS, _BITS, _STAGED, _UNUSED_ROW = range(10)


def tile_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    row, listed = variant.lanes * variant.real_bytes, 8 * (_LISTED + _MOST_BLOCK)
    padded_d, padded_dv = d + variant.width, dv + 2 * variant.width
    return [
        padded_d * row,
        padded_dv * row,
        _MOST_BLOCK * row,
        steps.STATE_ROWS * row,
        8 * variant.lanes,
        *[listed] * 3,
        _MOST_BLOCK * max(padded_d, padded_dv) * variant.real_bytes,
        partial_size(variant, dv),
    ]


def tile_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the keys that `pieces[i]` = (first span, first key, key count) picks from the
    spans `starts`, `stops` and `bits`. It writes to the output, or to the partials from `slots[i]` on if that is >= 0.
    """
    args = arguments_at(address)
    share, lanes, d, dv = share_of(args, job), variant.lanes, args.d, args.dv
    rows, slots, pieces = pointer(args.rows, np.int32), pointer(args.slots, np.int32), pointer(args.pieces, np.int64)
    starts, stops, span_bits = (
        pointer(args.starts, np.int32),
        pointer(args.stops, np.int32),
        pointer(args.bits, np.int64),
    )
    padded, buffers = pointer(share.padding, np.uint8), pointer(args.buffers, np.int64)
    queries, sums, scores = scratch + buffers[_QUERIES], scratch + buffers[_SUMS], scratch + buffers[_SCORES]
    state, staged = scratch + buffers[_STATE], scratch + buffers[_STAGED]
    lane_rows = pointer(scratch + buffers[_LANE_ROWS], np.int64)
    k_list, v_list, bit_list = scratch + buffers[_K_ROWS], scratch + buffers[_V_ROWS], scratch + buffers[_BITS]
    k_rows, v_rows, bits = pointer(k_list, np.int64), pointer(v_list, np.int64), pointer(bit_list, np.int64)
    k_stride, v_stride, narrow = args.k_row, args.v_row, variant.stored_bytes < 4
    every_lane = (2 << (lanes - 1)) - 1
    most = _MOST_BLOCK if variant.pack > 1 or lanes * variant.real_bytes < 256 else BLOCK

    for item in range(share.first, share.end):
        for lane in range(lanes):
            lane_rows[lane] = share.q + max(rows[item * lanes + lane], 0) * args.q_row
        steps.start_window(variant, lane_rows, d, args.score_scale, queries, sums, dv, state)

        span, key, left = pieces[3 * item], pieces[3 * item + 1], pieces[3 * item + 2]
        while left > 0:
            listed = 0
            while left > 0 and listed < _LISTED:
                if key == stops[span]:
                    span += 1
                    key = starts[span]
                end, lanes_kept = min(stops[span], key + left, key + _LISTED - listed), span_bits[span]
                left -= end - key
                while key < end:
                    k_rows[listed], v_rows[listed] = share.k + key * k_stride, share.v + key * v_stride
                    bits[listed] = lanes_kept
                    listed += 1 - padded[key] if share.padding else 1
                    key += 1
            while listed % KEY_MULTIPLE:  # repeat a key in use: any other might hold NaN
                k_rows[listed], v_rows[listed], bits[listed] = k_rows[listed - 1], v_rows[listed - 1], 0
                listed += 1

            first = 0
            while first < listed:
                count = listed - first
                if count > most:  # two halves beat a full block and a stub
                    count = most if count >= 2 * most else count // (2 * KEY_MULTIPLE) * KEY_MULTIPLE
                keys, values = pointer(k_list + 8 * first, np.int64), pointer(v_list + 8 * first, np.int64)
                kept_by_all = every_lane
                for i in range(first, first + count):
                    kept_by_all &= bits[i]
                if narrow:
                    steps.stage_keys(variant, keys, count, d, staged)
                ahead = listed - first - count if args.prefetch else 0
                block_bits, masked = pointer(bit_list + 8 * first, np.int64), kept_by_all != every_lane
                steps.score(
                    variant,
                    queries,
                    keys,
                    values,
                    block_bits,
                    masked,
                    count,
                    ahead,
                    d,
                    dv,
                    args.score_scale,
                    scores,
                    state,
                )
                steps.soften(variant, scores, count, state)
                if narrow or v_stride % _ALIASING_STRIDE == 0:
                    steps.stage_values(variant, values, count, dv, staged)
                steps.blend(variant, scores, values, count, dv, sums, state)
                first += count

        for lane in range(lanes):
            row = rows[item * lanes + lane]
            if slots[item] >= 0:
                lane_rows[lane] = share.partials + (slots[item] + lane) * args.partial_size
            else:
                lane_rows[lane] = share.out + row * args.out_row if row >= 0 else scratch + buffers[_UNUSED_ROW]
        steps.finish_window(variant, sums, state, lane_rows, slots[item] >= 0, dv, args.out_scale)
