"""FlashAttention's method on NumPy: cache-sized tiles joined by an online softmax, one BLAS thread for each."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.blas.base import BlasKernel, by_kv_head, weighted_sums
from attnbench.kernels.blas.masking import Keys, masking_bytes, take_keys, without_idle_keys
from attnbench.kernels.blas.tiles import Block, Tile, count_scores, plan_blocks
from attnbench.kernels.impractical import too_large
from attnbench.kernels.plan.head_slices import HeadSlice, head_slices
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.kernels.thread_counts import blas_threads
from attnbench.kernels.tuning import whole_numbers
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_TILE_SCORES = 1 << 18  # large enough to hide NumPy's cost for each call, small enough for a core's cache
_HEIGHTS = (32, 64, 128, 256, 512)
_ROWS_PER_KEY_LOAD = 32  # fetching and packing a key for BLAS costs about as much as its scores with this many rows
_SCORES_PER_BLOCK = 10_000  # and a block's NumPy calls as much as this many scores
_THREADED_SCORES = 1 << 17  # with less work, waking threads costs more than they save


class _Task(NamedTuple):
    """Work that one thread does alone."""

    heads: HeadSlice
    keys: Keys
    blocks: list[Block]


class FlashKernel(BlasKernel):
    name = "numpy-flash"
    summary = "tiles with online softmax on NumPy's BLAS; heads shared among threads, empty tiles skipped"
    tunables = ("rows", "keys")
    features = ("item_masks",)

    def impractical(self, problem: Problem) -> str | None:
        heights = {mask: _best_height(mask, problem) for mask in problem.distinct_masks}
        scores = sum(count_scores(x.mask, heights[x.mask]) * len(x.items) * len(x.heads) for x in problem.mask_groups)
        return too_large(lambda: _require_plans(problem, heights)) or self.too_slow(problem, scores)

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        given = whole_numbers(tuning, least=1)
        with stage("plan"):
            height = given.get("rows") or min(_best_height(mask, problem) for mask in problem.distinct_masks)
            height = min(height, problem.m)
            width = min(given.get("keys") or max(1, _TILE_SCORES // height), problem.n)
            _require_plans(problem, dict.fromkeys(problem.distinct_masks, height))
            require_memory(problem.threads * 2 * height * width * problem.dtype.summed.itemsize, "a tile a thread")
            tasks, scores = _plan_tasks(problem, height, width)
        threaded = problem.threads > 1 and scores >= _THREADED_SCORES
        scale = problem.dtype.summed.type(problem.scale)
        detail = f"tiles of {height} x {width}, fill {problem.pairs / max(scores, 1):.2f}"

        def bind(tensors: Tensors) -> Prepared:
            views = [task.heads.of(tensors) for task in tasks]

            def call() -> Any:
                run_each = _thread_pool(problem.threads).map if threaded else map
                with blas_threads(1):
                    list(run_each(partial(_attend, scale), tasks, views))
                return tensors.out

            return Prepared(call, detail)

        return bind


@cache
def _thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


os.register_at_fork(after_in_child=_thread_pool.cache_clear)  # a child has none of its parent's threads


def _best_height(mask: Mask, problem: Problem) -> int:
    """Taller blocks use BLAS better, and compute more scores that the mask throws away."""

    def cost(height: int) -> float:
        blocks = -(-problem.m // height)
        products = count_scores(mask, height) * (1 + _ROWS_PER_KEY_LOAD / min(height, problem.m))
        return products * problem.batch * problem.heads + _SCORES_PER_BLOCK * blocks

    # Each try sorts the mask's runs, so stop at the first that does not help.
    return next((height for height, taller in pairwise(_HEIGHTS) if cost(taller) >= cost(height)), _HEIGHTS[-1])


def _require_plans(problem: Problem, heights: dict[Mask, int]) -> None:
    dtype, size = problem.dtype.summed, 0
    for mask, *_ in problem.head_groups:
        scores = count_scores(mask, heights[mask])
        # A nearly full mask, such as a causal one, needs masking in the few tiles along its edges only.
        size += min(masking_bytes(scores, mask.nnz, dtype), (scores - mask.nnz) * 16 * dtype.itemsize)
    require_memory(size, "masking the tiles")


def _plan_tasks(problem: Problem, height: int, width: int) -> tuple[list[_Task], int]:
    """Enough tasks for every thread, and the scores that they compute."""
    dtype, all_heads = problem.dtype.summed, problem.batch * problem.heads
    tasks, scores = [], 0
    for group in problem.head_groups:
        keys, mask = without_idle_keys(group, np)
        blocks = mask.cached_plan(("blocks", height, width, dtype), partial(plan_blocks, mask, height, width, dtype))
        head_scores = sum(block.scores for block in blocks)
        scores += len(group.items) * len(group.heads) * head_scores
        tile_scores = min(height * width, max(1, head_scores // len(blocks)))
        for heads in head_slices(problem, group, min(_TILE_SCORES // tile_scores, all_heads // problem.threads)):
            # With too few slices to go round evenly, the threads divide each slice's blocks.
            slices = -(-all_heads // heads.size)
            parts = 1 if slices % problem.threads == 0 or slices >= 8 * problem.threads else problem.threads
            tasks += [_Task(heads, keys, blocks[part::parts]) for part in range(min(parts, len(blocks)))]
    return tasks, scores


@np.errstate(all="ignore")
def _attend(scale: np.floating[Any], task: _Task, tensors: Tensors) -> None:
    k, v = (take_keys(x, task.keys, scale.dtype) for x in (tensors.k, tensors.v))
    for block in task.blocks:
        out = tensors.out[:, :, block.rows]
        if not block.tiles:
            out.fill(0)
            continue
        q = by_kv_head(np.multiply(tensors.q[:, :, block.rows], scale, dtype=scale.dtype, order="C"), k.shape[1])
        sums, totals = _attend_block(q, k, v, block.tiles, np.matmul)
        if not math.isfinite(np.vdot(sums, sums)):  # the quickest test; an overflow here only costs time
            sums, totals = _attend_block(q, k, v, block.tiles, partial(weighted_sums, np))
        # An empty row's total is 0, and any other's at least exp(0).
        totals = np.maximum(totals, 1).reshape(*out.shape[:3], 1)
        np.divide(sums.reshape(out.shape), totals, out=out, casting="unsafe")


def _attend_block(
    q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], tiles: list[Tile], product: Any
) -> tuple[Any, Any]:
    """Each row's weighted sum of values, and the total of its weights."""
    top = np.finfo(q.dtype).min  # finite, so that a row with no key yet gives exp(-inf) and not NaN
    for index, (keys, masking) in enumerate(tiles):
        tile_k, tile_v = take_keys(k, keys, q.dtype), take_keys(v, keys, q.dtype)
        scores = q @ tile_k.swapaxes(2, 3)
        if masking:
            masking(scores)
        old_top, top = top, np.maximum(scores.max(axis=3, keepdims=True), top)
        scores -= top
        np.exp(scores, out=scores)
        tile_sums, tile_total = product(scores, tile_v), scores @ np.ones((scores.shape[3], 1), q.dtype)
        if index == 0:
            sums, total = tile_sums, tile_total
        else:
            decay = np.exp(old_top - top)
            sums *= decay
            sums += tile_sums
            total = total * decay + tile_total
    return sums, total


NUMPY_FLASH = FlashKernel()
