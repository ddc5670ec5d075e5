"""The backward tile kernel: a window of rows against blocks of its keys, with five products for each block."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from attnbench.kernels.cpu.backward import tile_steps as steps
from attnbench.kernels.cpu.backward.arguments import call_at, stage_at, task_at
from attnbench.kernels.cpu.backward.head import Head
from attnbench.kernels.cpu.backward.softmax import SOFTMAX_BUFFERS, Block, Softmax, softmax_buffers
from attnbench.kernels.cpu.backward.steps import clear_rows
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import (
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
)
from attnbench.kernels.cpu.tile_keys import KeyCursor, KeyList, round_up
from attnbench.kernels.cpu.tile_products import stage_columns
from attnbench.kernels.cpu.tile_steps import lane_mask
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step

_BLOCK = 72  # keys
_STRIP = 12  # blocks of a multiple of this leave no strip short
_SLACK = 16  # keys past the block that may be read or written
(
    _Q_COLUMNS, _GRAD_COLUMNS, _Q_ROWS, _GRAD_ROWS, _Q_SUMS, _K_ROWS, _SCORES, _GRAD_WEIGHTS, _NARROWED, _LSES, _DELTAS,
    _LANE_ROWS, _KEYS, _BITS, _SOFTMAX,
) = range(15)  # fmt: skip


def tile_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    row, longest = variant.lanes * variant.real_bytes, max(d, dv) + 4 * variant.width
    window, staged_keys, block = longest * row, _BLOCK * longest * variant.real_bytes, _BLOCK * row
    by_window, by_block = [window] * 5, [staged_keys, block, block, 2 * block]
    by_lane, by_key = [row] * 3, [8 * (_BLOCK + _SLACK)] * 2
    return by_window + by_block + by_lane + by_key + softmax_buffers(variant, _BLOCK)


class _Side(NamedTuple):
    """The same steps serve Q with K, and the gradient with V."""

    rows: Matrix
    keys: Matrix
    sums: Matrix
    columns: Value  # the addresses of buffers
    staged_rows: Value
    products: Value
    factors: Value
    scale: Value


def _either(is_first: Value, first: Any, second: Any) -> Any:
    if isinstance(first, Value):
        return select(is_first, first, second)
    return type(first)(*(_either(is_first, *pair) for pair in zip(first, second, strict=True)))


def _each(first: _Side, second: _Side) -> Iterator[_Side]:
    """A compiled loop, so that the steps are compiled once for both."""
    for turn in loop(0, 2):
        yield _either(turn.equals(0), first, second)


class _Tiles:
    """Writes the code of a job."""

    def __init__(self, variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
        self.variant, self.args, self.stage, self.task = variant, args, stage, task
        self.buffers = at = [
            scratch + Pointer(stage.buffers, I64)[which] for which in range(_SOFTMAX + SOFTMAX_BUFFERS)
        ]
        self.head = head = Head(variant, args, stage, task)
        self.softmax = Softmax(head, at[_SOFTMAX:])
        self.keys, self.bits = Pointer(at[_KEYS], I32), Pointer(at[_BITS], I64)
        # P and dS as words of adjacent rows, and dS as words of adjacent keys. Floats stay where S and dP were.
        self.words = [at[_SCORES], at[_GRAD_WEIGHTS], at[_GRAD_WEIGHTS]]
        if variant.pack == 2:
            self.words = [at[_NARROWED] + i * 2 * _BLOCK * variant.lanes for i in range(3)]
        scale, one = as_real(variant, args.scale), constant(variant.real, 1)
        self.of_k = _Side(head.q, head.k, head.k_sums, at[_Q_COLUMNS], at[_Q_ROWS], at[_SCORES], self.words[1], scale)
        self.of_v = _Side(
            head.grad, head.v, head.v_sums, at[_GRAD_COLUMNS], at[_GRAD_ROWS], at[_GRAD_WEIGHTS], self.words[0], one
        )

    def _floats(self, address: Value) -> Pointer:
        return Pointer(address, self.variant.real)

    def run(self) -> None:
        for item in loop(self.task.first, self.task.end):
            row_count = self._open(item)
            for count in self._blocks(item):
                self._add_block(count, row_count)
            self.head.put_query_gradients(item, self.buffers[_Q_SUMS])

    def _open(self, item: Value) -> Value:
        """Returns how many lanes are in use, as an even number."""
        variant, buffers, used = self.variant, self.buffers, Variable(constant(I64, 0))
        rows, readable = self.head.rows(item), Pointer(buffers[_LANE_ROWS], I32)
        for lane in loop(0, variant.lanes):
            readable[lane], used.value = larger(rows[lane], 0), select(rows[lane] < 0, used.value, lane + 1)
        row_count = used.value + 1 & -2
        self.head.read_rows(item, self._floats(buffers[_LSES]), self._floats(buffers[_DELTAS]))
        self.softmax.open(item)
        for side in _each(self.of_v, self.of_k):
            self._stage_rows(side, readable, row_count)
        clear_rows.emit(variant, buffers[_Q_SUMS], self.args.partial_size, row_count, self.args.d)
        return row_count

    def _stage_rows(self, side: _Side, rows: Pointer, count: Value) -> None:
        matrix, columns = side.rows, self._floats(side.columns)
        stage_columns(self.variant, lambda lane: matrix.address(rows[lane]), matrix.channels, columns)
        steps.stage_rows(self.variant, matrix, rows, count, self._floats(side.staged_rows))

    def _blocks(self, item: Value) -> Iterator[Value]:
        """A loop that lists each block's keys, without the padded ones, and gives their number, which is even."""
        cursor, count = KeyCursor(self.variant, self.stage, self.task.padding), Variable(constant(I64, 0))
        listed, left, wanted = KeyList(self.keys, self.bits), cursor.left, Variable(count.value)
        cursor.open(item)
        for _ in loop_while(lambda: left.value > 0):
            halved = (left.value > _BLOCK) & (left.value < 2 * _BLOCK)  # two halves beat a full block and a stub
            wanted.value = select(halved, (left.value // (2 * _STRIP) + 1) * _STRIP, _BLOCK)
            count.value = constant(I64, 0)
            for _ in loop_while(lambda: (left.value > 0) & (count.value < wanted.value)):  # again, if some were padded
                count.value = cursor.take(listed, count.value, wanted.value - count.value)
            yield round_up(listed, count.value, 2)

    def _add_block(self, count: Value, row_count: Value) -> None:
        variant, keys, staged = self.variant, self.keys, self._floats(self.buffers[_K_ROWS])
        for side in _each(self.of_v, self.of_k):  # K last, so that it is still in the first cache to be staged
            columns, products = self._floats(side.columns), self._floats(side.products)
            steps.multiply_keys(variant, columns, side.keys, keys, count, staged, products)
        steps.stage_rows(variant, self.head.k, keys, count, staged)
        self._differentiate(count)
        self._add_to_queries(staged, count, row_count)
        for side in _each(self.of_k, self.of_v):
            self._add_to_keys(side, count, row_count)

    def _add_to_queries(self, staged: Pointer, count: Value, row_count: Value) -> None:
        """dS times K into dQ."""

        def factor(lane: Value, word: Value) -> Value:
            return Pointer(self.words[2], self.variant.word)[word * self.variant.lanes + lane]

        sums = Matrix(self.buffers[_Q_SUMS], self.args.partial_size, self.args.d)
        steps.add_products(self.variant, factor, staged, count, self.of_k.scale, sums, lambda lane: lane, row_count)

    def _add_to_keys(self, side: _Side, count: Value, row_count: Value) -> None:
        """dS times Q into dK, or P times the gradient into dV."""
        variant, staged = self.variant, self._floats(side.staged_rows)

        def factor(key: Value, word: Value) -> Value:
            return Pointer(side.factors, variant.word)[key * (variant.lanes // variant.pack) + word]

        steps.add_products(variant, factor, staged, row_count, side.scale, side.sums, self.keys.__getitem__, count)

    def _differentiate(self, count: Value) -> None:
        variant, lanes = self.variant, self.variant.lanes
        scores, grad_weights, lses, deltas = (
            self._floats(self.buffers[i]) for i in (_SCORES, _GRAD_WEIGHTS, _LSES, _DELTAS)
        )
        block = Block(self.keys, self.bits, scores, grad_weights, count)
        for key, lane, *found in self.softmax.differentiate(
            block, lambda key, lane: lane_mask(self.bits + key, lane, variant.width), lses, deltas, vectors=2
        ):
            if variant.pack == 2:
                found = [[steps.to_bf16(x) for x in pair] for pair in found]
                low, high = (x.convert("zext", I32) for x in found[1])
                Pointer(self.words[2], I32)[key // 2 * lanes + lane] = low | (high << 16)
            for address, pair in zip(self.words, found, strict=False):
                for i, x in enumerate(pair):
                    Pointer(address, x.kind)[(key + i) * lanes + lane] = x


@step
def _run(variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
    _Tiles(variant, args, stage, task, scratch).run()


def tile_job(variant: Any, address: int, stage: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the keys that `pieces[i]` (a span, a key in it, and a count) picks.

    Each row's dQ goes to the partial `slots[i][lane]`, if that is >= 0.
    """
    _run(variant, call_at(address), stage_at(stage), task_at(scratch), scratch)
