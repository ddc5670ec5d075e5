"""The backward row kernel: each row against its own keys, with channels in the lanes.

As in the forward pass, short rows go through each step in batches, and a long row is taken in segments.
"""

from typing import Any

import numpy as np

from attnbench.kernels.cpu.backward import row_steps as steps
from attnbench.kernels.cpu.backward.arguments import call_at, head_at, stage_at
from attnbench.kernels.cpu.backward.jobs import put_query_gradient, read_row
from attnbench.kernels.cpu.backward.steps import clear_rows
from attnbench.kernels.cpu.row_steps import fetch_row
from attnbench.kernels.cpu.variant import Variant, pointer

_SEGMENT = 48  # keys
_ROWS_AHEAD = 4
_BATCH = 16  # a batch is closed once it has this many keys or segments
KEY_SLACK = _BATCH + _SEGMENT  # keys are fetched this far ahead, so `keys` must be readable this far past its end
_PRODUCTS, _SCORES, _WEIGHTS, _KEPT, _SEGMENTS, _LSES, _DELTAS, _Q_SUMS = 0, 2, 4, *range(6, 11)


def row_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer. The first three come in twos: for Q with K, and for the gradient with V."""
    most = _BATCH + _SEGMENT + variant.width
    products, sums = most * variant.cpu.vector_bytes, (d + variant.width) * variant.real_bytes
    return [products, products, *[8 * most] * 5, 32 * _BATCH, 8 * _BATCH, 8 * _BATCH, sums]


def rows_job(variant: Any, address: int, stage_address: int, scratch: int) -> None:
    """Item i is row `rows[i]` against `keys[offsets[i]:offsets[i + 1]]`.

    Its dQ goes to the partial `slots[i]`, if that is >= 0. `far` says whether keys are likely outside the cache.
    """
    args, stage, head = call_at(address), stage_at(stage_address), head_at(scratch)
    bounds, offsets, at = (
        pointer(stage.bounds, np.int64),
        pointer(stage.offsets, np.int64),
        pointer(stage.buffers, np.int64),
    )
    rows, slots, padded = pointer(stage.rows, np.int32), pointer(stage.slots, np.int32), pointer(head.padding, np.uint8)
    segments, q_sums = pointer(scratch + at[_SEGMENTS], np.int64), scratch + at[_Q_SUMS]
    k_products, v_products = scratch + at[_PRODUCTS], scratch + at[_PRODUCTS + 1]
    scores, along_values = scratch + at[_SCORES], scratch + at[_SCORES + 1]
    weights, slopes = scratch + at[_WEIGHTS], scratch + at[_WEIGHTS + 1]
    lses, deltas, size, far = scratch + at[_LSES], scratch + at[_DELTAS], variant.real_bytes, stage.far != 0
    d, dv, k, k_row, v, v_row = args.d, args.dv, head.k, args.k_row, head.v, args.v_row
    k_sums, k_sums_row, v_sums, v_sums_row = head.k_sums, head.k_sums_row, head.v_sums, head.v_sums_row

    item, end = bounds[head.part], bounds[head.part + 1]
    entry = offsets[item]
    while item < end:
        batched, segment_count = 0, 0
        while item < end and batched < _BATCH and segment_count < _BATCH:
            length = count = min(offsets[item + 1] - entry, _SEGMENT)
            key_list, row = stage.keys + 4 * entry, rows[item]
            if head.padding:
                listed, key_list, count = pointer(key_list, np.int32), scratch + at[_KEPT] + 4 * batched, 0
                for i in range(length):
                    pointer(key_list, np.int32)[count] = listed[i]
                    count += 1 - padded[listed[i]]
            if item + _ROWS_AHEAD < end:
                later_row = rows[item + _ROWS_AHEAD]
                fetch_row(variant, head.q + later_row * args.q_row, d)
                fetch_row(variant, head.grad + later_row * args.grad_row, dv)
                fetch_row(variant, head.out + later_row * args.out_row, dv)
                fetch_row(variant, head.grad_q + later_row * args.grad_q_row, d)
            read_row(variant, args, head, row, lses + segment_count * size, deltas + segment_count * size)
            keys, done = pointer(key_list, np.int32), batched * variant.width * size
            q, grad = head.q + row * args.q_row, head.grad + row * args.grad_row
            steps.multiply(variant, q, keys, count, k, k_row, d, k_products + done, far, k_sums, k_sums_row)
            steps.multiply(variant, grad, keys, count, v, v_row, dv, v_products + done, far, v_sums, v_sums_row)
            place = 4 * segment_count
            segments[place], segments[place + 1], segments[place + 2], segments[place + 3] = (
                count,
                key_list,
                item,
                entry,
            )
            batched, segment_count, entry = batched + count, segment_count + 1, entry + length
            item += entry == offsets[item + 1]

        steps.add_up(variant, k_products, v_products, batched, scores, along_values)
        done = 0
        for segment in range(segment_count):
            count = segments[4 * segment]
            steps.differentiate_softmax(
                variant, scores + done, along_values + done, count, args.scale, lses + segment * size,
                deltas + segment * size, weights + done, slopes + done,
            )  # fmt: skip
            done += count * size

        done = 0
        for segment in range(segment_count):
            place = 4 * segment
            count, keys = segments[place], pointer(segments[place + 1], np.int32)
            owner, start = segments[place + 2], segments[place + 3]
            row, later = rows[owner], pointer(stage.keys + 4 * (start + KEY_SLACK), np.int32)
            q, grad = head.q + row * args.q_row, head.grad + row * args.grad_row
            if start == offsets[owner]:
                clear_rows(variant, q_sums, 0, 1, d)
            steps.add_to_keys(
                variant, slopes + done, q, keys, count, d, k_sums, k_sums_row, far, later, k, k_row, q_sums
            )
            steps.add_to_values(
                variant, weights + done, grad, keys, count, dv, v_sums, v_sums_row, far, later, v, v_row
            )
            if start + _SEGMENT >= offsets[owner + 1]:
                put_query_gradient(variant, args, head, row, slots[owner], q_sums)
            done += count * size
