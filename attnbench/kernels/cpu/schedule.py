"""Turning a plan into stages of even jobs for the tile kernel, the row kernel and the merge."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import fold_bits
from attnbench.kernels.cpu.costs import RowCosts, row_costs, tile_costs
from attnbench.kernels.cpu.partials import merge_job
from attnbench.kernels.cpu.rows import KEY_SLACK, row_buffers, rows_job
from attnbench.kernels.cpu.tile import tile_buffers, tile_job
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.plan.pieces import cut
from attnbench.kernels.plan.windows import Windows
from attnbench.memory import require_memory

_JOBS_PER_THREAD = 48  # the last job to finish then wastes about 1% of the time
_LEAST_JOB = 8_000  # cycles
_LONGEST_JOB = 20_000_000  # cycles; Ctrl-C is seen between jobs
_PIECES_PER_THREAD = 8  # a row or window that is more than one of these is cut
_STRETCH = 8192  # entries


Listed = tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int32]]  # rows, their offsets, and keys


class Work(NamedTuple):
    """What a schedule depends on, besides the mask."""

    variant: Variant
    d: int
    dv: int
    units: int  # batch items times heads
    threads: int
    folded: int = 1  # row r of the mask stands for row `r // folded` of head `r % folded` in a group
    backward: bool = False


class Parts(NamedTuple):
    """A mask's entries, divided between the tile kernel and the row kernel."""

    windows: Windows | None
    listed: Listed | None

    @property
    def detail(self) -> str:
        names = []
        if self.windows is not None and len(self.windows.rows):
            names.append(f"numba-tile, {self.windows.rows.shape[1]} rows, fill {self.windows.fill:.2f}")
        if self.listed is not None and len(self.listed[0]):
            names.append("numba-rows")
        return " + ".join(names)


class Stage(NamedTuple):
    """Jobs that may run at once. The job's docstring explains its arrays."""

    job: Callable[..., None]
    variant: Variant
    arrays: dict[str, NDArray[Any]]
    buffers: list[int]
    costs: NDArray[np.float64]  # of each item


class Schedule(NamedTuple):
    stages: list[Stage]
    partial_count: int
    detail: str


def assemble(work: Work, parts: Parts) -> Schedule:
    """A row that ends up in more than one piece goes through partials."""
    (windows, listed), stages = parts, []
    if windows is not None and len(windows.rows):
        stages.append(_tile_stage(windows, work))
    if listed is not None and len(listed[0]):
        stages.append(_row_stage(*listed, work))

    item_rows = [stage.arrays["rows"].reshape(len(stage.costs), -1) for stage in stages]
    pieces = np.bincount(np.concatenate([rows.ravel() for rows in item_rows]) + 1)
    pieces[0] = 0  # unused lanes
    owners: list[NDArray[np.int32]] = []
    for stage, rows in zip(stages, item_rows, strict=True):
        shared = np.flatnonzero((pieces[rows + 1] > 1).any(axis=1))
        slots = stage.arrays["slots"] = np.full(len(rows), -1, np.int32)
        slots[shared] = sum(map(len, owners)) + rows.shape[1] * np.arange(len(shared))
        owners.append(rows[shared].ravel())
    if len(owner := np.concatenate(owners)):
        stages.append(_merge_stage(owner, row_costs(work.variant, work.d, work.dv), work.variant))
    if work.folded > 1:
        for stage in stages:
            row, head = np.divmod(stage.arrays["rows"], work.folded)
            stage.arrays["rows"] = row << fold_bits(work.folded) | head  # -1 stays negative
    return Schedule(stages, len(owner), parts.detail)


def _longest_piece(lengths: NDArray[np.int64], cost_each: float, work: Work) -> int:
    even = int(lengths.sum()) * work.units / (work.threads * _PIECES_PER_THREAD) if work.threads > 1 else math.inf
    return int(max(min(even, 8 * _LONGEST_JOB / cost_each), 4 * _LEAST_JOB / cost_each, 256))


def _tile_stage(windows: Windows, work: Work) -> Stage:
    variant = replace(work.variant, lanes=windows.rows.shape[1])
    costs = tile_costs(variant, work.d, work.dv)
    pieces = cut(windows.key_counts, _longest_piece(windows.key_counts, costs.key, work))
    keys_before = np.concatenate(([0], np.cumsum(windows.stops - windows.starts, dtype=np.int64)))
    position = keys_before[windows.offsets[pieces.item]] + pieces.first
    span = np.searchsorted(keys_before, position, side="right") - 1
    first_key = np.append(windows.starts, 0)[span] + position - keys_before[span]
    spans: dict[str, NDArray[Any]] = {
        "starts": windows.starts,
        "stops": windows.stops,
        "bits": windows.bits,
        "fetch": _new_spans(windows),
    }
    arrays = {
        "rows": windows.rows[pieces.item],
        "pieces": np.stack([span, first_key, pieces.length], axis=1),
        # A window with no keys may point one past the last span.
        **{name: np.append(array, array.dtype.type(0)) for name, array in spans.items()},
    }
    buffers = tile_buffers(variant, work.d, work.dv)
    return Stage(tile_job, variant, arrays, buffers, costs.key * pieces.length + costs.window)


def _new_spans(windows: Windows) -> NDArray[np.bool_]:
    """Those whose middle key the window before did not use, so that their rows are likely not cached."""
    line = np.repeat(np.arange(len(windows.rows)) << 32, np.diff(windows.offsets))
    middle_before = line + windows.starts + (windows.stops - windows.starts) // 2 - (1 << 32)
    holder = np.searchsorted(line + windows.stops, middle_before, side="right")
    return (line + windows.starts)[holder] > middle_before


def is_scattered(keys: NDArray[np.int32]) -> bool:
    """Whether rows use many keys that the rows just before them did not."""
    stretches = [keys[first : first + _STRETCH] for first in range(0, len(keys), max(_STRETCH, len(keys) // 8))]
    return sum(len(np.unique(stretch)) for stretch in stretches) > 0.35 * sum(map(len, stretches))


def _row_stage(rows: NDArray[Any], offsets: NDArray[np.int64], keys: NDArray[np.int32], work: Work) -> Stage:
    costs, lengths = row_costs(work.variant, work.d, work.dv), np.diff(offsets)
    pieces = cut(lengths, _longest_piece(lengths, costs.entry, work))
    require_memory(keys.nbytes, "the row kernel's list of keys")
    arrays = {
        "rows": rows[pieces.item].astype(np.int32),
        "offsets": np.append(offsets[pieces.item] + pieces.first, offsets[-1]),
        "keys": np.concatenate([keys, np.zeros(KEY_SLACK, np.int32)]),
        "fetch": np.array([is_scattered(keys)], np.uint8),
    }
    buffers = row_buffers(work.variant, work.d, work.dv)
    return Stage(rows_job, work.variant, arrays, buffers, costs.entry * pieces.length + costs.row)


def _merge_stage(owner: NDArray[np.int32], costs: RowCosts, variant: Variant) -> Stage:
    slots = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    rows, counts = np.unique(owner[slots], return_counts=True)
    arrays = {"rows": rows, "slots": slots.astype(np.int32), "offsets": np.concatenate(([0], np.cumsum(counts)))}
    return Stage(merge_job, variant, arrays, [], costs.partial * counts.astype(np.float64))


def job_bounds(costs: NDArray[np.float64], work: Work) -> NDArray[np.int64]:
    """Where each head's items are cut into jobs of about equal cost. Among many small heads, a head is one job."""
    spent = np.cumsum(costs)
    wanted = -(-work.threads * _JOBS_PER_THREAD // work.units) if work.threads > 1 else 1
    parts = int(np.clip(spent[-1] // _LEAST_JOB, 1, max(wanted, spent[-1] // _LONGEST_JOB)))
    inner = np.searchsorted(spent - costs / 2, spent[-1] * np.arange(1, parts) / parts)
    return np.unique(np.concatenate(([0], inner, [len(costs)])))
