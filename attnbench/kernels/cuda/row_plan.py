"""The plan of `cuda-rows`: each row as one piece or several, with its keys."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.operands import list_cuts
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.shares import Share, Table, find_shares, require_places
from attnbench.kernels.plan.pieces import cut
from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem

_SHORTEST = 24  # keys; below this, starting a piece costs more than walking it
LONGEST = 4096  # one running fp32 sum loses accuracy beyond this
_PIECES_FOR_PROCESSOR = 384  # about twice what one holds at a time
_IDLE = (-1, 0, 0, -1)


class RowPlan(NamedTuple):
    pieces: Any  # (batch or 1, heads or 1, count) of `struct Piece`, the longest first
    keys: Any
    cuts: Any
    slots: int  # for each head


class _Rows(NamedTuple):
    pieces: NDArray[np.int32]
    cut_rows: NDArray[np.int64]
    counts: NDArray[np.int64]  # of their pieces


def piece_length(problem: Problem, specs: Specs) -> int:
    """Short enough that the longest row does not finish alone, and long enough that joining it is quick."""
    entries = problem.batch * sum(mask.nnz * len(heads) for mask, heads in problem.heads_by_mask.items())
    fair_share = entries / (specs.processors * _PIECES_FOR_PROCESSOR)
    length = max(fair_share, math.sqrt(max(map(_longest_row, problem.heads_by_mask))) / 2)
    return _SHORTEST if length < 32 else min(LONGEST, 1 << int(math.log2(length)))


def _longest_row(mask: Mask) -> int:
    return mask.cached("longest row", lambda: int(mask.degrees.max()))


def plan_rows(gpu: Gpu, problem: Problem, longest: int) -> RowPlan:
    shares, keys = find_shares(problem), Table()
    plans = [_cut_rows(share, longest, keys) for share in shares]
    slots = max(int(plan.counts.sum()) for plan in plans)
    batch = 1 if len(shares[0].items) == problem.batch else problem.batch
    heads = 1 if len(shares[0].heads) == problem.heads else problem.heads
    shape = batch, heads, max(len(plan.pieces) for plan in plans), 4
    cut_count = sum(len(s.items) * len(s.heads) * len(plan.counts) for s, plan in zip(shares, plans, strict=True))
    require_memory(4 * math.prod(shape) + 96 * cut_count, "the plan of cuda-rows")

    pieces, cuts = np.empty(shape, np.int32), []
    pieces[:] = _IDLE
    for share, plan in zip(shares, plans, strict=True):
        item, head = np.reshape(share.items, (-1, 1)), np.reshape(share.heads, (1, -1))
        pieces[item[:batch], head[:, :heads], : len(plan.pieces)] = plan.pieces
        item, head = item[..., None], head[..., None]
        first_slots = (item * problem.heads + head) * slots + np.cumsum(plan.counts) - plan.counts
        cuts.append(list_cuts(item, head, plan.cut_rows, plan.counts, first_slots, 1))
    joined = np.concatenate(cuts).view(np.uint8)
    return RowPlan(gpu.upload(pieces, "the plan"), keys.upload(gpu), gpu.upload(joined, "the plan"), slots)


def _cut_rows(share: Share, longest: int, keys: Table) -> _Rows:
    degrees, places = _list_keys(share, keys)
    require_memory(96 * (len(degrees) + int(degrees.sum()) // longest), "cutting rows into pieces")
    row, first, length, counts = cut(degrees, longest)
    is_cut = counts[row] > 1
    pieces = np.empty((len(row), 4), np.int32)
    pieces[:, 0] = row
    pieces[:, 1] = places[row] + first
    pieces[:, 2] = pieces[:, 1] + length
    pieces[:, 3] = np.where(is_cut, np.cumsum(is_cut) - 1, -1)
    # A warp runs until its longest piece ends, so neighbours should need the same number of turns of four keys.
    order = np.argsort((-length // 4).astype(np.int16), kind="stable")
    cut_rows = np.flatnonzero(counts > 1)
    return _Rows(pieces.take(order, axis=0), cut_rows, counts[cut_rows])


def _list_keys(share: Share, keys: Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's number of keys, and their place in `keys`. A row of one run points into the list of kept keys."""
    mask, padded = share.mask, len(share.kept) < share.mask.shape[1]
    starts, stops = (share.kept_before[ends] if padded else ends for ends in (mask.starts, mask.stops))
    lengths, runs = stops - starts, np.diff(mask.offsets)
    degrees = np.diff(np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))[mask.offsets])
    single = np.flatnonzero(runs == 1)
    lengths[mask.offsets[single]] = 0
    listed = np.where(runs == 1, 0, degrees)
    require_places(count := int(listed.sum()))
    require_memory(12 * count, f"listing the keys of {mask.label}")
    ranks = concatenated_ranges(starts, lengths)
    places = keys.add(share.kept[ranks] if padded else ranks) + np.cumsum(listed) - listed
    if len(single):
        places[single] = keys.add(share.kept) + starts[mask.offsets[single]]
    return degrees, places
