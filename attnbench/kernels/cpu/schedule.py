"""Turning a plan into stages of even jobs for the tile kernel, the row kernel and the merge."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import fold_bits
from attnbench.kernels.cpu.costs import blocked_if_cheaper, row_costs, tile_costs
from attnbench.kernels.cpu.fetching import is_scattered, new_keys, new_spans
from attnbench.kernels.cpu.partials import merge_job
from attnbench.kernels.cpu.row_batches import BITS_SLACK
from attnbench.kernels.cpu.rows import row_buffers, row_variant, rows_job
from attnbench.kernels.cpu.tile import tile_buffers, tile_job
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.plan.locality import locality_of
from attnbench.kernels.plan.pieces import cut
from attnbench.kernels.plan.ranks import keys_before
from attnbench.kernels.plan.windows import Windows
from attnbench.masks.mask import Mask

_JOBS_PER_THREAD = 48  # the last job to finish then wastes about 1% of the time
_COPYING_JOBS_PER_THREAD = 8  # where a job may have to repay a copy of its keys
_LEAST_JOB = 8_000  # cycles
_LONGEST_JOB = 20_000_000  # cycles; Ctrl-C is seen between jobs
_PIECES_PER_THREAD = 8  # a row or window that is more than one of these is cut
_LEAST_BLOCKED_ROWS = 96  # in a job; fewer would not use a block of keys often enough
_NEAR = 2 << 20  # bytes of all heads' K and V; below this, no key is prefetched
_LONG_RUN = 64  # keys
_FEW_USES = 8  # of each key; then many uses are the first, and find it in no cache
_RARE_KEY = 12  # uses of the median key; if the heads together are far, first uses then stall the whole of a call
_FAR = 10 << 20  # bytes of K and V; for a head below this, prefetching every key costs more than it saves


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

    def rounded(self) -> "Work":
        """With one of a few numbers of units, which cuts rows about as finely."""
        return self._replace(units=min(1 << self.units.bit_length() - 1, self.threads * _PIECES_PER_THREAD))


class Parts(NamedTuple):
    """A mask's entries, divided between the tile kernel and the row kernel."""

    windows: Windows | None  # those of fewer rows than a vector has lanes go to the row kernel
    listed: Listed | None

    def describe(self, variant: Variant) -> str:
        names = []
        if self.windows is not None and len(self.windows.rows):
            kernel = "numba-rows" if self.windows.rows.shape[1] < variant.width else "numba-tile"
            names.append(f"{kernel}, {self.windows.rows.shape[1]} rows, fill {self.windows.fill:.2f}")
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
    sizes: Mapping[str, int] = {}  # arguments of this stage alone


class Schedule(NamedTuple):
    stages: list[Stage]
    partial_count: int
    detail: str


def assemble(mask: Mask, work: Work, parts: Parts) -> Schedule:
    """A row that ends up in more than one piece goes through partials."""
    (windows, listed), stages = parts, []
    if windows is not None and len(windows.rows):
        is_short = windows.rows.shape[1] < work.variant.width
        stages.append((_short_window_stage if is_short else _tile_stage)(mask, windows, work))
    if listed is not None and len(listed[0]):
        stages.append(_row_stage(mask, listed[0][:, None], *listed[1:], work))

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
        stages.append(_merge_stage(owner, work))
    if work.folded > 1:
        for stage in stages:
            row, head = np.divmod(stage.arrays["rows"], work.folded)
            stage.arrays["rows"] = row << fold_bits(work.folded) | head  # -1 stays negative
    blocks = ", in blocks of keys" if stages[0].variant.blocked else ""
    return Schedule(stages, len(owner), parts.describe(work.variant) + blocks)


def _longest_piece(lengths: NDArray[np.int64], cost_each: float, work: Work) -> int:
    even = int(lengths.sum()) * work.units / (work.threads * _PIECES_PER_THREAD) if work.threads > 1 else math.inf
    return int(max(min(even, 8 * _LONGEST_JOB / cost_each), 4 * _LEAST_JOB / cost_each, 256))


def _tile_stage(mask: Mask, windows: Windows, work: Work) -> Stage:
    variant = replace(work.variant, lanes=windows.rows.shape[1])
    costs = tile_costs(variant, work.d, work.dv)
    pieces = cut(windows.key_counts, _longest_piece(windows.key_counts, costs.key, work))
    keys_so_far = np.concatenate(([0], np.cumsum(windows.stops - windows.starts, dtype=np.int64)))
    position = keys_so_far[windows.offsets[pieces.item]] + pieces.first
    span = np.searchsorted(keys_so_far, position, side="right") - 1
    first_key = np.append(windows.starts, 0)[span] + position - keys_so_far[span]
    spans: dict[str, NDArray[Any]] = {
        "starts": windows.starts,
        "stops": windows.stops,
        "bits": windows.bits,
        "fetch": new_spans(windows),
    }
    arrays = {
        "rows": windows.rows[pieces.item],
        "pieces": np.stack([span, first_key, pieces.length], axis=1),
        # A window with no keys may point one past the last span.
        **{name: np.append(array, array.dtype.type(0)) for name, array in spans.items()},
    }
    if variant.edge_bias and pieces.first.any():
        arrays["ranks"] = keys_before(mask, arrays["rows"], first_key[:, None])
    buffers = tile_buffers(variant, work.d, work.dv)
    return Stage(tile_job, variant, arrays, buffers, costs.key * pieces.length + costs.window)


def _short_window_stage(mask: Mask, windows: Windows, work: Work) -> Stage:
    offsets, keys, bits = windows.key_lists()
    stage = _row_stage(mask, windows.rows, offsets, keys, work)
    stage.arrays["bits"] = np.pad(bits, (0, BITS_SLACK))
    return stage


def _row_stage(
    mask: Mask, rows: NDArray[Any], offsets: NDArray[np.int64], keys: NDArray[np.int32], work: Work
) -> Stage:
    lengths, lanes = np.diff(offsets), rows.shape[1]
    variant = row_variant(work.variant, lanes, work.d, work.dv)
    if len(keys) == mask.nnz:
        variant = blocked_if_cheaper(variant, work.d, work.dv, locality_of(mask))
    costs = row_costs(variant, work.d, work.dv)
    pieces = cut(lengths, _longest_piece(lengths, costs.entry, work))
    firsts = offsets[pieces.item] + pieces.first
    arrays = {
        "rows": rows[pieces.item].astype(np.int32),
        "pieces": np.stack([firsts, pieces.length], axis=1),
        "keys": keys,
    }
    if variant.edge_bias and pieces.first.any():
        arrays["ranks"] = keys_before(mask, arrays["rows"], keys.take(firsts, mode="clip")[:, None])
    head_bytes, sizes = mask.shape[1] * (work.d + work.dv) * variant.stored_bytes, {}
    is_sequential = lanes == 1 and mask.nnz > _LONG_RUN * len(mask.starts)  # then the CPU's own prefetcher does better
    if head_bytes * work.units > _NEAR and not variant.blocked:
        if not is_scattered(keys):
            arrays["offsets"], arrays["fetch"] = new_keys(np.append(firsts, offsets[-1]), keys, mask.shape[1])
        elif head_bytes > _FAR or (not is_sequential and _misses_often(mask, len(keys), head_bytes * work.units)):
            sizes["streamed"] = len(keys)
    buffers = row_buffers(variant, work.d, work.dv)
    return Stage(rows_job, variant, arrays, buffers, costs.entry * pieces.length + costs.row, sizes)


def _misses_often(mask: Mask, uses: int, all_heads_bytes: int) -> bool:
    if uses <= _FEW_USES * mask.shape[1]:
        return True
    return all_heads_bytes > _FAR and bool(np.median(mask.key_degrees) <= _RARE_KEY)


def _merge_stage(owner: NDArray[np.int32], work: Work) -> Stage:
    costs = row_costs(work.variant, work.d, work.dv)
    slots = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    rows, counts = np.unique(owner[slots], return_counts=True)
    arrays = {"rows": rows, "slots": slots.astype(np.int32), "offsets": np.concatenate(([0], np.cumsum(counts)))}
    return Stage(merge_job, work.variant, arrays, [], costs.partial * counts.astype(np.float64))


def job_bounds(stage: Stage, work: Work, may_copy: bool) -> NDArray[np.int64]:
    """Where each head's items are cut into jobs of about equal cost. Among many small heads, a head is one job."""
    costs, spent = stage.costs, np.cumsum(stage.costs)
    wanted = max(1, work.threads * _JOBS_PER_THREAD // work.units) if work.threads > 1 else 1
    if may_copy and stage.job is rows_job:
        wanted = min(wanted, -(-work.threads * _COPYING_JOBS_PER_THREAD // work.units))
    if stage.variant.blocked:  # as few jobs as keep their rows, in a multiple of the threads
        rounds = max(1, len(costs) * work.units // (_LEAST_BLOCKED_ROWS * work.threads))
        wanted = min(wanted, -(-rounds * work.threads // work.units))
    parts = int(np.clip(spent[-1] // _LEAST_JOB, 1, max(wanted, spent[-1] // _LONGEST_JOB)))
    inner = np.searchsorted(spent - costs / 2, spent[-1] * np.arange(1, parts) / parts)
    return np.unique(np.concatenate(([0], inner, [len(costs)])))
