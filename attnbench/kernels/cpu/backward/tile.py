"""The backward tile kernel: a window of rows against blocks of its keys, with five products for each block."""

from typing import Any

import numpy as np

from attnbench.kernels.cpu.backward import tile_steps as steps
from attnbench.kernels.cpu.backward.arguments import call_at, head_at, stage_at
from attnbench.kernels.cpu.backward.jobs import put_query_gradient, read_row
from attnbench.kernels.cpu.backward.steps import clear_rows
from attnbench.kernels.cpu.variant import Variant, pointer

_BLOCK = 72  # keys
_STRIP = 12  # blocks of a multiple of this leave no strip short
(
    _Q_COLUMNS, _GRAD_COLUMNS, _Q_ROWS, _GRAD_ROWS, _K_ROWS, _Q_SUMS, _SCORES, _ALONG_VALUES, _PAIRS, _LSES, _DELTAS,
    _LANE_ROWS, _KEYS, _BITS,
) = range(14)  # fmt: skip


def tile_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    row, longest = variant.lanes * variant.real_bytes, max(d, dv) + 2 * variant.width
    window, block = longest * row, _BLOCK * row
    staged_keys = _BLOCK * longest * variant.real_bytes
    return [*[window] * 4, staged_keys, window, block, block, 2 * block, row, row, 8 * variant.lanes, *[8 * _BLOCK] * 2]


def tile_job(variant: Any, address: int, stage_address: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the keys that `pieces[i]` (a span, a key in it, and a count) picks.

    Each row's dQ goes to the partial `slots[i][lane]`, if that is >= 0.
    """
    args, stage, head = call_at(address), stage_at(stage_address), head_at(scratch)
    bounds, pieces, at = (
        pointer(stage.bounds, np.int64),
        pointer(stage.pieces, np.int64),
        pointer(stage.buffers, np.int64),
    )
    starts, stops = pointer(stage.starts, np.int32), pointer(stage.stops, np.int32)
    span_bits, padded = pointer(stage.bits, np.int64), pointer(head.padding, np.uint8)
    lane_rows, lanes, size = pointer(scratch + at[_LANE_ROWS], np.int64), variant.lanes, variant.real_bytes
    keys, bits = pointer(scratch + at[_KEYS], np.int64), pointer(scratch + at[_BITS], np.int64)
    lses, deltas, q_sums, staged = (
        scratch + at[_LSES],
        scratch + at[_DELTAS],
        scratch + at[_Q_SUMS],
        scratch + at[_K_ROWS],
    )
    scores, along_values = scratch + at[_SCORES], scratch + at[_ALONG_VALUES]
    weights, slopes, slopes_by_key = scores, along_values, along_values
    if variant.pack > 1:
        weights = scratch + at[_PAIRS]
        slopes, slopes_by_key = weights + 2 * _BLOCK * lanes, weights + 4 * _BLOCK * lanes
    # The same steps serve Q with K, and the gradient with V.
    lengths, scales = (args.d, args.dv), (args.scale, 1.0)
    by_row = (head.q, args.q_row), (head.grad, args.grad_row)
    by_key = (head.k, args.k_row), (head.v, args.v_row)
    sums = (head.k_sums, head.k_sums_row), (head.v_sums, head.v_sums_row)

    for item in range(bounds[head.part], bounds[head.part + 1]):
        rows, used = pointer(stage.rows + 4 * item * lanes, np.int32), 0
        for lane in range(lanes):
            lane_rows[lane] = max(rows[lane], 0)
            if rows[lane] >= 0:
                used = lane + 1
                read_row(variant, args, head, rows[lane], lses + lane * size, deltas + lane * size)
        row_count = used + used % 2
        for side in range(2):
            base, stride = by_row[side]
            steps.stage_columns(variant, base, stride, lane_rows, lengths[side], scratch + at[_Q_COLUMNS + side])
            steps.stage_rows(variant, base, stride, lane_rows, row_count, lengths[side], scratch + at[_Q_ROWS + side])
        clear_rows(variant, q_sums, args.partial_size, row_count, args.d)

        span, key, left = pieces[3 * item], pieces[3 * item + 1], pieces[3 * item + 2]
        while left:
            wanted = _BLOCK if left >= 2 * _BLOCK or left <= _BLOCK else (left // (2 * _STRIP) + 1) * _STRIP
            count, stop, lanes_kept = 0, stops[span], span_bits[span]
            while left and count < wanted:
                if key == stop:
                    span += 1
                    key, stop, lanes_kept = starts[span], stops[span], span_bits[span]
                keys[count], bits[count] = key, lanes_kept
                count += 1 - padded[key] if head.padding else 1
                key, left = key + 1, left - 1
            if count % 2:
                keys[count], bits[count] = keys[count - 1], 0
                count += 1

            for side in range(1, -1, -1):  # K last, so that it is still in the first cache to be staged
                base, stride = by_key[side]
                columns, products = scratch + at[_Q_COLUMNS + side], scratch + at[_SCORES + side]
                steps.multiply_keys(variant, columns, base, stride, keys, count, lengths[side], staged, products)
            steps.stage_rows(variant, head.k, args.k_row, keys, count, args.d, staged)
            steps.differentiate_softmax(
                variant, scores, along_values, bits, count, args.scale, lses, deltas, weights, slopes, slopes_by_key
            )
            steps.add_to_queries(
                variant, slopes_by_key, staged, count, args.d, args.scale, q_sums, args.partial_size, row_count
            )
            for side in range(2):
                base, stride = sums[side]
                steps.add_to_keys(
                    variant, weights if side else slopes, scratch + at[_Q_ROWS + side], row_count, lengths[side],
                    scales[side], base, stride, keys, count,
                )  # fmt: skip

        slots = pointer(stage.slots + 4 * item * lanes, np.int32)
        for lane in range(used):
            if rows[lane] >= 0:
                put_query_gradient(variant, args, head, rows[lane], slots[lane], q_sums + lane * args.partial_size)
