"""The plan of `cuda-rows`: each row as one piece or several, with its keys."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.operands import list_cuts
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.shares import Share, Table, find_shares, require_places
from attnbench.kernels.jit import jit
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
    keys: NDArray[np.int32]
    cut_rows: NDArray[np.int64]
    counts: NDArray[np.int64]  # of their pieces


def piece_length(problem: Problem, specs: Specs) -> int:
    """Short enough that the longest row does not finish alone, and long enough that joining it is quick."""
    entries = problem.batch * sum(mask.nnz * len(heads) for mask, heads in problem.heads_by_mask.items())
    fair_share = entries / (specs.processors * _PIECES_FOR_PROCESSOR)
    length = max(fair_share, math.sqrt(max(map(_longest_row, problem.distinct_masks))) / 2)
    return _SHORTEST if length < 32 else min(LONGEST, 1 << int(math.log2(length)))


def _longest_row(mask: Mask) -> int:
    return mask.cached("longest row", lambda: int(mask.degrees.max()))


def plan_rows(gpu: Gpu, problem: Problem, longest: int) -> RowPlan:
    shares, keys = find_shares(problem), Table()
    plans = [_rows_of(share, longest, keys) for share in shares]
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


def _rows_of(share: Share, longest: int, keys: Table) -> _Rows:
    """The mask's own pieces, less the padded keys, and pointing into `keys`."""
    n = share.mask.shape[1]
    rows = share.mask.cached(("row pieces", longest), partial(_cut_rows, share.mask, longest))
    pieces, listed = rows.pieces.copy(), rows.keys
    if len(share.kept) < n:
        require_memory(2 * listed.nbytes, "leaving out the padded keys")
        listed = np.empty(len(rows.keys) + 1, np.int32)
        listed[: len(share.kept)] = share.kept
        listed = listed[: _drop_padded(pieces, rows.keys, share.kept_before, listed)]
    pieces[:, 1:3] += keys.add(listed)
    return rows._replace(pieces=pieces)


@jit
def _drop_padded(
    pieces: NDArray[np.int32], keys: NDArray[np.int32], kept_before: NDArray[np.int32], listed: NDArray[np.int32]
) -> int:
    """Point the pieces into `listed`, which starts with the kept keys, and return how much of it is used."""
    n, used = len(kept_before) - 1, np.int64(kept_before[-1])
    for piece in pieces:
        first, end = piece[1], piece[2]
        if end <= n:
            piece[1], piece[2] = kept_before[first], kept_before[end]
            continue
        piece[1] = used
        for key in keys[first:end]:
            listed[used] = key
            used += kept_before[key + 1] - kept_before[key]
        piece[2] = used
    return int(used)


def _cut_rows(mask: Mask, longest: int) -> _Rows:
    keys, places = _list_keys(mask)
    require_memory(96 * (mask.shape[0] + mask.nnz // longest), "cutting rows into pieces")
    row, first, length, counts = cut(mask.degrees, longest)
    is_cut = counts[row] > 1
    pieces = np.empty((len(row), 4), np.int32)
    pieces[:, 0] = row
    pieces[:, 1] = places[row] + first
    pieces[:, 2] = pieces[:, 1] + length
    pieces[:, 3] = np.where(is_cut, np.cumsum(is_cut) - 1, -1)
    # A warp runs until its longest piece ends, so neighbours should need the same number of turns of four keys.
    order = np.argsort((-length // 4).astype(np.int16), kind="stable")
    cut_rows = np.flatnonzero(counts > 1)
    return _Rows(pieces.take(order, axis=0), keys, cut_rows, counts[cut_rows])


def _list_keys(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """A table of keys, and each row's place in it. It starts with all n keys, and a row of one run points there."""
    n, single = mask.shape[1], np.diff(mask.offsets) == 1
    listed, only_runs = np.where(single, 0, mask.degrees), mask.offsets[:-1][single]
    require_places(count := n + int(listed.sum()))
    require_memory(8 * count, f"listing the keys of {mask.label}")
    lengths, places = mask.stops - mask.starts, n + np.cumsum(listed) - listed
    lengths[only_runs], places[single] = 0, mask.starts[only_runs]
    return np.concatenate([np.arange(n, dtype=np.int32), concatenated_ranges(mask.starts, lengths)]), places
