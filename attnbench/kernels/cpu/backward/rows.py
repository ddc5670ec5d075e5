"""The backward row kernel: a window of one to eight rows against its own keys, with channels in the lanes.

It walks windows in batches and segments, as the forward row kernel does.
"""

from collections.abc import Iterator
from typing import Any

from attnbench.kernels.cpu import row_steps
from attnbench.kernels.cpu.backward.arguments import call_at, stage_at, task_at
from attnbench.kernels.cpu.backward.head import Head
from attnbench.kernels.cpu.backward.softmax import SOFTMAX_BUFFERS, Block, Softmax, softmax_buffers
from attnbench.kernels.cpu.backward.steps import finite, real_zeros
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
_GRAD_WEIGHTS, _LSES, _DELTAS, _Q_SUMS, _SOFTMAX = range(BATCH_BUFFERS, BATCH_BUFFERS + 5)


def row_buffers(variant: Variant, d: int) -> list[int]:
    """The bytes of each scratch buffer."""
    limits, batch = limits_of(variant), batch_buffers(variant)
    by_lane = limits.batch_segments * variant.lanes * variant.real_bytes
    q_sums = variant.lanes * (d * variant.real_bytes + CACHE_LINE)
    grad_weights = max(batch)  # room for as many as there are scores
    return [*batch, grad_weights, by_lane, by_lane, q_sums, *softmax_buffers(variant, limits.segment_keys)]


class _Rows(Batches):
    """Writes the code of a job."""

    def __init__(self, variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
        super().__init__(variant, stage, task, scratch, _SOFTMAX + SOFTMAX_BUFFERS)
        self.head, self.stage = Head(variant, args, stage, task), stage
        self.softmax = Softmax(self.head, self.buffers[_SOFTMAX:])

    def run(self) -> None:
        """Each step fetches one matrix of rows and one of keys for a later window, so that memory works throughout."""
        head, stored, real = self.head, self.variant.stored_bytes, self.variant.real_bytes
        for count in self._batches():
            for index in loop(0, count):
                head.read_rows(self._note(index).item, *self._by_lane(index))
            for index, walk in self._visits(count):
                self._fetch_ahead(index, head.grad, head.v, stored)
                self._multiply(self._window(index, head.grad), head.v, walk, self._grad_weights(index), head.v_sums)
            for index, walk in self._visits(count):
                self._fetch_ahead(index, head.q, head.k, stored)
                self._multiply(self._window(index, head.q), head.k, walk, self._scores(index), head.k_sums)
            for index in loop(0, count):
                self._differentiate(index)
            for index in loop(0, count):
                self._add_to_queries(index)
            for index in loop(0, count):
                self._fetch_ahead(index, head.grad_q, head.k_sums, real)
                self._add_to_keys(index, self._grad_weights(index), head.q, head.k_sums, head.k)
            for index in loop(0, count):
                self._fetch_ahead(index, head.out, head.v_sums, real)
                self._add_to_keys(index, self._scores(index), head.grad, head.v_sums, head.v)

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

    def _window(self, index: Value, matrix: Matrix) -> list[Pointer]:
        rows, lanes = self._rows(self._note(index).item), range(self.variant.lanes)
        return [Pointer(matrix.address(larger(rows[lane], 0)), self.variant.stored) for lane in lanes]

    def _fetch_ahead(self, index: Value, by_row: Matrix, by_key: Matrix, key_element_bytes: int) -> None:
        """A later window's rows, and the keys that it is the first to use."""
        variant, stage, note = self.variant, self.stage, self._note(index)
        later = note.item + _WINDOWS_AHEAD
        with when((note.opens > 0) & (later < self.task.end)):
            for lane in range(variant.lanes):
                prefetch_row(by_row.address(self._rows(later)[lane]), by_row.channels * variant.stored_bytes)
            with when(stage.fetch > 0):
                offsets = Pointer(stage.offsets, I64)
                for at in loop(offsets[later], offsets[later + 1]):
                    prefetch_row(by_key.address(Pointer(stage.fetch, I32)[at]), by_key.channels * key_element_bytes)

    def _multiply(self, window: list[Pointer], keys: Matrix, walk: Walk, into: Segment, fetched_sums: Matrix) -> None:
        variant, streams = self.variant, self.stage.streamed > 0

        def fetch_sums(places: list[Value]) -> None:
            with when(streams):
                for at in places:
                    prefetch_row(fetched_sums.address(into.keys[at]), keys.channels * variant.real_bytes, level=1)

        row_steps.score(variant, into, walk, window, keys, constant(variant.real, 1), fetch_sums)

    def _differentiate(self, index: Value) -> None:
        variant, note, segment = self.variant, self._note(index), self._scores(index)
        with when(note.opens > 0):
            self.softmax.open(note.item)
        block = Block(segment.keys, segment.bits, segment.scores, self._grad_weights(index).scores, segment.length)
        scale = as_real(variant, self.head.args.scale)
        for key, _, (weights,), (grad_scores,) in self.softmax.differentiate(
            block, lambda key, _: row_steps.kept_entries(variant, segment, key), *self._by_lane(index)
        ):
            block.scores[key * variant.lanes], block.grad_weights[key * variant.lanes] = weights, grad_scores * scale

    def _chunks(self, matrix: Matrix) -> Iterator[list[Part]]:
        """As many channels at a time as half the registers hold for every lane."""
        most = self.variant.cpu.registers // 2 // self.variant.lanes
        return row_chunks(matrix.channels, self.variant.width, [size for size in (8, 4, 2, 1) if size <= most])

    def _load(self, row: Pointer, parts: list[Part]) -> list[Value]:
        found = [self.variant.load_reals(row, part) for part in parts]
        return [finite(x) for x in found] if self.variant.weighs_dropped_keys else found

    def _add_to_queries(self, index: Value) -> None:
        """dS times K into dQ. Each segment is summed from zero, which keeps long rows accurate."""
        variant, note, segment, k = self.variant, self._note(index), self._grad_weights(index), self.head.k
        for parts in self._chunks(k):
            sums = [[Variable(real_zeros(variant)) for _ in parts] for _ in range(variant.lanes)]
            for at in loop(0, segment.length):
                key = self._load(Pointer(k.address(segment.keys[at]), variant.stored), parts)
                for lane, totals in enumerate(sums):
                    for total, channels in zip(totals, key, strict=True):
                        total.value = fma(segment.scores[at * variant.lanes + lane], channels, total.value)
            opens, size = note.opens > 0, self.head.args.partial_size
            for lane, totals in enumerate(sums):
                running = Pointer(self.buffers[_Q_SUMS] + lane * size, variant.real)
                for (at, _), total in zip(parts, totals, strict=True):
                    running[at] = select(opens, total.value, running.load(at, variant.width) + total.value)
        with when(note.closes > 0):
            self.head.put_query_gradients(note.item, self.buffers[_Q_SUMS])

    def _add_to_keys(self, index: Value, segment: Segment, rows: Matrix, sums: Matrix, fetched: Matrix) -> None:
        """dS times Q into dK, or P times the gradient into dV."""
        variant, lanes, streamed = self.variant, self.variant.lanes, self.stage.streamed
        later, plan_keys = self._note(index).entry + STREAMED_AHEAD, Pointer(self.stage.keys, I32)
        for parts in self._chunks(rows):
            held = [self._load(row, parts) for row in self._window(index, rows)]
            for at in loop(0, segment.length):
                with when(streamed > 0):
                    row, size = fetched.address(plan_keys[smaller(later + at, streamed - 1)]), variant.stored_bytes
                    prefetch_row(row + parts[0][0] * size, len(parts) * variant.width * size, level=1)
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
