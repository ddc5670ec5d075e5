"""The textbook method: all of a head's scores in memory. It runs on NumPy, and in a subclass on CuPy."""

from types import ModuleType
from typing import Any

import numpy as np

from attnbench.kernels.blas.base import BlasKernel
from attnbench.kernels.blas.dense_passes import DensePasses, score_buffers
from attnbench.kernels.blas.masking import masking_bytes
from attnbench.kernels.impractical import too_large
from attnbench.kernels.plan.head_slices import head_slices, summing_gradients
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.kernels.thread_counts import blas_threads, blas_threads_granted
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage


class DenseKernel(BlasKernel):
    name = "numpy-dense"
    summary = "scores in memory: GEMM, masked softmax, GEMM on NumPy's BLAS"
    features = ("item_masks", "bias", "edge_bias", "alibi", "softcap", "sinks", "lse", "backward", "term_gradients")
    scores_at_once = 1 << 18  # small heads are stacked up to this many scores, which stay in a core's cache

    def array_module(self) -> ModuleType:
        return np

    def require_memory(self, size: float, what: str) -> None:
        require_memory(size, what)

    def threads_used(self, problem: Problem) -> int:
        return blas_threads_granted(problem.threads) if self.backend == "cpu" else problem.threads

    def impractical(self, problem: Problem) -> str | None:
        scores = problem.batch * problem.heads * problem.m * problem.n
        return too_large(lambda: self._require_workspace(problem)) or self.too_slow(problem, scores)

    def _heads_at_once(self, problem: Problem) -> int:
        return max(1, min(problem.batch * problem.heads, self.scores_at_once // (problem.m * problem.n)))

    def _require_workspace(self, problem: Problem) -> None:
        dtype, area = problem.dtype.summed, problem.m * problem.n
        size = sum(masking_bytes(area, group.mask.nnz, dtype) for group in problem.head_groups)
        if problem.edge_bias:
            size += sum(32 * group.mask.nnz for group in problem.head_groups)
        # A bias is copied where its type differs or keys are left out.
        buffers = score_buffers(problem) + (1 if problem.bias or problem.alibi else 0)
        per_head = buffers * area + 2 * (problem.m + problem.n) * (problem.d + problem.dv)
        size += self._heads_at_once(problem) * per_head * dtype.itemsize
        self.require_memory(size, f"holding {problem.m:,} x {problem.n:,} scores")

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        self._require_workspace(problem)
        xp, dtype, heads_at_once = self.array_module(), problem.dtype.summed, self._heads_at_once(problem)
        with stage("plan"):
            groups = [(DensePasses(problem, group, xp, self.name), group) for group in problem.head_groups]
            steps = [
                (passes, heads) for passes, group in groups for heads in head_slices(problem, group, heads_at_once)
            ]

        def bind(tensors: Tensors) -> Prepared:
            workspace = xp.empty((score_buffers(problem), heads_at_once * problem.m * problem.n), dtype)

            def forward() -> Any:
                with blas_threads(problem.threads), np.errstate(all="ignore"):
                    for passes, heads in steps:
                        passes.forward(heads.of(tensors), workspace)
                return tensors.out

            def backward() -> None:
                with (
                    blas_threads(problem.threads),
                    np.errstate(all="ignore"),
                    summing_gradients(problem, tensors, xp) as summing,
                ):
                    for passes, heads in steps:
                        passes.backward(heads.of(summing), workspace)

            return Prepared(backward if problem.backward else forward, f"{dtype} products")

        return bind


NUMPY_DENSE = DenseKernel()
