"""The tile kernel: a window of rows against blocks of its keys, with an online softmax.

A window's keys are listed, without the padded ones, one list ahead of the arithmetic. Rows that the next list will
find outside the cache are fetched a few at a time while the current one is computed.
"""

from typing import Any

from attnbench.kernels.cpu import tile_steps as steps
from attnbench.kernels.cpu.arguments import arguments_at, assignment_of, row_address
from attnbench.kernels.cpu.biases import term_scratch_size
from attnbench.kernels.cpu.key_copies import KeyCopies
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import (
    I1,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    larger,
    loop,
    loop_while,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.terms import add_biases, cap_scores, open_terms
from attnbench.kernels.cpu.tile_keys import AT_ONCE, KeyCursor, KeyList, round_up, write_run
from attnbench.kernels.cpu.tile_softmax import KEY_MULTIPLE, STATE_ROWS, softmax
from attnbench.kernels.cpu.variant import Fields, Variant, step
from attnbench.kernels.cpu.vectors import prefetch_row

_LIST = 1024  # keys
_ROOM = _LIST + 2 * AT_ONCE
_FETCHED_BYTES = 256 << 10  # for one list, and still cached when its turn comes
_ALIASING_STRIDE = 2048  # rows this far apart share a few of the cache's sets, and evict each other
_BYTE_ROUNDS = 3  # times that a block's 8-bit weights may be taken against a lower top
(
    _QUERIES, _SUMS, _SCORES, _STATE, _STAGED, _BYTES, _TERMS, _LANE_ROWS, _UNUSED_ROW, _KEYS, _BITS, _KEY_ROWS,
    _NEW_KEYS, _WANTED,
) = range(_BUFFERS := 14)  # fmt: skip


def _block_keys(variant: Variant) -> int:
    if variant.pack == 4:  # 8-bit weights are taken against their block's top score
        return 64
    # A low window does little with each line of V, so a column of the block's values must stay in the first cache.
    return 128 if variant.lanes > 16 else 48


def tile_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    row, block = variant.lanes * variant.real_bytes, _block_keys(variant)
    padded_d, padded_dv = d + variant.width, dv + 2 * variant.width
    return [
        padded_d * row,
        padded_dv * row,
        block * row,
        STATE_ROWS * row,
        block * max(padded_d, padded_dv) * variant.real_bytes,
        block * variant.lanes if variant.pack == 4 else 0,
        term_scratch_size(variant, block),
        8 * variant.lanes,
        partial_size(variant, dv),
        2 * 4 * _ROOM,
        2 * 8 * _ROOM,
        2 * 8 * (block + AT_ONCE),
        4 * _ROOM,
        8 * (4 * _ROOM + 2 * variant.lanes),
    ]


class _Tiles:
    """Writes the code of a job. Two lists of keys take turns: one is computed while the other's rows are fetched."""

    def __init__(self, variant: Variant, args: Fields, task: Any, scratch: Value) -> None:
        self.variant, self.args, self.task = variant, args, task
        self.buffers = [scratch + Pointer(args.buffers, I64)[which] for which in range(_BUFFERS)]
        self.queries, self.sums, self.scores, self.state, self.staged = (
            Pointer(x, variant.real) for x in self.buffers[:_BYTES]
        )
        self.originals = Matrix(task.k, args.k_row, args.d), Matrix(task.v, args.v_row, args.dv)
        self.copies = KeyCopies(variant, *self.originals, args.n, scratch)
        self.cursor, self.uses_copies = KeyCursor(variant, args, task.padding), Variable(constant(I1, 0))
        # The next list's keys that are likely not cached, or not yet copied, and the addresses of all rows to fetch.
        self.new_keys, self.wanted = Pointer(self.buffers[_NEW_KEYS], I32), Pointer(self.buffers[_WANTED], I64)
        self.new_count, self.wanted_count = (Variable(constant(I64, 0)) for _ in range(2))

    def run(self) -> None:
        task, item, opens = self.task, Variable(self.task.first - 1), Variable(constant(I1, 0))
        length, turn = (Variable(constant(I64, 0)) for _ in range(2))
        for _ in loop_while(lambda: item.value < task.end):  # the first round only lists
            closes, is_copied, count = self.cursor.left.value.equals(0), self.uses_copies.value, length.value
            next_item = item.value + closes.convert("zext", I64)
            self.new_count.value = self.wanted_count.value = constant(I64, 0)
            with when(next_item < task.end):
                with when(closes):
                    self._begin_listing(next_item)
                length.value = self._list_keys(self._list(turn.value ^ 1))
            with when(item.value >= task.first):
                with when(opens.value):
                    self._open(item.value)
                self._attend(self._list(turn.value), count, is_copied)
                with when(closes):
                    self._close(item.value)
            with when(self.uses_copies.value):  # only now are the slots of the last list free
                self.copies.copy(self.new_keys, self.new_count.value)
            item.value, opens.value, turn.value = next_item, closes, turn.value ^ 1

    def _list(self, turn: Value) -> KeyList:
        return KeyList(
            Pointer(self.buffers[_KEYS], I32) + turn * _ROOM, Pointer(self.buffers[_BITS], I64) + turn * _ROOM
        )

    def _rows(self, item: Value) -> Pointer:
        return Pointer(self.args.rows, I32) + item * self.variant.lanes

    def _is_new(self, span: Value) -> Value:
        return Pointer(self.args.fetch, I8)[span] > 0

    def _address_lanes(self, item: Value, tensor: str, unused: Value, into: Pointer) -> None:
        for lane in loop(0, self.variant.lanes):
            row = self._rows(item)[lane]
            into[lane] = select(row < 0, unused, row_address(self.args, self.task, tensor, row))

    def _begin_listing(self, item: Value) -> None:
        """An item's keys are copied if they fit, and if it shares keys with the item after it or the one before."""
        cursor, copies, args, lanes = self.cursor, self.copies, self.args, self.variant.lanes
        cursor.open(item)
        self.uses_copies.value = constant(I1, 0)
        with when(copies.would_help & (cursor.left.value > 0)):
            is_shared = Variable(copies.holds(cursor.key.value.convert("trunc", I32)))
            with when(item + 1 < self.task.end):
                is_shared.value |= self._is_new(cursor.piece(item + 1)[0]) ^ 1
            most = larger(cursor.left.value, cursor.stop - cursor.key.value)  # a piece may be part of a longer span
            self.uses_copies.value = is_shared.value & ((copies.slots >= args.n) | (2 * most < copies.slots))
        with when(args.prefetch > 0):
            self._address_lanes(item, "q", self.task.q, self.wanted)
            self._address_lanes(item, "out", self.task.out, self.wanted + lanes)
            self.wanted_count.value = constant(I64, 2 * lanes)

    def _list_keys(self, into: KeyList) -> Value:
        """Also lists the new keys, and adds their rows to the wanted ones. Returns the list's length."""
        args, cursor, copies, uses_copies = self.args, self.cursor, self.copies, self.uses_copies.value
        fetches, block = args.prefetch > 0, _block_keys(self.variant)

        def note_new_keys(span: Value, key: Value, length: Value) -> None:
            with when(fetches & self._is_new(span) & (uses_copies ^ 1)):
                write_run(self.new_keys + self.new_count.value, key, length)
                self.new_count.value += length

        fetchable = larger(
            constant(I64, _FETCHED_BYTES) // ((args.d + args.dv) * self.variant.stored_bytes) & -block, block
        )
        most = select(fetches & self._is_new(cursor.span.value), smaller(fetchable, _LIST), _LIST)
        limit = cursor.key.value + select(uses_copies, copies.slots, args.n)  # no two keys of a list may share a slot
        count = cursor.take(into, constant(I64, 0), most, limit, note_new_keys)
        with when(uses_copies):
            self.new_count.value = copies.find_missing(into.keys, count, self.new_keys)
        for matrices, is_wanted, mask in (
            (self.originals, constant(I1, 1), -1),
            (copies.matrices, uses_copies, copies.slots - 1),
        ):
            with when(is_wanted):
                for matrix in matrices:
                    _address_keys(
                        matrix, mask, self.new_keys, self.new_count.value, self.wanted + self.wanted_count.value
                    )
                    self.wanted_count.value += self.new_count.value
        return round_up(into, count, KEY_MULTIPLE)

    def _attend(self, listed: KeyList, length: Value, is_copied: Value) -> None:
        variant, args, block = self.variant, self.args, _block_keys(self.variant)
        k_rows, v_rows = (Pointer(self.buffers[_KEY_ROWS], I64) + i * (block + AT_ONCE) for i in range(2))
        is_raw = is_copied ^ 1 if variant.pack < 4 else constant(I1, 1)  # int8's keys are always made unsigned
        is_aliased = (args.v_row & _ALIASING_STRIDE - 1).equals(0)
        stages_values = is_raw & (is_aliased | variant.is_widened) | (variant.pack > 1)
        first, pace = Variable(constant(I64, 0)), (self.wanted_count.value << 16) // larger(length, 1)

        def fetch_share(key: Value, count: int) -> None:
            """The wanted rows are fetched at an even pace, as the list's keys are scored."""
            done = first.value + key
            for row in loop(done * pace >> 16, (done + count) * pace >> 16):
                prefetch_row(self.wanted[row], args.d * variant.stored_bytes)

        for _ in loop_while(lambda: first.value < length):
            left = length - first.value
            halved = (left > block) & (left < 2 * block)  # two halves beat a full block and a stub
            count = select(halved, left >> 1 & -KEY_MULTIPLE, smaller(left, block))
            keys, bits = listed.keys + first.value, listed.bits + first.value
            for original, copied, rows in zip(self.originals, self.copies.matrices, (k_rows, v_rows), strict=True):
                matrix = Matrix(*(select(is_copied, *pair) for pair in zip(copied, original, strict=True)))
                _address_keys(matrix, select(is_copied, self.copies.slots - 1, -1), keys, count, rows)
            steps.score(
                variant,
                args,
                self.queries,
                k_rows,
                bits,
                count,
                self.scores,
                self.state,
                self.staged,
                is_raw,
                fetch_share,
            )
            cap_scores.emit(variant, args.terms, self.scores, count)
            add_biases.emit(variant, keys, bits, count, self.scores, self.buffers[_TERMS])
            with when(stages_values):
                steps.stage_values(variant, v_rows, count, args.dv, self.staged)
            self._weigh_values(v_rows, count)
            first.value += count

    def _weigh_values(self, v_rows: Pointer, count: Value) -> None:
        variant, dv, rounds_left = self.variant, self.args.dv, Variable(constant(I64, _BYTE_ROUNDS))
        weights = Pointer(self.buffers[_BYTES], variant.real) if variant.pack == 4 else self.scores
        for _ in loop_while(lambda: rounds_left.value > 0):
            again = softmax(variant, self.scores, count, weights, self.state, self.sums, dv, rounds_left.value > 1)
            steps.accumulate_values(variant, weights, v_rows, count, dv, self.sums, self.state)
            rounds_left.value = select(again, rounds_left.value - 1, 0)

    def _open(self, item: Value) -> None:
        variant, args, task, addresses = self.variant, self.args, self.task, Pointer(self.buffers[_LANE_ROWS], I64)
        self._address_lanes(item, "q", task.q, addresses)
        steps.start_window(variant, args, addresses, self.queries, self.sums, self.state)
        ranks = select(args.ranks > 0, args.ranks + item * (4 * variant.lanes), 0)
        open_terms.emit(variant, args.terms, task.batch_item, task.head, self._rows(item), ranks, self.buffers[_TERMS])

    def _close(self, item: Value) -> None:
        variant, args, addresses = self.variant, self.args, Pointer(self.buffers[_LANE_ROWS], I64)
        slot = Pointer(args.slots, I32)[item].convert("sext", I64)
        self._address_lanes(item, "out", self.buffers[_UNUSED_ROW], addresses)
        with when(slot >= 0):
            for lane in loop(0, variant.lanes):
                addresses[lane] = self.task.partials + (slot + lane) * args.partial_size
        steps.finish_window(variant, args, self.task, self._rows(item), self.sums, self.state, addresses, slot >= 0)


def _address_keys(matrix: Matrix, mask: Value | int, keys: Pointer, count: Value, into: Pointer) -> None:
    for at in loop(0, count, AT_ONCE):
        into[at] = matrix.address(keys.load(at, AT_ONCE).convert("sext", I64) & mask)


@step
def _run(variant: Variant, args: Fields, task: Any, scratch: Value) -> None:
    _Tiles(variant, args, task, scratch).run()


def tile_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the keys that `pieces[i]`, a cursor, picks from the spans' arrays.

    It writes to the output, or to the partials from `slots[i]` on if that is >= 0.
    """
    args = arguments_at(address)
    _run(variant, args, assignment_of(args, job), scratch)
