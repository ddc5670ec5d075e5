"""The row kernel: a window of one to eight rows against its own keys, with channels in the lanes.

Each segment of a window is summed from zero against its own top score, and joined to the others as a partial.
"""

from dataclasses import replace
from typing import Any

from attnbench.kernels.cpu import row_steps as steps
from attnbench.kernels.cpu.arguments import arguments_at, assignment_of, row_address
from attnbench.kernels.cpu.biases import term_scratch_size
from attnbench.kernels.cpu.partials import (
    TOP,
    TOTAL,
    absorb,
    finish,
    normaliser,
    partial_size,
    row_factor,
    watch_for_nan,
)
from attnbench.kernels.cpu.range_copies import cacheable
from attnbench.kernels.cpu.row_batches import (
    BATCH_BUFFERS,
    STREAMED_AHEAD,
    WINDOWS_AHEAD,
    Batches,
    batch_buffers,
    limits_of,
)
from attnbench.kernels.cpu.row_steps import Matrix, Walk
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    both_ways,
    constant,
    larger,
    loop,
    select,
    smaller,
    when,
)
from attnbench.kernels.cpu.terms import add_biases, cap_scores, fetch_terms, open_terms
from attnbench.kernels.cpu.variant import Fields, Variant, as_real, step
from attnbench.kernels.cpu.vectors import Part, prefetch_row, row_chunks

USUAL_MULTIPLE = 8  # of head sizes
# A busy CPU seems to drop some prefetches. Several rows leave it no room to overlap those misses, so they ask for each
# streamed key again, this many keys before its use.
_SOON = 8
_FACTORS, _LATEST, _RUNNING, _UNUSED_ROW, _TERMS = range(BATCH_BUFFERS, BATCH_BUFFERS + 5)


def row_variant(variant: Variant, lanes: int, d: int, dv: int) -> Variant:
    """The usual head sizes are compiled in: this kernel's loops are too short to pay for their own control."""
    is_usual = all(size % USUAL_MULTIPLE == 0 and size <= 16 * variant.width for size in (d, dv))
    return replace(variant, lanes=lanes, d=d, dv=dv) if is_usual else replace(variant, lanes=lanes)


def row_buffers(variant: Variant, d: int, dv: int) -> list[int]:
    """The bytes of each scratch buffer."""
    limits, partials = limits_of(variant), variant.lanes * partial_size(variant, dv)
    return [
        *batch_buffers(variant),
        limits.batch_segments * 3 * variant.cpu.vector_bytes,
        partials * (limits.batch_segments if variant.blocked else 1),
        partials,
        partials,
        term_scratch_size(variant, limits.segment_keys),
    ]


class _Job(Batches):
    """Writes the code of a job. Each segment of a batch keeps the top, total and factor of its lanes."""

    def __init__(self, variant: Variant, args: Fields, task: Any, scratch: Value) -> None:
        super().__init__(variant, args, task, scratch, _TERMS + 1)
        k, v = Matrix(task.k, args.k_row, variant.d or args.d), Matrix(task.v, args.v_row, variant.dv or args.dv)
        self.k, self.v = cacheable(variant, (k, v), self._key_lists(), scratch)

    def run(self) -> None:
        for count in self._batches():
            if self.variant.blocked:  # a row is visited often, so its query is found once
                for index in loop(0, count):
                    self._note(index).set(query=self._query(index, 0))
            for index, walk in self._visits(count, self.k, self.v):
                self._score(index, walk)
            for index in loop(0, count):
                self._find_top(index)
            for index in loop(0, count):
                self._softmax(index)
            for index, walk in self._visits(count, self.v):
                self._accumulate(index, walk)
            if self.variant.blocked:
                for index in loop(0, count):
                    self._join(index)

    def _state(self, index: Value) -> list[Pointer]:
        width = self.variant.width
        return [Pointer(self.buffers[_FACTORS], self.variant.real) + (3 * index + i) * width for i in range(3)]

    def _query(self, index: Value, lane: int) -> Value:
        return row_address(self.args, self.task, "q", larger(self._rows(self._note(index).item)[lane], 0))

    def _partial(self, start: Value, index: Value | int) -> Pointer:
        return Pointer(start + index * self.args.partial_size, self.variant.real)

    def _latest(self, index: Value, lane: Value | int) -> Pointer:
        return self._partial(self.buffers[_LATEST], index if self.variant.blocked else lane)

    def _fetch_ahead(self, note: Fields, tensor: str, matrix: Matrix) -> None:
        """Fetch a later window's rows of Q or of the output, and the rows of K or V that it is the first to use."""
        if self.variant.blocked:
            return
        # Single rows are often short and scattered, so they look further ahead, and leave the first cache alone.
        ahead, level = (WINDOWS_AHEAD, 1) if self.variant.lanes > 1 else (2 * WINDOWS_AHEAD, 2)
        args, later = self.args, note.item + ahead
        size = matrix.channels * self.variant.stored_bytes
        with when((args.prefetch > 0) & (note.opens > 0) & (later < self.task.end)):
            for lane in range(self.variant.lanes):
                prefetch_row(row_address(args, self.task, tensor, self._rows(later)[lane]), size, level)
            with when(args.fetch > 0):
                offsets = Pointer(args.offsets, I64)
                for at in loop(offsets[later], offsets[later + 1]):
                    prefetch_row(matrix.address(Pointer(args.fetch, I32)[at]), size, level)

    def _fetch_now(self, matrix: Matrix, key: Value) -> None:
        prefetch_row(matrix.address(key), matrix.channels * self.variant.stored_bytes, level=1)

    def _score(self, index: Value, walk: Walk) -> None:
        variant, args, note = self.variant, self.args, self._note(index)
        segment, streams = self._segment(note.place, note.count), args.streamed > 0

        def fetch_values(places: list[Value]) -> None:
            if not variant.blocked:
                with when(streams):
                    for at in places:
                        if variant.lanes > 1:
                            self._fetch_now(self.k, segment.keys[at + _SOON])
                        self._fetch_now(self.v, segment.keys[at])

        self._fetch_ahead(note, "q", self.k)
        fetch_terms(variant, args.terms, self.task.head, *self._rows_ahead(note.item))
        addresses = [note.query] if variant.blocked else [self._query(index, lane) for lane in range(variant.lanes)]
        queries, scale = [Pointer(x, variant.stored) for x in addresses], as_real(variant, args.score_scale)
        steps.score(variant, segment, walk, queries, self.k, scale, fetch_values)

    def _find_top(self, index: Value) -> None:
        variant, args, task, note = self.variant, self.args, self.task, self._note(index)
        segment, rows = self._segment(note.place, note.count), self._rows(note.item)
        if variant.has_biases:
            with when(note.opens > 0):
                ranks = select(args.ranks > 0, args.ranks + note.item * (4 * variant.lanes), 0)
                open_terms.emit(variant, args.terms, task.batch_item, task.head, rows, ranks, self.buffers[_TERMS])
        cap_scores.emit(variant, args.terms, segment.scores, segment.length)
        add_biases.emit(variant, segment.keys, segment.bits, segment.length, segment.scores, self.buffers[_TERMS])
        self._state(index)[0][0] = steps.top_scores(variant, segment)

    def _softmax(self, index: Value) -> None:
        variant, args, task, note = self.variant, self.args, self.task, self._note(index)
        rows, (tops, totals, factors) = self._rows(note.item), self._state(index)
        top = tops.load(0, variant.width)
        total = steps.softmax(variant, self._segment(note.place, note.count), top)
        if variant.blocked:
            prefetch_row(row_address(args, task, "out", rows[0]), self.v.channels * variant.stored_bytes)
            latest = self._latest(index, 0)
            latest[TOP], latest[TOTAL] = top[0], total[0]
            for (part,) in row_chunks(self.v.channels, variant.width):
                latest[part[0] + variant.width] = constant(variant.real, 0, variant.width)
            return
        totals[0] = total
        if variant.closes_rows:
            with when(note.whole > 0):
                for lane in loop(0, variant.lanes):
                    factors[lane] = row_factor(variant, args, task, rows[lane], tops[lane], totals[lane])
        else:
            factors[0] = normaliser(variant, args, total)

    def _accumulate(self, index: Value, walk: Walk) -> None:
        variant, args, note, width = self.variant, self.args, self._note(index), self.variant.width
        segment, streamed = self._segment(note.place, note.count), args.streamed
        later, plan_keys = note.entry + STREAMED_AHEAD, Pointer(args.keys, I32)

        def fetch_keys(at: Value, parts: list[Part]) -> None:
            """However many passes V takes, K is fetched in the order in which it lies."""
            if not variant.blocked:
                with when(streamed > 0):
                    channel, size = parts[0][0], variant.stored_bytes
                    done = channel * segment.length + at * (len(parts) * width)
                    key = done // self.v.channels
                    row = self.k.address(plan_keys[smaller(later + key, streamed - 1)])
                    for offset in range(0, len(parts) * width * size, CACHE_LINE):
                        Pointer(row + (done - key * self.v.channels) * size, I8).prefetch(offset, level=1)
                    if variant.lanes > 1:
                        with when((constant(I64, 0) + channel).equals(0)):
                            self._fetch_now(self.v, segment.keys[at + _SOON])

        self._fetch_ahead(note, "out", self.v)
        for parts, sums in steps.accumulate_values(
            variant, segment, walk, self.v, fetch_keys, steps.pairs_keys(variant)
        ):
            watch_for_nan(variant, args, (x for of_lane in sums for x in of_lane))
            for is_whole in [False] if variant.blocked else both_ways(note.whole > 0):
                for lane, of_lane in enumerate(sums):
                    if is_whole:
                        self._write_output(index, lane, parts, of_lane)
                    else:
                        latest = self._latest(index, lane) + width
                        for (at, _), x in zip(parts, of_lane, strict=True):
                            latest[at] = x + latest.load(at, width) if variant.blocked else x
        if not variant.blocked:
            with when(note.whole.equals(0)):
                self._join(index)

    def _write_output(self, index: Value, lane: int, parts: list[Part], sums: list[Value]) -> None:
        row, factor = self._rows(self._note(index).item)[lane], self._state(index)[2][lane]
        out = row_address(self.args, self.task, "out", row)
        out = select(row < 0, self.buffers[_UNUSED_ROW], out) if self.variant.lanes > 1 else out
        for part, x in zip(parts, sums, strict=True):
            self.variant.store_reals(Pointer(out, self.variant.stored), part, x * factor)

    def _join(self, index: Value) -> None:
        """Add a segment's partials to those of its window, and finish the rows if nothing is left of them."""
        variant, note, dv = self.variant, self._note(index), self.v.channels
        slot, opens, (tops, totals, _) = self._slot(note.item), note.opens > 0, self._state(index)
        start = select(slot < 0, self.buffers[_RUNNING], self._partial(self.task.partials, slot).address)
        for lane in loop(0, variant.lanes):
            latest, running, row = self._latest(index, lane), self._partial(start, lane), self._rows(note.item)[lane]
            if not variant.blocked:
                latest[TOP], latest[TOTAL] = tops[lane], totals[lane]
            with when(opens ^ 1):
                absorb(variant, running, latest, dv)
            with when(opens & note.whole.equals(0)):
                for at in loop(0, dv + variant.width, variant.width):
                    running[at] = latest.load(at, variant.width)
            with when((note.closes > 0) & (slot < 0) & (row >= 0)):
                joined = Pointer(select(opens, latest.address, running.address), variant.real)
                finish(variant, self.args, self.task, joined, row, dv)


@step
def _run(variant: Variant, args: Fields, task: Any, scratch: Value) -> None:
    _Job(variant, args, task, scratch).run()


def rows_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Item i is rows `rows[i]` against the sorted keys `keys[first:first + count]`, where `pieces[i]` is those two.

    `bits` has a byte for each of `keys`, with a bit for each row that attends to it, unless there is one row. The
    item writes to the output, or to the partials from `slots[i]` on if that is >= 0.

    `fetch[offsets[i]:offsets[i + 1]]` are those of its keys that are likely not cached. If hardly any key is cached,
    `streamed` is set instead, to the length of `keys`.
    """
    args = arguments_at(address)
    _run(variant, args, assignment_of(args, job), scratch)
