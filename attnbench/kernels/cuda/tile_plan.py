"""The plan of `cuda-tile` and `cuda-hopper`: the tiles of every mask and padding, and a job for each block."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.key_tiles import TILE_KEYS, cut_tiles
from attnbench.kernels.cuda.plan_tables import Table, cached_plan, kept_keys, list_cuts
from attnbench.kernels.cuda.runtime import Gpu
from attnbench.kernels.plan.pieces import cut
from attnbench.kernels.plan.windows import plan_windows
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem

_SHORTEST_CUT = 16  # tiles; a shorter window is over before a second launch could join its pieces
_FAR_LONGER = 3  # times the mean
_JOB = np.dtype(
    [(name, "i4") for name in ("first", "end", "masked_end", "bitmap_offset", "window", "batch", "head", "slot")]
)


class TilePlan(NamedTuple):
    arrays: tuple[Any, ...]  # the members of `struct Plan`
    jobs: int
    cuts: Any
    slots: int
    fill: float  # the entries over the places in all tiles


def plan_tiles(gpu: Gpu, problem: Problem, height: int, longest: int | None = None) -> TilePlan:
    """A window of more than `longest` tiles is cut into several jobs."""
    return cached_plan(gpu, problem, ("tiles", height, longest), partial(_build, gpu, problem, height, longest))


def _build(gpu: Gpu, problem: Problem, height: int, longest: int | None) -> TilePlan:
    rows, starts, keys, bitmaps = Table(), Table(), Table(), Table()
    windows = {mask: plan_windows(mask, height) for mask in problem.distinct_masks}
    first_windows = {mask: rows.add(plan.rows) for mask, plan in windows.items()}
    groups = [(x, cut_tiles(windows[x.mask], kept_keys(x), x.mask.label)) for x in problem.head_groups]
    total = sum(len(group.items) * len(group.heads) * len(tiles.starts) for group, tiles in groups)
    # A window is cut only if it would otherwise still be running when the rest of the GPU has finished.
    longest = longest or max(_SHORTEST_CUT, -(-total // (2 * gpu.specs.processors)))

    jobs, cuts, slots = [], [], 0
    for group, tiles in groups:
        first_tiles = starts.add(tiles.starts + keys.add(tiles.keys)) + _before(tiles.counts)
        first_bitmaps = bitmaps.add(tiles.bitmaps) + _before(tiles.masked)
        window, first, length, counts = cut(tiles.counts, longest)
        item, head = np.reshape(group.items, (-1, 1, 1)), np.reshape(group.heads, (1, -1, 1))
        is_cut, cut_windows = counts[window] > 1, np.flatnonzero(counts > 1)
        unit_slots, units = height * int(is_cut.sum()), item.size * head.size
        first_slots = slots + unit_slots * np.arange(units).reshape(item.size, head.size, 1)
        slots += unit_slots * units

        require_memory(4 * _JOB.itemsize * units * len(window), "listing the windows of every head")
        found = np.empty((item.size, head.size, len(window)), _JOB)
        found["first"] = first_tiles[window] + first
        found["end"] = found["first"] + length
        found["masked_end"] = (first_tiles + tiles.masked)[window]
        found["bitmap_offset"] = (first_bitmaps - first_tiles)[window]
        found["window"], found["batch"], found["head"] = first_windows[group.mask] + window, item, head
        found["slot"] = np.where(is_cut, first_slots + height * _before(is_cut), -1)
        jobs.append(found.take(np.argsort(-length, kind="stable"), axis=2).ravel())

        pieces, cut_rows = counts[cut_windows], windows[group.mask].rows[cut_windows].ravel()
        row_slots = (height * _before(pieces)[:, None] + np.arange(height)).ravel()
        cuts.append(list_cuts(item, head, cut_rows, np.repeat(pieces, height), first_slots + row_slots, height))

    # The kernels read two tiles ahead without asking where the plan ends.
    starts.add(np.full(3, keys.add(np.zeros(TILE_KEYS, np.int32)), np.int32))
    ordered = _longest_first(np.concatenate(jobs))
    arrays = gpu.upload(ordered.view(np.int32), "the plan"), *(x.upload(gpu) for x in (rows, starts, keys, bitmaps))
    joined = gpu.upload(np.concatenate(cuts).view(np.uint8), "the plan")
    return TilePlan(arrays, len(ordered), joined, slots, problem.pairs / max(1, total * height * TILE_KEYS))


def _before(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.cumsum(counts) - counts


def _longest_first(jobs: NDArray[np.void]) -> NDArray[np.void]:
    """Going head by head keeps K and V in L2, so only the windows that are far longer than the rest jump the queue."""
    lengths = jobs["end"] - jobs["first"]
    return jobs.take(np.argsort(lengths < _FAR_LONGER * lengths.mean(), kind="stable"))
