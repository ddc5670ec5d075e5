"""The textbook method: all of a head's scores in memory. It runs on NumPy, and in a subclass on CuPy."""

from collections.abc import Callable
from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.errors import TooLargeError
from attnbench.kernels.blas.base import BlasKernel, blas_threads
from attnbench.kernels.blas.masking import Masking, make_masking, masking_bytes
from attnbench.kernels.blas.parts import Stack, split_problem
from attnbench.kernels.protocol import Prepared
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage


class DenseKernel(BlasKernel):
    name = "numpy-dense"
    summary = "scores in memory: GEMM, masked softmax, GEMM on NumPy's BLAS"
    scores_at_once = 1 << 18  # small heads are stacked up to this many scores, which stay in a core's cache

    def array_module(self) -> ModuleType:
        return np

    def require_memory(self, size: float, what: str) -> None:
        require_memory(size, what)

    def impractical(self, problem: Problem) -> str | None:
        try:
            self._require_workspace(problem)
        except TooLargeError as error:
            return str(error)
        return self.too_slow(problem, problem.batch * problem.heads * problem.m * problem.n)

    def _heads_at_once(self, problem: Problem) -> int:
        return max(1, min(problem.batch * problem.heads, self.scores_at_once // (problem.m * problem.n)))

    def _require_workspace(self, problem: Problem) -> None:
        dtype, area = problem.dtype.summed, problem.m * problem.n
        maskings = sum(masking_bytes(area, mask.nnz, dtype) for mask in problem.distinct_masks)
        maskings *= 1 if problem.key_padding is None else problem.batch
        per_head = area + 2 * (problem.m + problem.n) * (problem.d + problem.dv)
        size = maskings + self._heads_at_once(problem) * per_head * dtype.itemsize
        self.require_memory(size, f"holding {problem.m:,} x {problem.n:,} scores")

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        self._require_workspace(problem)
        xp, dtype, heads = self.array_module(), problem.dtype.summed, self._heads_at_once(problem)
        workspace = xp.empty(heads * problem.m * problem.n, dtype)
        steps: list[Callable[[], None]] = []
        with stage("plan"):
            for whole, keys, mask in split_problem(problem, tensors, xp):
                if mask is None:
                    steps.append(partial(whole.out.fill, 0))
                    continue
                masking = mask.cached((self.name, dtype), partial(make_masking, mask, dtype, xp))
                for stack in whole.split(heads):
                    shape = (*stack.q.shape[:3], *mask.shape)
                    scores = workspace[: prod(shape)].reshape(shape)
                    steps.append(partial(_attend, xp, stack, keys, masking, scores, problem.scale))

        def call() -> Any:
            with blas_threads(problem.threads):
                for step in steps:
                    step()
            return tensors.out

        return Prepared(call, f"{dtype} products")


def _attend(xp: ModuleType, stack: Stack, keys: Any, masking: Masking, scores: Any, scale: float) -> None:
    dtype = scores.dtype
    k, v = stack.keys_and_values(keys, dtype)
    xp.matmul(stack.q.astype(dtype, copy=False) * dtype.type(scale), k.swapaxes(3, 4), out=scores)
    masking(scores)
    # An empty row's maximum is minus infinity and its total 0. Any other row's total is at least exp(0).
    scores -= xp.maximum(scores.max(axis=4, keepdims=True), np.finfo(dtype).min)
    xp.exp(scores, out=scores)
    sums = xp.matmul(scores, v)
    sums /= xp.maximum(scores.sum(axis=4, keepdims=True), 1)
    stack.out[...] = sums


NUMPY_DENSE = DenseKernel()
