"""The plan of `cuda-rows`: each row as one piece or several, with its keys."""

import hashlib
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.plan_tables import Table, cached_plan, kept_keys, list_cuts, require_places, transposed
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.jit import jit
from attnbench.kernels.plan.pieces import cut
from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory
from attnbench.problem.problem import EdgeBias, HeadGroup, Problem

_SHORTEST = 24  # keys; below this, starting a piece costs more than walking it
LONGEST = 4096  # one running fp32 sum loses accuracy beyond this
_PIECES_FOR_PROCESSOR = 384  # about twice what one holds at a time
_IDLE = (-1, 0, 0, -1)


class RowPlan(NamedTuple):
    pieces: Any  # (batch or 1, heads or 1, count) of `struct Piece`, the longest first
    keys: Any
    cuts: Any
    slots: int  # each head has an equal part of them
    longest: int  # keys in a piece


class _Rows(NamedTuple):
    pieces: NDArray[np.int32]
    keys: NDArray[np.int32]  # (count, 1), or with an edge bias (count, 2): each key, and its entry's index
    cut_rows: NDArray[np.int64]
    counts: NDArray[np.int64]  # of their pieces


def piece_length(problem: Problem, specs: Specs) -> int:
    """Short enough that the longest row does not finish alone, and long enough that joining it is quick."""
    entries = sum(group.mask.nnz * len(group.items) * len(group.heads) for group in problem.mask_groups)
    fair_share = entries / (specs.processors * _PIECES_FOR_PROCESSOR)
    length = max(fair_share, math.sqrt(max(map(_longest_row, problem.distinct_masks))) / 2)
    return _SHORTEST if length < 32 else min(LONGEST, 1 << int(math.log2(length)))


def _longest_row(mask: Mask) -> int:
    return mask.cached(_longest_row, lambda: int(mask.degrees.max()))


def plan_rows(gpu: Gpu, problem: Problem, longest: int | None = None, by_keys: bool = False) -> RowPlan:
    """`by_keys`, the plan's rows are the keys, and each lists its queries."""
    planned, edge_bias = transposed(problem) if by_keys else problem, problem.edge_bias
    longest = longest or piece_length(planned, gpu.specs)

    def build() -> RowPlan:
        return _build(gpu, planned, longest, edge_bias and _entry_indices(problem.masks[0], edge_bias, by_keys))

    numbering = edge_bias and (by_keys, hashlib.sha256(edge_bias.offsets.tobytes()).digest())
    return cached_plan(gpu, planned, ("rows", longest, numbering), build)


def _entry_indices(mask: Mask, edge_bias: EdgeBias, by_keys: bool) -> NDArray[np.int32]:
    """Where each entry is in the edge bias, in the order of the mask's rows or else of its columns."""
    require_places(edge_bias.shape[1])
    require_memory(32 * mask.nnz, "numbering the entries for the edge bias")
    entries = concatenated_ranges(edge_bias.offsets[:-1].astype(np.int32), mask.degrees)
    return entries[np.argsort(mask.csr()[1], kind="stable")] if by_keys else entries


def _build(gpu: Gpu, problem: Problem, longest: int, entries: NDArray[np.int32] | None) -> RowPlan:
    def cut_rows(mask: Mask) -> _Rows:
        if entries is None:
            return mask.cached_plan(("row pieces", longest), partial(_cut_rows, mask, longest, None))
        return _cut_rows(mask, longest, entries)

    groups, keys, unpadded = problem.head_groups, Table(), {mask: cut_rows(mask) for mask in problem.distinct_masks}
    plans = [_rows_of(group, unpadded[group.mask], keys) for group in groups]
    slots = max(int(plan.counts.sum()) for plan in plans)
    batch = 1 if all(len(group.items) == problem.batch for group in groups) else problem.batch
    heads = 1 if all(len(group.heads) == problem.heads for group in groups) else problem.heads
    shape = batch, heads, max(len(plan.pieces) for plan in plans), 4
    cut_count = sum(len(x.items) * len(x.heads) * len(plan.counts) for x, plan in zip(groups, plans, strict=True))
    require_memory(4 * math.prod(shape) + 96 * cut_count, "the plan of cuda-rows")

    pieces, cuts = np.empty(shape, np.int32), []
    pieces[:] = _IDLE
    for group, plan in zip(groups, plans, strict=True):
        item, head = np.reshape(group.items, (-1, 1)), np.reshape(group.heads, (1, -1))
        pieces[item[:batch], head[:, :heads], : len(plan.pieces)] = plan.pieces
        item, head = item[..., None], head[..., None]
        first_slots = (item * problem.heads + head) * slots + np.cumsum(plan.counts) - plan.counts
        cuts.append(list_cuts(item, head, plan.cut_rows, plan.counts, first_slots, 1))
    joined = gpu.upload(np.concatenate(cuts).view(np.uint8), "the plan")
    all_slots = slots * problem.batch * problem.heads
    return RowPlan(gpu.upload(pieces, "the plan"), keys.upload(gpu), joined, all_slots, longest)


def _rows_of(group: HeadGroup, rows: _Rows, keys: Table) -> _Rows:
    """The mask's own pieces, less the padded keys, and pointing into `keys`."""
    pieces, listed = rows.pieces.copy(), rows.keys
    if group.padded is not None and group.padded.any():
        require_memory(2 * listed.nbytes, "leaving out the padded keys")
        kept, listed = kept_keys(group), np.empty((len(listed) + 1, listed.shape[1]), np.int32)
        listed[: len(kept.keys)] = kept.keys[:, None]
        listed = listed[: _drop_padded(pieces, rows.keys, kept.before, listed)]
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
        for place in range(first, end):
            key = listed[used, 0] = keys[place, 0]
            listed[used, -1] = keys[place, -1]
            used += kept_before[key + 1] - kept_before[key]
        piece[2] = used
    return int(used)


def _cut_rows(mask: Mask, longest: int, entries: NDArray[np.int32] | None) -> _Rows:
    keys, places = _list_keys(mask, entries)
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


def _list_keys(mask: Mask, entries: NDArray[np.int32] | None) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """A table of keys, and each row's place in it.

    It starts with all n keys. A row of one run points there, unless its entries' indices must be listed too.
    """
    n, single = mask.shape[1], (np.diff(mask.offsets) == 1) & (entries is None)
    listed, only_runs = np.where(single, 0, mask.degrees), mask.offsets[:-1][single]
    require_places(count := n + int(listed.sum()))
    require_memory(8 * count, f"listing the keys of {mask.label}")
    lengths, places = mask.stops - mask.starts, n + np.cumsum(listed) - listed
    lengths[only_runs], places[single] = 0, mask.starts[only_runs]
    table = np.zeros((count, 1 if entries is None else 2), np.int32)
    table[:n, 0], table[n:, 0] = np.arange(n), concatenated_ranges(mask.starts, lengths)
    if entries is not None:
        table[n:, 1] = entries
    return table, places
