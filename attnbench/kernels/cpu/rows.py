"""The row kernel: each row against its own keys, for masks whose rows have little in common.

Rows go through each step in batches, so that the steps' latencies overlap. A long row is taken in segments, each
summed from zero against its own top score, and joined as partials.
"""

from typing import Any

import numpy as np

from attnbench.kernels.cpu import row_steps as steps
from attnbench.kernels.cpu.arguments import arguments_at, assignment_of, out_row_at, q_row_at
from attnbench.kernels.cpu.partials import absorb, finish, partial_size
from attnbench.kernels.cpu.variant import Variant, pointer

_SEGMENT = 128  # keys
_BATCH = 64  # a batch is closed once it has this many keys or segments
_AHEAD = _BATCH + _SEGMENT  # keys; any less would fetch keys of the longest batch after they were used
_ROWS_AHEAD = 4
_FAR = 10 << 20  # bytes of one head's K and V; below this, prefetching every key costs more than it saves
KEY_SLACK = _AHEAD  # `keys` must be readable this far past its end
_PRODUCTS, _SCORES, _WEIGHTS, _TOPS, _KEPT, _SEGMENTS, _RUNNING, _LATEST = range(8)


def row_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    most = _BATCH + _SEGMENT + variant.width
    return [most * variant.cpu.vector_bytes, *[8 * most] * 4, 32 * _BATCH, *[partial_size(variant, dv)] * 2]


def rows_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is row `rows[i]` against `keys[offsets[i]:offsets[i + 1]]`.

    It writes to the output, or to the partial `slots[i]` if that is >= 0. `fetch[0]` says whether keys are scattered.
    """
    args = arguments_at(address)
    task, d, dv, size = assignment_of(args, job), args.d, args.dv, variant.real_bytes
    rows, slots, offsets = pointer(args.rows, np.int32), pointer(args.slots, np.int32), pointer(args.offsets, np.int64)
    padded, buffers = pointer(task.padding, np.uint8), pointer(args.buffers, np.int64)
    products, scores, weights = scratch + buffers[_PRODUCTS], scratch + buffers[_SCORES], scratch + buffers[_WEIGHTS]
    tops, segments = scratch + buffers[_TOPS], pointer(scratch + buffers[_SEGMENTS], np.int64)
    k, k_stride, v, v_stride = task.k, args.k_row, task.v, args.v_row
    prefetch = pointer(args.fetch, np.uint8)[0] != 0 and args.n * (d + dv) * variant.stored_bytes > _FAR

    item, entry = task.first, offsets[task.first]
    while item < task.end:
        batched, segment_count = 0, 0
        while item < task.end and batched < _BATCH and segment_count < _BATCH:
            length = count = min(offsets[item + 1] - entry, _SEGMENT)
            key_list = args.keys + 4 * entry
            if task.padding:
                listed, key_list, count = pointer(key_list, np.int32), scratch + buffers[_KEPT] + 4 * batched, 0
                for i in range(length):
                    pointer(key_list, np.int32)[count] = listed[i]
                    count += 1 - padded[listed[i]]
            if args.prefetch and item + _ROWS_AHEAD < task.end:
                later_row = rows[item + _ROWS_AHEAD]
                steps.fetch_row(variant, q_row_at(args, task, later_row), d)
                steps.fetch_row(variant, out_row_at(args, task, later_row), dv)
                if not prefetch:  # where rows share most keys, the one that a row adds is usually its last
                    newest = pointer(args.keys, np.int32)[max(offsets[item + _ROWS_AHEAD + 1] - 1, 0)]
                    steps.fetch_row(variant, k + newest * k_stride, d)
                    steps.fetch_row(variant, v + newest * v_stride, dv)
            query, keys = q_row_at(args, task, rows[item]), pointer(key_list, np.int32)
            into = products + batched * variant.width * size
            steps.multiply(variant, query, keys, count, k, k_stride, d, into, prefetch, v, v_stride)
            at = 4 * segment_count
            segments[at], segments[at + 1], segments[at + 2], segments[at + 3] = count, key_list, item, entry
            batched, segment_count, entry = batched + count, segment_count + 1, entry + length
            item += entry == offsets[item + 1]

        steps.add_up(variant, products, batched, args.score_scale, scores)
        done = 0
        for segment in range(segment_count):
            count = segments[4 * segment]
            steps.softmax(variant, scores + done * size, count, weights + done * size, tops + segment * size)
            done += count

        done = 0
        for segment in range(segment_count):
            at = 4 * segment
            count, keys, owner, start = (
                segments[at],
                pointer(segments[at + 1], np.int32),
                segments[at + 2],
                segments[at + 3],
            )
            opens, closes = start == offsets[owner], start + _SEGMENT >= offsets[owner + 1]
            out, slot = out_row_at(args, task, rows[owner]), slots[owner]
            whole = opens & closes & (slot < 0)
            running = task.partials + slot * args.partial_size if slot >= 0 else scratch + buffers[_RUNNING]
            to = out if whole else running if opens else scratch + buffers[_LATEST]
            later = pointer(args.keys + 4 * (start + _AHEAD), np.int32)
            steps.accumulate_values(
                variant, weights + done * size, tops + segment * size, keys, count, v, v_stride, dv,
                to, not whole, args.out_scale, prefetch, later, k, k_stride,
            )  # fmt: skip
            done += count
            if not opens:
                absorb(variant, running, to, dv)
                if closes and slot < 0:
                    finish(variant, running, out, dv, args.out_scale)
