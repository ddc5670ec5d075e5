"""Windows of rows, each with the spans of keys that its rows use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from attnbench.kernels.jit import jit
from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory


@dataclass(frozen=True, eq=False)
class Windows:
    """Window w holds rows `rows[w]` and the spans `offsets[w]:offsets[w + 1]`, sorted by key.

    A span is a range of keys that the same rows of the window attend to, so a plan never has more than two spans for
    each run of its mask. In a whole plan, every row of the mask, empty or not, is in exactly one window.
    """

    rows: NDArray[np.int32]  # (windows, height); -1 marks an unused lane
    offsets: NDArray[np.int64]  # (windows + 1,)
    starts: NDArray[np.int32]  # (spans,)
    stops: NDArray[np.int32]  # (spans,)
    bits: NDArray[np.uint64]  # (spans, ceil(height / 64)); bit `lane % 64` of word `lane // 64` keeps that lane
    key_counts: NDArray[np.int64]  # (windows,)
    fill: float  # entries / (keys * height)

    def sum_by_window(self, per_span: NDArray[Any]) -> NDArray[np.int64]:
        return np.diff(np.concatenate(([0], np.cumsum(per_span, dtype=np.int64)))[self.offsets])

    def key_lists(self) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.uint8]]:
        """For windows of up to eight rows: their offsets, their keys one by one, and each key's bits."""
        require_memory(10 * self.key_counts.sum(), "the row kernel's list of keys")
        lengths, offsets = self.stops - self.starts, np.concatenate(([0], np.cumsum(self.key_counts)))
        return offsets, concatenated_ranges(self.starts, lengths), np.repeat(self.bits[:, 0].astype(np.uint8), lengths)


def in_windows(order: NDArray[Any], height: int) -> NDArray[np.int32]:
    """Consecutive rows of `order` as `Windows.rows`."""
    rows = np.full(-(-len(order) // height) * height, -1, np.int32)
    rows[: len(order)] = order
    return rows.reshape(-1, height)


def sum_over_rows(per_row: NDArray[Any], rows: NDArray[np.int32]) -> NDArray[np.int64]:
    return (per_row[rows] * (rows >= 0)).sum(axis=1)


def find_spans(mask: Mask, rows: NDArray[np.int32]) -> Windows:
    (count, height), n = rows.shape, mask.shape[1]
    words = -(-height // 64)
    runs = ((mask.offsets[rows + 1] - mask.offsets[rows]) * (rows >= 0)).sum(axis=1)
    most = int(np.minimum(2 * runs, n).sum()) + 1
    require_memory((8 + 8 * words) * most, f"the window plan of {mask.label}")
    offsets, key_counts = np.zeros(count + 1, np.int64), np.zeros(count, np.int64)
    starts, stops, bits = np.empty(most, np.int32), np.empty(most, np.int32), np.empty((most, words), np.uint64)
    blank = np.zeros((n + 1, words), np.uint64), np.zeros(n // 64 + 1, np.uint64), np.zeros(n // 4096 + 1, np.uint64)
    _sweep(mask.offsets, mask.starts, mask.stops, rows, *blank, offsets, starts, stops, bits, key_counts)
    fill = sum_over_rows(mask.degrees, rows).sum() / max(1, key_counts.sum() * height)
    used = offsets[-1]  # the pages past it were never touched, so they cost nothing
    return Windows(rows, offsets, starts[:used], stops[:used], bits[:used], key_counts, float(fill))


@jit
def _sweep(
    run_offsets: NDArray[np.int64],
    run_starts: NDArray[np.int32],
    run_stops: NDArray[np.int32],
    rows: NDArray[np.int32],
    flips: NDArray[np.uint64],
    marked: NDArray[np.uint64],
    marked_words: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    bits: NDArray[np.uint64],
    key_counts: NDArray[np.int64],
) -> None:
    """Each end of a run flips its lane's bit; a two-level bitmap visits the ends in order, with no sort."""
    one, zero, wide = np.uint64(1), np.uint64(0), bits.shape[1] > 1
    count = 0
    for window in range(len(rows)):
        lowest, highest = len(flips), 0
        for lane in range(rows.shape[1]):
            row = rows[window, lane]
            if row < 0:
                continue
            for run in range(run_offsets[row], run_offsets[row + 1]):
                for end in (run_starts[run], run_stops[run]):
                    flips[end, lane >> 6] ^= one << np.uint64(lane & 63)
                    marked[end >> 6] |= one << np.uint64(end & 63)
                    marked_words[end >> 12] |= one << np.uint64(end >> 6 & 63)
                lowest, highest = min(lowest, run_starts[run]), max(highest, run_stops[run])
        low_lanes, high_lanes, previous = zero, zero, np.int64(0)
        for coarse in range(lowest >> 12, (highest >> 12) + 1):
            while marked_words[coarse]:
                word = coarse << 6 | np.int64(trailing_zeros(marked_words[coarse]))
                marked_words[coarse] &= marked_words[coarse] - one
                while marked[word]:
                    key = word << 6 | np.int64(trailing_zeros(marked[word]))
                    marked[word] &= marked[word] - one
                    if low_lanes | high_lanes:
                        starts[count], stops[count] = previous, key
                        bits[count, -1] = high_lanes
                        bits[count, 0] = low_lanes
                        key_counts[window] += key - previous
                        count += 1
                    low_lanes ^= flips[key, 0]
                    if wide:
                        high_lanes ^= flips[key, 1]
                    flips[key, 0] = flips[key, -1] = zero
                    previous = key
        offsets[window + 1] = count
