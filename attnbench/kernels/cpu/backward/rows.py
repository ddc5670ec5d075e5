"""The backward row kernel: a window of one to eight rows against its own keys, with channels in the lanes.

It walks windows in batches and segments as the forward row kernel does.
"""

from typing import Any

from attnbench.kernels.cpu import row_steps
from attnbench.kernels.cpu.backward.arguments import call_at, stage_at, task_at
from attnbench.kernels.cpu.backward.head import Head
from attnbench.kernels.cpu.backward.softmax import SOFTMAX_BUFFERS, Block, Softmax, softmax_buffers
from attnbench.kernels.cpu.backward.steps import clear_rows, finite, real_zeros
from attnbench.kernels.cpu.row_batches import BATCH_BUFFERS, STREAMED_AHEAD, Batches, batch_buffers, limits_of
from attnbench.kernels.cpu.row_steps import Matrix, Segment, Walk
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    larger,
    loop,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import Part, prefetch_row, row_chunks

_WINDOWS_AHEAD = 4
_GRAD_WEIGHTS, _LSES, _DELTAS, _LATEST, _RUNNING, _SOFTMAX = range(BATCH_BUFFERS, BATCH_BUFFERS + 6)


def row_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    limits, batch = limits_of(variant), batch_buffers(variant)
    by_lane, sums = (
        limits.batch_segments * variant.lanes * variant.real_bytes,
        variant.lanes * (d * variant.real_bytes + CACHE_LINE),
    )
    latest = sums * (limits.batch_segments if variant.blocked else 1)
    return [*batch, batch[2], by_lane, by_lane, latest, sums, *softmax_buffers(variant, limits.segment_keys)]


class _Rows(Batches):
    """Writes the code of a job."""

    def __init__(self, variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
        super().__init__(variant, stage, task, scratch, _SOFTMAX + SOFTMAX_BUFFERS)
        self.head, self.stage, self.partial_size = Head(variant, args, stage, task), stage, args.partial_size
        self.softmax = Softmax(self.head, self.buffers[_SOFTMAX:])

    def run(self) -> None:
        head = self.head
        for count in self._batches():
            for index in loop(0, count):
                head.read_rows(self._note(index).item, *self._by_lane(index))
            for index, walk in self._visits(count):
                self._multiply(index, walk, self._grad_weights(index), head.grad, head.v, head.v_sums)
            for index, walk in self._visits(count):
                self._multiply(index, walk, self._scores(index), head.q, head.k, head.k_sums)
            for index in loop(0, count):
                self._differentiate(index)
            for index, walk in self._visits(count):
                self._add_to_queries(index, walk)
            if self.variant.blocked:
                for index in loop(0, count):
                    self._finish(index)
            for index, walk in self._visits(count):
                self._add_to_keys(index, walk, self._grad_weights(index), head.q, head.k_sums, head.grad_q, head.k)
            for index, walk in self._visits(count):
                self._add_to_keys(index, walk, self._scores(index), head.grad, head.v_sums, head.out, head.v)

    def _scores(self, index: Value) -> Segment:
        """They become P in place."""
        note = self._note(index)
        return self._segment(note.place, note.count)

    def _grad_weights(self, index: Value) -> Segment:
        """They become dS, times the scale, in place."""
        start = Pointer(self.buffers[_GRAD_WEIGHTS], self.variant.real)
        return self._scores(index)._replace(scores=start + self._note(index).place * self.variant.lanes)

    def _by_lane(self, index: Value) -> tuple[Pointer, Pointer]:
        lses, deltas = (Pointer(self.buffers[i], self.variant.real) for i in (_LSES, _DELTAS))
        return lses + index * self.variant.lanes, deltas + index * self.variant.lanes

    def _query_sums(self, index: Value) -> Value:
        window = self.variant.lanes * self.partial_size
        return self.buffers[_LATEST] + index * window if self.variant.blocked else self.buffers[_LATEST]

    def _window(self, index: Value, matrix: Matrix) -> list[Pointer]:
        rows, lanes = self.head.rows(self._note(index).item), range(self.variant.lanes)
        return [Pointer(matrix.address(larger(rows[lane], 0)), self.variant.stored) for lane in lanes]

    def _fetch_ahead(self, index: Value, by_row: Matrix, by_key: Matrix, key_bytes: int) -> None:
        """Fetch a later window's rows of one matrix, and the rows of another that it is the first to use."""
        variant, stage, note = self.variant, self.stage, self._note(index)
        if variant.blocked:
            return
        later = note.item + _WINDOWS_AHEAD
        with when((note.opens > 0) & (later < self.task.end)):
            for lane in range(variant.lanes):
                prefetch_row(by_row.address(self.head.rows(later)[lane]), by_row.channels * variant.stored_bytes)
            with when(stage.fetch > 0):
                offsets = Pointer(stage.offsets, I64)
                for at in loop(offsets[later], offsets[later + 1]):
                    prefetch_row(by_key.address(Pointer(stage.fetch, I32)[at]), by_key.channels * key_bytes)

    def _multiply(self, index: Value, walk: Walk, into: Segment, rows: Matrix, keys: Matrix, sums: Matrix) -> None:
        variant, streams = self.variant, self.stage.streamed > 0

        def fetch_sums(group: list[Value]) -> None:
            if not variant.blocked:
                with when(streams):
                    for at in group:
                        prefetch_row(sums.address(into.keys[at]), sums.channels * variant.real_bytes, level=1)

        self._fetch_ahead(index, rows, keys, variant.stored_bytes)
        row_steps.score(variant, into, walk, self._window(index, rows), keys, constant(variant.real, 1), fetch_sums)

    def _differentiate(self, index: Value) -> None:
        variant, note, segment = self.variant, self._note(index), self._scores(index)
        with when(note.opens > 0):
            self.softmax.open(note.item)
        block = Block(segment.keys, segment.bits, segment.scores, self._grad_weights(index).scores, segment.length)
        scale = as_real(variant, self.head.args.scale)
        for key, _, (weight,), (grad_score,) in self.softmax.differentiate(
            block, lambda key, _: row_steps.kept_entries(variant, segment, key), *self._by_lane(index)
        ):
            block.scores[key * variant.lanes], block.grad_weights[key * variant.lanes] = weight, grad_score * scale
        if variant.blocked:
            clear_rows.emit(variant, self._query_sums(index), self.partial_size, variant.lanes, self.head.q.channels)

    def _chunks(self, matrix: Matrix) -> Any:
        """As many channels at a time as half the registers hold for every lane."""
        most = self.variant.cpu.registers // 2 // self.variant.lanes
        return row_chunks(matrix.channels, self.variant.width, [size for size in (8, 4, 2, 1) if size <= most])

    def _load(self, row: Pointer, parts: list[Part]) -> list[Value]:
        found = [self.variant.load_reals(row, part) for part in parts]
        return [finite(x) for x in found] if self.variant.weighs_dropped_keys else found

    def _add_to_queries(self, index: Value, walk: Walk) -> None:
        variant, segment, k, lanes = self.variant, self._grad_weights(index), self.head.k, self.variant.lanes
        for parts in self._chunks(k):
            sums = [[Variable(real_zeros(variant)) for _ in parts] for _ in range(lanes)]
            for at in walk(1):
                key = self._load(Pointer(k.address(segment.keys[at]), variant.stored), parts)
                for lane, totals in enumerate(sums):
                    for total, channels in zip(totals, key, strict=True):
                        total.value = fma(segment.scores[at * lanes + lane], channels, total.value)
            for lane, totals in enumerate(sums):
                to = Pointer(self._query_sums(index) + lane * self.partial_size, variant.real)
                for (at, _), total in zip(parts, totals, strict=True):
                    to[at] = total.value + to.load(at, variant.width) if variant.blocked else total.value
        if not variant.blocked:
            self._finish(index)

    def _finish(self, index: Value) -> None:
        """Add a segment's dQ to its window's, and write that if nothing is left of the window."""
        variant, note, latest = self.variant, self._note(index), self._query_sums(index)
        opens, closes, running = note.opens > 0, note.closes > 0, Pointer(self.buffers[_RUNNING], variant.real)
        with when(opens & closes ^ 1):
            for at in loop(0, variant.lanes * self.partial_size // variant.real_bytes, variant.width):
                before = select(opens, 0, running.load(at, variant.width))
                running[at] = before + Pointer(latest, variant.real).load(at, variant.width)
        with when(closes):
            self.head.put_query_gradients(note.item, select(opens, latest, running.address))

    def _add_to_keys(
        self,
        index: Value,
        walk: Walk,
        segment: Segment,
        rows: Matrix,
        sums: Matrix,
        fetched_rows: Matrix,
        fetched: Matrix,
    ) -> None:
        """dS times Q into dK, or P times the gradient into dV."""
        variant, lanes, streamed = self.variant, self.variant.lanes, self.stage.streamed
        later = self._note(index).entry + STREAMED_AHEAD
        plan_keys = Pointer(self.stage.keys, I32)
        self._fetch_ahead(index, fetched_rows, sums, variant.real_bytes)
        for parts in self._chunks(rows):
            held = [self._load(row, parts) for row in self._window(index, rows)]
            for at in walk(1):
                if not variant.blocked:
                    with when(streamed > 0):
                        row = fetched.address(plan_keys[smaller(later + at, streamed - 1)])
                        size = len(parts) * variant.width * variant.stored_bytes
                        prefetch_row(row + parts[0][0] * variant.stored_bytes, size, level=1)
                to = Pointer(sums.address(segment.keys[at]), variant.real)
                factors = [segment.scores[at * lanes + lane] for lane in range(lanes)]
                for i, (offset, mask) in enumerate(parts):
                    total = to.load(offset, variant.width, mask)
                    for factor, channels in zip(factors, held, strict=True):
                        total = fma(factor, channels[i], total)
                    to.store(offset, total, mask)


@step
def _run(variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
    _Rows(variant, args, stage, task, scratch).run()


def rows_job(variant: Any, address: int, stage: int, scratch: int) -> None:
    """The stage's arrays are those of the forward row kernel, but `slots` has one for each lane."""
    _run(variant, call_at(address), stage_at(stage), task_at(scratch), scratch)
