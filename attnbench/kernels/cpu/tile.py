"""The tile kernel: a window of rows against blocks of its keys, with an online softmax.

A window's keys are listed, without the padded ones, one list ahead of the arithmetic. Rows that the next list will
find outside the cache are fetched a few at a time while the current one is computed.
"""

from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu import tile_steps as steps
from attnbench.kernels.cpu.arguments import Assignment, arguments_at, assignment_of
from attnbench.kernels.cpu.biases import term_scratch_size
from attnbench.kernels.cpu.key_copies import Copies, copy_keys, open_copies
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.terms import add_biases, cap_scores, open_terms
from attnbench.kernels.cpu.tile_softmax import KEY_MULTIPLE, STATE_ROWS, softmax
from attnbench.kernels.cpu.variant import Variant, inline, pointer

_BLOCK, _BYTE_BLOCK = 128, 64  # keys; 8-bit weights are taken against their block's top, so their blocks are shorter
_LIST = 1024
_FETCHED_BYTES = 256 << 10  # for one list, and still cached when its turn comes
_ALIASING_STRIDE = 2048  # rows this far apart share a few of the cache's sets, and evict each other
_QUERIES, _SUMS, _SCORES, _STATE, _LANE_ROWS, _LISTS, _WANTED, _STAGED, _UNUSED_ROW, _BYTES, _TERMS = range(11)
_COLUMN = 8 * (_LIST + KEY_MULTIPLE)  # a list is four columns: rows of K, rows of V, lane bits, and keys for the biases
_BYTE_ROUNDS = 3  # times that a block's 8-bit weights may be taken against a lower top


def tile_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    row = variant.lanes * variant.real_bytes
    padded_d, padded_dv = d + variant.width, dv + 2 * variant.width
    return [
        padded_d * row,
        padded_dv * row,
        _BLOCK * row,
        STATE_ROWS * row,
        8 * variant.lanes,
        2 * 4 * _COLUMN,
        32 * (_LIST + variant.lanes),
        _BLOCK * max(padded_d, padded_dv) * variant.real_bytes,
        partial_size(variant, dv),
        _BYTE_BLOCK * variant.lanes if variant.pack == 4 else 0,
        term_scratch_size(variant, _BLOCK),
    ]


class _Cursor(NamedTuple):
    """The next key to list, how many of the item's keys are left, and whether they are read from the copies."""

    span: int
    key: int
    left: int
    is_copied: bool


@inline
def _buffer(args: Any, scratch: int, which: int) -> int:
    return scratch + pointer(args.buffers, np.int64)[which]


@inline
def _first_cursor(args: Any, task: Assignment, copies: Copies, item: int) -> _Cursor:
    """Keys are copied if they fit, and if the next window shares the first of its own or the last one was copied."""
    piece = pointer(args.pieces + 24 * item, np.int64)
    span, key, count, is_copied = piece[0], piece[1], piece[2], False
    if (
        copies.mask
        and count
        and (args.n <= copies.mask + 1 or pointer(args.stops, np.int32)[span] - key + count <= copies.mask)
    ):
        is_shared = item + 1 < task.end and not pointer(args.fetch, np.uint8)[piece[3]]
        is_copied = is_shared or pointer(copies.tags, np.int32)[key & copies.mask] == key
    return _Cursor(span, key, count, is_copied)


@inline
def _list_keys(
    variant: Any, args: Any, task: Assignment, copies: Copies, cursor: _Cursor, into: int, wanted_rows: int
) -> tuple[_Cursor, int, int]:
    """Returns the next cursor and the lengths of the list and of `wanted_rows`, which `copy_keys` also reads."""
    starts, stops = pointer(args.starts, np.int32), pointer(args.stops, np.int32)
    span_bits, fetch = pointer(args.bits, np.int64), pointer(args.fetch, np.uint8)
    k_rows, v_rows = pointer(into, np.int64), pointer(into + _COLUMN, np.int64)
    bits, padded = pointer(into + 2 * _COLUMN, np.int64), pointer(task.padding, np.uint8)
    k_stride, v_stride, wanted, tags = (
        args.k_row,
        args.v_row,
        pointer(wanted_rows, np.int64),
        pointer(copies.tags, np.int32),
    )
    span, key, left, is_copied = cursor
    count, wants, stop, lanes_kept = 0, 0, stops[span], span_bits[span]
    prefetch, length, first_key = args.prefetch, min(left, _LIST), key
    is_wanted = fetch[span] & prefetch
    if is_wanted:
        length = min(length, _BLOCK * max(1, _FETCHED_BYTES // (_BLOCK * (args.d + args.dv) * variant.stored_bytes)))
    for taken in range(length):
        if key == stop:
            span += 1
            key, stop, lanes_kept, is_wanted = starts[span], stops[span], span_bits[span], fetch[span] & prefetch
        k_row, v_row = task.k + key * k_stride, task.v + key * v_stride
        is_listed = 1 - padded[key] if task.padding and not variant.edge_bias else 1
        if is_copied:
            if taken and key - first_key > copies.mask:  # it might take the slot of a key in this list
                length = taken
                break
            slot = key & copies.mask
            k_rows[count], v_rows[count] = copies.k + slot * copies.k_row, copies.v + slot * copies.v_row
            if tags[slot] != key and is_listed:
                wanted[wants], wanted[wants + 1], wanted[wants + 2], wanted[wants + 3] = (
                    k_row,
                    v_row,
                    k_rows[count],
                    v_rows[count],
                )
                tags[slot], wants = key, wants + 4
        else:
            k_rows[count], v_rows[count] = k_row, v_row
            if is_wanted:
                wanted[wants], wanted[wants + 1] = k_row, v_row
                wants += 2
        bits[count] = lanes_kept
        if variant.has_biases:
            pointer(into + 3 * _COLUMN, np.int32)[count] = key
        count, key = count + is_listed, key + 1
    while count % KEY_MULTIPLE:  # repeat a key in use: any other might hold NaN
        k_rows[count], v_rows[count], bits[count] = k_rows[count - 1], v_rows[count - 1], 0
        count += 1
    return _Cursor(span, key, left - length, is_copied), count, wants


@inline
def _attend(
    variant: Any, args: Any, scratch: int, listed: int, length: int, is_copied: bool, wanted_count: int
) -> None:
    queries, sums = _buffer(args, scratch, _QUERIES), _buffer(args, scratch, _SUMS)
    scores, state = _buffer(args, scratch, _SCORES), _buffer(args, scratch, _STATE)
    staged, wanted = _buffer(args, scratch, _STAGED), _buffer(args, scratch, _WANTED)
    weights, terms = _buffer(args, scratch, _BYTES) if variant.pack == 4 else scores, _buffer(args, scratch, _TERMS)
    is_raw = 0 if is_copied and variant.pack < 4 else 1
    stages_values = variant.pack > 1 or (is_raw and (variant.is_widened or args.v_row % _ALIASING_STRIDE == 0))
    every_lane, block, first = (2 << (variant.lanes - 1)) - 1, _BYTE_BLOCK if variant.pack == 4 else _BLOCK, 0
    while first < length:
        count = length - first
        if count > block:  # two halves beat a full block and a stub
            count = block if count >= 2 * block else count // (2 * KEY_MULTIPLE) * KEY_MULTIPLE
        at = listed + 8 * first
        keys, values, bits = pointer(at, np.int64), pointer(at + _COLUMN, np.int64), pointer(at + 2 * _COLUMN, np.int64)
        kept_by_all = every_lane
        for i in range(count):
            kept_by_all &= bits[i]
        fetched, due = wanted_count * first // length, wanted_count * (first + count) // length
        fetch = pointer(wanted + 8 * fetched, np.int64)
        steps.score(
            variant, queries, keys, count, args.d, args.score_scale, bits, kept_by_all != every_lane, scores, state,
            staged, is_raw, fetch, due - fetched,
        )  # fmt: skip
        cap_scores(variant, args.terms, scores, count)
        add_biases(variant, pointer(listed + 3 * _COLUMN + 4 * first, np.int32), bits, count, scores, terms)
        if stages_values:
            steps.stage_values(variant, values, count, args.dv, staged)
        rounds_left = _BYTE_ROUNDS
        while rounds_left:
            again = softmax(variant, scores, count, weights, state, sums, args.dv, rounds_left > 1)
            steps.accumulate_values(variant, weights, values, count, args.dv, sums, state)
            rounds_left = rounds_left - 1 if again else 0
        first += count


@inline
def _rows_of(variant: Any, args: Any, item: int) -> Any:
    return pointer(args.rows + 4 * item * variant.lanes, np.int32)


@inline
def _open(variant: Any, args: Any, task: Assignment, scratch: int, item: int) -> None:
    rows, addresses = _rows_of(variant, args, item), pointer(_buffer(args, scratch, _LANE_ROWS), np.int64)
    queries, sums, state = (
        _buffer(args, scratch, _QUERIES),
        _buffer(args, scratch, _SUMS),
        _buffer(args, scratch, _STATE),
    )
    steps.address_rows(variant, args, task, rows, False, task.q, addresses)
    steps.start_window(variant, addresses, args.d, args.score_scale, queries, sums, args.dv, state)
    ranks = args.ranks + 4 * item * variant.lanes if args.ranks else 0
    open_terms(variant, args.terms, task.batch_item, task.head, rows, ranks, _buffer(args, scratch, _TERMS))


@inline
def _close(variant: Any, args: Any, task: Assignment, scratch: int, item: int) -> None:
    rows, addresses = _rows_of(variant, args, item), pointer(_buffer(args, scratch, _LANE_ROWS), np.int64)
    sums, state, slot = (
        _buffer(args, scratch, _SUMS),
        _buffer(args, scratch, _STATE),
        pointer(args.slots, np.int32)[item],
    )
    if slot < 0:
        steps.address_rows(variant, args, task, rows, True, _buffer(args, scratch, _UNUSED_ROW), addresses)
    else:
        for lane in range(variant.lanes):
            addresses[lane] = task.partials + (slot + lane) * args.partial_size
    steps.finish_window(variant, args, task, rows, sums, state, addresses, slot >= 0)


def tile_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the keys that `pieces[i]`, a cursor, picks from the spans' arrays.

    It writes to the output, or to the partials from `slots[i]` on if that is >= 0.
    """
    args = arguments_at(address)
    task, lanes = assignment_of(args, job), variant.lanes
    copies = open_copies(variant, args, task, scratch)
    wanted, listed = _buffer(args, scratch, _WANTED), _buffer(args, scratch, _LISTS)
    next_listed = listed + 4 * _COLUMN

    item, length, opens, cursor = task.first - 1, 0, False, _Cursor(0, 0, 0, False)
    while item < task.end:  # the first round only lists
        closes, is_copied = cursor.left == 0, cursor.is_copied
        next_item, next_length, row_wants, key_wants = item + closes, 0, 0, 0
        if next_item < task.end:
            if closes:
                cursor = _first_cursor(args, task, copies, next_item)
            if closes and args.prefetch:
                rows = _rows_of(variant, args, next_item)
                steps.address_rows(variant, args, task, rows, False, task.q, pointer(wanted, np.int64))
                steps.address_rows(variant, args, task, rows, True, task.out, pointer(wanted + 8 * lanes, np.int64))
                row_wants = 2 * lanes
            cursor, next_length, key_wants = _list_keys(
                variant, args, task, copies, cursor, next_listed, wanted + 8 * row_wants
            )
        if item >= task.first:
            if opens:
                _open(variant, args, task, scratch, item)
            _attend(variant, args, scratch, listed, length, is_copied, row_wants + key_wants)
            if closes:
                _close(variant, args, task, scratch, item)
        if cursor.is_copied:  # only now are the slots of the last list free
            copy_keys(variant, pointer(wanted + 8 * row_wants, np.int64), key_wants, args.d, args.dv)
        item, length, opens, listed, next_listed = next_item, next_length, closes, next_listed, listed
