"""Grouping rows by what they share: each window grows by the row that adds the fewest new keys.

This finds the structure of meshes and of shuffled masks, where row numbers say nothing.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from attnbench.kernels.jit import jit
from attnbench.masks.mask import Mask

_SKETCH_DEGREE = 64  # a sample of this many keys a row tells rows apart well enough
_HUB = 8  # times the degree of a typical entry's key; sharing a hub says little and costs much


class _Sketch(NamedTuple):
    """A sample of the mask's keys, by row and by key."""

    row_offsets: NDArray[np.int64]
    keys: NDArray[np.int32]
    key_offsets: NDArray[np.int64]
    rows: NDArray[np.int32]


def grown_order(mask: Mask, height: int, count: int, steps: int) -> NDArray[np.int32]:
    """The first `count` rows of the order, or fewer if `steps` steps of work do not reach that far."""
    sketch = mask.cached(_sketch, lambda: _sketch(mask))
    m, n = mask.shape[0], len(sketch.key_offsets) - 1
    order = np.empty(min(count, m), np.int32)
    blank = np.zeros(m, np.bool_), np.zeros(m, np.int32), np.zeros(m, np.int32), np.zeros(m, np.int32)
    return order[: _grow(*sketch, height, steps, *blank, np.full(n, -1, np.int32), order)]


def _sketch(mask: Mask) -> _Sketch:
    m, n = mask.shape
    random = np.random.default_rng(0)
    typical = np.median(mask.key_degrees[mask.starts[random.integers(len(mask.starts), size=255)]])
    kept = (mask.key_degrees <= _HUB * typical) & (random.random(n) * mask.nnz < _SKETCH_DEGREE * m)
    kept_before = np.concatenate(([0], np.cumsum(kept))).astype(np.int32)
    row_offsets, keys = np.zeros(m + 1, np.int64), np.empty(mask.key_degrees[kept].sum(), np.int32)
    _list_kept(mask.offsets, mask.starts, mask.stops, kept_before, row_offsets, keys)
    shape = m, int(kept_before[-1])
    by_key = scipy.sparse.csr_array((np.ones(len(keys), bool), keys, row_offsets), shape=shape).tocsc()
    return _Sketch(row_offsets, keys, by_key.indptr.astype(np.int64), by_key.indices.astype(np.int32))


@jit
def _list_kept(
    offsets: NDArray[np.int64],
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    kept_before: NDArray[np.int32],
    row_offsets: NDArray[np.int64],
    keys: NDArray[np.int32],
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        for run in range(offsets[row], offsets[row + 1]):
            for key in range(kept_before[starts[run]], kept_before[stops[run]]):
                keys[count] = key
                count += 1
        row_offsets[row + 1] = count


@jit
def _grow(
    row_offsets: NDArray[np.int64],
    keys: NDArray[np.int32],
    key_offsets: NDArray[np.int64],
    rows: NDArray[np.int32],
    height: int,
    steps: int,
    taken: NDArray[np.bool_],
    place: NDArray[np.int32],
    near: NDArray[np.int32],
    costs: NDArray[np.int32],
    held_by: NDArray[np.int32],
    order: NDArray[np.int32],
) -> int:
    """`near` lists the free rows that share a key with the window, `costs` their costs; `place` is one-based."""
    near_count, first_free = 0, 0
    for placed in range(len(order)):
        window = placed // height
        if near_count:
            lowest, at = costs[0], 0
            for i in range(near_count):
                lowest = min(lowest, costs[np.uint64(i)])
            while costs[at] != lowest:
                at += 1
            best = near[at]
            near_count -= 1
            near[at], costs[at] = near[near_count], costs[near_count]
            place[near[at]] = at + 1
            steps -= near_count >> 3
        else:
            while taken[first_free]:
                first_free += 1
            best = first_free
        order[placed], taken[best] = best, True
        if placed % height == 0:  # the last window chose this one's seed, so windows leave no gaps between them
            for i in range(near_count):
                place[near[i]] = 0
            near_count = 0
        for entry in range(row_offsets[best], row_offsets[best + 1]):
            key = keys[entry]
            if held_by[key] == window:
                continue
            held_by[key] = window
            steps -= key_offsets[key + 1] - key_offsets[key]
            for other in range(key_offsets[key], key_offsets[key + 1]):
                row = rows[other]
                if taken[row]:
                    continue
                if place[row] == 0:
                    near[near_count] = row
                    costs[near_count] = 256 * min(row_offsets[row + 1] - row_offsets[row], 1 << 20)
                    near_count += 1
                    place[row] = near_count
                costs[place[row] - 1] -= 257  # a tie goes to the row that shares more
        if steps < 0:
            return placed + 1
    return len(order)
