"""FlashAttention's method on NumPy: cache-sized tiles joined by an online softmax, one BLAS thread for each."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from operator import call as invoke
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import TooLargeError
from attnbench.kernels.blas.base import BlasKernel, blas_threads
from attnbench.kernels.blas.masking import masking_bytes
from attnbench.kernels.blas.parts import Stack, split_problem
from attnbench.kernels.blas.tiles import Block, Tile, count_scores, plan_blocks
from attnbench.kernels.protocol import Prepared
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


class FlashKernel(BlasKernel):
    name = "numpy-flash"
    summary = "tiles with online softmax on NumPy's BLAS; heads spread over threads, empty tiles skipped"
    tunables = ("rows", "keys")

    def impractical(self, problem: Problem) -> str | None:
        heights = {mask: _best_height(mask, problem) for mask in problem.distinct_masks}
        try:
            _require_plans(problem, heights)
        except TooLargeError as error:
            return str(error)
        scores = sum(count_scores(mask, heights[mask]) * len(heads) for mask, heads in problem.heads_by_mask.items())
        return self.too_slow(problem, problem.batch * scores)

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        given = whole_numbers(tuning, least=1)
        with stage("plan"):
            height = given.get("rows") or min(_best_height(mask, problem) for mask in problem.distinct_masks)
            height = min(height, problem.m)
            width = min(given.get("keys") or max(1, _TILE_SCORES // height), problem.n)
            _require_plans(problem, dict.fromkeys(problem.distinct_masks, height))
            require_memory(problem.threads * 2 * height * width * problem.dtype.summed.itemsize, "a tile a thread")
            tasks, scores = _plan_tasks(problem, tensors, height, width)
        threaded = problem.threads > 1 and scores >= _THREADED_SCORES
        spread = ThreadPoolExecutor(problem.threads).map if threaded else map

        def call() -> Any:
            with blas_threads(1):
                list(spread(invoke, tasks))
            return tensors.out

        return Prepared(call, f"tiles of {height} x {width}, fill {problem.pairs / max(scores, 1):.2f}")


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
    for mask, height in heights.items():
        scores = count_scores(mask, height)
        # A nearly full mask, such as a causal one, needs a bias for the few tiles along its edges only.
        size += min(masking_bytes(scores, mask.nnz, dtype), (scores - mask.nnz) * 16 * dtype.itemsize)
    require_memory(size * (1 if problem.key_padding is None else problem.batch), "masking the tiles")


def _plan_tasks(problem: Problem, tensors: Tensors, height: int, width: int) -> tuple[list[Callable[[], None]], int]:
    """Independent pieces of work, enough for every thread, and the scores that they compute."""
    dtype, heads = problem.dtype.summed, problem.batch * problem.heads
    tasks: list[Callable[[], None]] = []
    scores = 0
    for whole, keys, mask in split_problem(problem, tensors, np):
        if mask is None:
            tasks.append(partial(whole.out.fill, 0))
            continue
        blocks = mask.cached(("blocks", height, width, dtype), partial(plan_blocks, mask, height, width, dtype))
        head_scores = sum(block.scores for block in blocks)
        scores += whole.heads * head_scores
        tile_scores = min(height * width, max(1, head_scores // len(blocks)))
        for stack in whole.split(min(_TILE_SCORES // tile_scores, heads // problem.threads)):
            # With too few stacks to go round evenly, the threads share each stack's blocks.
            stacks = -(-heads // stack.heads)
            shares = 1 if stacks % problem.threads == 0 or stacks >= 8 * problem.threads else problem.threads
            for share in range(min(shares, len(blocks))):
                tasks.append(partial(_attend, stack, keys, blocks[share::shares], dtype.type(problem.scale)))
    return tasks, scores


def _attend(stack: Stack, keys: NDArray[np.intp] | None, blocks: list[Block], scale: np.floating[Any]) -> None:
    k, v = stack.keys_and_values(keys, scale.dtype)
    for block in blocks:
        out = stack.out[..., block.rows, :]
        if block.tiles:
            _attend_block(np.multiply(stack.q[..., block.rows, :], scale, dtype=scale.dtype), k, v, block.tiles, out)
        else:
            out.fill(0)


def _attend_block(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], tiles: list[Tile], out: NDArray[Any]) -> None:
    top = np.finfo(q.dtype).min  # finite, so that a row with no key yet gives exp(-inf) and not NaN
    for index, (keys, masking) in enumerate(tiles):
        tile_k, tile_v = (x[..., keys, :] if isinstance(keys, slice) else x.take(keys, axis=3) for x in (k, v))
        scores = q @ tile_k.swapaxes(3, 4)
        if masking:
            masking(scores)
        old_top, top = top, np.maximum(scores.max(axis=4, keepdims=True), top)
        scores -= top
        np.exp(scores, out=scores)
        tile_sums, tile_total = scores @ tile_v, scores @ np.ones((scores.shape[4], 1), q.dtype)
        if index == 0:
            sums, total = tile_sums, tile_total
        else:
            decay = np.exp(old_top - top)
            sums *= decay
            sums += tile_sums
            total = total * decay + tile_total
    # An empty row's total is 0, and any other's at least exp(0).
    np.divide(sums, np.maximum(total, 1), out=out, casting="unsafe")


NUMPY_FLASH = FlashKernel()
