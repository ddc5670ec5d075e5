"""The backward row kernel: a window of one to eight rows against its own keys, with channels in the lanes.

It walks windows in batches and segments, as the forward row kernel does.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from attnbench.kernels.cpu import row_steps
from attnbench.kernels.cpu.backward.arguments import call_at, stage_at, task_at
from attnbench.kernels.cpu.backward.head import Head
from attnbench.kernels.cpu.backward.softmax import SOFTMAX_BUFFERS, Block, Softmax, softmax_buffers
from attnbench.kernels.cpu.backward.steps import finite, real_zeros
from attnbench.kernels.cpu.range_copies import cacheable
from attnbench.kernels.cpu.row_batches import (
    BATCH_BUFFERS,
    STREAMED_AHEAD,
    WINDOWS_AHEAD,
    Batches,
    batch_buffers,
    limits_of,
)
from attnbench.kernels.cpu.row_steps import Matrix, Segment, Walk
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    both_ways,
    constant,
    first_lanes,
    fma,
    larger,
    loop,
    loop_while,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import Part, interleave, prefetch_row, row_chunks

_GRAD_WEIGHTS, _LSES, _DELTAS, _Q_SUMS, _SOFTMAX = range(BATCH_BUFFERS, BATCH_BUFFERS + 5)


def row_buffers(variant: Variant, d: int) -> list[int]:
    """The bytes of each scratch buffer."""
    limits, batch = limits_of(variant), batch_buffers(variant)
    by_lane = limits.batch_segments * variant.lanes * variant.real_bytes
    q_sums = variant.lanes * (d * variant.real_bytes + CACHE_LINE)
    grad_weights = max(batch)  # room for as many as there are scores
    return [*batch, grad_weights, by_lane, by_lane, q_sums, *softmax_buffers(variant, limits.segment_keys)]


class _Fetched(NamedTuple):
    matrix: Matrix
    element_bytes: int

    def fetch(self, row: Value, level: int) -> None:
        prefetch_row(self.matrix.address(row), self.matrix.channels * self.element_bytes, level)


class _Rows(Batches):
    """Writes the code of a job."""

    def __init__(self, variant: Variant, args: Fields, stage: Fields, task: Fields, scratch: Value) -> None:
        super().__init__(variant, stage, task, scratch, _SOFTMAX + SOFTMAX_BUFFERS)
        self.head, self.stage = Head(variant, args, stage, task), stage
        self.head.k, self.head.v = cacheable(variant, (self.head.k, self.head.v), self._key_lists(), scratch)
        self.softmax = Softmax(self.head, self.buffers[_SOFTMAX:])

    def run(self) -> None:
        """Each step fetches one matrix of rows and one of keys for a later window, so that memory works throughout."""
        head, keeps_entries = self.head, self.variant.keeps_entries
        k, v = (_Fetched(matrix, self.variant.stored_bytes) for matrix in (head.k, head.v))
        k_sums, v_sums = (_Fetched(matrix, self.variant.real_bytes) for matrix in (head.k_sums, head.v_sums))
        beside_v, beside_k = ([k], []) if keeps_entries else ([v_sums], [k_sums])
        for count in self._batches():
            for index in loop(0, count):
                head.read_rows(self._note(index).item, *self._by_lane(index))
            for index, walk in self._visits(count):
                self._fetch_ahead(index, [head.grad], [v])
                self._multiply(self._window(index, head.grad), head.v, walk, self._grad_weights(index), beside_v)
            for index, walk in self._visits(count):
                self._fetch_ahead(index, [head.q], [k])
                self.softmax.fetch(*self._rows_ahead(self._note(index).item))
                self._multiply(self._window(index, head.q), head.k, walk, self._scores(index), beside_k)
            for index in loop(0, count):
                self._differentiate(index)
            if keeps_entries:
                for index in loop(0, count):
                    self._fetch_ahead(index, [head.grad_q, head.out], [])
                    self._add_to_queries(index, streamed=[head.v])
                    self._keep_entries(index)
            else:
                for index in loop(0, count):
                    self._add_to_queries(index, streamed=[])
                for index in loop(0, count):
                    self._fetch_ahead(index, [head.grad_q], [k_sums])
                    self._add_to_keys(index, self._grad_weights(index), head.q, head.k_sums, head.k)
                for index in loop(0, count):
                    self._fetch_ahead(index, [head.out], [v_sums])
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

    def _fetch_ahead(self, index: Value, by_row: list[Matrix], by_key: list[_Fetched]) -> None:
        """A later window's rows, and the keys that it is the first to use."""
        variant, stage, note = self.variant, self.stage, self._note(index)
        later = note.item + WINDOWS_AHEAD
        with when((note.opens > 0) & (later < self.task.end)):
            for matrix, lane in product(by_row, range(variant.lanes)):
                _Fetched(matrix, variant.stored_bytes).fetch(self._rows(later)[lane], level=2)
            for fetched in by_key:
                with when(stage.fetch > 0):
                    offsets = Pointer(stage.offsets, I64)
                    for at in loop(offsets[later], offsets[later + 1]):
                        fetched.fetch(Pointer(stage.fetch, I32)[at], level=2)

    def _stream_ahead(self, entry: Value, matrix: Matrix, parts: list[Part]) -> None:
        """These channels of the key that comes a little after this entry of the plan."""
        streamed, size = self.stage.streamed, self.variant.stored_bytes
        with when(streamed > 0):
            row = matrix.address(Pointer(self.stage.keys, I32)[smaller(entry + STREAMED_AHEAD, streamed - 1)])
            prefetch_row(row + parts[0][0] * size, len(parts) * self.variant.width * size, level=1)

    def _multiply(self, window: list[Pointer], keys: Matrix, walk: Walk, into: Segment, beside: list[_Fetched]) -> None:
        """If keys are streamed, each one's rows of `beside` are fetched for a later step."""
        streams = self.stage.streamed > 0

        def fetch_beside(places: list[Value]) -> None:
            with when(streams):
                for fetched, at in product(beside, places):
                    fetched.fetch(into.keys[at], level=1)

        row_steps.score(self.variant, into, walk, window, keys, constant(self.variant.real, 1), fetch_beside)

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

    def _add_to_queries(self, index: Value, streamed: list[Matrix]) -> None:
        """dS times K into dQ. Each segment is summed from zero, which keeps long rows accurate."""
        variant, note, segment, k = self.variant, self._note(index), self._grad_weights(index), self.head.k
        entry = note.entry
        for parts in self._chunks(k):
            sums = [[Variable(real_zeros(variant)) for _ in parts] for _ in range(variant.lanes)]
            for at in loop(0, segment.length):
                for matrix in streamed:
                    self._stream_ahead(entry + at, matrix, parts)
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

    def _keep_entries(self, index: Value) -> None:
        """Write dS and P side by side, in the plan's order, for the second pass. A padded key's are left undefined."""
        variant, note, half = self.variant, self._note(index), self.variant.width // 2
        pairs, count = Pointer(self.task.entries, variant.real) + 2 * note.entry, note.count
        both = self._grad_weights(index).scores, self._scores(index).scores
        at, place = Variable(constant(I64, 0)), Variable(constant(I64, 0))
        for skipped_keys in [False] if variant.edge_bias else both_ways(self.task.padding > 0):
            if skipped_keys:
                keys, padding = Pointer(self.stage.keys, I32) + note.entry, Pointer(self.task.padding, I8)
                for _ in loop_while(lambda: place.value < count):
                    pairs[2 * at.value], pairs[2 * at.value + 1] = (x[place.value] for x in both)
                    place.value += 1 - padding[keys[at.value].convert("sext", I64)].convert("zext", I64)
                    at.value += 1
            else:
                for first in loop(0, count, half):
                    mixed = interleave(both[0].load(first, half), both[1].load(first, half))
                    pairs.store(2 * first, mixed, first_lanes(2 * (count - first), variant.width))

    def _add_to_keys(self, index: Value, segment: Segment, rows: Matrix, sums: Matrix, fetched: Matrix) -> None:
        """dS times Q into dK, or P times the gradient into dV."""
        variant, lanes, entry = self.variant, self.variant.lanes, self._note(index).entry
        for parts in self._chunks(rows):
            held = [self._load(row, parts) for row in self._window(index, rows)]
            for at in loop(0, segment.length):
                self._stream_ahead(entry + at, fetched, parts)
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
