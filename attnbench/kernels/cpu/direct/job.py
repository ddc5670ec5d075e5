"""A job that writes the plan of a few blocks of rows into its scratch, and runs the tile and row kernels on it.

Rows are taken in their own order. A block goes to the tile kernel as one window, or to the row kernel as short windows,
whichever costs less. Several heads then use the same plan.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from attnbench.kernels.cpu.arguments import ARGUMENTS, SPOILED, arguments_at
from attnbench.kernels.cpu.direct.words import WORD, count_bits, helper, kept_keys, lowest_bits
from attnbench.kernels.cpu.pool import call_job
from attnbench.kernels.cpu.row_batches import BITS_SLACK
from attnbench.kernels.cpu.variant import pointer, record_reader

MOST_KEYS = 1 << 15  # that a piece may span, unless it is a tile of a band
_MOST_ROWS, _MOST_LANES = 512, 64  # in one plan, and in one block
_ARGUMENT_BYTES = ARGUMENTS.itemsize

# The block of arguments is followed by this record.
OF_CALL = [
    "m",
    "n",
    "low",  # row i attends to keys `i + low <= key < i + high`,
    "high",
    "keep",  # and among them to those that this array keeps, if there is one
    "keep_batch",
    "keep_head",
    "keep_row",
]
OF_LAUNCH = [
    "keep_size",  # the bytes of an element: more than one where `keep` is the bias
    "folded",  # heads whose rows share blocks
    "height",  # rows in a block
    "list_lanes",  # rows in a window of the row kernel
    "head_parts",  # the jobs of a batch item are every combination of these three
    "row_parts",
    "key_parts",
    "tile_function",  # one of the two may be 0
    "tile_buffers",
    "list_function",
    "list_buffers",
    "streams",
    "key_cost",  # of a tile's key, in sixteenths of the row kernel's entry
    "block_cost",  # what a tile costs before its first key, beyond its rows in the row kernel
]
_call_at = record_reader(np.dtype([(name, "i8") for name in OF_CALL + OF_LAUNCH]))

_PLAN = np.dtype(
    [
        ("tile_arguments", "i8", _ARGUMENT_BYTES // 8),
        ("list_arguments", "i8", _ARGUMENT_BYTES // 8),
        ("tile_bounds", "i8", 2),  # 0 and the number of windows
        ("list_bounds", "i8", 2),
        ("span_count", "i8"),
        ("key_count", "i8"),
        # The block in hand: for each lane, its row of the plan, its row of `keep` and its range of keys.
        *((name, "i8", _MOST_LANES) for name in ("row", "keep", "first", "end", "word")),
        ("column", "i8", WORD),
        ("used", "i8", MOST_KEYS // WORD + 1),
        *((f"{kernel}_pieces", "i8", 3 * _MOST_ROWS) for kernel in ("tile", "list")),
        *((f"{kernel}_{name}", "i4", _MOST_ROWS) for kernel in ("tile", "list") for name in ("rows", "slots")),
        ("span_bits", "i8", MOST_KEYS + 1),
        *((name, "i4", MOST_KEYS + WORD) for name in ("starts", "stops", "keys")),
        *((name, "u1", MOST_KEYS + WORD + BITS_SLACK) for name in ("fetch", "key_bits")),
    ]
)
PLAN_BYTES = -(-_PLAN.itemsize // 4096) * 4096  # the kernels' own scratch follows
_plan_at = record_reader(_PLAN)


@helper
def _open(address: int, call: Any, plan: Any) -> None:
    """Give each kernel a copy of the arguments that points into the plan."""
    for field in range(_ARGUMENT_BYTES // 8):
        plan.tile_arguments[field] = plan.list_arguments[field] = pointer(address, np.int64)[field]
    tiles, lists = arguments_at(plan.tile_arguments.ctypes.data), arguments_at(plan.list_arguments.ctypes.data)
    tiles.n, tiles.buffers, tiles.bounds = call.n, call.tile_buffers, plan.tile_bounds.ctypes.data
    tiles.rows, tiles.slots = plan.tile_rows.ctypes.data, plan.tile_slots.ctypes.data
    tiles.pieces, tiles.fetch = plan.tile_pieces.ctypes.data, plan.fetch.ctypes.data
    tiles.starts, tiles.stops, tiles.bits = plan.starts.ctypes.data, plan.stops.ctypes.data, plan.span_bits.ctypes.data
    lists.n, lists.buffers, lists.bounds = call.n, call.list_buffers, plan.list_bounds.ctypes.data
    lists.rows, lists.slots = plan.list_rows.ctypes.data, plan.list_slots.ctypes.data
    lists.pieces, lists.keys, lists.bits = (
        plan.list_pieces.ctypes.data,
        plan.keys.ctypes.data,
        plan.key_bits.ctypes.data,
    )
    plan.tile_bounds[0] = plan.tile_bounds[1] = plan.list_bounds[0] = plan.list_bounds[1] = 0
    plan.span_count = plan.key_count = 0


@helper
def _take_block(call: Any, plan: Any, fold: int, keep: int, block: int, key_part: int) -> tuple[int, int, int]:
    """Fill in the lanes. Returns how many there are, and the range of keys that they may use in this piece."""
    lanes = min(call.height, call.m * call.folded - block * call.height)
    row, head = divmod(block * call.height, call.folded)
    last_row = (block * call.height + lanes - 1) // call.folded
    lowest = min(max(row + call.low, 0), call.n)
    extent = max(min(last_row + call.high, call.n) - lowest, 0)
    first, end = lowest + extent * key_part // call.key_parts, lowest + extent * (key_part + 1) // call.key_parts
    for lane in range(call.height):
        plan.row[lane] = row << fold | head if lane < lanes else -1
        plan.keep[lane] = keep + row * call.keep_row + head * call.keep_head
        plan.first[lane], plan.end[lane] = max(row + call.low, first), min(row + call.high, end)
        row, head = (row + 1, 0) if head + 1 == call.folded else (row, head + 1)
    return lanes, first, end


@helper
def _spare_lowest_rows(call: Any, plan: Any, lanes: int) -> None:
    """A bias at its type's minimum drops an entry only beside a higher one. A row with none keeps all its keys."""
    for lane in range(lanes):
        first, end = plan.first[lane], plan.end[lane]
        for start in range(first // WORD * WORD, end, WORD):
            if kept_keys(plan.keep[lane], call.keep_size, call.n, start, first, end):
                break
        else:
            plan.keep[lane] = 0


@helper
def _count(call: Any, plan: Any, lanes: int, first: int, end: int) -> tuple[int, int]:
    """The block's keys and entries."""
    keys, entries, words = 0, 0, (end + WORD - 1) // WORD - first // WORD
    for word in range(words):
        plan.used[word] = 0
    for lane in range(lanes):
        keep, own_first, own_end = plan.keep[lane], plan.first[lane], plan.end[lane]
        for word in range(words):
            kept = kept_keys(keep, call.keep_size, call.n, (first // WORD + word) * WORD, own_first, own_end)
            plan.used[word] |= kept
            entries += count_bits(kept)
    for word in range(words):
        keys += count_bits(plan.used[word])
    return keys, entries


@helper
def _read_words(call: Any, plan: Any, first_lane: int, end_lane: int, start: int) -> tuple[int, int]:
    """The keys from `start` that any of these lanes keeps, and that all do. If they differ, `word` has each lane's."""
    if not call.keep and plan.first[end_lane - 1] <= start and start + WORD <= plan.end[first_lane]:
        return -1, -1
    by_any, by_all = 0, -1
    for lane in range(first_lane, end_lane):
        plan.word[lane] = kept = kept_keys(
            plan.keep[lane], call.keep_size, call.n, start, plan.first[lane], plan.end[lane]
        )
        by_any, by_all = by_any | kept, by_all & kept
    return by_any, by_all


@helper
def _add_tile(call: Any, plan: Any, lanes: int, first: int, end: int, slot: int) -> None:
    item, opening, count, keys = plan.tile_bounds[1], plan.span_count, plan.span_count, 0
    plan.starts[count] = plan.stops[count] = plan.span_bits[count] = 0  # which a window with no keys points at
    column = pointer(plan.column.ctypes.data, np.int64)
    for start in range(first // WORD * WORD, end, WORD):
        by_any, by_all = _read_words(call, plan, 0, lanes, start)
        if by_any != by_all:
            for key in range(WORD):
                column[key] = 0
            for lane in range(lanes):
                kept = plan.word[lane]
                for key in range(WORD):
                    column[key] |= (kept >> key & 1) << lane
        keys += count_bits(by_any)
        while by_any:
            key, length, bits = trailing_zeros(by_any), 1, lowest_bits(call.height)
            if by_all >> key & 1:  # unused lanes join in, so that the kernel need not mask these keys
                length = trailing_zeros(~(by_all >> key)) if by_all >> key != -1 else WORD - key
            else:
                bits = column[key]
            by_any &= ~lowest_bits(key + length)
            if count == opening or plan.stops[count - 1] != start + key or plan.span_bits[count - 1] != bits:
                plan.starts[count], plan.span_bits[count], plan.fetch[count] = start + key, bits, item == 0
                count += 1
            plan.stops[count - 1] = start + key + length
    for lane in range(call.height):
        plan.tile_rows[item * call.height + lane] = plan.row[lane]
    plan.tile_pieces[3 * item], plan.tile_pieces[3 * item + 1] = opening, plan.starts[opening]
    plan.tile_pieces[3 * item + 2], plan.tile_slots[item] = keys, slot
    plan.tile_bounds[1], plan.span_count = item + 1, count


@helper
def _add_list(call: Any, plan: Any, first_lane: int, end_lane: int, first: int, end: int, slot: int) -> None:
    item, count, every_lane = plan.list_bounds[1], plan.key_count, lowest_bits(call.list_lanes)
    keys, key_bits = pointer(plan.keys.ctypes.data, np.int32), pointer(plan.key_bits.ctypes.data, np.uint8)
    for start in range(first // WORD * WORD, end, WORD):
        by_any, by_all = _read_words(call, plan, first_lane, end_lane, start)
        if by_all == -1:
            for key in range(WORD):
                keys[count + key] = start + key
            for key in range(WORD):
                key_bits[count + key] = every_lane
            count += WORD
            continue
        while by_any:
            key, bits = trailing_zeros(by_any), every_lane
            if not by_all >> key & 1:
                bits = 0
                for lane in range(first_lane, end_lane):
                    bits |= (plan.word[lane] >> key & 1) << (lane - first_lane)
            keys[count], key_bits[count] = start + key, bits
            by_any, count = by_any & (by_any - 1), count + 1
    for lane in range(call.list_lanes):
        plan.list_rows[item * call.list_lanes + lane] = plan.row[first_lane + lane]
    plan.list_pieces[2 * item], plan.list_pieces[2 * item + 1] = plan.key_count, count - plan.key_count
    plan.list_slots[item] = slot + first_lane if slot >= 0 else -1
    plan.list_bounds[1], plan.key_count = item + 1, count


@helper
def _run(call: Any, plan: Any, first_unit: int, end_unit: int, scratch: int) -> None:
    """Run the plan so far for these heads, and empty it."""
    arguments_at(plan.list_arguments.ctypes.data).streamed = plan.key_count if call.streams else 0
    for unit in range(first_unit, end_unit):
        if plan.tile_bounds[1]:
            call_job(call.tile_function, plan.tile_arguments.ctypes.data, unit, scratch)
        if plan.list_bounds[1]:
            call_job(call.list_function, plan.list_arguments.ctypes.data, unit, scratch)
    plan.tile_bounds[1] = plan.list_bounds[1] = plan.span_count = plan.key_count = 0


def direct_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """With several key parts, each block writes partials: those of part p follow all those of part p - 1."""
    args, call, plan = arguments_at(address), _call_at(address + _ARGUMENT_BYTES), _plan_at(scratch)
    rest, key_part = divmod(job, call.key_parts)
    rest, row_part = divmod(rest, call.row_parts)
    item, head_part = divmod(rest, call.head_parts)
    row_part = call.row_parts - 1 - row_part  # under a causal mask the last rows take longest, so they go first
    first_head = args.head_count * head_part // call.head_parts
    end_head = args.head_count * (head_part + 1) // call.head_parts
    first_unit, end_unit = item * args.head_count + first_head, item * args.head_count + end_head
    keep = call.keep + item * call.keep_batch + first_head * call.folded * call.keep_head
    blocks, rows_planned = (call.m * call.folded + call.height - 1) // call.height, 0

    _open(address, call, plan)
    for block in range(blocks * row_part // call.row_parts, blocks * (row_part + 1) // call.row_parts):
        lanes, first, end = _take_block(call, plan, args.fold, keep, block, key_part)
        if call.keep_size > 1:
            _spare_lowest_rows(call, plan, lanes)
        as_tile, keys, entries = call.tile_function != 0, end - first, end - first
        if as_tile and call.list_function:
            keys, entries = _count(call, plan, lanes, first, end)
            as_tile = entries > MOST_KEYS or 16 * entries > call.key_cost * keys + call.block_cost
        elif as_tile and not call.keep:
            keys = 2 * lanes  # the most spans that a band has
        room = MOST_KEYS - plan.span_count - keys if as_tile else MOST_KEYS - plan.key_count - entries
        if room < 0 or rows_planned + call.height > _MOST_ROWS:
            _run(call, plan, first_unit, end_unit, scratch)
            rows_planned = 0
        slot = (key_part * blocks + block) * call.height if call.key_parts > 1 else -1
        if as_tile:
            _add_tile(call, plan, lanes, first, end, slot)
        else:
            for lane in range(0, lanes, call.list_lanes):
                _add_list(call, plan, lane, min(lane + call.list_lanes, lanes), first, end, slot)
        rows_planned += call.height
    _run(call, plan, first_unit, end_unit, scratch)
    if plan.tile_arguments[SPOILED] or plan.list_arguments[SPOILED]:
        args.spoiled = 1
