"""Dividing a window plan between a tile kernel, for keys that many rows share, and a row kernel for the rest."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from attnbench.kernels.jit import jit
from attnbench.kernels.plan.spans import Windows
from attnbench.memory import require_memory


class Division(NamedTuple):
    has_tile: NDArray[np.bool_]  # for each window
    has_rows: NDArray[np.bool_]
    in_tile: NDArray[np.bool_]  # for each span
    costs: NDArray[np.float64]  # for each window

    def tiled(self, windows: Windows) -> Windows:
        """The tile kernel's part, as a plan of its own."""
        kept, lengths = self.in_tile, (windows.stops - windows.starts) * self.in_tile
        offsets = np.concatenate(([0], np.cumsum(windows.sum_by_window(kept)[self.has_tile])))
        key_counts = windows.sum_by_window(lengths)[self.has_tile]
        fill = _lane_counts(windows) @ lengths / max(1, key_counts.sum() * windows.rows.shape[1])
        spans = windows.starts[kept], windows.stops[kept], windows.bits[kept]
        return Windows(windows.rows[self.has_tile], offsets, *spans, key_counts, float(fill))


def _lane_counts(windows: Windows) -> NDArray[np.int64]:
    return np.bitwise_count(windows.bits).sum(axis=1, dtype=np.int64)


def divide(windows: Windows, key: float, window: float, entry: float, row: float, partial: float) -> Division:
    """Give each window to tiles, to rows or to both, by the cost of each key, window, entry, row and partial result."""
    lengths, lanes = windows.stops - windows.starts, _lane_counts(windows)
    shared = lanes * entry > key
    by_rows = row * np.count_nonzero(windows.rows >= 0, axis=1)
    mixed = key * windows.sum_by_window(lengths * shared) + entry * windows.sum_by_window(lengths * lanes * ~shared)
    costs = np.stack(
        [
            key * windows.key_counts + window,
            entry * windows.sum_by_window(lengths * lanes) + by_rows,
            mixed + window + by_rows + 2 * partial * windows.rows.shape[1],
        ]
    )
    choice = costs.argmin(axis=0)
    span_choice = np.repeat(choice, np.diff(windows.offsets))
    return Division(choice != 1, choice != 0, (span_choice == 0) | ((span_choice == 2) & shared), costs.min(axis=0))


def loose_entries(
    windows: Windows, division: Division
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int32]]:
    """The row kernel's part: rows, offsets and keys."""
    total = int(_lane_counts(windows) @ ((windows.stops - windows.starts) * ~division.in_tile))
    require_memory(4 * total, "the row kernel's list of keys")
    spans = windows.offsets, windows.starts, windows.stops, windows.bits, division.in_tile
    counts, keys = np.zeros(windows.rows.shape, np.int64), np.empty(total, np.int32)
    _walk(*spans, counts, keys, False)
    _walk(*spans, np.cumsum(counts).reshape(counts.shape) - counts, keys, True)
    listed = (windows.rows >= 0) & division.has_rows[:, None]
    return windows.rows[listed], np.concatenate(([0], np.cumsum(counts[listed]))), keys


@jit
def _walk(
    offsets: NDArray[np.int64],
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    bits: NDArray[np.uint64],
    skipped: NDArray[np.bool_],
    cursors: NDArray[np.int64],
    keys: NDArray[np.int32],
    write: bool,
) -> None:
    """Advance each lane's cursor over its keys, writing them on the second pass."""
    for window in range(len(cursors)):
        for span in range(offsets[window], offsets[window + 1]):
            for word in range(0 if skipped[span] else bits.shape[1]):
                lanes = bits[span, word]
                while lanes:
                    lane = 64 * word + np.int64(trailing_zeros(lanes))
                    lanes &= lanes - np.uint64(1)
                    for key in range(starts[span], stops[span]):
                        if write:
                            keys[cursors[window, lane]] = key
                        cursors[window, lane] += 1
